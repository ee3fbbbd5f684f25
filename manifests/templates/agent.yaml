{{- $self := list . "agent" }}
{{- $agent := .Values.agent }}
{{- $tokens := .Values.tokens }}
{{- $usualLibraries := dict "hami-core" "/usr/local/vgpu/libvgpu.so" "vgpu-manager" "/etc/vgpu-manager/driver/libvgpu-control.so" }}
{{- $library := $agent.isolationLibrary | default (get $usualLibraries $agent.isolation) }}
{{- $configMap := splitList "/" $agent.configMap }}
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
            - --config-map={{ $agent.configMap }}
            - --isolation={{ $agent.isolation }}
            {{- with $library }}
            - {{ printf "--isolation-library=%s" . | quote }}
            {{- end }}
            {{- if $agent.evictOverGrant }}
            - --evict-over-grant
            {{- end }}
            {{- with $agent.nvidiaPluginLabel }}
            - {{ printf "--nvidia-plugin-label=%s" . | quote }}
            {{- end }}
            {{- if $tokens.perNode }}
            - --tokens={{ int $tokens.perNode }}
            - --token-resource={{ $tokens.resource }}
            - --token-weight={{ $tokens.weight }}
            - --cgroup-root=/host/cgroup
            {{- end }}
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
            {{- if $agent.mig }}
            - {name: NVIDIA_MIG_CONFIG_DEVICES, value: all}
            {{- end }}
            {{- end }}
          resources: {{ toJson $agent.resources }}
          volumeMounts:
            # At the host's own paths, which the agent passes on to the kubelet.
            - {name: device-plugins, mountPath: {{ printf "%s/device-plugins" $agent.kubeletDir | quote }}}
            - {name: pod-resources, mountPath: {{ printf "%s/pod-resources" $agent.kubeletDir | quote }}}
            - {name: state, mountPath: {{ printf "%s/gpuslice" $agent.kubeletDir | quote }}}
            {{- with $library }}
            - {name: library, mountPath: {{ quote . }}, readOnly: true}
            {{- end }}
            {{- if $tokens.perNode }}
            - {name: cgroups, mountPath: /host/cgroup}
            {{- end }}
            {{- if not $agent.simulate }}
            # How a container asks for every card where the variable is not trusted.
            - {name: "null", mountPath: /var/run/nvidia-container-devices/all, readOnly: true}
            {{- end }}
          {{- include "gpuslice.probes" (list 8891 "HTTP") | nindent 10 }}
          {{- if or $agent.mig $tokens.perNode }}
          securityContext: {privileged: true}
          {{- else if ne $agent.isolation "none" }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            # To remove what containers of any user leave in their directories.
            capabilities: {drop: [ALL], add: [DAC_OVERRIDE, FOWNER]}
          {{- else }}
          {{- include "gpuslice.confined" . | nindent 10 }}
          {{- end }}
      volumes:
        - {name: device-plugins, hostPath: {path: {{ printf "%s/device-plugins" $agent.kubeletDir | quote }}}}
        - {name: pod-resources, hostPath: {path: {{ printf "%s/pod-resources" $agent.kubeletDir | quote }}}}
        - {name: state, hostPath: {path: {{ printf "%s/gpuslice" $agent.kubeletDir | quote }}, type: DirectoryOrCreate}}
        - {name: "null", hostPath: {path: /dev/null}}
        {{- with $library }}
        - {name: library, hostPath: {path: {{ quote . }}, type: File}}
        {{- end }}
        {{- if $tokens.perNode }}
        - {name: cgroups, hostPath: {path: /sys/fs/cgroup}}
        {{- end }}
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
  - {apiGroups: [""], resources: [pods], verbs: [list, watch, patch{{ if $agent.nvidiaPluginLabel }}, delete{{ end }}]}
  - {apiGroups: [""], resources: [events{{ if $agent.evictOverGrant }}, pods/eviction{{ end }}], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gpuslice-agent
  namespace: {{ first $configMap | quote }}
rules:
  - {apiGroups: [""], resources: [configmaps], resourceNames: [{{ last $configMap | quote }}], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: gpuslice-agent
  namespace: {{ first $configMap | quote }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: gpuslice-agent}
{{ include "gpuslice.subject" $self }}
{{- end }}
