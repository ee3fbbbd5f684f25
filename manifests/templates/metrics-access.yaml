{{- if dig "auth" true .Values.monitoring }}
{{- $self := list . "metrics" }}
# Whoever has this account's token may read the agents' and the extender's metrics, and nothing else.
{{ include "gpuslice.account" $self }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpuslice-metrics
rules:
  - {apiGroups: [gpuslice.io], resources: [metrics], verbs: [get]}
---
# For Prometheus. Kubernetes fills in the token.
apiVersion: v1
kind: Secret
type: kubernetes.io/service-account-token
metadata:
  {{- include "gpuslice.metadata" $self | nindent 2 }}
  annotations:
    kubernetes.io/service-account.name: gpuslice-metrics
---
# To be bound to those who run gpuslice top or gpuslice ui.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "gpuslice.metadata" (list . "use-reader") | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [pods/proxy], verbs: [get]}
  - {apiGroups: [""], resources: [serviceaccounts/token], resourceNames: [gpuslice-metrics], verbs: [create]}
---
# To have the API server judge a reader's token.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpuslice-as-auth-delegator
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "system:auth-delegator"}
subjects:
  {{- range list "agent" "scheduler" }}
  - {kind: ServiceAccount, name: gpuslice-{{ . }}, namespace: {{ $.Release.Namespace | quote }}}
  {{- end }}
{{- end }}
