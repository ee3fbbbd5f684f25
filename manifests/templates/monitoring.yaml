{{- $monitoring := .Values.monitoring }}
{{- $labels := merge (dict "app.kubernetes.io/name" "gpuslice") $monitoring.labels }}
{{- if $monitoring.serviceMonitor }}
{{- range $component, $port := dict "scheduler" 8889 "reconciler" 8890 "agent" 8891 }}
apiVersion: v1
kind: Service
metadata:
  {{- include "gpuslice.metadata" (list $ $component) | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "gpuslice.labels" $component | nindent 4 }}
  ports:
    - {name: metrics, port: {{ $port }}}
---
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: gpuslice
  namespace: {{ .Release.Namespace }}
  labels: {{ toJson $labels }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: gpuslice}
  endpoints:
    # An agent's namespace, pod and container labels name the workload, not the agent.
    - port: metrics
      honorLabels: true
      {{- if dig "auth" true $monitoring }}
      authorization:
        credentials: {name: gpuslice-metrics, key: token}
      {{- end }}
    # Each webhook replica has a self-signed certificate of its own.
    - {port: https, scheme: https, tlsConfig: {insecureSkipVerify: true}}
{{- end }}
{{- if $monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: gpuslice
  namespace: {{ .Release.Namespace }}
  labels: {{ toJson $labels }}
spec:
  {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: gpuslice-dashboard
  namespace: {{ .Release.Namespace }}
  labels: {{ toJson (merge (dict "grafana_dashboard" "1") $labels) }}
data:
  gpuslice.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
