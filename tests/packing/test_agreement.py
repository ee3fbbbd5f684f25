"""The arrays must give the verdicts of `placement.place`, on any cluster and for any pod."""

import random

import pytest
from msgspec.structs import replace

from gpuslice.domain.allocation import peak_shares
from gpuslice.domain.demand import CardFilter, ContainerDemand, Demand, Policy, Role, Scope
from gpuslice.domain.inventory import NOTHING, Gpu, Inventory, Mode, Share
from gpuslice.domain.node_state import NodeState
from gpuslice.domain.quantity import GI
from gpuslice.domain.refusal import Cause, Refusal
from gpuslice.domain.request import GpuRequest
from gpuslice.domain.selectors import Requirement
from gpuslice.scheduling.packing.levels import PART_LEFT, level_of
from gpuslice.scheduling.placer import MAX_SCORE, Placer

NAMES = [f"node-{number}" for number in range(24)]
MODELS = {"T4": 15 * GI + 123, "A100-40GB": 40 * GI, "A100-80GB": 80 * GI - 7, "GB10": 0}


def random_gpu(rng: random.Random, name: str, minor: int, model: str, wired: bool) -> Gpu:
    model = rng.choice(list(MODELS)) if rng.random() < 0.1 else model
    gpu = Gpu(
        uuid=f"GPU-{name}-{minor}",
        minor=minor,
        model=model,
        memory_bytes=MODELS[model],
        core=rng.choice([100] * 20 + [50, 200]),
        memory_percent=rng.choice([100] * 9 + [150]),
        unmanaged_bytes=rng.choice([0] * 9 + [5 * GI]),
        labels=rng.choice([(), (("pool", "a"),), (("pool", "b"),)]),
        healthy=rng.random() > 0.06,
        mode=Mode.SLICES if rng.random() > 0.06 else Mode.UNKNOWN,
    )
    if not wired:
        return gpu
    links = ((f"GPU-{name}-{minor ^ 3}", 2),) if rng.random() < 0.5 else ()
    return replace(gpu, numa_node=minor // 4, pcie_id=f"pci{minor // 2}", nvlinks=links)


def random_use(rng: random.Random, gpu: Gpu) -> Share:
    if rng.random() < 0.45:
        return NOTHING
    memory = gpu.memory_bytes * rng.choice([10, 30, 50, 70, 100, 110, 10**12]) // 100
    return Share(rng.choice([0, 20, 50, 80, 110]), memory, rng.choice([1, 2, 3, 99, 100]))


def random_node(rng: random.Random, name: str, wired: bool) -> NodeState:
    model, wired = rng.choice(list(MODELS)), wired and rng.random() < 0.8
    count = rng.choice([0, 1, 2, 2, 4, 4, 8])
    gpus = tuple(random_gpu(rng, name, minor, model, wired) for minor in range(count))
    return NodeState(
        name=name,
        inventory=Inventory(gpus=gpus, served_by_agent=rng.random() < 0.8),
        used=tuple(random_use(rng, gpu) for gpu in gpus),
        cpu_millis=rng.choice([0, 16_000, 96_000]),
        ram_bytes=rng.choice([0, 64 * GI, 512 * GI]),
        used_cpu_millis=rng.choice([0, 8_000, 1 << 70]),
        device_fault="bad" * (rng.random() < 0.03),
        allocation_fault="bad" * (rng.random() < 0.03),
    )


def random_demand(rng: random.Random, counts: list[int], roles: list[Role]) -> Demand:
    containers = []
    for number in range(rng.choice([0, 1, 1, 1, 2, 2, 3, 4])):
        request = GpuRequest(count=rng.choice(counts), core=rng.choice([0, 10, 30, 60, 100]))
        if rng.random() < 0.4:
            request = replace(request, memory_bytes=rng.choice([1, 6, 12, 30, 90]) * GI)
        else:
            request = replace(request, memory_ratio=rng.choice([1, 20, 33, 50, 70, 100]))
        request = replace(request, exclusive=rng.random() < 0.15)
        containers.append(ContainerDemand(f"c{number}", rng.choice(roles), request))
    uuids = frozenset(f"gpu-{name}-{rng.randrange(4)}" for name in NAMES * 2)
    filters = [
        CardFilter(include_models=frozenset({"a100"})),
        CardFilter(exclude_models=frozenset({"t4", "80gb"})),
        CardFilter(include_uuids=uuids, exclude_uuids=frozenset(sorted(uuids)[:5])),
        CardFilter(exclude_uuids=uuids),
        CardFilter(selector=(Requirement("pool", "In", ("a",)),)),
    ]
    return Demand(
        containers=tuple(sorted(containers, key=lambda each: each.role is Role.APP)),
        cards=rng.choice(filters + [CardFilter()] * 8),
        cpu_millis=rng.choice([0, 500, 12_000, 1 << 52]),
        ram_bytes=rng.choice([0, 16 * GI, 1 << 52]),
        node_policy=rng.choice([None, *Policy]),
        card_policy=rng.choice([None, *Policy]),
        reaches_agent=rng.random() > 0.05,
    )


def churn(rng: random.Random, placer: Placer, wired: bool) -> None:
    name = rng.choice(NAMES)
    node = placer.node(name)
    placer.update(replace(node, used=tuple(random_use(rng, gpu) for gpu in node.gpus)))
    placer.update(random_node(rng, rng.choice(NAMES), wired))
    if rng.random() < 0.2:
        placer.remove(rng.choice(NAMES))


def random_cluster(rng: random.Random, wired: bool) -> Placer:
    placer = Placer()
    for name in NAMES:
        placer.update(random_node(rng, name, wired))
    return placer


@pytest.mark.parametrize("seed", range(6))
def test_filter_and_score_agree_with_place(seed: int) -> None:
    rng = random.Random(seed)
    placer = random_cluster(rng, wired=True)
    causes = set()
    for _ in range(250):
        churn(rng, placer, wired=True)
        demand = random_demand(rng, [1, 1, 1, 1, 2, 2, 4, 9], [Role.APP, *Role])
        demand = replace(demand, scope=rng.choice([None] * 6 + list(Scope)))
        names = rng.sample([*NAMES, "unknown"], 20)
        placer.learn(demand)
        expected: dict[Refusal | None, list[str]] = {}
        for name in names:
            outcome = placer.place(demand, name)
            expected.setdefault(outcome if isinstance(outcome, Refusal) else None, []).append(name)
        fitting = expected.pop(None, [])

        assert placer.filter(demand, names) == (fitting, expected), demand
        scores = dict(zip(names, placer.score(demand, names), strict=True))
        assert list(scores.values()).count(MAX_SCORE) == bool(fitting)
        assert all(0 <= scores[name] <= MAX_SCORE * (name in fitting) for name in names)
        causes |= {refusal.cause for refusal in expected}
    assert causes >= {
        Cause.UNMANAGED,
        Cause.TOO_SMALL,
        Cause.SLOTS,
        Cause.CONTAINERS_TOGETHER,
        Cause.TOPOLOGY,
    }


@pytest.mark.parametrize("seed", range(3))
def test_the_score_is_that_of_the_cards_which_place_takes(seed: int) -> None:
    rng = random.Random(seed)
    placer = random_cluster(rng, wired=False)
    for _ in range(200):
        churn(rng, placer, wired=False)
        demand = random_demand(rng, [1, 1, 2], [Role.APP, Role.SIDECAR])
        demand = replace(demand, node_policy=Policy.BINPACK)
        placer.learn(demand)
        fitting, _ = placer.filter(demand, NAMES)
        if fitting:
            idle = [idle_part_after(placer, demand, name) for name in fitting]
            best = placer.score(demand, fitting).index(MAX_SCORE)
            assert idle[best] == pytest.approx(min(idle))


def idle_part_after(placer: Placer, demand: Demand, name: str) -> float:
    node, placement = placer.node(name), placer.place(demand, name)
    assert not isinstance(placement, Refusal)
    taken = peak_shares(placement)
    parts = [
        PART_LEFT[level_of(gpu, node.free(card) - taken.get(gpu.uuid, NOTHING))]
        for card, gpu in enumerate(node.gpus)
        if gpu.in_service
    ]
    return float(sum(parts) / max(len(parts), 1))


def test_a_placer_that_has_seen_much_change_scores_like_a_new_one() -> None:
    rng = random.Random(0)
    worn = random_cluster(rng, wired=True)
    for size in range(1, 700):
        churn(rng, worn, wired=True)
        odd = Inventory(gpus=(Gpu(uuid="GPU-odd", minor=0, memory_bytes=size * GI),))
        worn.update(NodeState(name="odd", inventory=odd, used=(NOTHING,)))
    worn.remove("odd")
    fresh = Placer()
    names = [name for name in NAMES if worn.node(name).inventory]
    for name in names:
        fresh.update(worn.node(name))
    for _ in range(50):
        demand = random_demand(rng, [1, 2], list(Role))
        worn.learn(demand)
        fresh.learn(demand)
        assert worn.score(demand, names) == fresh.score(demand, names)
