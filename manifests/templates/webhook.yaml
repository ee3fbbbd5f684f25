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
            {{- range .Values.webhook.leaveSchedulers }}
            - {{ printf "--leave-scheduler=%s" . | quote }}
            {{- end }}
            {{- if .Values.webhook.convertNvidiaGpu }}
            - --convert-nvidia-gpu
            {{- end }}
            {{- if .Values.extender.autoscaler }}
            - --autoscaler
            {{- end }}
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
{{ include "gpuslice.account" $self }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpuslice-webhook
rules:
  - {apiGroups: [""], resources: [namespaces, nodes], verbs: [get]}
  - {apiGroups: [""], resources: [limitranges, resourcequotas], verbs: [list]}
  - {apiGroups: [scheduling.x-k8s.io, scheduling.sigs.k8s.io, nos.nebuly.com], resources: [elasticquotas, compositeelasticquotas], verbs: [list]}
  - {apiGroups: [scheduling.koordinator.sh], resources: [devices], verbs: [list, watch]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims, resourceclaimtemplates], verbs: [get]}
  - {apiGroups: [node.k8s.io], resources: [runtimeclasses], verbs: [list, watch]}
  {{- if not $certManager.enabled }}
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [gpuslice, zz-gpuslice]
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
