"""What a node offers under NVIDIA's resources, for its labels, quotas and bills."""

from collections import Counter
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from gpuslice.domain.inventory import Offer, Part
from gpuslice.formats.sharing_config import Rule
from gpuslice_nodeagent.sharing.modes import CardState, Goal


def offers_of(cards: Iterable[tuple[CardState, Goal]]) -> tuple[Offer, ...]:
    """A card on its way to another mode offers nothing."""
    each = (it for state, goal in cards if state.mode is goal.mode for it in _offers(state, goal))
    return tuple(replace(offer, count=count) for offer, count in Counter(each).items())


def parts_of(states: Iterable[CardState]) -> tuple[Part, ...]:
    """Also those that pods still hold on a card that drains. An MPS share's name says its size."""
    every = [unit for state in states for unit in state.units]
    units, counts = {it.device: it for it in every}, Counter(it.device for it in every)
    return tuple(
        Part(
            resource=unit.resource,
            card=unit.card,
            device=device,
            profile=unit.piece.profile if unit.piece else "",
            replicas=max(unit.replicas, counts[device]),
        )
        for device, unit in sorted(units.items())
        if not (unit.piece and unit.limits)
    )


def _offers(state: CardState, goal: Goal) -> Iterator[Offer]:
    if goal.rule:
        yield _shared_by(goal.rule)
    for instance in state.instances:
        if instance.uuid in goal.instance_rules:
            yield replace(
                _shared_by(goal.instance_rules[instance.uuid]),
                profile=instance.piece.profile,
                memory_mib=instance.memory_mib,
                single=goal.single,
            )


def _shared_by(rule: Rule | None) -> Offer:
    if rule is None:
        return Offer(count=1)
    renamed = rule.advertised_as != rule.name
    return Offer(count=1, replicas=rule.replicas, mps=rule.mps, renamed=renamed)
