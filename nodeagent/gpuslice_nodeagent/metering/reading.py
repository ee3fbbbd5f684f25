"""Who uses what: processes, matched to containers and their grants. No I/O."""

from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field

from gpuslice.domain import names
from gpuslice.domain.allocation import Slice
from gpuslice.domain.inventory import NOTHING, Inventory, Share
from gpuslice.domain.sharing.portions import portion_of
from gpuslice.kube.pods import containers_of
from gpuslice_nodeagent.hardware.processes import Activity
from gpuslice_nodeagent.kubelet.checkpoint import CheckpointEntry
from gpuslice_nodeagent.kubelet.device_ids import device_of
from gpuslice_nodeagent.pods.node_pod import NodePod
from gpuslice_nodeagent.pods.receipts import handed_out
from gpuslice_nodeagent.pods.watch import PodRecord

ContainerKey = tuple[str, str]
"""A pod's UID and a container's name."""


@dataclass(frozen=True, slots=True)
class MeteredContainer:
    """A container on this node, with or without a slice."""

    pod: NodePod
    name: str
    slices: tuple[Slice, ...] = ()
    mps_shares: tuple[Slice, ...] = ()
    """Of cards in MPS mode, which are in no allocation."""
    unmetered: Mapping[str, float] = field(default_factory=dict)
    """By card, the GPUs that it has as time-sliced replicas or MIG instances."""

    @property
    def granted(self) -> tuple[Slice, ...]:
        return self.slices + self.mps_shares

    @property
    def key(self) -> ContainerKey:
        return self.pod.metadata.uid, self.name

    def __str__(self) -> str:
        return f"container {self.name} of pod {self.pod.metadata.key}"


@dataclass(frozen=True, slots=True)
class CardReading:
    core_known: bool
    granted: dict[ContainerKey, Share] = field(default_factory=dict)
    """What each container with a slice of this card uses of it."""
    ungranted: dict[ContainerKey, Share] = field(default_factory=dict)
    host_processes: dict[int, Share] = field(default_factory=dict)
    """By PID, the processes of no pod."""
    unseen: dict[int, Share] = field(default_factory=dict)
    """Processes missing from /proc, which could be anyone's."""
    mps_servers: dict[int, Share] = field(default_factory=dict)
    """They have no grant, and belong there all the same."""
    pids: dict[ContainerKey, list[int]] = field(default_factory=dict)
    """The processes behind `granted`."""
    untraced_bytes: int | None = None
    """In use, and no process accounts for it. None where the card cannot tell."""

    @property
    def unmanaged(self) -> Share:
        groups = (self.ungranted, self.host_processes, self.mps_servers)
        return sum((share for group in groups for share in group.values()), NOTHING)

    @property
    def total(self) -> Share:
        untraced = Share(memory_bytes=self.untraced_bytes or 0)
        return sum((*self.granted.values(), *self.unseen.values(), untraced), self.unmanaged)


@dataclass(frozen=True, slots=True)
class Reading:
    at: float = 0
    containers: Mapping[ContainerKey, MeteredContainer] = field(default_factory=dict)
    cards: Mapping[str, CardReading] = field(default_factory=dict)
    """By UUID, for the cards that can tell."""

    def use(self, container: MeteredContainer, uuid: str) -> Share | None:
        card = self.cards.get(uuid)
        return None if card is None else card.granted.get(container.key, NOTHING)

    def pids(self, container: MeteredContainer) -> set[int]:
        return {pid for card in self.cards.values() for pid in card.pids.get(container.key, ())}

    def untraced_beyond_grants(self, uuid: str) -> int:
        """The most of a card's untraced memory that can lie outside every grant.

        It may belong to any process there, so only the smallest unused grant is sure to cover it.
        """
        card = self.cards[uuid]
        unused = [
            max(0, piece.memory_bytes - use.memory_bytes)
            for key, use in card.granted.items()
            for piece in self.containers[key].granted
            if piece.uuid == uuid
        ]
        others = card.ungranted or card.host_processes or card.unseen or card.mps_servers
        return max(0, (card.untraced_bytes or 0) - (0 if others else min(unused, default=0)))

    def kept_from_new_pods(self, uuid: str, before: int) -> int:
        """Besides containers' excess. `before` is what was kept until now."""
        card = self.cards[uuid]
        traced = card.unmanaged.memory_bytes
        # A grant that comes later does not cover what was there before it.
        still_there = min(before, traced + (card.untraced_bytes or 0))
        return max(still_there, traced + self.untraced_beyond_grants(uuid))


def metered_containers(
    pods: Mapping[str, PodRecord],
    checkpoint: Sequence[CheckpointEntry],
    inventory: Inventory | None = None,
) -> dict[ContainerKey, MeteredContainer]:
    """What was handed out counts for more than an annotation, which can be edited."""
    receipts = {entry.pod_uid: given for entry in checkpoint if (given := handed_out(entry))}
    shares = {(each.pod_uid, each.container): got for each in checkpoint if (got := _mps(each))}
    unmetered = _unmetered(pods, checkpoint, inventory) if inventory and inventory.parts else {}
    containers = {}
    for uid, record in pods.items():
        allocation = record.holding(receipts.get(uid))
        for spec, _ in containers_of(record.stored):
            grant = None if isinstance(allocation, str) else allocation.grant_for(spec.name)
            key, slices = (uid, spec.name), grant.slices if grant else ()
            containers[key] = MeteredContainer(
                record.stored, spec.name, slices, shares.get(key, ()), unmetered.get(key, {})
            )
    return containers


def _unmetered(
    pods: Mapping[str, PodRecord], checkpoint: Sequence[CheckpointEntry], inventory: Inventory
) -> dict[ContainerKey, dict[str, float]]:
    cards, parts = {it.uuid: it for it in inventory.gpus}, {it.device: it for it in inventory.parts}
    held = defaultdict[ContainerKey, list[str]](list)
    for entry in checkpoint:
        if entry.resource != names.GPU_SHARED and not _mps(entry):
            held[entry.pod_uid, entry.container] += entry.device_ids
    found: dict[ContainerKey, dict[str, float]] = {}
    for uid, record in pods.items():
        # The kubelet gives an init container's devices to the next container, which then has them.
        specs = containers_of(record.stored)
        holders = {it: spec.name for spec, _ in specs for it in held.get((uid, spec.name), ())}
        for device_id, name in holders.items():
            if (part := parts.get(device_of(device_id))) and part.card in cards:
                gpus = found.setdefault((uid, name), {})
                portion = portion_of(cards[part.card], part.profile, part.replicas)
                gpus[part.card] = gpus.get(part.card, 0) + float(portion.gpus)
    return found


def _mps(entry: CheckpointEntry) -> tuple[Slice, ...]:
    """The share of a card in MPS mode, as the container was told of it."""
    core, size = (
        entry.envs.get(key, "") for key in (names.CORE_PERCENT_ENV, names.MEMORY_BYTES_ENV)
    )
    if entry.resource == names.GPU_SHARED or not (core.isdecimal() and size.isdecimal()):
        return ()
    cards = sorted(set(map(device_of, entry.device_ids)))
    return tuple(Slice(card, int(core), int(size)) for card in cards)


def attribute(
    activity: Mapping[str, Activity],
    container_ids: Mapping[int, str | None],
    containers: Sequence[MeteredContainer],
    mps_servers: Set[int] = frozenset(),
) -> dict[str, CardReading]:
    """`container_ids` has, for each PID, what `cgroups.container_of` gives."""
    by_id = {found: each for each in containers if (found := each.pod.container_ids.get(each.name))}
    cards = {}
    for uuid, seen in activity.items():
        card = cards[uuid] = CardReading(seen.core_known, untraced_bytes=seen.untraced_bytes)
        for process in seen.processes:
            share = Share(process.core_percent, process.memory_bytes)
            container_id = container_ids[process.pid]
            if container_id is None:
                card.unseen[process.pid] = share
                continue
            container = by_id.get(container_id)
            # Before the servers, or a process could hide from its grant by taking their name.
            if container and any(piece.uuid == uuid for piece in container.granted):
                card.granted[container.key] = card.granted.get(container.key, NOTHING) + share
                card.pids.setdefault(container.key, []).append(process.pid)
            elif process.pid in mps_servers:
                card.mps_servers[process.pid] = share
            elif container:
                card.ungranted[container.key] = card.ungranted.get(container.key, NOTHING) + share
            else:
                card.host_processes[process.pid] = share
    return cards
