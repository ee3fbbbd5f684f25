"""Who has what of each card, and what is left."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from gpuslice.domain.demand import CardFilter
from gpuslice.domain.errors import UserError
from gpuslice.domain.inventory import NOTHING, Enforcement, Excess, Gpu, Mode, Share
from gpuslice.domain.kept_room import Kept
from gpuslice.domain.koordinator_record import minor_key
from gpuslice.domain.node_state import NodeState
from gpuslice.domain.quantity import readable_bytes
from gpuslice.domain.request import MIN_MEMORY_BYTES, RequestError
from gpuslice.domain.steps import Steps, finish
from gpuslice.kube.pods import demand_of, headroom_of
from gpuslice.reports.base import Report, naturally
from gpuslice.reports.snapshot import Snapshot
from gpuslice.reports.status.closures import card_fault, kept_on, node_fault
from gpuslice.reports.status.reservations import Reservation, reservations_of
from gpuslice.reports.status.sizes import PodSizes, Size
from gpuslice.reports.status.teams import TeamUse, quota_faults, teams_of
from gpuslice.reports.status.waiting import waits_for_gpu


class PodUse(Report, kw_only=True):
    namespace: str
    name: str
    core: int
    memory_bytes: int
    # It reserves no compute, and runs on what others leave unused.
    opportunistic: bool = False
    # It is past its idle timeout, so a pod that waits may take its slices.
    offered: bool = False
    # None if it may use no more than it was granted.
    limit_bytes: int | None = None
    # It has been deleted, and holds its slice until it has stopped.
    terminating: bool = False


class CardUse(Report, kw_only=True):
    uuid: str
    minor: int
    model: str
    mode: str
    healthy: bool
    note: str
    # What the card sells, which is more than it has under overcommit.
    core: int
    memory_bytes: int
    granted_core: int
    granted_memory_bytes: int
    # Neither of these is given to new pods.
    unmanaged_bytes: int
    over_grant: list[Excess]
    # Why it takes no new pod, however much of it is not granted.
    closed: str = ""
    # What a new pod could have. Zero on a card that is closed.
    free_core: int
    free_memory_bytes: int
    # Whether the free part is too little for every GPU pod now in the cluster.
    stranded: bool
    pods: list[PodUse]

    @property
    def sells_slices(self) -> bool:
        return self.mode in (Mode.SLICES, Mode.DRAINING)


class NodeUse(Report, kw_only=True):
    name: str
    # Why the node takes no GPU pod.
    fault: str
    enforcement: Enforcement
    cards: list[CardUse]


class LargestFit(Report, kw_only=True):
    node: str
    minor: int
    core: int
    memory_bytes: int


class Totals(Report, kw_only=True):
    nodes: int
    cards: int
    unhealthy_cards: int
    # These are left out of the amounts below.
    cards_in_other_modes: int
    core: int
    memory_bytes: int
    granted_core: int
    granted_memory_bytes: int
    free_memory_bytes: int
    stranded_memory_bytes: int
    largest_slice: LargestFit | None
    most_whole_cards_on_a_node: int
    waiting_pods: int


class Usage(Report, kw_only=True):
    nodes: list[NodeUse]
    totals: Totals
    teams: list[TeamUse]
    reservations: list[Reservation]
    # About the quotas that make no team.
    quota_faults: list[str] = []


@dataclass(frozen=True)
class Selection:
    """Which cards to report. By default, all."""

    # Names, or patterns with *.
    nodes: tuple[str, ...] = ()
    model: str | None = None
    namespace: str | None = None
    free: bool = False
    unhealthy: bool = False

    def require_nodes(self, snapshot: Snapshot) -> None:
        for pattern in self.nodes:
            if not any(fnmatchcase(name, pattern) for name in snapshot.nodes | snapshot.devices):
                raise UserError(f"no node is called {pattern[:253]!r}")

    def has_node(self, name: str) -> bool:
        return not self.nodes or any(fnmatchcase(name, pattern) for pattern in self.nodes)

    def has_card(self, card: CardUse) -> bool:
        models = CardFilter(include_models=frozenset([self.model] if self.model else []))
        return (
            models.accepts_model(card.model)
            and (not self.namespace or any(pod.namespace == self.namespace for pod in card.pods))
            and (not self.free or card.free_memory_bytes > 0)
            and not (self.unhealthy and card.healthy)
        )

    @property
    def has_unreadable_devices(self) -> bool:
        return not (self.model or self.namespace or self.free)


def describe_excess(excess: Excess) -> str:
    granted = excess.granted_bytes
    limit = f", with a limit of {readable_bytes(excess.limit_bytes)}" * bool(excess.limit_bytes)
    return (
        f"container {excess.container} of pod {excess.namespace}/{excess.pod} uses up to "
        f"{readable_bytes(granted + excess.excess_bytes)} on a grant of {readable_bytes(granted)}"
        f"{limit}"
    )


def usage_of(snapshot: Snapshot, wanted: Selection) -> Usage:
    return finish(making_usage(snapshot, wanted))


def making_usage(snapshot: Snapshot, wanted: Selection) -> Steps[Usage]:
    sizes, waiting = yield from _workload(snapshot)
    nodes, kept = (
        [],
        sorted(reservations_of(snapshot).values(), key=lambda it: (naturally(it.node), it.pod)),
    )
    for name in filter(wanted.has_node, sorted(snapshot.devices, key=naturally)):
        yield
        state = snapshot.state(name)
        fault, reserved = node_fault(snapshot, state), [it for it in kept if it.node == name]
        cards = [*filter(wanted.has_card, _cards(snapshot, state, sizes, fault, reserved))]
        if cards or (state.device_fault and wanted.has_unreadable_devices):
            limits = state.inventory.enforcement if state.inventory else Enforcement()
            nodes.append(NodeUse(name=name, fault=fault, enforcement=limits, cards=cards))
    yield
    teams = teams_of(snapshot, wanted.namespace)
    yield
    return Usage(
        nodes=nodes,
        totals=totals_of(nodes, waiting),
        teams=teams,
        reservations=[it for it in kept if wanted.has_node(it.node)],
        quota_faults=quota_faults(snapshot, wanted.namespace),
    )


def _workload(snapshot: Snapshot) -> Steps[tuple[PodSizes, int]]:
    sizes: set[Size] = set()
    waiting = 0
    for pod in snapshot.pods.values():
        yield
        waiting += waits_for_gpu(pod)
        try:
            demand = demand_of(pod)
        except RequestError:
            continue
        sizes.update((c.request, demand.cpu_millis, demand.ram_bytes) for c in demand.containers)
    return PodSizes(sizes), waiting


def _cards(
    snapshot: Snapshot,
    node: NodeState,
    sizes: PodSizes,
    fault: str,
    reserved: Sequence[Reservation],
) -> list[CardUse]:
    pods: dict[str, list[PodUse]] = {}
    for uid, promise in snapshot.view.promises_on(node.name).items():
        pod = snapshot.pods[uid].metadata
        for card, share in promise.footprint.shares:
            its = snapshot.view.gpu(node.name, card) if promise.footprint.memory_limit else None
            more = sum(headroom_of(snapshot.pods[uid], its).values()) if its else 0
            pods.setdefault(card, []).append(
                PodUse(
                    namespace=pod.namespace,
                    name=pod.name,
                    core=share.core,
                    memory_bytes=share.memory_bytes,
                    opportunistic=bool(promise.marks.spare_core),
                    offered=bool(snapshot.view.idle_seconds(uid, snapshot.now)),
                    limit_bytes=share.memory_bytes + more if more else None,
                    terminating=bool(pod.deletion_timestamp),
                )
            )
    cards, kept = [], [*kept_on(snapshot, node.name)]
    for index, gpu in enumerate(node.gpus):
        closed = fault or card_fault(gpu) or _set_aside(gpu, reserved, kept)
        free, used = NOTHING if closed else _free(node, index, kept), node.used[index]
        cards.append(
            CardUse(
                uuid=gpu.uuid,
                minor=gpu.minor,
                model=gpu.model,
                mode=gpu.mode.value,
                healthy=gpu.healthy,
                note=gpu.note,
                core=gpu.core,
                memory_bytes=gpu.capacity.memory_bytes,
                granted_core=used.core,
                granted_memory_bytes=used.memory_bytes,
                unmanaged_bytes=gpu.outsiders_bytes,
                over_grant=list(gpu.over_grant),
                closed=closed,
                free_core=max(free.core, 0),
                free_memory_bytes=free.memory_bytes,
                stranded=free.memory_bytes > 0 and _stranded(node, gpu, free, sizes),
                pods=pods.get(gpu.uuid, []) + pods.get(minor_key(gpu.minor), []),
            )
        )
    return cards


def _set_aside(gpu: Gpu, reserved: Sequence[Reservation], kept: Sequence[Kept]) -> str:
    if any(gpu.minor in it.minors or not it.minors for it in reserved):
        return "it is reserved for a pod that waits"
    return "the node is kept for a pod that waits" * any(it.closes_node for it in kept)


def _free(node: NodeState, card: int, kept: Sequence[Kept]) -> Share:
    """Nothing without a slot and some memory, since every slice takes those."""
    gpu, free = node.gpus[card], node.free(card)
    for it in (it for each in kept for it in each.slices if it.uuid == gpu.uuid):
        free -= Share(it.core, it.memory_bytes, it.slots)
    # A card of unknown size is sold whole.
    least = MIN_MEMORY_BYTES if gpu.memory_bytes else 0
    return free if free.slots > 0 and free.memory_bytes >= least else NOTHING


def _stranded(node: NodeState, gpu: Gpu, free: Share, sizes: PodSizes) -> bool:
    cpu, ram = node.cpu_millis - node.used_cpu_millis, node.ram_bytes - node.used_ram_bytes
    return sizes.all_exceed(gpu, free, cpu, ram)


def totals_of(nodes: list[NodeUse], waiting_pods: int = 0) -> Totals:
    cards = [card for node in nodes for card in node.cards]
    sliced = [card for card in cards if card.sells_slices]
    fits = (
        LargestFit(
            node=node.name,
            minor=card.minor,
            core=card.free_core,
            memory_bytes=card.free_memory_bytes,
        )
        for node in nodes
        for card in node.cards
        if card.free_memory_bytes
    )
    return Totals(
        nodes=len(nodes),
        cards=len(cards),
        unhealthy_cards=sum(not card.healthy for card in cards),
        cards_in_other_modes=len(cards) - len(sliced),
        core=sum(card.core for card in sliced),
        memory_bytes=sum(card.memory_bytes for card in sliced),
        granted_core=sum(card.granted_core for card in cards),
        granted_memory_bytes=sum(card.granted_memory_bytes for card in cards),
        free_memory_bytes=sum(card.free_memory_bytes for card in cards),
        stranded_memory_bytes=sum(card.free_memory_bytes for card in cards if card.stranded),
        largest_slice=max(fits, key=lambda fit: (fit.memory_bytes, fit.core), default=None),
        most_whole_cards_on_a_node=max((sum(map(_idle, node.cards)) for node in nodes), default=0),
        waiting_pods=waiting_pods,
    )


def _idle(card: CardUse) -> bool:
    whole = card.free_core >= card.core and card.free_memory_bytes >= card.memory_bytes
    return whole and not card.pods
