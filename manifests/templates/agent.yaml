{{- $self := list . "agent" }}
{{- $agent := .Values.agent }}
{{- $tokens := .Values.tokens }}
{{- $real := not $agent.simulate }}
{{- $source := include "gpuslice.library" $agent.isolation | fromJson }}
{{- $onNodes := $agent.isolationLibrary }}
{{- /* A release that already takes the library from its usual place on the nodes goes on doing so. */}}
{{- if and $source (not (or $onNodes $agent.isolationImage)) }}
{{- $live := lookup "apps/v1" "DaemonSet" .Release.Namespace "gpuslice-agent" }}
{{- range dig "spec" "template" "spec" "volumes" list $live }}
{{- if eq (dig "hostPath" "path" "" .) $source.usual }}{{ $onNodes = $source.usual }}{{ end }}
{{- end }}
{{- end }}
{{- $copied := and (not $onNodes) (not (empty $source)) }}
{{- $library := ternary "/library/library.so" $onNodes $copied }}
{{- /* Under auto the agent must start without it, so it reads a file that may not be there. */}}
{{- $mounted := $library }}
{{- if eq $agent.isolation "auto" }}
{{- $mounted = "" }}
{{- $library = ternary (printf "/host%s" $onNodes) (printf "%s/gpuslice/delivered/libvgpu.so" $agent.kubeletDir) (not (empty $onNodes)) }}
{{- end }}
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
      {{- if $copied }}
      initContainers:
        - name: library
          image: {{ $agent.isolationImage | default $source.image | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          # The file's name ends in the image's version.
          command: [sh, -c, 'set -- {{ $source.file }}*; cp "$1" {{ $library }}']
          resources: {{ toJson $agent.resources }}
          volumeMounts:
            - {name: library, mountPath: /library}
          {{- include "gpuslice.confined" . | nindent 10 }}
      {{- end }}
      containers:
        - name: agent
          {{- include "gpuslice.image" . | nindent 10 }}
          args:
            - agent
            - --listen=:8891
            - --{{ ternary "" "no-" (dig "auth" true .Values.monitoring) }}metrics-auth
            {{- if hasKey .Values.monitoring "podLabels" }}
            - {{ join "," .Values.monitoring.podLabels | printf "--pod-labels=%s" | quote }}
            {{- end }}
            - {{ printf "--kubelet-dir=%s" $agent.kubeletDir | quote }}
            - --device-list-strategy={{ $agent.deviceListStrategy }}
            {{- if $real }}
            - --host-root=/host
            - --platform={{ $agent.platform | default "auto" }}
            {{- end }}
            {{- with $agent.unifiedMemory }}
            - {{ printf "--unified-memory=%s" . | quote }}
            {{- end }}
            - --config-map={{ $agent.configMap }}
            {{- with $agent.defaultConfig }}
            - {{ printf "--default-config=%s" . | quote }}
            {{- end }}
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
            {{- if $real }}
            # For a driver in a place that only NVIDIA's runtime knows.
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: "compute,utility"}
            {{- if $agent.mig }}
            - {name: NVIDIA_MIG_CONFIG_DEVICES, value: all}
            {{- end }}
            {{- end }}
          resources: {{ toJson $agent.resources }}
          volumeMounts:
            - {name: device-plugins, mountPath: {{ printf "%s/device-plugins" $agent.kubeletDir | quote }}}
            - {name: pod-resources, mountPath: {{ printf "%s/pod-resources" $agent.kubeletDir | quote }}}
            # At the host's own path, which the agent passes on to the kubelet.
            - {name: state, mountPath: {{ printf "%s/gpuslice" $agent.kubeletDir | quote }}}
            {{- with $mounted }}
            - {name: library, mountPath: {{ ternary (dir .) . $copied | quote }}, readOnly: true}
            {{- end }}
            {{- if or $real $tokens.perNode }}
            # Where the driver expects them.
            - {name: cgroups, mountPath: /sys/fs/cgroup}
            {{- end }}
            {{- if $real }}
            {{- include "gpuslice.hostMount" . | nindent 12 }}
            - {name: cdi, mountPath: /host/run/cdi}
            # How a container asks for every card where the variable is not trusted.
            - {name: "null", mountPath: /var/run/nvidia-container-devices/all, readOnly: true}
            {{- end }}
          {{- include "gpuslice.probes" (list 8891 "HTTP") | nindent 10 }}
          {{- if or $real $agent.mig $tokens.perNode }}
          # No runtime can be counted on to give this pod the cards, so it opens them itself.
          securityContext: {privileged: true}
          {{- else if not (has $agent.isolation (list "auto" "none")) }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            # To remove what containers of any user leave in their directories.
            capabilities: {drop: [ALL], add: [DAC_OVERRIDE, FOWNER]}
          {{- else }}
          {{- include "gpuslice.confined" . | nindent 10 }}
          {{- end }}
      volumes:
        # The kubelet's --root-dir does not move this one.
        - {name: device-plugins, hostPath: {path: /var/lib/kubelet/device-plugins}}
        - {name: pod-resources, hostPath: {path: {{ printf "%s/pod-resources" $agent.kubeletDir | quote }}}}
        - {name: state, hostPath: {path: {{ printf "%s/gpuslice" $agent.kubeletDir | quote }}, type: DirectoryOrCreate}}
        {{- if $real }}
        - {name: host, hostPath: {path: /}}
        - {name: cdi, hostPath: {path: /run/cdi, type: DirectoryOrCreate}}
        - {name: "null", hostPath: {path: /dev/null}}
        {{- end }}
        {{- if $copied }}
        - {name: library, emptyDir: {}}
        {{- else if $mounted }}
        - {name: library, hostPath: {path: {{ quote $library }}, type: File}}
        {{- end }}
        {{- if or $real $tokens.perNode }}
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
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, watch]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [list]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch, patch{{ if $agent.nvidiaPluginLabel }}, delete{{ end }}]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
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
