"""Fit a pod onto cards, within its team's limits.

Invariant: `grant` never takes a team or a user past a max, nor protected pods past their min.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import groupby
from typing import Any

from msgspec.structs import replace

from gpuslice.domain.allocation import peak_shares
from gpuslice.domain.demand import ContainerDemand, Demand, Role
from gpuslice.domain.eligibility import share_on
from gpuslice.domain.footprint import Footprint, footprint_of
from gpuslice.domain.inventory import NOTHING, UNLIMITED, Gpu, Share
from gpuslice.domain.placement import Placement, SearchBudget
from gpuslice.domain.refusal import Cause, Refusal
from gpuslice.domain.team_quota import CARDS, Amounts, Unit, charge
from gpuslice.scheduling.pods import PendingPod
from gpuslice.scheduling.promise import State
from gpuslice.scheduling.state.ledger import Ledger
from gpuslice.scheduling.state.measurements import Measurements
from gpuslice.scheduling.state.partitions import PartitionRoom
from gpuslice.scheduling.state.replicas import Replicas
from gpuslice.scheduling.teams.team import Limit, Team, Total
from gpuslice.scheduling.teams.usage import Teams

# What a pod of several containers costs depends on their cards, so each node has to be tried.
_MAX_NODES_TRIED = 50
# A card that no Device lists, and that another plugin hands out.
_NOT_OURS = Gpu(uuid="", minor=0, memory_bytes=0)


class Fitter:
    def __init__(
        self,
        ledger: Ledger,
        teams: Teams,
        replicas: Replicas,
        partitions: PartitionRoom,
        measurements: Measurements,
    ) -> None:
        self._ledger = ledger
        self._teams = teams
        self._measurements = measurements
        self._replicas = replicas
        self._partitions = partitions

    def demand(self, pod: PendingPod) -> Demand:
        """Without the kinds of card on which the pod would pass a limit."""
        return _without(self._beside_replicas(pod), self._over_limit(pod))

    def at_limit(self, pod: PendingPod) -> Refusal | None:
        """The refusal, if the pod would pass a limit on every card that could serve it."""
        limits = self.stopped_by(pod)
        return self.without_team(pod) or (_refusal(limits) if limits else None)

    def stopped_by(self, pod: PendingPod) -> list[Limit]:
        """One for each kind of card that could serve it, unless some kind has none."""
        team, over = self._team(pod), self._over_limit(pod)
        is_all = team and over and len(over) == len(dict(self._least_charges(pod, team)))
        return list(over.values()) if is_all else []

    def too_large_for(self, pod: PendingPod) -> Limit | None:
        """A limit that it would pass all by itself, if it would on every kind of card."""
        team, passed = self._team(pod), list[Limit | None]()
        for gpu, cost in self._least_charges(pod, team) if team else ():
            limits = self._teams.limits_of(team, pod.spec, [gpu]) if team else []
            beyond = (it for it in limits if not it.unit or cost.get(it.unit, 0) > it.bound)
            passed.append(next(beyond, None))
        return passed[0] if passed and all(passed) else None

    def without_team(self, pod: PendingPod) -> Refusal | None:
        why = self._teams.objection(pod.spec) if self._teams and pod.demand.takes_cards else ""
        return Refusal(Cause.NO_TEAM, detail=why) if why else None

    def cards_for(self, pod: PendingPod) -> float:
        """The least that it could cost, in percent of a card."""
        if pod.demand.only_partitions:
            return min(map(self._teams.cards_in, self._examples(pod)), default=0.0)
        kinds = filter(pod.demand.cards.accepts_kind, self._ledger.placer.kinds())
        costs = (_least_charge(pod.demand.containers, gpu, frozenset([CARDS])) for gpu in kinds)
        return float(min((it.get(CARDS, 0) for it in costs if it is not None), default=0))

    def allowance(self, pod: PendingPod, gpus: Sequence[Gpu]) -> Share:
        """A bound on what each max leaves any pod of its team and user on these cards."""
        team, most = self._team(pod), NOTHING if self.without_team(pod) else UNLIMITED
        limits = self._teams.limits_of(team, pod.spec) if team else []
        capacity = sum((it.capacity for it in gpus), NOTHING) if limits else NOTHING
        for limit in limits:
            account, total, unit = limit
            if unit and all(map(unit.counts, gpus)):
                left = max(account.quota.max[unit] - account.used(total, unit), 0)
                most = most.least(share := unit.at_most(left, gpus))
                if not capacity.within(share):
                    limit.note_refusal()
        return most

    def is_inside_min(self, pods: Sequence[PendingPod]) -> bool:
        """Whether all of them together would be, on some kind of card."""
        pods = [it for it in pods if it.spec.demand.takes_cards and not it.spec.marks.spare_core]
        if not (pods and (team := self._team(pods[0])) and team.quota.min):
            return False
        # What is kept for them already must not count twice.
        own = filter(None, (team.charges.get(pod.uid) for pod in pods))
        kept = [(-1, cost) for cost, totals, _ in own if Total.CLAIMED in totals]
        left = {unit: it - team.used(Total.CLAIMED, unit) for unit, it in team.quota.min.items()}
        if not kept and max(left.values()) < 0:
            return False
        alike = [list(some) for _, some in groupby(pods, lambda it: it.demand)]
        costs = [(len(some), dict(self._least_charges(some[0], team))) for some in alike]
        for gpu in (it for it in costs[0][1] if all(it in each for _, each in costs)):
            parts, units = [*kept, *((n, it[gpu]) for n, it in costs)], team.floors_on(gpu)
            if units and all(sum(it.get(u, 0) * n for n, it in parts) <= left[u] for u in units):
                return True
        return False

    def objection_on(self, pod: PendingPod, node: str, placement: Placement = ()) -> Refusal | None:
        """The limit that its partitions there would pass, with these slices."""
        team = self._team(pod)
        refusal = self._objection(pod, team, node, placement) if team else None
        return self.without_team(pod) or refusal

    def filter(
        self, pod: PendingPod, nodes: Sequence[str], budget: SearchBudget
    ) -> tuple[list[str], dict[Refusal, list[str]]]:
        fitting, refused = self._filter_by_cards(pod, nodes, budget)
        if not pod.demand.partitions:
            return fitting, refused
        passed, demand = list[str](), self.demand(pod)
        for node in fitting:
            outcome = self._lack_on(pod, node) or self._ledger.placer.place(demand, node, budget)
            refusal = (
                outcome if isinstance(outcome, Refusal) else self.objection_on(pod, node, outcome)
            )
            (refused.setdefault(refusal, []) if refusal else passed).append(node)
        return passed, refused

    def _filter_by_cards(
        self, pod: PendingPod, nodes: Sequence[str], budget: SearchBudget
    ) -> tuple[list[str], dict[Refusal, list[str]]]:
        placer, team = self._ledger.placer, self._team(pod)
        if refusal := self.at_limit(pod):
            return [], {refusal: list(nodes)}
        demand = self._beside_replicas(pod)
        fitting, refused = placer.filter(demand, nodes, budget)
        if pod.spec.marks.spare_core:
            fitting = self._with_spare_compute(pod, demand, fitting, refused, budget)
        if team is None:
            return fitting, refused
        over, passed = self._over_limit(pod), fitting
        demand, limits = _without(demand, over), [*over.values()]
        if over and fitting:
            passed, _ = placer.filter(demand, fitting, budget)
        if doubtful := self._may_pass_limit(pod, team):
            limits.append(doubtful)
            tried = ((it, placer.place(demand, it, budget)) for it in passed[:_MAX_NODES_TRIED])
            passed = [node for node, it in tried if not self._objection(pod, team, node, it)]
        if limits and (lost := sorted({*fitting} - {*passed})):
            refused[_refusal(limits)] = lost
        return passed, refused

    def grant(
        self,
        pod: PendingPod,
        node: str,
        state: State,
        budget: SearchBudget | None = None,
        **details: Any,
    ) -> Placement | Refusal:
        if refusal := self.without_team(pod) or self._lack_on(pod, node):
            return refusal
        team, spec, demand = self._team(pod), pod.spec, self.demand(pod)
        if spec.marks.spare_core:
            if isinstance(spare := self._on_spare_cards(pod, demand, node, budget), Refusal):
                return spare
            demand = spare
        if pod.kept and pod.kept.node == node:
            there = only_on(demand, pod.kept.cards)
            if not isinstance(self._ledger.placer.place(there, node, budget), Refusal):
                demand = there
        details |= {"priority": spec.priority, "namespace": spec.namespace, "marks": spec.marks}
        details |= {"serial": pod.serial, "objection": team and partial(self._excess, pod, team)}
        outcome = self._ledger.grant(pod.uid, demand, node, state, budget=budget, **details)
        # For the refusal to name the limit, if that is what ruled the node's cards out.
        is_ruled_out = isinstance(outcome, Refusal) and outcome.cause is Cause.FILTERED_OUT
        by_limit = is_ruled_out and self._over_limit(pod)
        return _refusal(by_limit.values()) if by_limit else outcome

    def untouched_grant(self, pod: PendingPod, node: str) -> Placement | None:
        """Unless a limit has been lowered since."""
        teams, promise = self._teams, self._ledger.get(pod.uid)
        if promise is None or self.without_team(pod):
            return None
        if self._team(pod) and not teams.are_within(teams.drawn_on([promise])):
            return None
        return self._ledger.untouched_grant(pod.uid, self._beside_replicas(pod), node)

    def _with_spare_compute(
        self,
        pod: PendingPod,
        demand: Demand,
        nodes: Sequence[str],
        refused: dict[Refusal, list[str]],
        budget: SearchBudget,
    ) -> list[str]:
        """Each node costs a look at all its pods, so this stops once there is enough choice."""
        passed = list[str]()
        for node in nodes:
            outcome: Demand | Refusal = Refusal(Cause.NOT_SEARCHED)
            if not budget.spent and len(passed) < _MAX_NODES_TRIED:
                outcome = self._on_spare_cards(pod, demand, node, budget)
            (refused.setdefault(outcome, []) if isinstance(outcome, Refusal) else passed).append(
                node
            )
        return passed

    def _on_spare_cards(
        self, pod: PendingPod, demand: Demand, node: str, budget: SearchBudget | None
    ) -> Demand | Refusal:
        """An opportunistic pod's demand, without the node's cards whose compute is in use."""
        placer = self._ledger.placer
        busy = self._measurements.busy_cards(self._ledger, node, pod.spec.marks.spare_core)
        excluded = demand.cards.exclude_uuids.union(map(str.lower, busy))
        spare = replace(demand, cards=replace(demand.cards, exclude_uuids=excluded))
        if not isinstance(placer.place(spare, node, budget), Refusal):
            return spare
        outcome = placer.place(demand, node)
        return outcome if isinstance(outcome, Refusal) else Refusal(Cause.NO_SPARE_COMPUTE)

    def _beside_replicas(self, pod: PendingPod) -> Demand:
        """A pod that shares one card is told where its controller's other pods are."""
        demand, spec = pod.demand, pod.spec
        if not spec.controller or spec.membership or len(demand.containers) != 1:
            return demand
        request = demand.containers[0].request
        if request.count > 1 or request.exclusive or request.memory_ratio == 100:
            return demand
        return replace(demand, replica_cards=self._replicas.cards_of_siblings(spec))

    def _team(self, pod: PendingPod) -> Team | None:
        """Unless it sets the pod no limit."""
        team = self._teams.of(pod.spec) if pod.demand.takes_cards else None
        return team if team and team.has_quota else None

    def _lack_on(self, pod: PendingPod, node: str) -> Refusal | None:
        wanted = pod.demand.only_partitions
        lacks = wanted and not self._partitions.copies(node, wanted)
        return Refusal(Cause.PARTITIONS) if lacks else None

    def _examples(self, pod: PendingPod) -> Iterator[Footprint]:
        """Of a pod with no slice, one for each price that its partitions may have."""
        wanted = pod.demand.only_partitions
        for node in self._partitions.examples(wanted) if wanted else ():
            yield footprint_of(node, pod.demand, {})

    def _passed(
        self, pod: PendingPod, team: Team, gpus: Iterable[Gpu], cost: Amounts
    ) -> Limit | None:
        limits = self._teams.limits_of(team, pod.spec, gpus, confined=pod.confined)
        return next((limit for limit in limits if limit.is_passed_by(cost)), None)

    def _objection(
        self, pod: PendingPod, team: Team, node: str, placement: Placement | Refusal
    ) -> Refusal | None:
        if isinstance(placement, Refusal):
            return placement
        return self._excess(pod, team, footprint_of(node, pod.demand, peak_shares(placement)))

    def _excess(self, pod: PendingPod, team: Team, footprint: Footprint) -> Refusal | None:
        teams = self._teams
        limit = self._passed(pod, team, teams.gpus_of(footprint), teams.charge_of(team, footprint))
        return _refusal([limit]) if limit else None

    def _over_limit(self, pod: PendingPod) -> dict[Gpu, Limit]:
        team = self._team(pod)
        return {
            gpu: limit
            for gpu, cost in (self._least_charges(pod, team) if team else ())
            if team and (limit := self._passed(pod, team, [gpu], cost))
        }

    def _may_pass_limit(self, pod: PendingPod, team: Team) -> Limit | None:
        """Whether it would, if no two of its containers had a card in common."""
        for gpu in self._ledger.placer.kinds() if pod.demand.containers[1:] else ():
            shares = [
                (gpu, share) for _, some in _shares(pod.demand.containers, gpu) for share in some
            ]
            if limit := self._passed(pod, team, [gpu], charge(team.charged_in, shares)):
                return limit
        return None

    def _least_charges(self, pod: PendingPod, team: Team) -> Iterator[tuple[Gpu, Amounts]]:
        """On each kind of card that could serve it."""
        demand, units = pod.demand, team.charged_in
        for footprint in self._examples(pod):
            gpus = self._teams.gpus_of(footprint) or [_NOT_OURS]
            yield gpus[0], self._teams.charge_of(team, footprint)
        for gpu in filter(demand.cards.accepts_kind, self._ledger.placer.kinds()):
            if (cost := _least_charge(demand.containers, gpu, units)) is not None:
                yield gpu, cost


@lru_cache(maxsize=4_096)
def _least_charge(
    containers: tuple[ContainerDemand, ...], gpu: Gpu, units: frozenset[Unit]
) -> Amounts | None:
    """What the containers cost while they run. None if this kind of card can serve none."""
    shares = _shares(containers, gpu)
    if not any(some for _, some in shares):
        return None
    lasting = [some for role, some in shares if role is not Role.INIT and some]
    parts = [(gpu, it) for some in lasting or [shares[0][1]] for it in some]
    if len(lasting) > 1:  # On one card they cost the least.
        parts = [(gpu, sum((it for _, it in parts), NOTHING))]
    return charge(units, parts)


def _shares(containers: Iterable[ContainerDemand], gpu: Gpu) -> list[tuple[Role, list[Share]]]:
    """Each container's share of each of its cards, and none if this kind cannot give it."""
    return [
        (each.role, [share] * each.request.count if (share := share_on(gpu, each.request)) else [])
        for each in containers
    ]


def only_on(demand: Demand, cards: Iterable[str]) -> Demand:
    """With no cards named, any will do."""
    uuids, wanted = frozenset(card.lower() for card in cards), demand.cards.include_uuids
    # A pod's own list stands, even against a request to move.
    narrowed = (uuids & wanted or wanted) if wanted else uuids
    return replace(demand, cards=replace(demand.cards, include_uuids=narrowed))


def _without(demand: Demand, gpus: Iterable[Gpu]) -> Demand:
    kinds = frozenset((gpu.model, gpu.memory_bytes) for gpu in gpus)
    return replace(demand, cards=replace(demand.cards, exclude_kinds=kinds)) if kinds else demand


def _refusal(limits: Collection[Limit]) -> Refusal:
    for limit in limits:
        limit.note_refusal()
    first = next(iter(limits))
    alike = (it for it in limits if (it.team, it.is_max) == (first.team, first.is_max))
    amounts = "; ".join(dict.fromkeys(map(str, alike)))
    detail = f"{first.team} is at its max ({amounts})"
    if not first.is_max:
        detail = f"a pod that is not preemptible must fit inside {first.team}'s min ({amounts})"
    return Refusal(Cause.TEAM_MAX, detail=detail)
