{{- /* The API server picks out GPU pods by itself, so no other pod is refused when the webhook is down. */}}

{{- /* Whether a container of a pod spec has a resource `name` in `amounts` of some kind. */}}
{{- define "gpuslice.asksFor" -}}
({{ first . }}.?containers.orValue([]) + {{ first . }}.?initContainers.orValue([])).exists(c, [c.?resources.?limits.orValue({}), c.?resources.?requests.orValue({})].exists(amounts, amounts.exists(name, {{ last . }})))
{{- end }}

{{- $webhook := .Values.webhook }}
{{- $leave := $webhook.leaveSchedulers | default list }}
{{- $scheduler := "object.spec.?schedulerName.orValue('')" }}
{{- $standIn := printf "%s == 'gpuslice-stand-in' && request.namespace == '%s' && !has(object.spec.nodeName)" $scheduler .Release.Namespace }}
{{- $ours := printf "!(%s in %s || %s)" $scheduler (toJson $leave) $standIn }}
{{- $forKai := "%s.?schedulerName.orValue('') in ['kai-scheduler', 'runai-scheduler']" }}
{{- $byAnnotation := "['gpu-fraction', 'gpu-memory'].exists(key, key in %s.?annotations.orValue({}))" }}
{{- $choice := "object.metadata.?labels[?'gpuslice.io/convert-nvidia-gpu']" }}

{{- /* Kinds of resource. A LimitRange may put an amount of 0 into every container. */}}
{{- $slice := "name.matches('^(koordinator[.]sh|kubernetes[.]io)/gpu($|[-.])|^nvidia[.]com/(vgpu-|gpumem|gpucores|priority$)|^aliyun[.]com/gpu-(mem|core[.]percentage)$')" }}
{{- $nonZero := "string(amounts[name]) != '0'" }}
{{- $nvidia := printf "name == 'nvidia.com/gpu' && %s" $nonZero }}
{{- $optsIn := printf "%s.orValue(%s == 'gpuslice' || %s ? 'true' : '') == 'true'" $choice $scheduler (printf $forKai "object.spec") }}
{{- $sliceOrOptedIn := printf "(%s || name == '%s') && %s || %s && %s" $slice .Values.tokens.resource $nonZero $nvidia $optsIn }}
{{- $gpuLike := "name.matches('(?i)gpu|cuda|nvidia|koordinator|hami')" }}

{{- $pods := list (dict "apiGroups" (list "") "apiVersions" (list "v1") "resources" (list "pods") "operations" (list "CREATE")) }}
{{- $podUpdates := list (merge (dict "operations" (list "UPDATE")) (first $pods)) }}
{{- $workloads := list }}
{{- range $group, $resources := dict
  "apps" (list "deployments" "statefulsets" "daemonsets")
  "batch" (list "jobs" "cronjobs")
  "batch.volcano.sh" (list "jobs")
  "jobset.x-k8s.io" (list "jobsets")
  "kubeflow.org" (list "pytorchjobs" "mpijobs" "tfjobs" "xgboostjobs" "paddlejobs" "jaxjobs")
  "leaderworkerset.x-k8s.io" (list "leaderworkersets")
  "trainer.kubeflow.org" (list "trainjobs")
  "ray.io" (list "rayclusters" "rayjobs" "rayservices") }}
{{- $workloads = append $workloads (dict "apiGroups" (list $group) "apiVersions" (list "*") "resources" $resources "operations" (list "CREATE" "UPDATE")) }}
{{- end }}

{{- $namespaces := dict "matchLabels" (dict "gpuslice.io/convert-nvidia-gpu" "true") }}
{{- if $webhook.convertNvidiaGpu }}
{{- $namespaces = dict "matchExpressions" (list (dict "key" "gpuslice.io/convert-nvidia-gpu" "operator" "NotIn" "values" (list "false"))) }}
{{- end }}
{{- $asksForSlice := printf "(%s || %s)" (include "gpuslice.asksFor" (list "object.spec" $sliceOrOptedIn)) (printf $byAnnotation "object.metadata") }}
{{- $asksForNvidia := printf "!%s.hasValue() && %s" $choice (include "gpuslice.asksFor" (list "object.spec" $nvidia)) }}
{{- $podTemplate := "object.spec.?jobTemplate.?spec.orValue(object.spec).?template" }}
{{- $template := printf "%s.?spec.orValue({})" $podTemplate }}
{{- $kaiTemplate := printf "%s || %s" (printf $forKai $template) (printf $byAnnotation (printf "%s.?metadata" $podTemplate)) }}
{{- $picksCards := printf "(%s.?containers.orValue([]) + %s.?initContainers.orValue([])).exists(c, c.?env.orValue([]).exists(e, e.?name.orValue('') == 'NVIDIA_VISIBLE_DEVICES'))" $template $template }}
{{- $misplaced := "[object.metadata.?annotations.orValue({}), object.metadata.?labels.orValue({})].exists(keys, keys.exists(name, name.matches('^(koordinator[.]sh|nvidia[.]com|gpuslice[.]io)/v?gpu($|mem|cores|-(core|mem|number))|^gpu[-_](fraction|mem)')))" }}

{{- $annotations := "object.metadata.?annotations.orValue({})" }}
{{- $ourGang := printf "'gpuslice.io/gang-size' in %s" $annotations }}
{{- $gangLabels := list "scheduling.x-k8s.io/pod-group" "pod-group.scheduling.sigs.k8s.io" "pod-group.scheduling.sigs.k8s.io/name" "kueue.x-k8s.io/pod-group-name" }}
{{- $gangAnnotations := list "gang.scheduling.koordinator.sh/name" "scheduling.k8s.io/group-name" "scheduling.volcano.sh/group-name" "gpuslice.io/gang-name" "pod-group-name" }}
{{- $anyGang := printf "(%s.exists(key, key in object.metadata.?labels.orValue({})) || %s.exists(key, key in %s) || has(dyn(object.spec).schedulingGroup))" (toJson $gangLabels) (toJson $gangAnnotations) $annotations }}
{{- $noSlice := printf "!(%s)" $asksForSlice }}

{{- /* Only those that are `required` can stop a pod when the webhook is down. */}}
{{- $first := list
  (dict "name" "pods" "required" true "rules" $pods "when" (list $ours $asksForSlice))
  (dict "name" "namespaces" "required" true "rules" $pods "when" (list $ours $asksForNvidia) "namespaces" $namespaces)
  (dict "name" "gangs" "required" true "rules" $pods "when" (list $ours $noSlice (printf "%s || %s == 'gpuslice' && %s" $ourGang $scheduler $anyGang)))
  (dict "name" "gang-namespaces" "required" true "rules" $pods "when" (list $ours $noSlice $anyGang) "namespaces" (dict "matchLabels" (dict "gpuslice.io/gangs" "true"))) }}
{{- /* These operators read a slice's amounts as cards, so a new object must not miss us. */}}
{{- $isSlice := printf "amounts.exists(name, %s && %s)" $slice $nonZero }}
{{- $perNode := "object.?spec.?trainer.?resourcesPerNode" }}
{{- $rayGroups := "[object.spec.?headGroupSpec.orValue({})] + object.spec.?workerGroupSpecs.orValue([])" }}
{{- $groupIsOurs := printf "!(g.?template.?spec.?schedulerName.orValue('') in %s)" (toJson $leave) }}
{{- range $kind := list
  (list "trainer.kubeflow.org" "trainjobs" (printf "[%s.?limits.orValue({}), %s.?requests.orValue({})].exists(amounts, %s)" $perNode $perNode $isSlice))
  (list "ray.io" "rayclusters" (printf "object.?spec.?enableInTreeAutoscaling.orValue(false) && (%s).exists(g, %s && %s)" $rayGroups $groupIsOurs (include "gpuslice.asksFor" (list "g.?template.?spec" (printf "%s && %s" $slice $nonZero))))) }}
{{- $rules := list (dict "apiGroups" (list (first $kind)) "apiVersions" (list "*") "resources" (list (index $kind 1)) "operations" (list "CREATE")) }}
{{- $first = append $first (dict "name" (index $kind 1) "required" true "rules" $rules "when" (list (last $kind))) }}
{{- end }}
{{- /* Where quotas can exist, a pod that missed us would pass its team's max. */}}
{{- $hasQuotas := has true (values (.Values.elasticQuota | default dict)) }}
{{- range list "scheduling.x-k8s.io/v1alpha1/ElasticQuota" "scheduling.sigs.k8s.io/v1alpha1/ElasticQuota" "nos.nebuly.com/v1alpha1/ElasticQuota" "scheduling.run.ai/v2/Queue" }}
{{- $hasQuotas = or $hasQuotas ($.Capabilities.APIVersions.Has .) }}
{{- end }}
{{- if $hasQuotas }}
{{- $partition := printf "name.matches('^nvidia[.]com/(mig-|gpu[-.])') && %s" $nonZero }}
{{- $first = append $first (dict "name" "quota-partitions" "required" true "rules" $pods "when" (list $ours $noSlice (include "gpuslice.asksFor" (list "object.spec" $partition)))) }}
{{- end }}
{{- /* A partition's pod gets a toleration and a RuntimeClass, and one of KAI's our scheduler. The others get warnings. */}}
{{- $first = append $first (dict "name" "partitions" "rules" $pods "when" (list $ours $noSlice
  (printf "%s || %s || %s" (include "gpuslice.asksFor" (list "object.spec" $gpuLike)) $misplaced (printf $forKai "object.spec")))) }}
{{- $first = append $first (dict "name" "updates" "rules" $podUpdates "when" (list
  (printf "%s || %s" (include "gpuslice.asksFor" (list "object.spec" $gpuLike)) (printf $forKai "object.spec"))
  "object.spec != oldObject.spec")) }}
{{- $first = append $first (dict "name" "workloads" "rules" $workloads "when" (list
  "has(object.spec) && (oldObject == null || object.?spec != oldObject.?spec)"
  (printf "!(request.kind.group in ['apps', 'batch']) || %s || %s || %s || %s" (include "gpuslice.asksFor" (list $template $gpuLike)) $picksCards $kaiTemplate (printf $byAnnotation "object.metadata")))) }}

{{- /* A webhook that did not match a pod is not called again when a later one adds a GPU to it. */}}
{{- $unrouted := printf "%s != 'gpuslice' || !%s" $scheduler (include "gpuslice.asksFor" (list "object.spec" "name == 'koordinator.sh/gpu.shared'")) }}
{{- $last := list
  (dict "name" "late-pods" "rules" $pods "when" (list $ours $unrouted $asksForSlice))
  (dict "name" "late-namespaces" "rules" $pods "when" (list $ours $asksForNvidia) "namespaces" $namespaces) }}

{{- /* Every other container is kept from the cards. This comes last, to see injected sidecars. */}}
{{- $hidingRules := append $pods (merge (dict "resources" (list "pods" "pods/ephemeralcontainers") "operations" (list "UPDATE")) (first $pods)) }}
{{- $notExempt := dict "matchExpressions" (list
  (dict "key" "gpuslice.io/hide-cards" "operator" "NotIn" "values" (list "false"))
  (dict "key" "kubernetes.io/metadata.name" "operator" "NotIn" "values" (list "kube-system"))) }}
{{- $notOwn := printf "request.namespace != '%s' || object.metadata.?labels[?'app.kubernetes.io/name'].orValue('') != 'gpuslice'" .Release.Namespace }}
{{- $edited := printf "oldObject == null || object.spec != oldObject.spec || %s.exists(key, key.contains('cdi.k8s.io/'))" $annotations }}
{{- $last = append $last (dict "name" "hiding" "path" "/hide" "rules" $hidingRules "when" (list $ours $notOwn $edited) "namespaces" $notExempt) }}

{{- range $name, $webhooks := dict "gpuslice" $first "zz-gpuslice" $last }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  # The API server calls configurations in the order of their names.
  name: {{ $name }}
  annotations:
    # Or AKS edits each namespaceSelector, and the next upgrade conflicts with that.
    admissions.enforcer/disabled: "true"
    {{- if eq $name "gpuslice" }}
    gpuslice.io/rules: {{ dict "version" 1 "convertNvidiaGpu" ($webhook.convertNvidiaGpu | default false) "leaveSchedulers" $leave "tokenResource" $.Values.tokens.resource "tokenWeight" $.Values.tokens.weight "autoscaler" ($.Values.extender.autoscaler | default false) "minRuntime" (dig "minRuntime" 0 $.Values.extender | int) "rebalanceAfter" (dig "rebalanceAfter" 120 $.Values.extender | int) "spareWorkFor" (dig "spareWorkFor" 14400 $.Values.extender | int) | toJson | quote }}
    {{- end }}
    {{- if $webhook.certManager.enabled }}
    cert-manager.io/inject-ca-from: {{ $.Release.Namespace }}/gpuslice-webhook
    {{- end }}
webhooks:
  {{- range $webhooks }}
  - name: {{ .name }}.gpuslice.io
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: {{ empty .required | ternary "Ignore" "Fail" }}
    timeoutSeconds: {{ empty .required | ternary 3 10 }}
    # Another webhook, or a LimitRange, may add a GPU request after us.
    reinvocationPolicy: IfNeeded
    clientConfig:
      service: {namespace: {{ $.Release.Namespace | quote }}, name: gpuslice-webhook, path: {{ .path | default "/mutate" }}}
    rules: {{ toJson .rules }}
    {{- with .namespaces }}
    namespaceSelector: {{ toJson . }}
    {{- end }}
    matchConditions:
      {{- range $index, $expression := .when }}
      - name: condition-{{ $index }}
        expression: {{ quote $expression }}
      {{- end }}
  {{- end }}
{{- end }}
---
# Whatever changed it last: such a pod would reach a node with no allocation, and close that node.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpuslice-routed-pods
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules: {{ toJson $pods }}
  matchConditions:
    - name: not-left-alone
      expression: {{ quote $ours }}
    - name: asks-for-a-slice
      expression: {{ include "gpuslice.asksFor" (list "object.spec" (printf "name.matches('^koordinator[.]sh/gpu($|-core$|-memory$|-memory-ratio$|[.]shared$)') && %s" $nonZero)) | quote }}
  validations:
    - expression: {{ printf "%s == 'gpuslice' && object.spec.?nodeName.orValue('') == ''" $scheduler | quote }}
      message: >-
        another webhook changed this pod after the gpuslice webhook, so no GPU slice would be chosen
        for it; put the GPU request into the pod itself, with schedulerName gpuslice and no nodeName
      reason: Forbidden
---
{{ include "gpuslice.policyBinding" "gpuslice-routed-pods" }}
---
# To see how Kueue and Kubeflow Trainer will count a request.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpuslice-webhook-counts
rules:
  - {apiGroups: [trainer.kubeflow.org], resources: [trainingruntimes, clustertrainingruntimes], verbs: [get]}
  - {apiGroups: [kueue.x-k8s.io], resources: [localqueues, clusterqueues], verbs: [get]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [kueue-manager-config], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpuslice-webhook-counts
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpuslice-webhook-counts}
{{ include "gpuslice.subject" (list . "webhook") }}
---
# To read a pod as KAI would, and to leave it alone where KAI or another peer is installed.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpuslice-webhook-peers
rules:
  - apiGroups: [apps]
    resources: [deployments]
    resourceNames: [kai-operator, kai-scheduler-default, scheduler, runai-operator, runai-scheduler-default]
    verbs: [list]
  - {apiGroups: [apps], resources: [daemonsets], resourceNames: [gpushare-device-plugin-ds], verbs: [list]}
  - {apiGroups: [scheduling.k8s.io], resources: [priorityclasses], verbs: [get]}
  - {apiGroups: [scheduling.run.ai], resources: [podgroups], verbs: [get]}
  - {apiGroups: [scheduling.run.ai], resources: [queues], verbs: [get, list]}
  # A pod's owners. A pod can be one, as a LeaderWorkerSet's leader and a Spark driver are.
  - {apiGroups: [""], resources: [pods], verbs: [get]}
  - {apiGroups: [apps], resources: [daemonsets, deployments, replicasets, statefulsets], verbs: [get]}
  - {apiGroups: [batch], resources: [cronjobs, jobs], verbs: [get]}
  - {apiGroups: [argoproj.io], resources: [workflows], verbs: [get]}
  - {apiGroups: [jobset.x-k8s.io], resources: [jobsets], verbs: [get]}
  - {apiGroups: [kubeflow.org], resources: [jaxjobs, mpijobs, notebooks, paddlejobs, pytorchjobs, tfjobs, xgboostjobs], verbs: [get]}
  - {apiGroups: [leaderworkerset.x-k8s.io], resources: [leaderworkersets], verbs: [get]}
  - {apiGroups: [ray.io], resources: [rayclusters, rayjobs, rayservices], verbs: [get]}
  - {apiGroups: [serving.knative.dev], resources: [configurations, revisions, services], verbs: [get]}
  - {apiGroups: [sparkoperator.k8s.io], resources: [sparkapplications], verbs: [get]}
  - {apiGroups: [tekton.dev], resources: [pipelineruns, taskruns], verbs: [get]}
  - {apiGroups: [trainer.kubeflow.org], resources: [trainjobs], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpuslice-webhook-peers
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpuslice-webhook-peers}
{{ include "gpuslice.subject" (list . "webhook") }}
