{{- if .Values.cleanup.enabled }}
{{- $self := list . "cleanup" }}
{{- $hook := dict "helm.sh/hook" "post-delete" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "gpuslice.metadata" $self | nindent 2 }}
  annotations: {{ toJson $hook }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpuslice-cleanup
  annotations: {{ toJson $hook }}
rules:
  - {apiGroups: [scheduling.koordinator.sh], resources: [devices], verbs: [list, delete]}
  - {apiGroups: [""], resources: [nodes], verbs: [list, patch]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  - {apiGroups: [security.openshift.io], resources: [securitycontextconstraints], resourceNames: [nonroot-v2], verbs: [use]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpuslice-cleanup
  annotations: {{ toJson $hook }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpuslice-cleanup}
{{ include "gpuslice.subject" $self }}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "gpuslice.metadata" $self | nindent 2 }}
  annotations: {{ toJson (merge (dict "helm.sh/hook-weight" "1") $hook) }}
spec:
  activeDeadlineSeconds: 900
  template:
    metadata:
      labels:
        {{- include "gpuslice.labels" "cleanup" | nindent 8 }}
    spec:
      {{- include "gpuslice.controlPod" $self | nindent 6 }}
      restartPolicy: OnFailure
      containers:
        - name: cleanup
          {{- include "gpuslice.image" . | nindent 10 }}
          args:
            - cleanup
            - --token-resource={{ .Values.tokens.resource }}
          resources: {{ toJson .Values.reconciler.resources }}
          {{- include "gpuslice.confined" . | nindent 10 }}
{{- end }}
