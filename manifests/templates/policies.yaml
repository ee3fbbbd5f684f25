apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpuslice-frozen-allocation
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      # A write to a pod's status can change its annotations too.
      - {apiGroups: [""], apiVersions: [v1], resources: [pods, pods/status], operations: [UPDATE]}
  matchConditions:
    - {name: bound, expression: "oldObject.spec.?nodeName.orValue('') != ''"}
  variables:
    - name: resizes
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:gpuslice-scheduler'
  validations:
    - expression: >-
        (['gpuslice.io/allocation', 'gpuslice.io/protected', 'gpuslice.io/team', 'gpuslice.io/department'] +
          (variables.resizes ? [] : ['scheduling.koordinator.sh/device-allocated'])).all(key,
          object.metadata.?annotations[?key] == oldObject.metadata.?annotations[?key])
      message: a bound pod's GPU allocation cannot change, nor can its protection or its team; delete the pod to free its slices
      reason: Forbidden
---
{{ include "gpuslice.policyBinding" "gpuslice-frozen-allocation" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpuslice-resize-record
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods/status], operations: [UPDATE]}
  matchConditions:
    - name: from-another-user
      expression: request.userInfo.username != 'system:serviceaccount:{{ .Release.Namespace }}:gpuslice-scheduler'
  variables:
    - {name: before, expression: "oldObject.?status.?conditions.orValue([])"}
    - {name: after, expression: "object.?status.?conditions.orValue([])"}
  validations:
    - expression: >-
        variables.before.filter(it, it.?type.orValue('') == 'gpuslice.io/Resized').map(it, it.?message.orValue('')) ==
        variables.after.filter(it, it.?type.orValue('') == 'gpuslice.io/Resized').map(it, it.?message.orValue(''))
      message: only gpuslice's extender grants a new size; ask for one with gpuslice resize
      reason: Forbidden
---
{{ include "gpuslice.policyBinding" "gpuslice-resize-record" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpuslice-agent-own-node
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [scheduling.koordinator.sh]
        apiVersions: ["*"]
        resources: [devices]
        operations: [CREATE, UPDATE, DELETE]
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [nodes, nodes/status, pods, pods/status]
        operations: [UPDATE, DELETE]
  matchConditions:
    - name: from-an-agent
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:gpuslice-agent'
  variables:
    - name: node
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([''])[0]
    - {name: kind, expression: request.resource.resource}
    - {name: edits, expression: "request.operation == 'UPDATE' && variables.kind != 'devices'"}
    - {name: before, expression: "oldObject.metadata.?annotations.orValue({})"}
    - {name: after, expression: "object.metadata.?annotations.orValue({})"}
  validations:
    - expression: >-
        variables.node != '' &&
        variables.node == (variables.kind == 'pods' ? oldObject.spec.?nodeName.orValue('') : request.name)
      message: a gpuslice agent may write only to the node that its token names
      reason: Forbidden
    - expression: >-
        !variables.edits || (
          object.?spec == oldObject.?spec &&
          object.metadata.?labels == oldObject.metadata.?labels &&
          object.metadata.?finalizers == oldObject.metadata.?finalizers &&
          object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences &&
          [variables.before, variables.after].all(annotations, annotations.all(key,
            key.matches('^(gpuslice[.]io/|nos[.]nebuly[.]com/status-)') ||
            variables.before[?key] == variables.after[?key])))
      message: a gpuslice agent may change no spec or label, and only its own annotations
      reason: Forbidden
---
{{ include "gpuslice.policyBinding" "gpuslice-agent-own-node" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpuslice-history-writes
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [configmaps], operations: [CREATE, UPDATE]}
  matchConditions:
    - name: from-the-scheduler
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:gpuslice-scheduler'
  variables:
    - {name: before, expression: "oldObject == null ? dyn({}) : oldObject.metadata"}
  validations:
    # Other programs act on a ConfigMap by its labels and annotations.
    - expression: >-
        object.metadata.name in ['gpuslice-history', 'gpuslice-past-use'] &&
        !object.?immutable.orValue(false) &&
        object.metadata.?labels == variables.before.?labels &&
        object.metadata.?annotations == variables.before.?annotations &&
        object.metadata.?finalizers == variables.before.?finalizers &&
        object.metadata.?ownerReferences == variables.before.?ownerReferences
      message: gpuslice may write only the data of the ConfigMap gpuslice-history or gpuslice-past-use
      reason: Forbidden
---
{{ include "gpuslice.policyBinding" "gpuslice-history-writes" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpuslice-notebook-stops
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [kubeflow.org], apiVersions: ["*"], resources: [notebooks], operations: [UPDATE]}
  matchConditions:
    - name: from-the-scheduler
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:gpuslice-scheduler'
  validations:
    # Its spec and labels become a pod's.
    - expression: >-
        object.?spec == oldObject.?spec && object.metadata.?labels == oldObject.metadata.?labels &&
        object.metadata.?annotations[?'kubeflow-resource-stopped'].hasValue()
      message: gpuslice may only stop a Notebook
      reason: Forbidden
---
{{ include "gpuslice.policyBinding" "gpuslice-notebook-stops" }}
