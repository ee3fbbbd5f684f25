{{- $self := list . "webhook" }}
{{- $certManager := .Values.webhook.certManager }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "gpuslice.metadata" $self | nindent 2 }}
spec:
  replicas: {{ .Values.webhook.replicas }}
  {{- include "gpuslice.podSelector" $self | nindent 2 }}
  template:
    metadata:
      labels:
        {{- include "gpuslice.labels" "webhook" | nindent 8 }}
    spec:
      {{- include "gpuslice.controlPod" $self | nindent 6 }}
      containers:
        - name: webhook
          {{- include "gpuslice.image" . | nindent 10 }}
          args:
            - webhook
            - --listen=:9443
            - --token-resource={{ .Values.tokens.resource }}
            - --token-weight={{ .Values.tokens.weight }}
            - --log-level={{ .Values.logLevel }}
            {{- if $certManager.enabled }}
            - --tls-dir=/etc/gpuslice/tls
            {{- end }}
          resources: {{ toJson .Values.webhook.resources }}
          # Keep answering until the Service has stopped sending pods here.
          lifecycle: {preStop: {sleep: {seconds: 5}}}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            {{- if $certManager.enabled }}
            - {name: tls, mountPath: /etc/gpuslice/tls, readOnly: true}
            {{- end }}
          {{- include "gpuslice.probes" (list 9443 "HTTPS") | nindent 10 }}
          {{- include "gpuslice.confined" . | nindent 10 }}
      volumes:
        # The private key passes through a file, which must not reach a disk.
        - {name: tmp, emptyDir: {medium: Memory, sizeLimit: 1Mi}}
        {{- if $certManager.enabled }}
        - {name: tls, secret: {secretName: gpuslice-webhook-tls}}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "gpuslice.metadata" $self | nindent 2 }}
spec:
  selector:
    {{- include "gpuslice.labels" "webhook" | nindent 4 }}
  ports:
    - {name: https, port: 443, targetPort: 9443}
---
{{ include "gpuslice.disruptionBudget" $self }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: gpuslice
  annotations:
    # Or AKS edits each namespaceSelector, and the next upgrade conflicts with that.
    admissions.enforcer/disabled: "true"
  {{- if $certManager.enabled }}
    cert-manager.io/inject-ca-from: {{ .Release.Namespace }}/gpuslice-webhook
  {{- end }}
# The API server picks out GPU pods by itself, so no other pod depends on the webhook.
webhooks:
  {{- $slices := printf "name.matches('^(koordinator[.]sh|kubernetes[.]io)/gpu($|[-.])|^nvidia[.]com/(vgpu-|gpumem|gpucores)') || name == '%s'" .Values.tokens.resource }}
  {{- $choice := "object.metadata.?labels[?'gpuslice.io/convert-nvidia-gpu']" }}
  {{- $optsIn := printf "%s.orValue(object.spec.?schedulerName.orValue('') == 'gpuslice' ? 'true' : '') == 'true'" $choice }}
  {{- $conditions := dict
    "pods" (printf "%s || (name == 'nvidia.com/gpu' && %s)" $slices $optsIn)
    "partitions" "name.matches('^nvidia[.]com/(mig-|gpu[-.])')"
    "namespaces" (printf "name == 'nvidia.com/gpu' && !%s.hasValue()" $choice) }}
  {{- range $name, $condition := $conditions }}
  - name: {{ $name }}.gpuslice.io
    admissionReviewVersions: [v1]
    sideEffects: None
    {{- /* A partition's pod gets only a toleration and a RuntimeClass, and may need neither. */}}
    failurePolicy: {{ eq $name "partitions" | ternary "Ignore" "Fail" }}
    # Another webhook may add a GPU container after us.
    reinvocationPolicy: IfNeeded
    clientConfig:
      service: {namespace: {{ $.Release.Namespace | quote }}, name: gpuslice-webhook, path: /mutate}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
    {{- if eq $name "namespaces" }}
    namespaceSelector:
      matchLabels: {gpuslice.io/convert-nvidia-gpu: "true"}
    {{- end }}
    matchConditions:
      - name: asks-for-a-gpu
        expression: >-
          (object.spec.?containers.orValue([]) + object.spec.?initContainers.orValue([])).exists(c,
            [c.?resources.?limits.orValue({}), c.?resources.?requests.orValue({})].exists(amounts,
              amounts.exists(name, {{ $condition }})))
  {{- end }}
---
{{ include "gpuslice.account" $self }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpuslice-webhook
rules:
  - {apiGroups: [""], resources: [namespaces], verbs: [get]}
  - {apiGroups: [""], resources: [resourcequotas], verbs: [list]}
  - {apiGroups: [scheduling.koordinator.sh], resources: [devices], verbs: [list, watch]}
  - {apiGroups: [node.k8s.io], resources: [runtimeclasses], verbs: [list, watch]}
  {{- if not $certManager.enabled }}
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [gpuslice]
    verbs: [list, watch, patch]
  {{- end }}
{{- if $certManager.enabled }}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "gpuslice.metadata" $self | nindent 2 }}
spec:
  secretName: gpuslice-webhook-tls
  dnsNames: [gpuslice-webhook.{{ .Release.Namespace }}.svc]
  issuerRef: {{ toJson ($certManager.issuerRef | default (dict "name" "gpuslice-webhook")) }}
{{- if not $certManager.issuerRef }}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  {{- include "gpuslice.metadata" $self | nindent 2 }}
spec:
  selfSigned: {}
{{- end }}
{{- end }}
