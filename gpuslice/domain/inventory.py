"""A node's cards, and amounts of one card."""

from collections.abc import Container
from enum import StrEnum
from typing import Annotated, Self

from msgspec import Meta, Struct, field
from msgspec.structs import replace

from gpuslice.domain.attachment import Attachment
from gpuslice.domain.names import CARD_MODE_LABEL, CARD_MODEL_LABEL

SLOTS_PER_GPU = 100
MAX_GPUS_PER_NODE = 64
LASTING_STEP_SECONDS = 10


class Share(Struct, frozen=True, gc=False):
    """An amount of one card: percent of its compute, bytes, and a slot per container."""

    core: int = 0
    memory_bytes: int = 0
    slots: int = 0

    def __add__(self, other: Self) -> "Share":
        return Share(
            self.core + other.core, self.memory_bytes + other.memory_bytes, self.slots + other.slots
        )

    def __sub__(self, other: Self) -> "Share":
        return Share(
            self.core - other.core, self.memory_bytes - other.memory_bytes, self.slots - other.slots
        )

    def peak(self, other: Self) -> "Share":
        return Share(
            max(self.core, other.core),
            max(self.memory_bytes, other.memory_bytes),
            max(self.slots, other.slots),
        )

    def least(self, other: Self) -> "Share":
        return self + other - self.peak(other)

    def within(self, room: Self) -> bool:
        return (
            self.memory_bytes <= room.memory_bytes
            and self.core <= room.core
            and self.slots <= room.slots
        )


NOTHING = Share()
UNLIMITED = Share(1 << 62, 1 << 62, 1 << 62)


class Mode(StrEnum):
    """How a card is shared. Only cards in `SLICES` are the extender's to place."""

    SLICES = "slices"
    # Still serving its slices, and taking no new ones.
    DRAINING = "draining"
    TIME_SLICING = "time-slicing"
    MPS = "mps"
    MIG = "mig"
    # A mode that a later version wrote.
    UNKNOWN = "unknown"


class Lasting(Struct, frozen=True, kw_only=True, rename="camel"):
    """That a container has been over its grant at every reading of the agent's grace period."""

    # For how long, rounded down to `LASTING_STEP_SECONDS`.
    seconds: Annotated[int, Meta(ge=0, le=1 << 50)]
    # The least that all the containers of its pod have used of the card in that period, and the
    # least that was traced to processes with no grant there.
    pod_bytes: Annotated[int, Meta(ge=0, le=1 << 50)]
    outsiders_bytes: Annotated[int, Meta(ge=0, le=1 << 50)] = 0


class Excess(Struct, frozen=True, kw_only=True, rename="camel", omit_defaults=True):
    """What a container uses of one card's memory beyond its grant."""

    pod_uid: str
    namespace: str
    pod: str
    container: str
    granted_bytes: Annotated[int, Meta(ge=0, le=1 << 50)]
    # Its recent peak, rounded up.
    excess_bytes: Annotated[int, Meta(ge=0, le=1 << 50)]
    # Only where its pod may have to go for it.
    lasting: Lasting | None = None
    # Only for a burst: a container with a memory limit that has stayed over its grant.
    limit_bytes: Annotated[int, Meta(ge=0, le=1 << 50)] = 0
    # For one that has a memory limit and is within it, but has yet to stay over or no longer is.
    within_limit: bool = False

    @property
    def is_a_fault(self) -> bool:
        return not (self.limit_bytes or self.within_limit)


class Gpu(Struct, frozen=True, kw_only=True):
    uuid: str
    minor: int
    model: str = ""
    # Total less the driver's reserve. Zero when the size is unknown: the card is then sold whole.
    memory_bytes: int
    # How much of the card is sold. Over 100 is overcommit.
    core: int = 100
    memory_percent: int = 100
    # In use outside any grant, and the parts of that which are containers' excess, largest first.
    unmanaged_bytes: int = 0
    over_grant: tuple[Excess, ...] = ()
    healthy: bool = True
    # Why the card is unhealthy or sold only whole.
    note: str = ""
    mode: Mode = Mode.SLICES
    numa_node: int | None = None
    # Cards with the same value sit behind one PCIe switch or root port.
    pcie_id: str = ""
    bus_id: str = ""
    # Active NVLinks, as (peer UUID, count), and those that lead to a switch.
    nvlinks: tuple[tuple[str, int], ...] = ()
    nvswitch_links: int = 0
    # What another publisher has labelled it with.
    labels: tuple[tuple[str, str], ...] = ()

    @property
    def all_labels(self) -> dict[str, str]:
        return dict(self.labels) | {CARD_MODEL_LABEL: self.model, CARD_MODE_LABEL: self.mode.value}

    @property
    def capacity(self) -> Share:
        memory_bytes = self.memory_bytes * self.memory_percent // 100
        return Share(self.core, memory_bytes, SLOTS_PER_GPU if self.memory_bytes else 1)

    @property
    def outsiders_bytes(self) -> int:
        """Held by processes that have no grant on this card."""
        return self.unmanaged_bytes - sum(it.excess_bytes for it in self.over_grant)

    @property
    def in_service(self) -> bool:
        return self.healthy and self.mode is Mode.SLICES

    @property
    def serves_partitions(self) -> bool:
        """Or replicas."""
        return self.healthy and self.mode in (Mode.TIME_SLICING, Mode.MPS, Mode.MIG)

    @property
    def serves_slices(self) -> bool:
        """Whether a slice that was already promised can still be handed over."""
        return self.healthy and self.mode in (Mode.SLICES, Mode.DRAINING)


class Control(StrEnum):
    """What stands behind a limit."""

    # A process cannot exceed it.
    ENFORCED = "enforced"
    # Use is measured, and can exceed it.
    WATCHED = "watched"
    # It matters only to placement.
    COUNTED = "counted"


class Enforcement(Struct, frozen=True, kw_only=True):
    """How a node holds slices to their limits."""

    provider: str = "none"
    memory: Control = Control.COUNTED
    compute: Control = Control.COUNTED
    # Why it does no better.
    note: str = ""


SIMULATED_NOTE = "the cards are simulated"


class Offer(Struct, frozen=True, kw_only=True, rename="camel", omit_defaults=True):
    """Like cards or MIG instances, which the agent offers under one of NVIDIA's resources."""

    count: int
    replicas: int = 1
    mps: bool = False
    renamed: bool = False
    # The rest are for instances. Under migStrategy single they count as nvidia.com/gpu.
    profile: str = ""
    memory_mib: int = 0
    single: bool = False


class Part(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A card or a MIG instance, which the agent hands out under one of NVIDIA's resources."""

    resource: str
    # The UUIDs of the card, and of the instance or else the card again.
    card: str
    device: str
    profile: str = ""
    replicas: Annotated[int, Meta(ge=1)] = 1


class Traits(Struct, frozen=True, kw_only=True, rename="camel", omit_defaults=True):
    """Facts that matter only to node labels. Each is left out where unknown or cards differ."""

    cuda_version: tuple[int, int] | None = None
    compute_capability: tuple[int, int] | None = None
    # With the driver's reserve.
    memory_mib: int | None = None


class ResizeReport(Struct, frozen=True, rename="camel", omit_defaults=True):
    """The agent's word on a container whose pod asks for a resize, or has one in progress."""

    pod_uid: str
    container: str
    # Why that limit cannot change while it runs.
    fixed_memory: str = ""
    fixed_core: str = ""
    # The revision of its record, once its limits are as that wants and its use is within them.
    applied: int = 0


# By the name of a resource.
Totals = dict[str, Annotated[int, Meta(ge=0, le=1 << 50)]]


class QuotaScope(Struct, frozen=True, order=True, rename="camel", omit_defaults=True):
    """All that decides whether a ResourceQuota covers a pod."""

    namespace: str
    priority_class: str = ""
    terminating: bool = False
    best_effort: bool = False


class Resized(Struct, frozen=True, rename="camel", omit_defaults=True):
    """How far a node's resized pods are from their specs, which Kubernetes goes on counting."""

    given_back: Totals = {}
    growth: tuple[tuple[QuotaScope, Totals], ...] = ()


class Inventory(Struct, frozen=True, kw_only=True):
    """What a node's Device says."""

    gpus: tuple[Gpu, ...]
    vendor: str = "nvidia"
    driver_version: str = ""
    # Whether our agent publishes it, and so serves gpu.shared to the node's kubelet.
    served_by_agent: bool = True
    enforcement: Enforcement = Enforcement()
    attachment: Attachment = Attachment()
    # What the agent's audit found wrong: one sentence each, which names its fix.
    findings: tuple[str, ...] = ()
    # What the node's sharing config asks for in vain.
    warnings: tuple[str, ...] = ()
    offers: tuple[Offer, ...] = ()
    parts: tuple[Part, ...] = ()
    traits: Traits = Traits()
    # Whether a pod that stays over its grant goes even if it harms nobody.
    evict_over_grant: bool = False
    resizes: tuple[ResizeReport, ...] = ()
    resized: Resized = field(default_factory=Resized)

    @property
    def model(self) -> str | None:
        """The model of every card, or None when they differ."""
        models = {gpu.model for gpu in self.gpus}
        return (models.pop() or None) if len(models) == 1 else None

    @property
    def pods_over_grant(self) -> set[str]:
        return {it.pod_uid for gpu in self.gpus for it in gpu.over_grant}

    @property
    def bursting_pods(self) -> set[str]:
        return {it.pod_uid for gpu in self.gpus for it in gpu.over_grant if it.limit_bytes}

    def without_excess_of(self, pod_uids: Container[str]) -> "Inventory":
        """As the agent will publish it once those pods have ended."""
        gpus = []
        for gpu in self.gpus:
            kept = tuple(it for it in gpu.over_grant if it.pod_uid not in pod_uids)
            unmanaged = gpu.outsiders_bytes + sum(it.excess_bytes for it in kept)
            gpus.append(replace(gpu, unmanaged_bytes=unmanaged, over_grant=kept))
        return replace(self, gpus=tuple(gpus))
