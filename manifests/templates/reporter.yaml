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
  {{- include "gpuslice.explainRules" . | nindent 2 }}
{{- end }}
