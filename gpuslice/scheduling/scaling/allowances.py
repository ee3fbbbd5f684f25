"""Which card to count a waiting pod on, and whether its team could have that."""

from collections.abc import Collection, Hashable, Sequence
from fractions import Fraction

from gpuslice.domain.card_models import MODELS
from gpuslice.domain.demand import ANY_MODEL, CardFilter, Demand, ModelSet
from gpuslice.domain.inventory import Gpu, Share
from gpuslice.domain.team_quota import Amounts, Measure, Unit, charge, first_over
from gpuslice.scheduling.need import Need
from gpuslice.scheduling.pods import UnboundPod
from gpuslice.scheduling.scaling.stacking import UNKNOWN_CARD, shares_on
from gpuslice.scheduling.teams.team import Team, Total
from gpuslice.scheduling.teams.usage import Teams

_SIZED = (Measure.BYTES, Measure.CARDS, Measure.MEMORY_PERCENT)
_Granted = dict[Team, Amounts]


class Allowances:
    """It adds up what teams are to get on new nodes, so make one for each count."""

    def __init__(self, teams: Teams, kinds: Collection[Gpu]) -> None:
        self._teams = teams
        self._kinds = sorted(kinds, key=lambda it: (-it.memory_bytes, it.model))
        self._models = {it.name for it in MODELS.values()} | {it.model for it in kinds}
        self._granted: _Granted = {}
        # Requests whose cost to a team only its first node will tell. One of each is enough.
        self._in_doubt: set[Hashable] = set()

    def grant(
        self, pods: Sequence[UnboundPod], least: int, idle: Collection[Gpu] = ()
    ) -> list[Need]:
        """For `least` of the pods or more, or for none. `idle` cards come before new ones."""
        needs, granted = self._try(pods, idle)
        if len(needs) < least:
            return []
        self._granted = granted
        for need in needs:
            for team in self._teams.accounts_of(need.pod) if need.card is UNKNOWN_CARD else ():
                if _unknowable(team, need.pod.demand):
                    self._in_doubt.add((team, need.pod.demand.containers))
        return needs

    def would_grant(self, pods: Sequence[UnboundPod]) -> set[str]:
        """Their UIDs."""
        return {need.pod.uid for need in self._try(pods, ())[0]}

    def _try(
        self, pods: Sequence[UnboundPod], idle: Collection[Gpu]
    ) -> tuple[list[Need], _Granted]:
        granted = self._granted.copy()
        return [need for pod in pods if (need := self._grant(pod, idle, granted))], granted

    def _grant(self, pod: UnboundPod, idle: Collection[Gpu], granted: _Granted) -> Need | None:
        demand, accounts = pod.demand, self._teams.accounts_of(pod)
        models = self._accepted(demand.cards)
        in_doubt = any((it, demand.containers) in self._in_doubt for it in accounts)
        if demand.cards.include_uuids or models == ModelSet() or in_doubt:
            return None
        if demand.containers and self._teams.objection(pod):
            return None
        # The largest card gives the lowest count. But what an autoscaler finds room for on an idle
        # node must really fit there, so the smallest of those comes first.
        kinds = [*sorted(idle, key=lambda it: it.memory_bytes), *self._kinds]
        able = [
            (card, shares)
            for card in kinds
            if card.model in demand.node_models and card.model in models
            if (shares := shares_on(card, demand))
        ] or [(UNKNOWN_CARD, shares_on(UNKNOWN_CARD, demand))]
        costs = {
            card: {team: _cost(team, demand, card, shares) for team in accounts}
            for card, shares in able
            if shares
        }
        allowed = [(card, it) for card, it in able if it and not _is_over(granted, costs[card])]
        if not allowed:
            return None
        card, shares = allowed[0]
        for team, cost in costs[card].items():
            granted[team] = granted.get(team, {}) | _after(granted.get(team, {}), cost)
        too_costly = {it.model for it in costs} - {it.model for it, _ in allowed}
        models &= ~ModelSet(frozenset(too_costly))
        return Need(pod=pod, card=card, shares=shares, models=models)

    def _accepted(self, cards: CardFilter) -> ModelSet:
        """A node label can be compared only with whole names, so with those that we know."""
        if not (cards.include_models or cards.exclude_models):
            return ANY_MODEL
        accepted = frozenset(filter(cards.accepts_model, self._models))
        if cards.include_models:
            return ModelSet(accepted)
        return ~ModelSet(frozenset(self._models - accepted))


def _is_over(granted: _Granted, costs: _Granted) -> bool:
    return any(
        first_over(team.quota.max, team.sums[Total.PROMISED], _after(granted.get(team, {}), cost))
        for team, cost in costs.items()
    )


def _after(granted: Amounts, cost: Amounts) -> Amounts:
    """In the units that `cost` draws on."""
    return {unit: amount + granted.get(unit, 0) for unit, amount in cost.items()}


def _cost(team: Team, demand: Demand, card: Gpu, shares: Sequence[Share]) -> Amounts:
    cost = charge(team.quota.max, [(card, share) for share in shares])
    doubtful = _unknowable(team, demand) if card is UNKNOWN_CARD else ()
    # The least that it could be, so that a max which is used up still counts.
    return {unit: Fraction(it, 1 << 50) if unit in doubtful else it for unit, it in cost.items()}


def _unknowable(team: Team, demand: Demand) -> list[Unit]:
    """The units of its max in which the pod's cost depends on the card."""
    in_bytes = {
        bool(it.request.memory_bytes) and not it.request.exclusive for it in demand.containers
    }
    return [
        unit
        for unit in team.quota.max
        if unit.model or (unit.measure in _SIZED and in_bytes != {unit.measure is Measure.BYTES})
    ]
