{{- /* The rights to create pods and to patch nodes are wide, and the extender needs little of them. */}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpuslice-scheduler-writes
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
      - {apiGroups: [""], apiVersions: [v1], resources: [nodes], operations: [UPDATE]}
  matchConditions:
    - name: from-the-scheduler
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:gpuslice-scheduler'
  variables:
    - {name: kind, expression: request.resource.resource}
    - {name: before, expression: "oldObject.metadata.?annotations.orValue({})"}
    - {name: after, expression: "object.metadata.?annotations.orValue({})"}
  validations:
    - expression: >-
        variables.kind != 'pods' || (
          object.metadata.name.startsWith('gpuslice-stand-in-') &&
          object.spec.schedulerName == 'gpuslice-stand-in' &&
          !has(object.spec.nodeName))
      message: the gpuslice scheduler may create no pod but a stand-in
      reason: Forbidden
    - expression: >-
        variables.kind != 'nodes' || (
          object.?spec == oldObject.?spec &&
          object.metadata.?labels == oldObject.metadata.?labels &&
          object.metadata.?finalizers == oldObject.metadata.?finalizers &&
          object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences &&
          [variables.before, variables.after].all(annotations, annotations.all(key,
            key in ['gpuslice.io/kept', 'gpuslice.io/kept-room', 'karpenter.sh/do-not-disrupt',
                    'cluster-autoscaler.kubernetes.io/scale-down-disabled'] ||
            variables.before[?key] == variables.after[?key])))
      message: the gpuslice scheduler may change only the annotations that keep room on a node, or keep a node from an autoscaler
      reason: Forbidden
---
{{ include "gpuslice.policyBinding" "gpuslice-scheduler-writes" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpuslice-unbound-stand-ins
spec:
  failurePolicy: Fail
  matchConstraints:
    namespaceSelector:
      matchLabels: {kubernetes.io/metadata.name: {{ .Release.Namespace | quote }}}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [bindings, pods/binding], operations: [CREATE]}
  validations:
    - expression: "!object.metadata.name.startsWith('gpuslice-stand-in-')"
      message: a stand-in only asks an autoscaler for a node, and is never bound
      reason: Forbidden
---
{{ include "gpuslice.policyBinding" "gpuslice-unbound-stand-ins" }}
