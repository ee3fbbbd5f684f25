"""What each card should be, from the config and the node's plan. The config wins."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from gpuslice.domain import names
from gpuslice.domain.inventory import Gpu, Inventory, Mode
from gpuslice.domain.sharing.annotations import Spec
from gpuslice.domain.sharing.geometry import count
from gpuslice.domain.sharing.profiles import MIG_PREFIX, mps_gibibytes, resource_of
from gpuslice.formats.sharing_config import Rule
from gpuslice_nodeagent.sharing.modes import CardState, Goal

Cards = Sequence[tuple[Gpu, CardState]]
# A resource's IDs go to the kubelet in one message of at most 4 MiB.
_MAX_IDS = 50_000


@dataclass(frozen=True)
class _Device:
    uuid: str
    resource: str
    # Every way in which a `devices` list can name it.
    spellings: frozenset[str]
    is_instance: bool = False


def in_index_order(inventory: Inventory) -> list[Gpu]:
    """As NVML and nvidia-smi number them. Minors can be in any order."""
    return sorted(inventory.gpus, key=lambda gpu: (gpu.bus_id, gpu.minor))


def under_single(
    strategy: str | None, cards: Cards, planned: Collection[int]
) -> tuple[frozenset[str], list[str]]:
    """The cards whose instances are advertised as nvidia.com/gpu, and warnings.

    A plan's instances keep their profile's name, as that is what its pods ask for.
    """
    found = {
        gpu.uuid: {it.piece.profile for it in state.instances}
        for index, (gpu, state) in enumerate(cards)
        if state.adopted and state.instances and index not in planned
    }
    profiles = sorted(set[str]().union(*found.values()))
    if strategy == "single" and len(profiles) == 1:
        return frozenset(found), []
    if not found or strategy not in ("single", "none"):
        return frozenset(), []
    why = {
        "single": f"the instances differ ({', '.join(profiles)})",
        "none": "CUDA cannot use the whole of a card that has MIG on",
    }
    return frozenset(), [
        f"flags.migStrategy {strategy} is ignored: {why[strategy]}, so each instance is advertised "
        f"as {MIG_PREFIX}<profile>; set it to mixed, or cut the cards alike and set it to single"
    ]


def assign(
    rules: Sequence[Rule], cards: Cards, single: Collection[str] = ()
) -> tuple[dict[str, Rule], list[str]]:
    """The rule for each card or instance, by UUID, and warnings. `single` is from `under_single`.

    Lists choose first, then counts, then `all`; among equals, the earlier rule.
    """
    devices = [
        device
        for index, (gpu, state) in enumerate(cards)
        for device in _devices(index, gpu, state, gpu.uuid in single)
    ]
    chosen: dict[str, Rule] = {}
    warnings = []
    for rule in sorted(rules, key=lambda it: (it.devices is None, isinstance(it.devices, int))):
        left = [it for it in devices if it.uuid not in chosen and not (rule.mps and it.is_instance)]
        if isinstance(rule.devices, tuple):
            # A list leaves no doubt, so it may call an instance nvidia.com/gpu under any strategy.
            left = [it for it in left if rule.name in (it.resource, names.NVIDIA_GPU)]
            picked = [device for device in left if device.spellings.intersection(rule.devices)]
            known = {spelling for device in picked for spelling in device.spellings}
            missing = ", ".join(name for name in rule.devices if name not in known)[:200]
        else:
            left = [device for device in left if device.resource == rule.name]
            if single and not all(it.is_instance for it in left):
                # NVIDIA's plugin would not start: the name would stand for two sizes.
                left = [device for device in left if device.is_instance]
                warnings.append(
                    f"{rule.origin} leaves the cards without MIG in slices, as under migStrategy "
                    "single the name stands for instances; cut every card, or set it to mixed"
                )
            picked = left[: rule.devices]
            missing = "" if len(picked) >= (rule.devices or 1) else "as many as it asks for"
        # Instances come and go with demand.
        if missing and (single or not rule.name.startswith(MIG_PREFIX)):
            unnamed = not (picked or single or rule.mps) and any(it.is_instance for it in devices)
            warnings.append(
                f"{rule.origin} finds no {rule.name} left on this node for: {missing}"
                + ("; to share MIG instances by that name, set migStrategy: single" * unnamed)
            )
        chosen |= dict.fromkeys((device.uuid for device in picked), rule)
    chosen, lowered = _within_one_list(chosen)
    return chosen, warnings + lowered


def _within_one_list(chosen: Mapping[str, Rule]) -> tuple[dict[str, Rule], list[str]]:
    totals = Counter[str]()
    for rule in chosen.values():
        totals[rule.advertised_as] += rule.replicas
    fewer = {
        rule: replace(rule, replicas=max(1, rule.replicas * _MAX_IDS // total))
        for rule in chosen.values()
        if (total := totals[rule.advertised_as]) > _MAX_IDS
    }
    return {uuid: fewer.get(rule, rule) for uuid, rule in chosen.items()}, [
        f"{rule.origin} gets {it.replicas:,} replicas of each device, as a node can list only "
        f"{_MAX_IDS:,} of {rule.advertised_as}; lower replicas"
        for rule, it in fewer.items()
    ]


def _devices(index: int, gpu: Gpu, state: CardState, single: bool) -> list[_Device]:
    card = _Device(gpu.uuid, names.NVIDIA_GPU, frozenset({str(index), gpu.uuid.lower()}))
    instances = [
        _Device(
            it.uuid,
            names.NVIDIA_GPU if single else resource_of(it.piece.profile),
            frozenset(
                {
                    f"{index}:{it.index}",
                    it.uuid.lower(),
                    f"mig-{gpu.uuid.lower()}/{it.gpu_instance}/{it.compute_instance}",
                }
            ),
            is_instance=True,
        )
        for it in sorted(state.instances, key=lambda it: it.index)
        if it.uuid
    ]
    return instances if state.adopted else [card, *instances]


def choose_goals(
    cards: Cards,
    rules: Mapping[str, Rule],
    spec: Spec | None,
    plan: str,
    *,
    keep_mig: bool,
    single: Collection[str],
) -> list[Goal]:
    """A `spec` of None could not be read, so every partition stays."""
    goals = []
    for index, (gpu, state) in enumerate(cards):
        base = Goal(
            instance_rules={it.uuid: rules.get(it.uuid) for it in state.instances},
            single=gpu.uuid in single,
        )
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
