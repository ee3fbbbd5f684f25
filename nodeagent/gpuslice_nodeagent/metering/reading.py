"""Who uses what: processes, matched to containers and their grants. No I/O."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from gpuslice.domain.allocation import Slice
from gpuslice.domain.inventory import NOTHING, Share
from gpuslice.kube.pods import containers_of
from gpuslice_nodeagent.hardware.processes import Activity
from gpuslice_nodeagent.kubelet.checkpoint import Entry
from gpuslice_nodeagent.slices.node_pod import NodePod
from gpuslice_nodeagent.slices.pods import PodRecord
from gpuslice_nodeagent.slices.receipts import handed_out

ContainerKey = tuple[str, str]
"""A pod's UID and a container's name."""


@dataclass(frozen=True, slots=True)
class Tenant:
    """A container on this node, with or without a slice."""

    pod: NodePod
    name: str
    slices: tuple[Slice, ...] = ()

    @property
    def key(self) -> ContainerKey:
        return self.pod.metadata.uid, self.name

    def __str__(self) -> str:
        return f"container {self.name} of pod {self.pod.metadata.key}"


@dataclass(frozen=True, slots=True)
class CardUse:
    core_known: bool
    granted: dict[ContainerKey, Share] = field(default_factory=dict)
    """What each container with a slice of this card uses of it."""
    trespassing: dict[ContainerKey, Share] = field(default_factory=dict)
    outsiders: dict[int, Share] = field(default_factory=dict)
    """By PID, the processes of no pod."""
    unseen: dict[int, Share] = field(default_factory=dict)
    """Processes missing from /proc, which could be anyone's."""

    @property
    def unmanaged(self) -> Share:
        return sum((*self.trespassing.values(), *self.outsiders.values()), NOTHING)

    @property
    def total(self) -> Share:
        return sum((*self.granted.values(), *self.unseen.values()), self.unmanaged)


@dataclass(frozen=True, slots=True)
class Reading:
    at: float = 0
    tenants: Mapping[ContainerKey, Tenant] = field(default_factory=dict)
    cards: Mapping[str, CardUse] = field(default_factory=dict)
    """By UUID, for the cards that can tell."""

    def use(self, tenant: Tenant, uuid: str) -> Share | None:
        card = self.cards.get(uuid)
        return None if card is None else card.granted.get(tenant.key, NOTHING)


def tenants_of(
    pods: Mapping[str, PodRecord], checkpoint: Iterable[Entry]
) -> dict[ContainerKey, Tenant]:
    """What was handed out counts for more than an annotation, which can be edited."""
    receipts = {entry.pod_uid: given for entry in checkpoint if (given := handed_out(entry))}
    tenants = {}
    for uid, record in pods.items():
        allocation = receipts.get(uid, record.allocation)
        for container, _ in containers_of(record.stored):
            grant = None if isinstance(allocation, str) else allocation.grant_for(container.name)
            slices = grant.slices if grant else ()
            tenants[uid, container.name] = Tenant(record.stored, container.name, slices)
    return tenants


def attribute(
    activity: Mapping[str, Activity],
    container_ids: Mapping[int, str | None],
    tenants: Sequence[Tenant],
) -> dict[str, CardUse]:
    """`container_ids` has, for each PID, what `cgroups.container_of` gives."""
    by_id = {found: each for each in tenants if (found := each.pod.container_ids.get(each.name))}
    cards = {}
    for uuid, seen in activity.items():
        card = cards[uuid] = CardUse(seen.core_known)
        for process in seen.processes:
            share = Share(process.core_percent, process.memory_bytes)
            container_id = container_ids[process.pid]
            if container_id is None:
                card.unseen[process.pid] = share
            elif (tenant := by_id.get(container_id)) is None:
                card.outsiders[process.pid] = share
            else:
                has_slice = any(piece.uuid == uuid for piece in tenant.slices)
                uses = card.granted if has_slice else card.trespassing
                uses[tenant.key] = uses.get(tenant.key, NOTHING) + share
    return cards
