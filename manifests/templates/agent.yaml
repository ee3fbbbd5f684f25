{{- $self := list . "agent" }}
{{- $agent := .Values.agent }}
{{- if $agent.enabled }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "gpuslice.metadata" $self | nindent 2 }}
spec:
  {{- include "gpuslice.podSelector" $self | nindent 2 }}
  updateStrategy:
    rollingUpdate: {maxUnavailable: 10%}
  template:
    metadata:
      labels:
        {{- include "gpuslice.labels" "agent" | nindent 8 }}
    spec:
      {{- include "gpuslice.nodePod" $self | nindent 6 }}
      serviceAccountName: gpuslice-agent
      containers:
        - name: agent
          {{- include "gpuslice.image" . | nindent 10 }}
          args:
            - agent
            - --listen=:8891
            - {{ printf "--kubelet-dir=%s" $agent.kubeletDir | quote }}
            - --device-list-strategy={{ $agent.deviceListStrategy }}
            - --log-level={{ .Values.logLevel }}
            {{- with $agent.simulate }}
            - {{ printf "--simulate=%s" . | quote }}
            {{- end }}
            {{- range $agent.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            {{- if not $agent.simulate }}
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: "compute,utility"}
            {{- end }}
          resources: {{ toJson $agent.resources }}
          volumeMounts:
            # At the host's own paths, which the agent passes on to the kubelet.
            - {name: device-plugins, mountPath: {{ printf "%s/device-plugins" $agent.kubeletDir | quote }}}
            - {name: pod-resources, mountPath: {{ printf "%s/pod-resources" $agent.kubeletDir | quote }}}
            - {name: state, mountPath: {{ printf "%s/gpuslice" $agent.kubeletDir | quote }}}
            {{- if not $agent.simulate }}
            # How a container asks for every card where the variable is not trusted.
            - {name: "null", mountPath: /var/run/nvidia-container-devices/all, readOnly: true}
            {{- end }}
          {{- include "gpuslice.probes" (list 8891 "HTTP") | nindent 10 }}
          {{- include "gpuslice.confined" . | nindent 10 }}
      volumes:
        - {name: device-plugins, hostPath: {path: {{ printf "%s/device-plugins" $agent.kubeletDir | quote }}}}
        - {name: pod-resources, hostPath: {path: {{ printf "%s/pod-resources" $agent.kubeletDir | quote }}}}
        - {name: state, hostPath: {path: {{ printf "%s/gpuslice" $agent.kubeletDir | quote }}, type: DirectoryOrCreate}}
        - {name: "null", hostPath: {path: /dev/null}}
---
{{ include "gpuslice.account" $self }}
---
# RBAC cannot tell one node's agent from another's; the admission policies do.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpuslice-agent
rules:
  - {apiGroups: [scheduling.koordinator.sh], resources: [devices], verbs: [get, list, watch, create, patch]}
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch, patch]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
{{- end }}
