"""A scheduler on a snapshot of the cluster, on which `explain`, `defrag` and `drain` try things."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Collection, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from fractions import Fraction
from math import inf
from typing import NamedTuple

from msgspec.structs import replace

from gpuslice.domain.demand import Demand
from gpuslice.domain.footprint import footprint_of
from gpuslice.domain.gang import Holdup, Wait
from gpuslice.domain.node_rules import NodeRules
from gpuslice.domain.past_use import PastUse
from gpuslice.domain.placement import SearchBudget
from gpuslice.domain.refusal import Refusal
from gpuslice.domain.site import Site
from gpuslice.domain.steps import finish
from gpuslice.scheduling.gangs.domains import unknown_required, unmet_wishes
from gpuslice.scheduling.gangs.planner import Task, lead_of
from gpuslice.scheduling.gangs.seating import Seating
from gpuslice.scheduling.patience import Patience
from gpuslice.scheduling.placer import Placer
from gpuslice.scheduling.plan import Budgets, Facts, Plan, Remedy
from gpuslice.scheduling.pods import PendingPod, UnboundPod, rank_of
from gpuslice.scheduling.promise import Promise, State
from gpuslice.scheduling.room.consolidation import consolidate, evacuate, tenants_of
from gpuslice.scheduling.room.gang_moves import movers_with, why_gang_stays
from gpuslice.scheduling.room.relocator import replacement_of
from gpuslice.scheduling.room.reservations import reservation_on
from gpuslice.scheduling.room.rules import why_not_moved
from gpuslice.scheduling.room.search import find_room
from gpuslice.scheduling.scheduler import Scheduler
from gpuslice.scheduling.teams.order import waiting_order
from gpuslice.scheduling.teams.team import User


class GangTrial(NamedTuple):
    name: str
    # Why it is not known how many members it needs. The rest then means nothing.
    holdup: Holdup | None = None
    minimum: int = 0
    # How many members it still needs, and how many of those do not exist.
    needed: int = 0
    absent: int = 0
    # The member by which it claims room.
    lead: str = ""
    topology_key: str = ""
    # A clause about what it asks of the topology in vain.
    unmet_wishes: str = ""
    # The UIDs of the members that hold cards while it is below its minimum.
    bound: Collection[str] = ()
    # Whether it fits. If so its members have their slices. Either way: where each that fits goes.
    fits: bool = False
    nodes: Mapping[str, str] = {}
    # The first member that found no room, and the limit that stopped one, if any did.
    stuck: str = ""
    at_max: Refusal | None = None


class Level(NamedTuple):
    """Whose limit stops a pod: a team's, or that of one user of the team."""

    team: str
    is_user: bool
    # Else it is the min, inside which a pod that is not preemptible has to stay.
    is_max: bool
    # As "team red" and "cards: 2".
    account: str
    limit: str
    # Empty if nothing is.
    left: str
    # Whether the pod would pass it even if no other ran.
    is_too_large: bool


class Rehearsal(Scheduler):
    def __init__(self, patience: Patience | None = None) -> None:
        patience = dataclasses.replace(patience or Patience(), reserve_after=0)
        # Nobody else waits for it, so its searches need no bound.
        super().__init__(Placer(), inf, patience)
        # It cannot know who has been warned, nor follow records as they come.
        self._books.offers.needs_notice = False

    def remember(self, past: PastUse, now: float) -> None:
        """Bring the extender's record up to now."""
        self.past_use_restored(past)
        self._books.fairness.advance(now)

    # Changes that are only imagined.

    @contextmanager
    def what_if(self) -> Iterator[None]:
        """Whatever is placed or removed inside is undone."""
        pending, departures = set(self._pods), self._moves.departures.copy()
        with self._ledger.what_if():
            try:
                yield
            finally:
                for uid in self._pods.keys() - pending:
                    self.pod_withdrawn(uid)
                self._moves.departures = departures

    def learn_from(self, demand: Demand) -> None:
        self._ledger.learn(demand)

    def keep_room_for(self, spec: UnboundPod, now: float) -> None:
        """Its reservation now, and any other room that is kept for it at `Room.take_over`."""
        self.track(replace(spec, membership=None), now)
        if spec.reserved and (kept := reservation_on(self._ledger, spec, spec.reserved)):
            self._ledger.put(spec.uid, kept)

    def give_up_room(self, uid: str) -> None:
        """Of a pod that is about to be tried, so that what is kept for it is not in its way."""
        if uid in self._ledger.in_state(State.NOMINATED):
            self._ledger.drop(uid)

    def remove(self, uid: str) -> None:
        self._ledger.drop(uid)

    def hold(self, uid: str, node: str) -> None:
        self._books.fitter.grant(self._pods[uid], node, State.HELD)

    def charge_partitions(self, spec: UnboundPod, node: str) -> None:
        """Which have yet to be made there."""
        promise = Promise(
            state=State.HELD,
            footprint=footprint_of(node, spec.demand, {}),
            priority=spec.priority,
            namespace=spec.namespace,
            marks=spec.marks,
        )
        self._ledger.put(spec.uid, promise)

    def vouch(self, uid: str, nodes: Collection[str]) -> None:
        """As if kube-scheduler had offered the pod these nodes."""
        self._pods[uid].vouched = dict.fromkeys(nodes, frozenset())
        self._pods[uid].evicts_after = 0.0  # It is known that no card will be partitioned for it.

    def leave_gang(self, uid: str) -> None:
        """So that no later trial gives its gang a turn. It keeps the room that was made for it."""
        if gang := self._books.roster.gang_of(uid):
            gang.nominees = {}
        self._gangs.set_member(uid, None, 0)

    # Questions about one pod.

    def in_line(self, specs: Sequence[UnboundPod]) -> Iterator[UnboundPod]:
        """The next is chosen only when it is asked for, so place each before that."""
        pods = [PendingPod(it, (rank_of(it, 0)[0], at, 0)) for at, it in enumerate(specs)]
        return (it.spec for it in waiting_order(self._books, sorted(pods, key=lambda it: it.rank)))

    def has_favourites(self, rules: NodeRules) -> bool:
        return self._nodes.has_favourites(rules)

    def at_limit(self, spec: UnboundPod) -> Refusal | None:
        return self._books.fitter.at_limit(_lone(spec))

    def stopped_at(self, spec: UnboundPod) -> Level | None:
        fitter, pod = self._books.fitter, _lone(spec)
        for first in fitter.stopped_by(pod):
            account, total, unit = limit = (too_large := fitter.too_large_for(pod)) or first
            team = account.team if isinstance(account, User) else account
            left = limit.bound - account.used(total, unit) if unit else 0
            return Level(
                team=team.quota.name,
                is_user=team is not account,
                is_max=limit.is_max,
                account=str(account),
                limit=str(limit),
                left=unit.describe(Fraction(left)) if unit and left > 0 else "",
                is_too_large=too_large is not None,
            )
        return None

    def cards_for(self, spec: UnboundPod) -> float:
        """In percent of a card."""
        return self._books.fitter.cards_for(_lone(spec))

    def limit_on(self, spec: UnboundPod, node: str) -> Refusal | None:
        return self._books.fitter.objection_on(_lone(spec), node)

    def refusals(self, spec: UnboundPod, nodes: Sequence[str]) -> dict[Refusal, list[str]]:
        return self._books.fitter.filter(_lone(spec), nodes, SearchBudget())[1] if nodes else {}

    def team_of(self, spec: UnboundPod, copies: int = 1) -> tuple[str, bool] | None:
        """Its name, which is empty without a quota, and whether all would be inside its min."""
        if self._teams.of(spec) is None:
            return None
        return self._teams.name_of(spec), self._books.fitter.is_inside_min([_lone(spec)] * copies)

    def in_the_way(
        self, spec: UnboundPod, nodes: Collection[str], staying: Container[str], now: float
    ) -> Plan | None:
        """The fewest pods, on one of the nodes, whose end would leave its cards room for it."""
        fork, demand = self._books.fork(), replace(spec.demand, cpu_millis=0, ram_bytes=0)
        pod = _lone(UnboundPod(uid="", demand=demand))
        for uid in [it for node in nodes for it in fork.ledger.promises_on(node) if it in staying]:
            if (promise := fork.ledger.get(uid)) and promise.state is State.BOUND:
                fork.ledger.drop(uid)
                fork.ledger.put(uid, replace(promise, state=State.CLOSED, leaves_by=None))
        task = Task(pods=[pod], only={"": dict.fromkeys(nodes)})
        plan = finish(find_room(fork, task, Remedy.RESERVE, Facts(), now))
        return plan if isinstance(plan, Plan) and plan.awaited else None

    # Gangs.

    def try_gang(self, uid: str, is_clear: Callable[[PendingPod, str], bool]) -> GangTrial:
        gang, planner = self._books.roster.gang_of(uid), self._gangs.planner
        assert gang
        self._gangs.kept.lift(gang)
        self._gangs.kept.drop_nominations(gang)
        if isinstance(short := self._books.roster.shortfall(gang), Holdup):
            return GangTrial(str(gang), holdup=short)
        if unknown := unknown_required(self._nodes, gang.stated):
            return GangTrial(str(gang), holdup=Holdup(Wait.UNREADABLE, unknown))
        trial = GangTrial(str(gang), None, short.minimum, short.needs.total(), short.absent)
        if short.absent:
            return trial
        task = dataclasses.replace(Task.of(short), is_clear=is_clear)
        seating = planner.plan(task, SearchBudget(), count=True)
        extras = self._extras(task, seating) if seating.complete and short.needs else {}
        return trial._replace(
            lead=lead_of(task.pods).uid,
            topology_key=task.topology_key or max(it.levels.set_key for it in gang.stated),
            unmet_wishes=unmet_wishes(self._nodes, gang.stated),
            bound=[*short.placed] if short.may_be_released else (),
            fits=seating.complete,
            nodes={pod.uid: node for pod, node in (seating.nodes | extras).items()},
            stuck=(seating.stuck or task.pods[0]).uid,
            at_max=seating.at_max,
        )

    def _extras(self, task: Task, seating: Seating) -> dict[PendingPod, str]:
        """Members beyond the minimum, as far as they fit."""
        rest = [pod for pod in task.pods if pod not in seating.nodes]
        seated = [
            (it.spec.membership, node) for it, node in seating.nodes.items() if it.spec.membership
        ]
        anchors = [*task.anchors, *seated]
        more = dataclasses.replace(
            task, pods=rest, needs=Counter(), most=len(rest), anchors=anchors
        )
        return self._gangs.planner.plan(more, SearchBudget()).nodes if rest else {}

    # Moves.

    def forget_moves(self) -> None:
        """A person may move a pod that has just been moved."""
        self._replicas.expire(inf)

    def let_gangs_move(self) -> None:
        self._replicas.gangs_may_move = True

    def movers_with(self, uid: str) -> list[str]:
        return movers_with(self._books, uid)

    @property
    def any_consent(self) -> bool:
        return self._replicas.any_consent

    def consents(self, uid: str) -> bool:
        return self._replicas.consents(uid)

    def why_not_moved(self, uid: str, now: float, *, asked: bool = False) -> str:
        """Of a bound pod, as a clause. Empty if it may move."""
        if (gang := self._books.roster.gang_of(uid)) and uid in gang.run.holders:
            return why_gang_stays(self._books, gang, now)
        if uid not in self._replicas.bound:
            return "no controller would replace it"
        why = why_not_moved(self._books, uid, now, asked=asked)
        return f"it {why.value}" if why else ""

    def consolidate(self, most: int, budgets: Budgets, now: float) -> dict[str, Promise]:
        return finish(consolidate(self._books.fork(), most, budgets, now))

    def evacuate(self, site: Site, uids: Collection[str], now: float) -> dict[str, Promise]:
        return finish(evacuate(self._books.fork(), site, uids, now))

    def idle_after(self, moves: Mapping[str, Promise]) -> tuple[int, int]:
        """How many cards, and how many nodes."""
        fork = self._books.fork()
        for uid, kept in moves.items():
            fork.ledger.drop(uid)
            fork.ledger.put(replacement_of(uid), kept)
        tenants = tenants_of(fork, reservations=False).values()
        cards = sum(not uids for cards in tenants for uids in cards.values())
        return cards, sum(not any(cards.values()) for cards in tenants)


def _lone(spec: UnboundPod) -> PendingPod:
    return PendingPod(spec, (0, 0, 0))
