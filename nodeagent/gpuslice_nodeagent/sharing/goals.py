"""What each card should be, from the config and the node's plan. The config wins."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from gpuslice.domain import names
from gpuslice.domain.inventory import Gpu, Inventory, Mode
from gpuslice.domain.sharing.annotations import Spec
from gpuslice.domain.sharing.config import Rule
from gpuslice.domain.sharing.geometry import count
from gpuslice.domain.sharing.profiles import MIG_PREFIX, mps_gibibytes, resource_of
from gpuslice_nodeagent.sharing.modes import CardState, Goal

Cards = Sequence[tuple[Gpu, CardState]]


@dataclass(frozen=True)
class _Device:
    uuid: str
    resource: str
    # Every way in which a `devices` list can name it.
    spellings: frozenset[str]


def in_index_order(inventory: Inventory) -> list[Gpu]:
    """As NVML and nvidia-smi number them. Minors can be in any order."""
    return sorted(inventory.gpus, key=lambda gpu: (gpu.bus_id, gpu.minor))


def assign(rules: Sequence[Rule], cards: Cards) -> tuple[dict[str, Rule], list[str]]:
    """The rule for each card or instance, by UUID, and warnings.

    Lists choose first, then counts, then `all`; among equals, the earlier rule.
    """
    devices = [device for index, card in enumerate(cards) for device in _devices(index, *card)]
    chosen: dict[str, Rule] = {}
    warnings = []
    for rule in sorted(rules, key=lambda it: (it.devices is None, isinstance(it.devices, int))):
        left = [device for device in devices if device.uuid not in chosen]
        if isinstance(rule.devices, tuple):
            # Under migStrategy single, NVIDIA's configs call instances nvidia.com/gpu.
            left = [it for it in left if rule.name in (it.resource, names.NVIDIA_GPU)]
            picked = [device for device in left if device.spellings.intersection(rule.devices)]
            known = {spelling for device in picked for spelling in device.spellings}
            missing = ", ".join(name for name in rule.devices if name not in known)[:200]
        else:
            picked = [device for device in left if device.resource == rule.name][: rule.devices]
            missing = "" if len(picked) >= (rule.devices or 1) else "as many as it asks for"
        # Instances come and go with demand.
        if missing and not rule.name.startswith(MIG_PREFIX):
            warnings.append(f"{rule.origin} finds no {rule.name} left on this node for: {missing}")
        chosen |= dict.fromkeys((device.uuid for device in picked), rule)
    return chosen, warnings


def _devices(index: int, gpu: Gpu, state: CardState) -> list[_Device]:
    card = _Device(gpu.uuid, names.NVIDIA_GPU, frozenset({str(index), gpu.uuid.lower()}))
    instances = [
        _Device(
            it.uuid,
            resource_of(it.piece.profile),
            frozenset(
                {
                    f"{index}:{it.index}",
                    it.uuid.lower(),
                    f"mig-{gpu.uuid.lower()}/{it.gpu_instance}/{it.compute_instance}",
                }
            ),
        )
        for it in sorted(state.instances, key=lambda it: it.index)
        if it.uuid
    ]
    return instances if state.adopted else [card, *instances]


def choose_goals(
    cards: Cards, rules: Mapping[str, Rule], spec: Spec | None, plan: str, *, keep_mig: bool
) -> list[Goal]:
    """A `spec` of None could not be read, so every partition stays."""
    goals = []
    for index, (gpu, state) in enumerate(cards):
        base = Goal(instance_rules={it.uuid: rules.get(it.uuid) for it in state.instances})
        if rule := rules.get(gpu.uuid):
            goal = replace(base, mode=Mode.MPS if rule.mps else Mode.TIME_SLICING, rule=rule)
        elif spec is None:
            goal = fallback_goal(state, base)
        elif index in spec:
            goal = replace(base, mode=_mode_for(spec[index]), pieces=spec[index], plan=plan)
        elif state.adopted or (keep_mig and state.mode is Mode.MIG):
            goal = replace(base, mode=Mode.MIG)
        else:
            goal = base
        goals.append(goal)
    return goals


def fallback_goal(state: CardState, goal: Goal) -> Goal:
    """In place of `goal`, the card's last good layout, or slices if it has none."""
    if state.adopted:
        return replace(goal, mode=Mode.MIG, pieces=None, plan=None)
    if state.layout:
        return replace(goal, mode=state.mode, pieces=count(state.layout), plan=None)
    return Goal()


def _mode_for(pieces: Counter[str]) -> Mode:
    return Mode.MPS if any(map(mps_gibibytes, pieces)) else Mode.MIG
