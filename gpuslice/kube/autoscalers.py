"""What cluster-autoscaler and Karpenter read on pods and nodes."""

import hashlib
from collections.abc import Mapping

import msgspec

from gpuslice.domain import names
from gpuslice.kube.api import Json
from gpuslice.kube.objects import Metadata, Pod

HOSTNAME = "kubernetes.io/hostname"

# cluster-autoscaler adds no node for a pod that is younger than this, which is ten years.
SCALE_UP_DELAY, NEVER = "cluster-autoscaler.kubernetes.io/pod-scale-up-delay", "87600h"
SAFE_TO_EVICT = "cluster-autoscaler.kubernetes.io/safe-to-evict"
SCALE_DOWN_DISABLED = "cluster-autoscaler.kubernetes.io/scale-down-disabled"
DO_NOT_DISRUPT = "karpenter.sh/do-not-disrupt"
NODE_POOL_LABEL = "karpenter.sh/nodepool"
# Karpenter drains a node that has expired, whatever its annotations say.
NEVER_EXPIRES = "Never"
_KEEP_NODE = (SCALE_DOWN_DISABLED, DO_NOT_DISRUPT)
# Of a node: which of those two we have set.
KEPT = "gpuslice.io/kept"
# Of a node: that it did start with our taint.
STARTED = "gpuslice.io/started-with-taint"

# cluster-autoscaler takes a node that has its cloud's label for unready, until the node has a GPU
# resource that it knows.
ACCELERATOR_LABELS = (
    "k8s.amazonaws.com/accelerator",
    "kubernetes.azure.com/accelerator",
    "cloud.google.com/gke-accelerator",
)
# Of those resources, only Windows pods ask for this one. nvidia.com/gpu would draw pods to the node
# that no slice is booked for.
READY_RESOURCE = "microsoft.com/directx"


class _Kept(msgspec.Struct, kw_only=True):
    version: int = 1
    annotations: list[str] = []


def is_stand_in(pod: Pod) -> bool:
    return pod.spec.scheduler_name == names.STAND_IN_SCHEDULER and not pod.spec.node_name


def speaks_for_itself(pod: Pod) -> bool:
    """Whether it says so, or has a need that a pod of another namespace cannot share."""
    spec, spreads = pod.spec, pod.spec.topology_spread_constraints or ()
    return (
        pod.metadata.annotations.get(SCALE_UP_DELAY, NEVER) != NEVER
        or pod.metadata.is_daemon
        or bool(spec.resource_claims)
        or any(
            it.when_unsatisfiable == "DoNotSchedule" and it.topology_key != HOSTNAME
            for it in spreads
        )
    )


def owner_label(pod: Metadata) -> str:
    """The value of `STANDS_FOR`. Replicas have one value, so that they can share stand-ins."""
    return digest(next((it.uid for it in pod.owner_references if it.controller), pod.uid))


def digest(value: object) -> str:
    """Fit for a name or a label, whatever is in the value."""
    return hashlib.sha256(msgspec.json.encode(value, order="deterministic")).hexdigest()[:12]


def keep_node(annotations: Mapping[str, str], *, busy: bool) -> Json:
    """The changes to a node's annotations that keep it from the autoscalers, or release it."""
    ours = _set_by_us(annotations)
    wanted: dict[str, str | None] = dict.fromkeys([*ours, KEPT])
    if busy:
        keys = [key for key in _KEEP_NODE if key in ours or annotations.get(key) != "true"]
        wanted = dict.fromkeys(keys, "true")
        wanted[KEPT] = msgspec.json.encode(_Kept(annotations=keys)).decode()
    return {key: value for key, value in wanted.items() if annotations.get(key) != value}


def is_kept_by_others(annotations: Mapping[str, str]) -> bool:
    ours = _set_by_us(annotations)
    return any(annotations.get(key) == "true" and key not in ours for key in _KEEP_NODE)


def _set_by_us(annotations: Mapping[str, str]) -> list[str]:
    try:
        kept = msgspec.json.decode(annotations.get(KEPT, "{}"), type=_Kept)
    except (msgspec.DecodeError, RecursionError):
        return []
    # The node's kubelet can edit the record, so it must not be able to name just any annotation.
    return [key for key in _KEEP_NODE if key in kept.annotations]
