"""Each term of the default policy, on the smallest cluster that shows it."""

import tracemalloc

import pytest
from msgspec.structs import replace

from gpuslice.domain.demand import CardFilter, Demand, ModelSet, Policy
from gpuslice.scheduling.packing.workload import WINDOW
from gpuslice.scheduling.placer import Placer
from tests.support.packing import cards_given, node, placer_of, pod, winner


def test_with_nothing_learned_it_takes_the_fullest_card_and_node() -> None:
    placer = placer_of(node("a", [0, 0, 0]), node("b", [0, 60, 30]))
    assert winner(placer, pod(30), "a", "b") == "b"
    assert cards_given(placer, pod(30), "b") == [1]


def test_what_filter_worked_out_never_gives_a_stale_answer() -> None:
    placer, names = placer_of(node("a", [0, 0]), node("b", [0, 60])), ["a", "b"]
    placer.filter(pod(30), names)
    assert placer.score(pod(30), names) == [0, 10]
    placer.filter(pod(30), names)
    assert placer.score(pod(30), ["b", "a"]) == [10, 0]
    placer.filter(pod(30), names)
    assert placer.score(pod(count=2), names) == [10, 0]
    placer.filter(pod(30), names)
    placer.update(node("b", [100, 100]))
    assert placer.score(pod(30), names) == [10, 0]


def test_it_leaves_remainders_that_the_workload_can_use() -> None:
    placer = placer_of(node("a", [50, 30]), seen=[pod(50)] * 100)
    assert cards_given(placer, pod(20), "a") == [1]
    assert cards_given(placer, pod(20, card_policy=Policy.BINPACK), "a") == [0]


def test_it_pairs_a_compute_heavy_share_with_a_memory_heavy_one() -> None:
    seen = [pod(40, 10), pod(10, 40)] * 50
    placer = placer_of(node("a", [(40, 10), (10, 40)]), seen=seen)
    assert cards_given(placer, pod(60, 10), "a") == [1]
    assert cards_given(placer, pod(10, 60), "a") == [0]


def test_a_pod_without_gpus_does_not_take_the_cpu_that_idle_gpus_need() -> None:
    nodes = node("a", [0, 0, 100], used_cores=44), node("b", [0, 0, 100], used_cores=8)
    placer = placer_of(*nodes, seen=[pod(cores=8)] * 50)
    assert winner(placer, pod(count=0, cores=16), "a", "b") == "b"


@pytest.mark.parametrize("policy", Policy)
def test_a_pod_without_gpus_prefers_a_node_without_them(policy: Policy) -> None:
    placer = placer_of(node("a", [30, 0]), node("z", []), seen=[pod(30)] * 10)
    assert winner(placer, pod(count=0, node_policy=policy), "a", "z") == "z"


@pytest.mark.parametrize(
    "confined",
    [
        pod(node_models=ModelSet(frozenset({"V100"}))),
        pod(node_models=~ModelSet(frozenset({"T4"}))),
        pod(cards=CardFilter(include_models=frozenset({"v100"}))),
    ],
)
def test_it_saves_a_model_for_the_pods_that_need_it(confined: Demand) -> None:
    nodes = node("a", [100, 0], model="V100"), node("b", [100, 0])
    assert winner(placer_of(*nodes, seen=[pod()] * 20), pod(), "a", "b") == "a"
    assert winner(placer_of(*nodes, seen=[pod(), confined] * 10), pod(), "a", "b") == "b"


@pytest.mark.parametrize("daemon_cores", [0, 2])
def test_it_keeps_an_empty_node_for_large_pods(daemon_cores: int) -> None:
    nodes = node("a", [0] * 8, used_cores=daemon_cores), node("b", [100] * 7 + [0])
    assert winner(placer_of(*nodes, seen=[pod(), pod(count=8)] * 10), pod(), "a", "b") == "b"


def test_binpack_and_spread_can_be_chosen_by_the_cluster_and_the_pod() -> None:
    placer = Placer(Policy.SPREAD, Policy.SPREAD)
    placer.update(node("a", [50, 20]))
    placer.update(node("b", [10, 0]))
    assert winner(placer, pod(20), "a", "b") == "b"
    assert cards_given(placer, pod(20), "a") == [1]
    packing = pod(20, node_policy=Policy.BINPACK, card_policy=Policy.BINPACK)
    assert winner(placer, packing, "a", "b") == "a"
    assert cards_given(placer, packing, "a") == [0]


def test_an_old_workload_is_forgotten() -> None:
    placer = placer_of(node("a", [50, 30]), seen=[pod(50)] * WINDOW)
    assert cards_given(placer, pod(20), "a") == [1]
    for _ in range(WINDOW):
        placer.learn(pod(70))
    assert cards_given(placer, pod(20), "a") == [0]


def test_a_long_backlog_is_learned_from_end_to_end() -> None:
    placer = placer_of(node("a", [50, 30]))
    for demand in [pod(50)] * 8 * WINDOW + [pod(100)] * WINDOW:
        placer.learn(demand, backlog=True)
    assert cards_given(placer, pod(20), "a") == [1]


def test_memory_stays_bounded_when_every_pod_differs() -> None:
    placer, demand = Placer(), pod(30)
    held = []
    tracemalloc.start()
    for start in (0, WINDOW, 2 * WINDOW):
        for number in range(start, start + WINDOW):
            models = ModelSet(frozenset({f"model-{number:06}"}))
            placer.learn(replace(demand, cpu_millis=number, node_models=models))
        held.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert held[2] < 1.05 * held[0]
