image:
  # Build it from the Dockerfile and push it where the cluster can pull it.
  repository: gpuslice
  tag: "" # The chart's appVersion.
  pullPolicy: IfNotPresent
imagePullSecrets: []
logLevel: info

# Where the scheduler, the webhook and the reconciler run.
nodeSelector: {}
tolerations: []
priorityClassName: system-cluster-critical

scheduler:
  replicas: 2
  image:
    repository: registry.k8s.io/kube-scheduler
    tag: "" # The cluster's own version.
  percentageOfNodesToScore: 8 # At least 100 nodes. More is slower, and packs pods with volumes tighter.
  featureGates: {} # Those of the cluster's own scheduler, such as {DRAConsumableCapacity: true}.
  resources:
    requests: {cpu: 200m, memory: 256Mi}

extender:
  nodePolicy: tight # tight, binpack or spread
  cardPolicy: tight
  reserveAfter: 900 # Seconds until room is left to drain for a waiting pod or gang. 0 is off.
  moveAfter: 300 # Seconds until pods that consent are moved for one. 0 is off.
  movesPerHour: 120
  releaseAfter: 120 # Seconds until a gang that is stuck part-bound is evicted. 0 is off.
  minRuntime: 0 # Seconds for which a pod that has just started is not evicted.
  rebalanceAfter: 120 # Seconds until teams far over their fair share give cards back. 0 is off.
  spareWorkFor: 14400 # Seconds that a pod may wait so that borrowers' long work is spared. 0 is off.
  fairShareHalfLife: 1d # How fast a team's past use of spare cards fades. 0 is no memory.
  autoscaler: false # Has cluster-autoscaler or Karpenter add and remove nodes by cards.
  resources:
    requests: {cpu: 200m, memory: 256Mi}

elasticQuota:
  installCrd: false # scheduler-plugins' ElasticQuota, for teams that borrow from each other.
  installTreeCrd: false # Koordinator's ElasticQuota, for a tree of departments and teams.

webhook:
  replicas: 2
  convertNvidiaGpu: false # Turns nvidia.com/gpu into whole cards of ours in every namespace.
  leaveSchedulers: [] # Such as [koord-scheduler]: pods that name one are not touched.
  certManager:
    enabled: false # Otherwise the webhook makes and rotates its own certificate.
    issuerRef: {} # Empty makes a self-signed Issuer.
  resources:
    requests: {cpu: 50m, memory: 128Mi}

reconciler:
  replicas: 2
  # Reloaded live. Also takes nodeConfigs, as Koordinator's colocation-config does.
  sync:
    resourceDiffThreshold: 0.1
    updateTimeThresholdSeconds: 300
  resources:
    requests: {cpu: 50m, memory: 192Mi}

# Writes a GpuReport in each namespace, from which its users' explain, status, top and usage answer.
reporter:
  enabled: true
  resources:
    requests: {cpu: 100m, memory: 256Mi}

# The page, behind the Service gpuslice-page. People sign in with their cluster identity.
page:
  enabled: false
  clusterName: "" # Shown at the top of the page.
  tlsSecret: "" # A Secret with tls.crt and tls.key. Otherwise the page makes its own certificate.
  resources:
    requests: {cpu: 100m, memory: 256Mi}

agent:
  enabled: true # Turn off where koordlet publishes every Device.
  nodeSelector:
    gpuslice.io/enabled: "true"
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  priorityClassName: system-node-critical
  runtimeClassName: "" # Only for a driver that the agent does not find on the host.
  # Where the agent cannot find out: gpu-operator, nvidia-runtime, k3s, talos, bottlerocket, gke
  # or openshift.
  platform: auto
  kubeletDir: /var/lib/kubelet # The kubelet's --root-dir.
  unifiedMemory: "" # Such as 96Gi: the size of a card that reports none, as GB10 does.
  simulate: "" # Such as a100-80gb:8, to try gpuslice on nodes without GPUs.
  deviceListStrategy: auto
  # Configs in the format of NVIDIA's device plugin. It need not exist.
  configMap: kube-system/gpuslice-sharing
  defaultConfig: "" # Its key for nodes with no nvidia.com/device-plugin.config label.
  mig: false # Has NVIDIA's runtime, where it runs the agent, open MIG's configuration to it.
  nvidiaPluginLabel: "" # KEY=VALUE of NVIDIA's plugin pod, if that advertises the MIG instances.
  # auto limits memory by the driver where it can, and else by HAMi-core. Or none, mps, hami-core
  # or vgpu-manager.
  isolation: auto
  isolationImage: "" # The image to copy its library from, if not that project's own.
  isolationLibrary: "" # Or its path on the nodes, where you install it yourself.
  evictOverGrant: false # Evict a pod that stays over its memory grant even where it harms nobody.
  extraArgs: []
  resources:
    requests: {cpu: 50m, memory: 150Mi}

# The MPS control daemons, in pods of their own so that they outlive the agent.
mps:
  enabled: false
  resources:
    requests: {cpu: 50m, memory: 128Mi}

tokens:
  perNode: 0 # Above 0, the agent sets the CPU limits of containers that have tokens.
  resource: kuscale.com/token
  weight: 3

# A job that removes Devices, node labels and node resources after helm uninstall.
cleanup:
  enabled: true

monitoring:
  auth: true # The agents' and the extender's metrics tell of tenants, so they need a token.
  podLabels: [team, project, cost-center, app, app.kubernetes.io/name] # For gpuslice usage --by label:KEY.
  # These two need the Prometheus Operator.
  serviceMonitor: false
  alerts: false
  # A ConfigMap with the label grafana_dashboard.
  dashboard: false
  labels: {}
