"""What the scheduler knows, for those outside it to read."""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from gpuslice.domain.demand import Demand
from gpuslice.domain.footprint import Footprint
from gpuslice.domain.gang import Membership
from gpuslice.domain.gang_unit import OwnerKey
from gpuslice.domain.inventory import Gpu
from gpuslice.domain.measured_use import PodUse
from gpuslice.domain.node_rules import NodeRules
from gpuslice.domain.node_state import NodeState
from gpuslice.domain.past_use import PastUse
from gpuslice.domain.placement import Placement
from gpuslice.domain.refusal import Refusal
from gpuslice.domain.team_quota import CARDS, Amounts, TeamQuota
from gpuslice.scheduling.packing.totals import ClusterTotals
from gpuslice.scheduling.pods import PendingPod, UnboundPod
from gpuslice.scheduling.promise import Promise, State
from gpuslice.scheduling.room.reservations import Reservations
from gpuslice.scheduling.state.books import Books
from gpuslice.scheduling.state.nodes import SMALLEST_SAMPLE
from gpuslice.scheduling.state.roster import Shortfall
from gpuslice.scheduling.teams.shares import fair_shares
from gpuslice.scheduling.teams.team import Team, Total


class TeamUse(NamedTuple):
    quota: TeamQuota
    # What its bound pods have, with those of the teams below it.
    used: Amounts


class PartBound(NamedTuple):
    """A gang that holds cards below its minimum."""

    title: str
    names: frozenset[str]
    bound: int
    minimum: int
    # By the name of the gang, or of each joined one.
    needs: Mapping[str, int]


class Counts(NamedTuple):
    waiting_gangs: int
    part_bound_gangs: int
    reservations: int


class View:
    def __init__(self, books: Books, reservations: Reservations) -> None:
        self._books = books
        self._ledger = books.ledger
        self._reservations = reservations

    # Nodes and cards.

    @property
    def node_names(self) -> Collection[str]:
        return self._books.nodes.names

    def may_be_a_sample(self, nodes: Collection[str]) -> bool:
        """Whether kube-scheduler may have stopped before it had seen every node."""
        return SMALLEST_SAMPLE <= len(nodes) < len(self._books.nodes)

    def node(self, name: str) -> NodeState:
        return self._ledger.placer.node(name)

    def labels(self, node: str) -> Mapping[str, str]:
        return self._books.nodes.labels(node)

    def suitable(self, rules: NodeRules) -> Mapping[str, tuple[int, int]]:
        """Each node that the rules allow, and how much they prefer it."""
        return self._books.nodes.suitable(rules)

    def matching(self, rules: NodeRules) -> list[str]:
        """By their labels alone."""
        return self._books.nodes.matching(rules)

    def gpu(self, node: str, card: str) -> Gpu | None:
        return self._ledger.gpu(node, card)

    def totals(self) -> ClusterTotals:
        return self._ledger.placer.totals()

    def place(self, demand: Demand, node: str) -> Placement | Refusal:
        return self._ledger.placer.place(demand, node)

    def with_cards_for(self, demand: Demand, nodes: Sequence[str]) -> list[str]:
        return self._ledger.placer.filter(demand, nodes)[0] if nodes else []

    # Pods and their promises.

    def promise(self, uid: str) -> Promise | None:
        return self._ledger.get(uid)

    def promises(self, state: State) -> Mapping[str, Promise]:
        return self._ledger.in_state(state)

    def promises_on(self, node: str) -> Mapping[str, Promise]:
        return self._ledger.promises_on(node)

    def footprints_on(self, node: str) -> dict[str, Footprint]:
        return self._ledger.footprints_on(node)

    def is_occupied(self, node: str) -> bool:
        return self._ledger.is_occupied(node)

    def has_room(self, uid: str) -> bool:
        return self._ledger.has_room(uid)

    def overdue(self, now: float) -> list[str]:
        """The pods that have been terminating for too long."""
        return [it for it in self._ledger.leaving if not self._ledger.is_on_its_way_out(it, now)]

    def measured_on(self, node: str) -> Mapping[str, PodUse]:
        """By UID, from its agent's record if that is current."""
        return self._books.measurements.on(node)

    @property
    def any_quiet(self) -> bool:
        return self._books.measurements.any_quiet()

    def idle_seconds(self, uid: str, now: float) -> int:
        """Of a bound pod that is past its idle timeout. Zero for any other."""
        promise = self._ledger.in_state(State.BOUND).get(uid)
        return self._books.offers.idle_seconds(uid, promise, now) if promise else 0

    def any_pod_below(self, priority: int) -> bool:
        return self._ledger.any_pod_below(priority)

    @property
    def has_room_to_offer(self) -> bool:
        """Room that came free after the last tick had offered what there was."""
        return bool(self._ledger.roomier)

    @property
    def any_unbound(self) -> bool:
        return bool(self._books.pods)

    def unbound(self, uid: str) -> UnboundPod | None:
        return pod.spec if (pod := self._books.pods.get(uid)) else None

    def moved_from(self, uid: str) -> str:
        """Of an unbound pod that replaces one which was moved: the node which that left."""
        return pod.moved_from if (pod := self._books.pods.get(uid)) else ""

    def vouched(self, uid: str) -> Mapping[str, frozenset[str]]:
        """The nodes on which kube-scheduler would take the pod, with the victims it asks for."""
        return pod.vouched if (pod := self._books.pods.get(uid)) else {}

    def claimants(self, uid: str) -> set[str]:
        """The pod, and the other unbound members of its gang."""
        return {uid, *(gang.unbound if (gang := self._books.roster.gang_of(uid)) else ())}

    def declined(self, uid: str) -> Collection[str]:
        """The nodes that had room for it or its gang, and that kube-scheduler did not offer."""
        claimant = self._books.roster.gang_of(uid) or self._books.pods.get(uid)
        return claimant.declined if claimant else ()

    # Teams and gangs.

    def teams(self) -> list[TeamUse]:
        """Each comes before those below it."""
        teams = (team for team in self._books.teams if team.has_quota)
        return [TeamUse(team.quota, team.sums[Total.BOUND]) for team in teams]

    def team(self, name: str) -> TeamUse | None:
        team = self._books.teams.named(name)
        return TeamUse(team.quota, team.sums[Total.BOUND]) if team else None

    def teams_of(self, pod: UnboundPod) -> list[str]:
        """The team that it is charged to, and those above it. Empty with no quota."""
        team = self._books.teams.of(pod)
        return [it.quota.name for it in team.line] if team and team.has_quota else []

    def fair_shares(self, waiting: Iterable[UnboundPod] = ()) -> dict[str, float]:
        """In percent of a card. `waiting` are pods that the scheduler may not have been told of."""
        books, wanted = self._books, defaultdict[Team, float](float)
        pods = {it.uid: PendingPod(it, (0, 0, 0)) for it in waiting} | books.pods
        for team in books.teams:
            own = (it for uid, it in team.charges.items() if uid not in pods)
            wanted[team] += float(sum(it.amounts.get(CARDS, 0) for it in own))
        for pod in pods.values():
            if (its := books.teams.of(pod.spec)) and not books.fitter.without_team(pod):
                wanted[its] += books.fitter.cards_for(pod)
        models = self.totals().by_model.values()
        cut = sum(gpu.serves_partitions for it in self.node_names for gpu in self.node(it).gpus)
        free = sum(it.core_percent for it in models) + 100 * cut - self._outside_teams()
        shares = fair_shares(books.teams, books.fairness, free, wanted)
        return {team.quota.name: share for team, share in shares.items()}

    def past_use(self, now: float) -> PastUse:
        return self._books.fairness.past_use(now)

    def _outside_teams(self) -> float:
        teams, bound = self._books.teams, self._ledger.in_state(State.BOUND).values()
        holders = (it for it in bound if teams.has_cards(it.footprint))
        return sum(teams.cards_in(it.footprint) for it in holders if not teams.of(it))

    def protects(self, pod: UnboundPod) -> bool:
        return self._books.teams.protects(pod)

    def is_in_a_gang(self, uid: str) -> bool:
        return self._books.roster.gang_of(uid) is not None

    @property
    def any_gangs(self) -> bool:
        return any(self._books.roster)

    def gang_names(self, membership: Membership) -> frozenset[str]:
        """Of the gang, and those that it is joined with."""
        return self._books.roster.key_of(membership).names

    def gang_key(self, membership: Membership) -> Hashable:
        """Equal for pods that start together. The steps of one job share their names."""
        return self._books.roster.key_of(membership)

    def gang_terms(self, uid: str) -> str | None:
        """What a member's Binding records."""
        pod = self._books.pods.get(uid)
        return pod.gang_terms if pod and pod.spec.membership else None

    def outdated_gang_terms(self) -> dict[str, Promise]:
        """The members whose recorded terms would mislead a new leader."""
        uids = (uid for gang in self._books.roster for uid in gang.run.outdated)
        return {uid: promise for uid in uids if (promise := self._ledger.get(uid))}

    @property
    def gang_owners(self) -> Collection[OwnerKey]:
        return self._books.roster.owners

    def pod_groups_in_use(self) -> set[tuple[str, str]]:
        """By API group and NAMESPACE/NAME. Other schedulers' gangs have no slices."""
        ours = (gang for gang in self._books.roster if gang.unbound or gang.run.holders)
        return {(it.api_group, it.gang) for gang in ours for it in gang.stated if it.api_group}

    def part_bound_gangs(self) -> Iterator[PartBound]:
        for gang in sorted(self._books.roster, key=str):
            short = self._books.roster.shortfall(gang)
            if isinstance(short, Shortfall) and short.is_part_bound:
                needs = Counter(
                    it.partition("#")[0] for it in (short.needs + short.missing).elements()
                )
                yield PartBound(str(gang), gang.names, len(short.placed), short.minimum, needs)

    def counts(self) -> Counts:
        gangs = self._books.roster.waiting
        part_bound = sum(gang.part_bound_since is not None for gang in gangs)
        return Counts(len(gangs), part_bound, len(self._reservations))
