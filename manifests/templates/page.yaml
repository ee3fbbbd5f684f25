{{- /* helm upgrade --reuse-values brings the values of a release that had no page. */}}
{{- $page := .Values.page | default dict }}
{{- if $page.enabled }}
{{- $self := list . "page" }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "gpuslice.metadata" $self | nindent 2 }}
spec:
  # Who has signed in is known only to the process that they signed in to.
  replicas: 1
  {{- include "gpuslice.podSelector" $self | nindent 2 }}
  template:
    metadata:
      labels:
        {{- include "gpuslice.labels" "page" | nindent 8 }}
    spec:
      {{- include "gpuslice.controlPod" $self | nindent 6 }}
      containers:
        - name: page
          {{- include "gpuslice.image" . | nindent 10 }}
          args:
            - ui
            - --listen=:8470
            - --sign-in
            {{- with $page.clusterName }}
            - {{ printf "--cluster-name=%s" . | quote }}
            {{- end }}
            {{- if $page.tlsSecret }}
            - --tls-dir=/etc/gpuslice/tls
            {{- end }}
          resources: {{ $page.resources | default (dict "requests" (dict "cpu" "100m" "memory" "256Mi")) | toJson }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            {{- if $page.tlsSecret }}
            - {name: tls, mountPath: /etc/gpuslice/tls, readOnly: true}
            {{- end }}
          {{- include "gpuslice.probes" (list 8470 "HTTPS") | nindent 10 }}
          {{- include "gpuslice.confined" . | nindent 10 }}
      volumes:
        # The private key passes through a file, which must not reach a disk.
        - {name: tmp, emptyDir: {medium: Memory, sizeLimit: 1Mi}}
        {{- with $page.tlsSecret }}
        - {name: tls, secret: {secretName: {{ quote . }}}}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "gpuslice.metadata" $self | nindent 2 }}
spec:
  selector:
    {{- include "gpuslice.labels" "page" | nindent 4 }}
  ports:
    - {name: https, port: 443, targetPort: serve, appProtocol: https}
---
{{ include "gpuslice.account" $self }}
---
# It changes nothing, reads no Secret, and never acts as one of its users.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpuslice-page
rules:
  # To learn who is looking, and what they may see.
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
  - {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
  # What it shows them.
  - {apiGroups: [gpuslice.io], resources: [gpureports], verbs: [get, list]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [gpuslice-history], verbs: [get, list]}
  {{- include "gpuslice.explainRules" . | nindent 2 }}
---
# To ask the agents what is used.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "gpuslice.metadata" $self | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [pods/proxy], verbs: [get]}
  - {apiGroups: [""], resources: [serviceaccounts/token], resourceNames: [gpuslice-metrics], verbs: [create]}
---
{{ include "gpuslice.roleBinding" $self }}
{{- end }}
