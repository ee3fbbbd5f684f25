"""Fit a pod onto cards, within its team's max.

Invariant: `grant` never takes a team past its max.
"""

from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from typing import Any

from msgspec.structs import replace

from gpuslice.domain.allocation import peak_shares
from gpuslice.domain.demand import Demand, Role
from gpuslice.domain.eligibility import share_on
from gpuslice.domain.footprint import footprint_of
from gpuslice.domain.inventory import NOTHING, UNLIMITED, Gpu, Share
from gpuslice.domain.placement import Placement, SearchBudget
from gpuslice.domain.refusal import Cause, Refusal
from gpuslice.domain.team_quota import Amounts, Unit, charge, first_over
from gpuslice.scheduling.pods import PendingPod
from gpuslice.scheduling.state.ledger import Ledger
from gpuslice.scheduling.state.promise import State
from gpuslice.scheduling.state.replicas import Replicas
from gpuslice.scheduling.teams.usage import Team, Teams

# What a pod of several containers costs depends on their cards, so each node has to be tried.
_MAX_NODES_TRIED = 50


class Fitter:
    def __init__(self, ledger: Ledger, teams: Teams, replicas: Replicas) -> None:
        self._ledger = ledger
        self._teams = teams
        self._replicas = replicas

    def demand(self, pod: PendingPod) -> Demand:
        """Without the kinds of card on which the pod would pass the max."""
        return _without(self._beside_replicas(pod), self._over_max(pod))

    def at_max(self, pod: PendingPod) -> Refusal | None:
        """The refusal, if the pod would pass the max on every card that could serve it."""
        team, over = self._team(pod), self._over_max(pod)
        if team and over and len(over) == len(dict(self._least_charges(pod, team))):
            return _refusal(team, over.values())
        return None

    def allowance(self, pod: PendingPod, gpus: Sequence[Gpu]) -> Share:
        """A bound on what the max leaves any pod of its team on these cards."""
        team, most = self._team(pod), UNLIMITED
        for unit, limit in team.quota.max.items() if team else ():
            if team and all(map(unit.counts, gpus)):
                left = max(limit - team.promised.get(unit, 0), Fraction())
                most = most.least(unit.at_most(left, gpus))
                if not sum((it.capacity for it in gpus), NOTHING).within(most):
                    team.note_refusal(unit)
        return most

    def guaranteed(self, pod: PendingPod) -> Demand | None:
        """Without the kinds of card on which the pod would be borrowing. None if it is on all."""
        team = self._team(pod)
        within = {
            gpu: self.is_within_min(team, gpu, cost)
            for gpu, cost in (self._least_charges(pod, team) if team else ())
            if team
        }
        over = [gpu for gpu, inside in within.items() if not inside]
        return _without(pod.demand, over) if any(within.values()) else None

    @staticmethod
    def is_within_min(team: Team, gpu: Gpu, more: Amounts) -> bool:
        units, least = team.quota.guarantees(gpu), team.quota.min
        return any(least[unit] for unit in units) and all(
            team.promised.get(unit, 0) + more.get(unit, 0) <= least[unit] for unit in units
        )

    def filter(
        self, pod: PendingPod, nodes: Sequence[str], budget: SearchBudget
    ) -> tuple[list[str], dict[Refusal, list[str]]]:
        placer, team = self._ledger.placer, self._team(pod)
        if team and (refusal := self.at_max(pod)):
            return [], {refusal: list(nodes)}
        demand = self._beside_replicas(pod)
        fitting, refused = placer.filter(demand, nodes, budget)
        if team is None:
            return fitting, refused
        over, passed = self._over_max(pod), fitting
        demand, units = _without(demand, over), [*over.values()]
        if over and fitting:
            passed, _ = placer.filter(demand, fitting, budget)
        if doubtful := self._may_pass_max(pod, team):
            units.append(doubtful)
            tried = ((it, placer.place(demand, it, budget)) for it in passed[:_MAX_NODES_TRIED])
            passed = [node for node, it in tried if not self._objection(team, demand, node, it)]
        if units and (lost := sorted({*fitting} - {*passed})):
            refused[_refusal(team, units)] = lost
        return passed, refused

    def grant(
        self,
        pod: PendingPod,
        node: str,
        state: State,
        budget: SearchBudget | None = None,
        **details: Any,
    ) -> Placement | Refusal:
        team, spec, demand = self._team(pod), pod.spec, self.demand(pod)
        if pod.kept and pod.kept.node == node:
            there = only_on(demand, pod.kept.cards)
            if not isinstance(self._ledger.placer.place(there, node, budget), Refusal):
                demand = there
        if team:
            placement = self._ledger.placer.place(demand, node, budget)
            if refusal := self._objection(team, demand, node, placement):
                # For the refusal to name the max, if that is what ruled the node's cards out.
                by_max = refusal.cause is Cause.FILTERED_OUT and self._over_max(pod)
                return _refusal(team, by_max.values()) if by_max else refusal
        details |= {"priority": spec.priority, "namespace": spec.namespace, "serial": pod.serial}
        return self._ledger.grant(pod.uid, demand, node, state, budget=budget, **details)

    def untouched_grant(self, pod: PendingPod, node: str) -> Placement | None:
        """A team's pod is always fitted again, since its max may have been lowered."""
        if self._team(pod):
            return None
        return self._ledger.untouched_grant(pod.uid, self._beside_replicas(pod), node)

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
        return self._teams.of(pod.spec.namespace) if pod.demand.containers else None

    def _objection(
        self, team: Team, demand: Demand, node: str, placement: Placement | Refusal
    ) -> Refusal | None:
        if isinstance(placement, Refusal):
            return placement
        cost = self._teams.charge_of(team, footprint_of(node, demand, peak_shares(placement)))
        unit = first_over(team.quota.max, team.promised, cost)
        return _refusal(team, [unit]) if unit else None

    def _over_max(self, pod: PendingPod) -> dict[Gpu, Unit]:
        team = self._team(pod)
        return {
            gpu: unit
            for gpu, cost in (self._least_charges(pod, team) if team else ())
            if team and (unit := first_over(team.quota.max, team.promised, cost))
        }

    def _may_pass_max(self, pod: PendingPod, team: Team) -> Unit | None:
        """Whether it would, if no two of its containers had a card in common."""
        for gpu in self._ledger.placer.kinds() if pod.demand.containers[1:] else ():
            shares = [(gpu, share) for _, some in _shares(pod.demand, gpu) for share in some]
            if unit := first_over(team.quota.max, team.promised, charge(team.quota.max, shares)):
                return unit
        return None

    def _least_charges(self, pod: PendingPod, team: Team) -> Iterator[tuple[Gpu, Amounts]]:
        """On each kind of card that could serve it: what its containers cost while they run."""
        for gpu in self._ledger.placer.kinds():
            shares = _shares(pod.demand, gpu)
            if pod.demand.cards.accepts_kind(gpu) and any(some for _, some in shares):
                lasting = [some for role, some in shares if role is not Role.INIT and some]
                parts = [(gpu, it) for some in lasting or [shares[0][1]] for it in some]
                if len(lasting) > 1:  # On one card they cost the least.
                    parts = [(gpu, sum((it for _, it in parts), NOTHING))]
                yield gpu, charge(team.quota.units, parts)


def _shares(demand: Demand, gpu: Gpu) -> list[tuple[Role, list[Share]]]:
    """Each container's share of each of its cards, and none if this kind cannot give it."""
    return [
        (each.role, [share] * each.request.count if (share := share_on(gpu, each.request)) else [])
        for each in demand.containers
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


def _refusal(team: Team, units: Iterable[Unit]) -> Refusal:
    limits = {}
    for unit in units:
        limits[unit] = f"{unit}: {unit.describe(team.quota.max[unit])}"
        team.note_refusal(unit)
    detail = f"team {team.quota.name} is at its max ({'; '.join(limits.values())})"
    return Refusal(Cause.TEAM_MAX, detail=detail)
