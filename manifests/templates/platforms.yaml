{{- /* What one platform needs and the others do not mind. */}}
{{- $ofStandIns := .Values.extender.autoscaler | default false | ternary "system-cluster-critical" "" }}
{{- $classes := list .Values.priorityClassName .Values.agent.priorityClassName $ofStandIns | uniq }}
{{- $critical := list }}
{{- range $classes }}
{{- if hasPrefix "system-" . }}{{ $critical = append $critical . }}{{ end }}
{{- end }}
{{- if and $critical (ne .Release.Namespace "kube-system") }}
# Outside kube-system, GKE admits pods of these classes only where a quota names them.
apiVersion: v1
kind: ResourceQuota
metadata:
  {{- include "gpuslice.metadata" (list . "critical-pods") | nindent 2 }}
spec:
  hard: {pods: 1M}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: {{ toJson $critical }}}
{{- end }}
{{- if .Values.agent.enabled }}
---
# For nodes that need NVIDIA's runtime in a cluster with no RuntimeClass for it, as on Talos.
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: gpuslice-nvidia
handler: nvidia
{{- end }}
{{- if or (.Capabilities.APIVersions.Has "security.openshift.io/v1") (eq (toString .Values.agent.platform) "openshift") }}
{{- range $scc, $components := dict "privileged" (list "agent") "nonroot-v2" (list "scheduler" "webhook" "reconciler" "reporter" "page") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "gpuslice.metadata" (list $ (printf "scc-%s" $scc)) | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "system:openshift:scc:{{ $scc }}"}
subjects:
  {{- range $components }}
  - {kind: ServiceAccount, name: gpuslice-{{ . }}, namespace: {{ $.Release.Namespace | quote }}}
  {{- end }}
{{- end }}
{{- end }}
