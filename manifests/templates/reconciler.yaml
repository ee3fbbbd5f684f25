{{- $self := list . "reconciler" }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "gpuslice.metadata" $self | nindent 2 }}
spec:
  replicas: {{ .Values.reconciler.replicas }}
  {{- include "gpuslice.podSelector" $self | nindent 2 }}
  template:
    metadata:
      labels:
        {{- include "gpuslice.labels" "reconciler" | nindent 8 }}
    spec:
      {{- include "gpuslice.controlPod" $self | nindent 6 }}
      containers:
        - name: reconciler
          {{- include "gpuslice.image" . | nindent 10 }}
          args:
            - reconciler
            - --listen=:8890
            - --lease={{ .Release.Namespace }}/gpuslice-reconciler
            - --config-map={{ .Release.Namespace }}/gpuslice-reconciler
            {{- if .Values.extender.autoscaler }}
            - --autoscaler
            {{- end }}
            - --log-level={{ .Values.logLevel }}
          resources: {{ toJson .Values.reconciler.resources }}
          {{- include "gpuslice.probes" (list 8890 "HTTP") | nindent 10 }}
          {{- include "gpuslice.confined" . | nindent 10 }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "gpuslice.metadata" $self | nindent 2 }}
data:
  colocation-config: {{ toJson .Values.reconciler.sync | quote }}
---
{{ include "gpuslice.lease" $self }}
---
{{ include "gpuslice.disruptionBudget" $self }}
---
{{ include "gpuslice.account" $self }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpuslice-reconciler
rules:
  - {apiGroups: [scheduling.koordinator.sh], resources: [devices], verbs: [list, watch]}
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch, patch]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "gpuslice.metadata" $self | nindent 2 }}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [gpuslice-reconciler], verbs: [get, update]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [gpuslice-reconciler], verbs: [list, watch]}
---
{{ include "gpuslice.roleBinding" $self }}
