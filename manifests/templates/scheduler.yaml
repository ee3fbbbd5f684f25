{{- $self := list . "scheduler" }}
{{- /* Neither a managed cluster's v1.34.1-gke.100 nor Argo CD's 1.34 names an image. */}}
{{- $cluster := semver (regexFind "[0-9]+(\\.[0-9]+){1,2}" .Capabilities.KubeVersion.Version) }}
{{- $version := printf "v%d.%d.%d" $cluster.Major $cluster.Minor $cluster.Patch }}
{{- $release := regexFind "^v?1\\.[0-9]+" (.Values.scheduler.image.tag | default "") | default $version }}
{{- $gates := .Files.Get "files/scheduler-gates.yaml" | fromYaml }}
{{- $config := tpl (.Files.Get "files/scheduler-config.yaml") . }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "gpuslice.metadata" $self | nindent 2 }}
spec:
  replicas: {{ .Values.scheduler.replicas }}
  {{- include "gpuslice.podSelector" $self | nindent 2 }}
  template:
    metadata:
      labels:
        {{- include "gpuslice.labels" "scheduler" | nindent 8 }}
      annotations:
        checksum/config: {{ sha256sum $config }}
    spec:
      {{- include "gpuslice.controlPod" $self | nindent 6 }}
      # As a sidecar, the extender is ready before the scheduler starts and outlives it.
      initContainers:
        - name: extender
          restartPolicy: Always
          {{- include "gpuslice.image" . | nindent 10 }}
          args:
            - extender
            - --listen=127.0.0.1:8888
            - --probe-listen=:8889
            - --{{ ternary "" "no-" (dig "auth" true .Values.monitoring) }}metrics-auth
            - --scheduler-lease={{ .Release.Namespace }}/gpuslice-scheduler
            {{- if semverCompare (printf "<=%s" $gates.filtersKnownUntil) (regexFind "1\\.[0-9]+" $release) }}
            - --dedicated-scheduler
            {{- end }}
            - --node-policy={{ .Values.extender.nodePolicy }}
            - --card-policy={{ .Values.extender.cardPolicy }}
            - --reserve-after={{ dig "reserveAfter" 900 .Values.extender | int }}
            - --move-after={{ dig "moveAfter" 300 .Values.extender | int }}
            - --moves-per-hour={{ dig "movesPerHour" 120 .Values.extender | int }}
            - --release-after={{ dig "releaseAfter" 120 .Values.extender | int }}
            - --rebalance-after={{ dig "rebalanceAfter" 120 .Values.extender | int }}
            - --spare-work-for={{ dig "spareWorkFor" 14400 .Values.extender | int }}
            {{- with dig "minRuntime" 0 .Values.extender | int }}
            - --min-runtime={{ . }}
            {{- end }}
            {{- $halfLife := dig "fairShareHalfLife" "1d" .Values.extender }}
            - --fair-share-half-life={{ kindIs "string" $halfLife | ternary $halfLife (int $halfLife) }}
            {{- if .Values.extender.autoscaler }}
            - --autoscaler
            {{- end }}
            - --log-level={{ .Values.logLevel }}
          resources: {{ toJson .Values.extender.resources }}
          {{- include "gpuslice.probes" (list 8889 "HTTP") | nindent 10 }}
          {{- include "gpuslice.confined" . | nindent 10 }}
      containers:
        - name: kube-scheduler
          image: {{ printf "%s:%s" .Values.scheduler.image.repository (.Values.scheduler.image.tag | default $version) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command:
            - kube-scheduler
            - --config=/etc/gpuslice/scheduler.yaml
            {{- range $gate, $enabled := .Values.scheduler.featureGates }}
            {{- $locked := get $gates.lockedOnFrom $gate }}
            {{- if not (or (has $gate $gates.keptOff) (and $locked (semverCompare (printf ">=%s" $locked) $release))) }}
            - --feature-gates={{ $gate }}={{ $enabled }}
            {{- end }}
            {{- end }}
          resources: {{ toJson .Values.scheduler.resources }}
          livenessProbe:
            httpGet: {path: /livez, port: 10259, scheme: HTTPS}
            initialDelaySeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: 10259, scheme: HTTPS}
            periodSeconds: 5
          volumeMounts:
            - {name: config, mountPath: /etc/gpuslice, readOnly: true}
          {{- include "gpuslice.confined" . | nindent 10 }}
      volumes:
        - {name: config, configMap: {name: gpuslice-scheduler}}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "gpuslice.metadata" $self | nindent 2 }}
data:
  scheduler.yaml: |
    {{- trim $config | nindent 4 }}
---
{{ include "gpuslice.lease" $self }}
---
{{ include "gpuslice.disruptionBudget" $self }}
---
{{ include "gpuslice.account" $self }}
---
# The extender's needs. kube-scheduler's are in the built-in roles below.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpuslice-scheduler
rules:
  - {apiGroups: [scheduling.koordinator.sh], resources: [devices], verbs: [list, watch]}
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch, patch]}
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch, patch]}
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
  - {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get, list, watch]}
  - {apiGroups: [storage.k8s.io], resources: [csinodes], verbs: [get]}
  - {apiGroups: [""], resources: [pods/binding, pods/eviction, events], verbs: [create]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list]}
  - {apiGroups: [""], resources: [namespaces], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [persistentvolumes], verbs: [get]}
  - {apiGroups: [""], resources: [limitranges, resourcequotas], verbs: [list]}
  - {apiGroups: [batch], resources: [jobs], verbs: [get, list, watch]}
  - {{ include "gpuslice.historyRule" . }}
  - {apiGroups: [storage.k8s.io], resources: [storageclasses], verbs: [get]}
  - {apiGroups: [scheduling.x-k8s.io, scheduling.sigs.k8s.io, scheduling.volcano.sh, scheduling.run.ai, scheduling.k8s.io], resources: [podgroups], verbs: [list, watch]}
  # To stop an idle Kubeflow Notebook.
  - {apiGroups: [apps], resources: [statefulsets], verbs: [get]}
  - {apiGroups: [kubeflow.org], resources: [notebooks], verbs: [patch]}
  # The owners of gangs, which tell their sizes.
  - {apiGroups: [apps], resources: [deployments, replicasets, statefulsets], verbs: [list, watch]}
  - {apiGroups: [jobset.x-k8s.io], resources: [jobsets], verbs: [list, watch]}
  - {apiGroups: [leaderworkerset.x-k8s.io], resources: [leaderworkersets], verbs: [list, watch]}
  - {apiGroups: [ray.io], resources: [rayclusters], verbs: [list, watch]}
  - {apiGroups: [kubeflow.org], resources: [mpijobs], verbs: [list, watch]}
  - {apiGroups: [batch.volcano.sh], resources: [jobs], verbs: [list, watch]}
  - {apiGroups: [scheduling.volcano.sh], resources: [podgroups, podgroups/status], verbs: [patch]}
  - {apiGroups: [scheduling.x-k8s.io, nos.nebuly.com], resources: [elasticquotas, compositeelasticquotas], verbs: [list, watch, patch]}
  - {apiGroups: [scheduling.x-k8s.io, nos.nebuly.com], resources: [elasticquotas/status, compositeelasticquotas/status], verbs: [patch]}
  # Koordinator's kind has no status subresource.
  - {apiGroups: [scheduling.sigs.k8s.io], resources: [elasticquotas], verbs: [list, watch, patch]}
  - {apiGroups: [scheduling.run.ai], resources: [queues], verbs: [list, watch]}
  # To learn at once when one of those kinds is installed.
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames:
      - podgroups.scheduling.x-k8s.io
      - podgroups.scheduling.sigs.k8s.io
      - podgroups.scheduling.volcano.sh
      - podgroups.scheduling.run.ai
      - podgroups.scheduling.k8s.io
      - elasticquotas.scheduling.x-k8s.io
      - elasticquotas.scheduling.sigs.k8s.io
      - queues.scheduling.run.ai
      - elasticquotas.nos.nebuly.com
      - compositeelasticquotas.nos.nebuly.com
    verbs: [list, watch]
{{- range $role := list "kube-scheduler" "volume-scheduler" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpuslice-as-{{ $role }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "system:{{ $role }}"}
{{ include "gpuslice.subject" $self }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: gpuslice-authentication-reader
  namespace: kube-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: extension-apiserver-authentication-reader}
{{ include "gpuslice.subject" $self }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "gpuslice.metadata" $self | nindent 2 }}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [gpuslice-scheduler], verbs: [get, update]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [gpuslice-past-use], verbs: [get, create, patch]}
  - {apiGroups: [""], resources: [pods], verbs: [{{ if .Values.extender.autoscaler }}create, {{ end }}delete]}
---
{{ include "gpuslice.roleBinding" $self }}
