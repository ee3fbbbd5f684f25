"""Why a pod does not fit a node.

kube-scheduler counts nodes by the text of their refusal. A sentence therefore depends on the pod
alone, never on the node, and the summary for a thousand nodes is as short as for three.
"""

import re
from enum import Enum, auto

from msgspec import Struct

from gpuslice.domain.demand import ContainerDemand
from gpuslice.domain.names import GPU_SHARED
from gpuslice.domain.quantity import exact_bytes
from gpuslice.domain.request import GpuRequest


class Cause(Enum):
    """In the order in which they are checked."""

    NO_GPUS = auto()
    DEVICE_UNREADABLE = auto()
    WEBHOOK_SKIPPED = auto()
    RUNTIME_CLASS = auto()
    ISOLATION = auto()
    ALLOCATION_UNREADABLE = auto()
    TOO_FEW_GPUS = auto()
    FILTERED_OUT = auto()
    TOO_SMALL = auto()
    UNHEALTHY = auto()
    OTHER_MODE = auto()
    MEMORY = auto()
    UNMANAGED = auto()
    CORE = auto()
    SLOTS = auto()
    CONTAINERS_TOGETHER = auto()
    TOPOLOGY = auto()
    NO_SPARE_COMPUTE = auto()
    NOT_SEARCHED = auto()
    LESS_PREFERRED = auto()
    HOST_KEPT = auto()
    NODE_KEPT = auto()
    PARTITIONS = auto()
    TEAM_MAX = auto()
    NO_TEAM = auto()
    GANG = auto()
    BACKING_OFF = auto()


_CROWDING = {
    Cause.ALLOCATION_UNREADABLE,
    Cause.MEMORY,
    Cause.UNMANAGED,
    Cause.CORE,
    Cause.SLOTS,
    Cause.CONTAINERS_TOGETHER,
    Cause.TOPOLOGY,
    Cause.HOST_KEPT,
    Cause.NODE_KEPT,
    Cause.PARTITIONS,
}


class Refusal(Struct, frozen=True, gc=False):
    cause: Cause
    # The container that does not fit, when one alone is to blame.
    container: ContainerDemand | None = None
    # What keeps its team or its gang waiting.
    detail: str = ""

    @property
    def eviction_may_help(self) -> bool:
        return self.cause in _CROWDING

    def __str__(self) -> str:
        if self.container is None:
            return _ABOUT_THE_NODE[self.cause] + self.detail
        return _about_the_request(self.cause, self.container.request)


_ABOUT_THE_NODE = {
    Cause.NO_GPUS: "node(s) had no GPU in a Device object",
    Cause.DEVICE_UNREADABLE: "node(s) had an unreadable Device object",
    Cause.WEBHOOK_SKIPPED: (
        f"node(s) need {GPU_SHARED} in the pod's limits, which the gpuslice webhook adds "
        "(check that it runs, then recreate the pod)"
    ),
    Cause.RUNTIME_CLASS: "node(s) attach a GPU only to a pod that names NVIDIA's RuntimeClass",
    Cause.ISOLATION: "node(s) did not run the isolation provider that the pod's label names",
    Cause.ALLOCATION_UNREADABLE: "node(s) ran a pod whose GPU allocation is missing or unreadable",
    Cause.CONTAINERS_TOGETHER: "node(s) had GPU room for each container but not for all together",
    Cause.TOPOLOGY: "node(s) had too little GPU room within the pod's requiredTopologyScope",
    Cause.NO_SPARE_COMPUTE: (
        "node(s) had GPU memory for an opportunistic pod but too little compute known to be unused"
    ),
    Cause.NOT_SEARCHED: "node(s) are still being searched for GPU room for all containers together",
    Cause.LESS_PREFERRED: "node(s) had GPU room, but the pod prefers one that will be tried next",
    Cause.HOST_KEPT: "node(s) keep the CPU or RAM that it needs for another GPU pod",
    Cause.NODE_KEPT: "node(s) are kept for another GPU pod until that is bound",
    Cause.PARTITIONS: "node(s) had too few GPU partitions or replicas that no other pod awaits",
    Cause.TEAM_MAX: "node(s) had no GPU room within the pod's ElasticQuota: ",
    Cause.NO_TEAM: "node(s) give a GPU only to a pod that a team can be charged for: ",
    Cause.GANG: "node(s) wait for the pod's gang: ",
    Cause.BACKING_OFF: (
        "node(s) take the pod only after a back-off of up to 10 minutes as those it replaces were "
        "evicted for staying over their GPU memory grant"
    ),
}


def quotes_a_refusal(summary: str) -> bool:
    """Whether kube-scheduler's summary of an attempt has one of our sentences in it."""
    return bool(
        re.search(
            r"node\(s\) [^,]*(GPU|Device object|isolation provider|gang)|gpuslice webhook", summary
        )
    )


def _about_the_request(cause: Cause, request: GpuRequest) -> str:
    cards = "no GPU" if request.count == 1 else f"fewer than {request.count} GPUs"
    memory = (
        f"{exact_bytes(request.memory_bytes)} of memory"
        if request.memory_bytes
        else f"{request.memory_ratio}% of memory"
    )
    whole = request.memory_ratio == 100
    lacking = {
        Cause.TOO_FEW_GPUS: "",
        Cause.FILTERED_OUT: " of a model and UUID that the pod accepts",
        Cause.TOO_SMALL: f" able to give {memory} even when idle",
        Cause.UNHEALTHY: " both suitable and healthy",
        Cause.OTHER_MODE: " both suitable and in slice mode",
        Cause.MEMORY: " wholly free" if whole else f" with {memory} free",
        Cause.UNMANAGED: (
            f" with {memory} free, since unmanaged processes or containers over their grant "
            "hold some"
        ),
        Cause.CORE: f" with both {request.core}% of compute and {memory} free",
        Cause.SLOTS: " wholly free" if request.exclusive else " with room for another container",
    }[cause]
    return f"node(s) had {cards}{lacking}"
