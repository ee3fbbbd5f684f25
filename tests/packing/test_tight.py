"""Each term of the default policy, on the smallest cluster that shows it."""

import tracemalloc

import pytest
from msgspec.structs import replace

from gpuslice.domain.demand import CardFilter, Demand, ModelSet, Policy
from gpuslice.domain.inventory import Share
from gpuslice.domain.quantity import GI
from gpuslice.scheduling.packing.workload import WINDOW
from gpuslice.scheduling.placer import Placer
from tests.support.packing import card, cards_given, node, placer_of, pod, winner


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


WHOLE_CARDS = [pod(cores=0)] * 12 + [pod(count=count, cores=0) for count in (2, 4, 8)]


@pytest.mark.parametrize("count", [1, 2, 4])
def test_a_pod_of_whole_cards_takes_the_node_with_the_fewest_that_suffice(count: int) -> None:
    # Names sort against the expected order, so that no tie can pass.
    nodes = [node(f"n{8 - idle}", [0] * idle + [100] * (8 - idle)) for idle in range(count, 9)]
    placer = placer_of(*nodes, seen=WHOLE_CARDS)
    names = [each.name for each in nodes]
    for first in range(len(names)):
        assert winner(placer, pod(count=count, cores=0), *names[first:]) == names[first]


@pytest.mark.parametrize(("rounds", "taken"), [(1, "four"), (100, "five")], ids=["fills", "turns"])
def test_where_pods_leave_a_small_pod_takes_the_card_beside_the_seats(rounds, taken) -> None:
    nodes = node("four", [0] * 4 + [100] * 4), node("five", [0] * 5 + [100] * 3)
    placer = placer_of(*nodes, seen=[pod(cores=0), pod(count=4, cores=0)] * rounds)
    assert winner(placer, pod(cores=0), "four", "five") == taken


@pytest.mark.parametrize(
    ("cores", "rounds", "taken"),
    [(0, 100, "b"), (0, 1, "a"), (30, 100, "a")],
    ids=["pods leave", "it fills", "short of CPU"],
)
def test_where_pods_leave_the_node_that_fewer_hold_is_left_to_drain(cores, rounds, taken) -> None:
    used = [100] * 4 + [0] * 4
    nodes = replace(node("a", used), occupants=1), replace(node("b", used), occupants=4)
    placer = placer_of(*nodes, seen=[pod(cores=cores), pod(count=8, cores=0)] * rounds)
    assert winner(placer, pod(cores=0), "a", "b") == taken


def test_a_small_pod_leaves_a_node_that_is_one_card_short_of_a_large_pod() -> None:
    nodes = node("a", [100, 100] + [0] * 6), node("b", [100] + [0] * 7), node("c", [0] * 6)
    placer = placer_of(*nodes, seen=[pod(cores=0), pod(count=8, cores=0)] * 10)
    assert winner(placer, pod(cores=0), "a", "b") == "a"
    assert winner(placer, pod(cores=0), "a", "b", "c") == "c"


@pytest.mark.parametrize(
    ("cores", "rounds", "kept"),
    [((2, 2, 2, 30), 40, True), ((2, 2, 2, 2), 40, False), ((2, 2, 2, 30), 2_000, False)],
    ids=["short of CPU", "plenty of CPU", "pods leave"],
)
def test_a_last_card_is_kept_only_on_a_filling_cluster_that_is_short_of_cpu(
    cores: tuple[int, ...], rounds: int, kept: bool
) -> None:
    nodes = node("a", [100] * 7 + [0], cores=256), node("b", [100] * 4 + [0] * 4, cores=256)
    rest = [node(f"empty-{at}", [0] * 8) for at in range(20)]
    placer = placer_of(*nodes, *rest, seen=[pod(cores=each) for each in cores] * rounds)
    assert winner(placer, pod(), "a", "b") == ("b" if kept else "a")


def test_a_remainder_for_a_rare_size_is_worth_less_where_pods_leave() -> None:
    seen = ([pod(50)] * 19 + [pod(30)]) * 20
    costs = []
    # The same pods fit the large cluster at once, and must have left the small one.
    for nodes in (100, 1):
        placer = placer_of(*(node(f"n{at}", [100] * 8) for at in range(nodes)), seen=seen)
        half, fifth = Share(50, 50 * GI, 1), Share(20, 20 * GI, 1)
        costs.append(placer.card_cost(pod(20))(card(0), card(0).capacity - half, fifth))
    assert costs[1] > costs[0] + 0.03
