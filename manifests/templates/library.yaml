{{- $self := list . "library" }}
{{- $agent := .Values.agent }}
{{- $source := include "gpuslice.library" "hami-core" | fromJson }}
{{- if and $agent.enabled (eq $agent.isolation "auto") (not (or $agent.simulate $agent.isolationLibrary)) }}
# Puts HAMi-core on each GPU node. As an init container, an image that cannot be pulled would keep
# the agent from starting.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "gpuslice.metadata" $self | nindent 2 }}
spec:
  {{- include "gpuslice.podSelector" $self | nindent 2 }}
  # The file stays on the node, so nothing needs these pods to be up.
  updateStrategy:
    rollingUpdate: {maxUnavailable: 100%}
  template:
    metadata:
      labels:
        {{- include "gpuslice.labels" "library" | nindent 8 }}
    spec:
      {{- include "gpuslice.onGpuNodes" $self | nindent 6 }}
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 1
      securityContext:
        runAsUser: 0
        seccompProfile: {type: RuntimeDefault}
        # With a level of its own, a new pod could not replace the last one's file.
        seLinuxOptions: {level: s0}
      containers:
        - name: library
          image: {{ $agent.isolationImage | default $source.image | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          # The file's name ends in the image's version.
          command:
            - sh
            - -c
            - set -- {{ $source.file }}*; cd /delivered && cp "$1" new && mv new libvgpu.so && exec sleep 2147483647
          env:
            - {name: NVIDIA_VISIBLE_DEVICES, value: void}
          resources: {requests: {cpu: 1m, memory: 8Mi}}
          volumeMounts:
            - {name: delivered, mountPath: /delivered}
          {{- include "gpuslice.confined" . | nindent 10 }}
      volumes:
        - {name: delivered, hostPath: {path: {{ printf "%s/gpuslice/delivered" $agent.kubeletDir | quote }}, type: DirectoryOrCreate}}
{{- end }}
