"""Resource names, labels and annotations: the words that users and stored objects rely on."""

SCHEDULER_NAME = "gpuslice"

GPU = "koordinator.sh/gpu"
GPU_CORE = "koordinator.sh/gpu-core"
GPU_MEMORY = "koordinator.sh/gpu-memory"
GPU_MEMORY_RATIO = "koordinator.sh/gpu-memory-ratio"
GPU_SHARED = "koordinator.sh/gpu.shared"
NVIDIA_GPU = "nvidia.com/gpu"

RESOURCE_ALIASES = {
    "kubernetes.io/gpu": GPU,
    "kubernetes.io/gpu-core": GPU_CORE,
    "kubernetes.io/gpu-memory": GPU_MEMORY,
    "kubernetes.io/gpu-memory-ratio": GPU_MEMORY_RATIO,
}
SLICE_RESOURCES = frozenset(
    {GPU, GPU_CORE, GPU_MEMORY, GPU_MEMORY_RATIO, GPU_SHARED, *RESOURCE_ALIASES}
)
# What every spelling is rewritten to.
NORMAL_RESOURCES = frozenset({GPU_CORE, GPU_MEMORY, GPU_MEMORY_RATIO, GPU_SHARED})

# Written on pods.
ALLOCATION = "gpuslice.io/allocation"
KOORDINATOR_ALLOCATION = "scheduling.koordinator.sh/device-allocated"
RETRY = "gpuslice.io/retry"
ENFORCEMENT = "gpuslice.io/enforcement"
EVICTING = "gpuslice.io/evicting"
# A resource, of which a member of a gang that asks for no slice gets 0.
GANG_MEMBER = "gpuslice.io/gang-member"

# Read from pods.
INCLUDE_MODELS = "gpuslice.io/include-models"
EXCLUDE_MODELS = "gpuslice.io/exclude-models"
INCLUDE_UUIDS = "gpuslice.io/include-uuids"
EXCLUDE_UUIDS = "gpuslice.io/exclude-uuids"
NODE_POLICY = "gpuslice.io/node-policy"
CARD_POLICY = "gpuslice.io/card-policy"
EXCLUSIVE = "gpuslice.io/exclusive"
ALLOCATE_HINT = "scheduling.koordinator.sh/device-allocate-hint"
CONVERT_NVIDIA_GPU = "gpuslice.io/convert-nvidia-gpu"
ISOLATION_PROVIDER = "koordinator.sh/gpu-isolation-provider"
GANG_SIZE = "gpuslice.io/gang-size"
GANG_NAME = "gpuslice.io/gang-name"
GANG_TOPOLOGY = "gpuslice.io/gang-topology"
FRAMEWORKS = "gpuslice.io/frameworks"
MEMORY_LIMIT = "gpuslice.io/memory-limit"

# On Namespaces.
GANGS = "gpuslice.io/gangs"
QUOTA_EXEMPT = "gpuslice.io/quota-exempt"

# A label of pods, and the annotation that says that one was bound with it, inside its team's min.
PREEMPTIBLE = "gpuslice.io/preemptible"
PROTECTED = "gpuslice.io/protected"
# The labels by which a pod names its team. The first that it has counts.
TEAM_LABELS = ("quota.scheduling.koordinator.sh/name", "kai.scheduler/queue", "runai/queue")
# Written on a Binding: the team that was charged, and the one at the top of the tree above it.
TEAM = "gpuslice.io/team"
DEPARTMENT = "gpuslice.io/department"
# Annotations of quotas.
MIN_RUNTIME = "gpuslice.io/min-runtime"
OPEN_TO = "gpuslice.io/open-to"
USER_LABEL = "gpuslice.io/user-label"
USER_MAX = "gpuslice.io/user-max"
# Koordinator's labels of quotas, and then its annotations.
QUOTA_PARENT = "quota.scheduling.koordinator.sh/parent"
QUOTA_IS_PARENT = "quota.scheduling.koordinator.sh/is-parent"
QUOTA_NAMESPACES = "quota.scheduling.koordinator.sh/namespaces"
SHARED_WEIGHT = "quota.scheduling.koordinator.sh/shared-weight"
# An annotation of Nodes.
KEPT_ROOM = "gpuslice.io/kept-room"

# Annotations of pods: a request, and the answer if that is no.
RESIZE = "gpuslice.io/resize"
RESIZE_REFUSED = "gpuslice.io/resize-refused"
# A condition of pods: the record of what was granted.
RESIZED = "gpuslice.io/Resized"

# A label of pods and namespaces.
MOVABLE = "gpuslice.io/movable"
# Annotations of pods.
MOVE_TO = "gpuslice.io/move-to"
MOVE_REFUSED = "gpuslice.io/move-refused"
MOVED_FROM = "gpuslice.io/moved-from"
# A condition of pods. Unlike an annotation, it is not for a pod's owner to write.
RESERVED = "gpuslice.io/Reserved"
# Another, on a pod that waits for a card to be partitioned.
WITHIN_QUOTA = "gpuslice.io/WithinQuota"

# An annotation of pods, namespaces and quotas.
IDLE_TIMEOUT = "gpuslice.io/idle-timeout"
# Written on a waiting pod whose predecessor was evicted for being idle.
REPLACES_IDLE = "gpuslice.io/replaces-idle"
# A label of pods, and the annotation with the compute that such a pod needs.
OPPORTUNISTIC = "gpuslice.io/opportunistic"
OPPORTUNISTIC_CORE = "gpuslice.io/opportunistic-core"
# An annotation of Devices.
MEASURED_USE = "gpuslice.io/use"

# No scheduler has this name, so nothing binds the pods that ask an autoscaler for nodes.
STAND_IN_SCHEDULER = "gpuslice-stand-in"
# Labels: of stand-ins, and of the pods beside which a stand-in does not fit.
STANDS_FOR = "gpuslice.io/stands-for"
HAS_SLICES = "gpuslice.io/has-slices"
# New nodes have this taint until their cards are on sale.
STARTUP_TAINT = "startup-taint.cluster-autoscaler.kubernetes.io/gpuslice"

# Written on ElasticQuotas.
LAST_GOOD = "gpuslice.io/last-good"

# The chart runs the agent on nodes that have this label.
AGENT_NODE_LABEL = "gpuslice.io/enabled"

# On Devices and Nodes.
VENDOR_LABEL = "node.koordinator.sh/gpu-vendor"
MODEL_LABEL = "node.koordinator.sh/gpu-model"
DRIVER_LABEL = "node.koordinator.sh/gpu-driver-version"
CARD_COUNT_LABEL = "nvidia.com/gpu.count"
CARD_MEMORY_LABEL = "nvidia.com/gpu.memory"
CARD_MODEL_LABEL = "gpuslice.io/model"
CARD_MODE_LABEL = "gpuslice.io/mode"

# Of the CDI spec that the agent writes.
CDI_KIND = "gpuslice.io/gpu"

VISIBLE_DEVICES_ENV = "NVIDIA_VISIBLE_DEVICES"
MEMORY_BYTES_ENV = "GPUSLICE_MEMORY_BYTES"
CORE_PERCENT_ENV = "GPUSLICE_CORE_PERCENT"
MEMORY_FRACTION_ENV = "GPUSLICE_MEMORY_FRACTION"
POOL_FRACTION_ENV = "GPUSLICE_POOL_FRACTION"

# For each framework, the variable that we set, and then its other spellings. PyTorch prefers the
# other one, and its releases that would stop at our option read only that.
FRAMEWORK_VARIABLES = {
    "jax": ("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"),
    "pytorch": ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"),
    "tensorflow": ("TF_FORCE_GPU_ALLOW_GROWTH",),
}
