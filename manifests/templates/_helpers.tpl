{{- /* A cluster has one gpuslice, so objects have fixed names. Takes a component's name. */}}
{{- define "gpuslice.labels" -}}
app.kubernetes.io/name: gpuslice
app.kubernetes.io/component: {{ . }}
{{- end }}

{{- /* This and the next ones take (list $ "component"). */}}
{{- define "gpuslice.metadata" -}}
name: gpuslice-{{ last . }}
namespace: {{ (first .).Release.Namespace }}
labels:
  {{- include "gpuslice.labels" (last .) | nindent 2 }}
{{- end }}

{{- define "gpuslice.subject" -}}
subjects:
  - {kind: ServiceAccount, name: gpuslice-{{ last . }}, namespace: {{ (first .).Release.Namespace | quote }}}
{{- end }}

{{- /* A component's ServiceAccount, bound to the ClusterRole of the same name. */}}
{{- define "gpuslice.account" -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "gpuslice.metadata" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpuslice-{{ last . }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpuslice-{{ last . }}}
{{ include "gpuslice.subject" . }}
{{- end }}

{{- define "gpuslice.roleBinding" -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "gpuslice.metadata" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: gpuslice-{{ last . }}}
{{ include "gpuslice.subject" . }}
{{- end }}

{{- /* Made here so that helm uninstall removes it. Argo CD skips it, and its holder then makes it. */}}
{{- define "gpuslice.lease" -}}
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata:
  {{- include "gpuslice.metadata" . | nindent 2 }}
{{- end }}

{{- define "gpuslice.disruptionBudget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "gpuslice.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "gpuslice.labels" (last .) | nindent 6 }}
{{- end }}

{{- define "gpuslice.podSelector" -}}
selector:
  matchLabels:
    {{- include "gpuslice.labels" (last .) | nindent 4 }}
{{- end }}

{{- /* The pod spec of everything that runs without root. */}}
{{- define "gpuslice.controlPod" -}}
{{- $values := (first .).Values -}}
serviceAccountName: gpuslice-{{ last . }}
{{- /* The cleanup job runs once the quota that admits a critical pod on GKE has gone. */}}
{{- /* The page is not worth anybody's eviction. */}}
priorityClassName: {{ ternary "" $values.priorityClassName (has (last .) (list "cleanup" "page")) | quote }}
imagePullSecrets: {{ toJson $values.imagePullSecrets }}
nodeSelector: {{ toJson $values.nodeSelector }}
tolerations: {{ toJson $values.tolerations }}
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  seccompProfile: {type: RuntimeDefault}
topologySpreadConstraints:
  - topologyKey: kubernetes.io/hostname
    maxSkew: 1
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels:
        {{- include "gpuslice.labels" (last .) | nindent 8 }}
{{- end }}

{{- define "gpuslice.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{- define "gpuslice.confined" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{- /* Takes (list port scheme). */}}
{{- define "gpuslice.probes" -}}
ports:
  - {name: serve, containerPort: {{ first . }}}
startupProbe:
  httpGet: {path: /healthz, port: serve, scheme: {{ last . }}}
  periodSeconds: 2
  failureThreshold: 60
livenessProbe:
  httpGet: {path: /healthz, port: serve, scheme: {{ last . }}}
  timeoutSeconds: 5
  failureThreshold: 6
readinessProbe:
  httpGet: {path: /readyz, port: serve, scheme: {{ last . }}}
  periodSeconds: 5
  timeoutSeconds: 3
{{- end }}

{{- /* The pod spec of what runs on every GPU node. Takes (list $ "component"). */}}
{{- define "gpuslice.onGpuNodes" -}}
{{- $values := (first .).Values -}}
serviceAccountName: gpuslice-agent
priorityClassName: {{ $values.agent.priorityClassName | quote }}
imagePullSecrets: {{ toJson $values.imagePullSecrets }}
nodeSelector: {{ toJson $values.agent.nodeSelector }}
{{- $starting := dict "key" "startup-taint.cluster-autoscaler.kubernetes.io/gpuslice" "operator" "Exists" }}
tolerations: {{ append ($values.agent.tolerations | default list) $starting | toJson }}
{{- end }}

{{- /* The same, for a pod that talks to the driver. */}}
{{- define "gpuslice.nodePod" -}}
{{- $values := (first .).Values -}}
{{ include "gpuslice.onGpuNodes" . }}
# These pods hold the driver open. The GPU Operator changes these labels to have it let go.
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
        {{- range $client := list (dict "operator" "DoesNotExist") (dict "operator" "In" "values" (list "true")) }}
        - matchExpressions:
            - {{ set $client "key" "nvidia.com/gpu.deploy.client" | toJson }}
            - {key: nvidia.com/gpu.deploy.operator-validator, operator: NotIn, values: [paused-for-driver-upgrade]}
        {{- end }}
{{- with $values.agent.runtimeClassName }}
runtimeClassName: {{ quote . }}
{{- end }}
# NVML and MPS know processes by the host's IDs.
hostPID: true
# The kubelet's sockets belong to root.
securityContext: {runAsUser: 0, seccompProfile: {type: RuntimeDefault}}
{{- end }}

{{- /* Takes a provider. Its library's image and file, as that project's own chart has them. */}}
{{- define "gpuslice.library" -}}
{{- $known := dict
  "hami-core" (dict "image" "docker.io/projecthami/hami:v2.10.0" "file" "/k8s-vgpu/lib/nvidia/libvgpu.so" "usual" "/usr/local/vgpu/libvgpu.so")
  "vgpu-manager" (dict "image" "docker.io/coldzerofear/vgpu-manager:v1.0.0" "file" "/installed/libvgpu-control.so" "usual" "/etc/vgpu-manager/driver/libvgpu-control.so") }}
{{- get $known . | default dict | toJson }}
{{- end }}

{{- /* The driver, the toolkit and the runtime's socket, wherever the platform has them. */}}
{{- define "gpuslice.hostMount" -}}
- {name: host, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}
{{- end }}

{{- /* RBAC can name what a server-side apply creates, though not what a POST does. */}}
{{- define "gpuslice.historyRule" -}}
{apiGroups: [""], resources: [configmaps], resourceNames: [gpuslice-history], verbs: [get, create, patch]}
{{- end }}

{{- /* What it takes to report on the cards and the teams, and to explain why a pod waits. */}}
{{- define "gpuslice.explainRules" -}}
- {apiGroups: [scheduling.koordinator.sh], resources: [devices], verbs: [list, watch]}
- {apiGroups: [""], resources: [nodes, pods, namespaces], verbs: [get, list, watch]}
- {apiGroups: [""], resources: [persistentvolumeclaims, persistentvolumes], verbs: [get, list]}
- {apiGroups: [""], resources: [events, limitranges, resourcequotas], verbs: [list]}
- {apiGroups: [""], resources: [configmaps], resourceNames: [gpuslice-past-use], verbs: [list, watch]}
- {apiGroups: [""], resources: [configmaps], resourceNames: [kueue-manager-config], verbs: [get]}
- {apiGroups: [admissionregistration.k8s.io], resources: [mutatingwebhookconfigurations], resourceNames: [gpuslice], verbs: [get]}
- {apiGroups: [apiextensions.k8s.io], resources: [customresourcedefinitions], verbs: [list, watch]}
- {apiGroups: [apps], resources: [deployments, replicasets, statefulsets, daemonsets], verbs: [get, list]}
- {apiGroups: [batch, batch.volcano.sh], resources: [jobs], verbs: [get, list]}
- {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list]}
- {apiGroups: [storage.k8s.io], resources: [csinodes, storageclasses], verbs: [get]}
- {apiGroups: [scheduling.k8s.io], resources: [priorityclasses], verbs: [get, list]}
- {apiGroups: [resource.k8s.io], resources: [resourceslices, deviceclasses, resourceclaims, resourceclaimtemplates], verbs: [get, list]}
- {apiGroups: [scheduling.x-k8s.io, scheduling.sigs.k8s.io, scheduling.volcano.sh, scheduling.run.ai, scheduling.k8s.io], resources: [podgroups], verbs: [get, list]}
- {apiGroups: [scheduling.x-k8s.io, scheduling.sigs.k8s.io, nos.nebuly.com], resources: [elasticquotas, compositeelasticquotas], verbs: [list, watch]}
- {apiGroups: [scheduling.run.ai], resources: [queues], verbs: [get, list, watch]}
- {apiGroups: [kueue.x-k8s.io], resources: [localqueues, clusterqueues], verbs: [get]}
- {apiGroups: [jobset.x-k8s.io], resources: [jobsets], verbs: [list]}
- {apiGroups: [leaderworkerset.x-k8s.io], resources: [leaderworkersets], verbs: [list]}
- {apiGroups: [ray.io], resources: [rayclusters], verbs: [list]}
- {apiGroups: [kubeflow.org], resources: [mpijobs], verbs: [list]}
{{- end }}

{{- /* Takes the policy's name. */}}
{{- define "gpuslice.policyBinding" -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ . }}
spec:
  policyName: {{ . }}
  validationActions: [Deny]
{{- end }}
