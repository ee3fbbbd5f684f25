{{- $self := list . "mps" }}
{{- $state := printf "%s/gpuslice" .Values.agent.kubeletDir }}
{{- /* In the host's own tmpfs, so that there is nothing to mount or to leave mounted. */}}
{{- $shm := "/dev/shm/gpuslice-mps" }}
{{- if and .Values.agent.enabled (or .Values.mps.enabled (eq .Values.agent.isolation "mps")) }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "gpuslice.metadata" $self | nindent 2 }}
spec:
  {{- include "gpuslice.podSelector" $self | nindent 2 }}
  # Replacing this pod ends the node's MPS clients, so an upgrade leaves that to you.
  updateStrategy: {type: OnDelete}
  template:
    metadata:
      labels:
        {{- include "gpuslice.labels" "mps" | nindent 8 }}
    spec:
      {{- include "gpuslice.nodePod" $self | nindent 6 }}
      automountServiceAccountToken: false
      containers:
        - name: mps
          {{- include "gpuslice.image" . | nindent 10 }}
          args:
            - mps-daemon
            - {{ printf "--state-dir=%s" $state | quote }}
            - --host-root=/host
            - --shm-dir={{ $shm }}
            - --log-level={{ .Values.logLevel }}
          env:
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: "compute,utility"}
          resources: {{ toJson .Values.mps.resources }}
          # To set a card's compute mode.
          securityContext: {privileged: true}
          volumeMounts:
            - {name: state, mountPath: {{ quote $state }}}
            - {name: shm, mountPath: /dev/shm}
            {{- include "gpuslice.hostMount" . | nindent 12 }}
      volumes:
        - {name: state, hostPath: {path: {{ quote $state }}, type: DirectoryOrCreate}}
        - {name: shm, hostPath: {path: {{ $shm }}, type: DirectoryOrCreate}}
        - {name: host, hostPath: {path: /}}
{{- end }}
