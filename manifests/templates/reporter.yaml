{{- /* helm upgrade --reuse-values brings no new defaults. */}}
{{- $reporter := .Values.reporter | default dict }}
{{- if dig "enabled" true $reporter }}
{{- $self := list . "reporter" }}
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: gpureports.gpuslice.io
spec:
  group: gpuslice.io
  scope: Namespaced
  names: {kind: GpuReport, plural: gpureports, singular: gpureport}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Waiting, type: integer, jsonPath: .spec.waitingPods}
        - {name: Renewed, type: date, jsonPath: .spec.time}
      schema:
        openAPIV3Schema:
          type: object
          description: What gpuslice explain, status, top and usage tell the users of one namespace.
          properties:
            spec:
              type: object
              properties:
                version: {type: integer, description: The format of data.}
                time: {type: string, format: date-time, description: When the cluster was read.}
                waitingPods: {type: integer}
                data: {type: string, description: "JSON, compressed with zlib, in base64."}
---
# Kubernetes adds this to view, and so to edit and admin. None of them may write a report.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpuslice-view
  labels:
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - {apiGroups: [gpuslice.io], resources: [gpureports], verbs: [get, list, watch]}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "gpuslice.metadata" $self | nindent 2 }}
spec:
  # No pod waits for it, and a report tells its age, so one is enough.
  replicas: 1
  strategy: {type: Recreate}
  {{- include "gpuslice.podSelector" $self | nindent 2 }}
  template:
    metadata:
      labels:
        {{- include "gpuslice.labels" "reporter" | nindent 8 }}
    spec:
      {{- include "gpuslice.controlPod" $self | nindent 6 }}
      containers:
        - name: reporter
          {{- include "gpuslice.image" . | nindent 10 }}
          args:
            - reporter
            - --listen=:8893
            - --log-level={{ .Values.logLevel }}
          resources: {{ $reporter.resources | default .Values.reconciler.resources | toJson }}
          {{- include "gpuslice.probes" (list 8893 "HTTP") | nindent 10 }}
          {{- include "gpuslice.confined" . | nindent 10 }}
---
{{ include "gpuslice.account" $self }}
---
# It reads what gpuslice explain does, and writes only the reports.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpuslice-reporter
rules:
  - {apiGroups: [gpuslice.io], resources: [gpureports], verbs: [list]}
  - {apiGroups: [gpuslice.io], resources: [gpureports], resourceNames: [gpuslice], verbs: [create, patch, delete]}
  - {apiGroups: [scheduling.koordinator.sh], resources: [devices], verbs: [list, watch]}
  - {apiGroups: [""], resources: [nodes, pods, namespaces], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [persistentvolumeclaims, persistentvolumes], verbs: [get, list]}
  - {apiGroups: [""], resources: [events, limitranges, resourcequotas], verbs: [list]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [gpuslice-past-use], verbs: [list, watch]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [kueue-manager-config], verbs: [get]}
  - {apiGroups: [admissionregistration.k8s.io], resources: [mutatingwebhookconfigurations], resourceNames: [gpuslice], verbs: [get]}
  - {apiGroups: [apiextensions.k8s.io], resources: [customresourcedefinitions], verbs: [list, watch]}
  - {apiGroups: [apps], resources: [deployments, replicasets, statefulsets, daemonsets], verbs: [get, list]}
  - {apiGroups: [batch, batch.volcano.sh], resources: [jobs], verbs: [get, list]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list]}
  - {apiGroups: [storage.k8s.io], resources: [csinodes, storageclasses], verbs: [get]}
  - {apiGroups: [scheduling.k8s.io], resources: [priorityclasses], verbs: [get, list]}
  - {apiGroups: [resource.k8s.io], resources: [resourceslices, deviceclasses, resourceclaims, resourceclaimtemplates], verbs: [get, list]}
  - {apiGroups: [scheduling.x-k8s.io, scheduling.sigs.k8s.io, scheduling.volcano.sh, scheduling.run.ai, scheduling.k8s.io], resources: [podgroups], verbs: [get, list]}
  - {apiGroups: [scheduling.x-k8s.io, scheduling.sigs.k8s.io, nos.nebuly.com], resources: [elasticquotas, compositeelasticquotas], verbs: [list, watch]}
  - {apiGroups: [scheduling.run.ai], resources: [queues], verbs: [get, list, watch]}
  - {apiGroups: [kueue.x-k8s.io], resources: [localqueues, clusterqueues], verbs: [get]}
  - {apiGroups: [jobset.x-k8s.io], resources: [jobsets], verbs: [list]}
  - {apiGroups: [leaderworkerset.x-k8s.io], resources: [leaderworkersets], verbs: [list]}
  - {apiGroups: [ray.io], resources: [rayclusters], verbs: [list]}
  - {apiGroups: [kubeflow.org], resources: [mpijobs], verbs: [list]}
{{- end }}
