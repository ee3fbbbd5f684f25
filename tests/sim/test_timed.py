"""Timed runs that can be worked out by hand."""

import random
from math import inf

import pytest
from msgspec.structs import replace

from gpuslice.domain.errors import UserError
from gpuslice.scheduling.patience import RESERVATION_SECONDS, RETRY_SECONDS, Patience
from gpuslice.scheduling.placer import Placer
from gpuslice.sim.timed import arrivals, controllers
from gpuslice.sim.timed.clock import Clock
from gpuslice.sim.timed.replay import replay
from gpuslice.sim.timed.scenario import Scenario
from gpuslice.sim.timed.summary import simulate_timed
from gpuslice.sim.workload.jobs import TimedPod, Workload
from gpuslice.sim.workload.trace import TraceNode, TracePod
from tests.scheduling.play import quota


@pytest.fixture(autouse=True)
def short_phases(monkeypatch):
    monkeypatch.setattr(arrivals, "LEAST_JOBS", 50)


def nodes(*gpus):
    return [TraceNode(name=f"n{at}", gpus=it, cpu_millis=8_000) for at, it in enumerate(gpus)]


def pod(gpus, created, run_time, share=100, cpu=0, **details):
    share *= bool(gpus)
    request = TracePod(gpus=gpus, core=share, memory=share, cpu_millis=1_000 * cpu)
    return TimedPod(request=request, created=created, run_time=run_time, **details)


def summary(cluster, pods, quotas=(), seeds=(0,), **settings):
    return simulate_timed(Workload(cluster, pods, quotas), "tight", Scenario(**settings), seeds)


def waits(cluster, pods, quotas=(), clock=Clock, **settings):
    """Of each job, in order of creation. None for one that never ran."""
    record = replay(
        Workload(cluster, pods, quotas), Placer(), Scenario(**settings), clock_for=clock
    )
    return [story.waited if story.ran else None for story in record.stories]


def test_a_pod_waits_for_room_and_allocation_is_a_mean_over_time():
    result = summary(nodes(2), [pod(1, 500, 100), pod(2, 520, 50), pod(1, 700, 9, share=50)])
    # One card for 100 s, two for 50 s and none for 50 s. The large pod waits for 80 s of that.
    assert result.measured_hours == pytest.approx(200 / 3_600, abs=1e-3)
    assert (result.gpu_allocation_percent, result.gpu_demand_percent) == (50, 90)
    by_size = [(it.group, it.pods, it.p95_seconds) for it in result.waits_by_size]
    assert by_size == [("26-50%", 1, 0), ("1 GPU", 1, 0), ("2 GPUs", 1, 80)]
    assert [it.gpu_allocation_percent for it in result.timeline] == [50] * 50 + [100] * 25 + [
        0
    ] * 25


def test_a_run_of_one_instant_reports_that_instant():
    result = summary(nodes(4), [pod(1, 7, 100), pod(2, 7, 100)])
    assert (result.measured_hours, result.gpu_allocation_percent) == (0, 75)


@pytest.mark.parametrize(("scale", "wait"), [(0.5, 0), (1, 20), (4, 80)])
def test_scaling_moves_arrivals_and_leaves_run_times(scale, wait):
    assert waits(nodes(1), [pod(1, 0, 100), pod(1, 80, 100)], scale=scale) == [0, wait]


def test_freed_room_goes_to_the_most_urgent_and_then_the_oldest():
    polite = pod(1, 3, 10, priority=5, may_preempt=False)
    assert waits(nodes(1), [pod(1, 0, 100), pod(1, 1, 10), pod(1, 2, 10), polite]) == [
        0,
        109,
        118,
        97,
    ]


def test_pods_wait_for_cpu_with_a_gpu_or_without():
    pods = [pod(1, 0, 100, cpu=8), pod(0, 10, 50, cpu=4), pod(0, 20, 50, cpu=4)]
    assert waits(nodes(2), pods) == [0, 90, 80]
    assert waits(nodes(2), [pod(0, 0, 100, cpu=8), pod(1, 10, 50, cpu=1)]) == [0, 90]


@pytest.mark.parametrize(
    ("settings", "lost_seconds"),
    [
        ({}, 1_001),
        ({"movable": True}, 60),
        ({"movable": True, "move_cost": 5}, 5),
        ({"movable": True, "move_cost": None}, 1_001),
    ],
)
def test_a_preempted_pod_loses_work_and_runs_again(settings, lost_seconds):
    pods = [pod(1, 0, 2_000), pod(1, 1_000, 100, priority=1), pod(1, 10_000, 1)]
    result = summary(nodes(1), pods, **settings)
    assert result.evictions["preempted"] == 1
    assert [(it.group, it.longest_seconds) for it in result.waits_by_priority] == [
        ("1", 1),
        ("0", 100),
    ]
    assert result.lost_gpu_hours == pytest.approx(lost_seconds / 3_600, abs=1e-3)
    assert result.lost_work_percent == pytest.approx(lost_seconds / 100)
    assert result.gpu_allocation_percent - result.lost_work_percent == pytest.approx(21)


def test_an_urgent_pod_waits_for_its_victims_minimum_run_time():
    pods = [pod(1, 0, 2_000), pod(1, 100, 100, priority=1), pod(1, 10_000, 1)]
    result = summary(nodes(1), pods, patience=Patience(min_runtime=600))
    assert result.evictions["preempted"] == 1
    assert 500 <= result.waits_by_priority[0].longest_seconds <= 500 + 2 * RETRY_SECONDS


def test_a_restart_that_is_cut_short_costs_only_the_time_that_it_took():
    urgent = [pod(1, at, 100, priority=1) for at in (1_000, 1_120)]
    result = summary(nodes(1), [pod(1, 0, 2_000), *urgent, pod(1, 10_000, 1)], movable=True)
    assert result.lost_work_percent == pytest.approx((20 + 60) / 100)
    assert result.gpu_allocation_percent - result.lost_work_percent == pytest.approx(22)


def test_an_urgent_pod_evicts_for_cpu_and_where_that_harms_least():
    pods = [pod(1, 0, 500, cpu=8, priority=2), pod(1, 1, 500, cpu=8, priority=1)]
    assert waits(nodes(2, 2), [*pods, pod(1, 10, 30, cpu=8, priority=3, team="a")])[0::2] == [0, 0]


def test_an_urgent_pod_evicts_once_the_end_of_another_lets_it():
    pods = [pod(1, 0, 100, priority=9), pod(1, 0, 5_000), pod(2, 10, 30, priority=5)]
    assert waits(nodes(2), pods) == [0, 30, 90]


def test_a_controller_gives_up_on_a_pod_that_keeps_being_evicted(monkeypatch):
    monkeypatch.setattr(controllers, "MAX_EVICTIONS", 2)
    urgent = [pod(1, at, 10, priority=1) for at in (100, 200, 300)]
    assert waits(nodes(1), [pod(1, 0, 1_000), *urgent]) == [None, 1, 1, 0]


def test_a_gang_starts_whole_and_its_room_is_free_as_soon_as_it_ends():
    gang = [pod(2, 10, 100, gang="g"), pod(2, 15, 40, gang="g")]
    pods = [pod(1, 0, 300), *gang, pod(2, 20, 50), pod(2, 310, 5), pod(2, 311, 5)]
    assert waits(nodes(2, 2), pods) == [0, 290, 0, 90, 89]
    sizes = [(it.group, it.pods) for it in summary(nodes(2, 2), pods).waits_by_size]
    assert sizes == [("1 GPU", 1), ("2 GPUs", 3), ("2 GPUs, in a gang", 2)]


def test_a_gang_is_evicted_whole_and_comes_back():
    pods = [*[pod(2, 0, 1_000, gang="g")] * 2, pod(1, 100, 50, priority=1)]
    result = summary(nodes(2, 2), pods)
    assert (result.evictions["preempted"], result.never_ran) == (2, 0)
    assert waits(nodes(2, 2), pods) == [50, pytest.approx(3, abs=15)]


def test_a_gang_binds_in_a_cluster_so_large_that_its_nodes_are_nominated():
    assert waits(nodes(*[1] * 120), [pod(1, 0, 50), *[pod(1, 1, 9, gang="g")] * 120]) == [0, 49]


def test_a_reservation_ends_a_gangs_starving():
    small = [pod(1, at, 200) for at in range(0, 5_000, 100)]
    pods = [small[0], *[pod(1, 1, 10, gang="g")] * 2, *small[1:]]
    assert waits(nodes(2), pods, patience=Patience(reserve_after=0))[1] == 5_099
    assert waits(nodes(2), pods, patience=Patience(reserve_after=450))[1] == 599
    assert summary(nodes(2), pods, patience=Patience(reserve_after=450)).reservations == 1


def test_room_is_offered_at_the_tick_that_ends_a_gangs_reservation():
    class EveryHundredSeconds(Clock):
        def next_tick(self, now):
            super().next_tick(now)
            return now // 100 * 100 + 100

    pods = [pod(1, 0, 20_000), *[pod(1, 1, 10, gang="g")] * 2, pod(1, 3_900, 10)]
    *_, wait = waits(nodes(2), pods, (), EveryHundredSeconds, patience=Patience(reserve_after=450))
    assert 3_900 + wait == 500 + RESERVATION_SECONDS


def test_a_team_waits_at_its_max_and_takes_its_min_back():
    quotas = [quota("red", 100, 200), quota("blue", 200)]
    reds = [pod(1, at, 1_000, team="red") for at in range(3)]
    assert waits(nodes(3), reds, quotas) == [0, 0, 998]
    result = summary(nodes(3), [*reds[:2], pod(2, 50, 10, team="blue")], quotas)
    assert result.evictions == {"preempted": 0, "reclaimed": 1, "rebalanced": 0, "released": 0}
    assert [(it.group, it.longest_seconds) for it in result.waits_by_team] == [
        ("blue", 1),
        ("red", 10),
    ]


@pytest.mark.parametrize(
    "hopeless",
    [
        [pod(4, 1, 10)],
        [pod(0, 1, 10, cpu=9)],
        [pod(2, 1, 10, team="red")],
        [pod(2, 1, 9, gang="g")] * 3,
    ],
    ids=["cards", "cpu", "max", "gang"],
)
def test_what_can_never_fit_is_counted_and_holds_nothing_up(hopeless):
    result = summary(nodes(2, 2), [pod(1, 0, 10), *hopeless], [quota("red", most=100)])
    assert (result.never_ran, result.never_fit) == (len(hopeless), len(hopeless))
    assert {it.p50_seconds for it in result.waits_by_size} == {0, None}


def test_held_demand_stays_at_its_level_whatever_the_times_and_the_pods_that_never_fit():
    result = summary(nodes(2, 2), [pod(1, 0, 100), pod(8, 10**6, 100)], hold=0.75, passes=2)
    assert (result.gpu_demand_percent, result.gpu_allocation_percent) == (75, 75)
    assert (result.pods, result.never_fit) == (100, 50)


@pytest.mark.parametrize(
    ("level", "overshoot", "demand", "wait"),
    [(1, False, 75, 0), (1, True, 150, 100), (0.5, False, 75, 0)],
)
def test_a_pod_arrives_only_if_it_keeps_demand_within_the_level_or_is_alone(
    level, overshoot, demand, wait
):
    result = summary(nodes(4), [pod(3, 0, 100)], hold=level, overshoot=overshoot)
    assert (result.gpu_demand_percent, result.waits_by_size[0].p50_seconds) == (demand, wait)


def test_the_last_measured_pods_do_not_find_a_draining_cluster():
    (only,) = summary(nodes(1), [pod(1, 0, 100)], hold=3).waits_by_size
    assert (only.p50_seconds, only.longest_seconds, only.never_ran) == (200, 200, 0)


def test_a_pod_that_starves_under_held_demand_never_ran():
    urgent = [pod(1, 0, 100 + at, priority=1, may_preempt=False) for at in range(49)]
    result = summary(nodes(2), [pod(2, 0, 10), *urgent], hold=4, patience=Patience(0))
    assert [(it.group, it.never_ran) for it in result.waits_by_size] == [
        ("1 GPU", 0),
        ("2 GPUs", 1),
    ]
    assert result.never_fit == 0


@pytest.mark.parametrize(
    ("cluster", "only", "message"),
    [
        (nodes(1), pod(2, 0, 1), "no GPU pod fits even the empty cluster"),
        (nodes(*[64] * 100), pod(1, 0, 1, share=1), "the limit is"),
    ],
)
def test_a_level_that_cannot_be_held_is_refused(cluster, only, message):
    with pytest.raises(UserError, match=message):
        summary(cluster, [only], hold=1)


def test_seeds_are_pooled():
    result = summary(nodes(1), [pod(1, 0, 100), pod(1, 0, 100)], seeds=(1, 2, 3))
    assert (result.pods, result.gpu_allocation_percent_by_seed) == (6, [100] * 3)


class EverySecond(Clock):
    """Notes how much later than each eviction or reservation the real clock's tick would come."""

    def __init__(self, world, late):
        super().__init__(world)
        self.world, self.late, self.planned, self.seen = world, late, 0, (0, 0)

    def next_tick(self, now):
        record, controllers = self.world.record, self.world.controllers
        decisions = record.evictions.total() + record.reservations
        if decisions > self.seen[0]:
            self.late.append(self.planned - now)
        if now >= self.planned or (decisions, controllers.changes) != self.seen:
            arrival = now // 60 * 60 + 60 if now < 60 * 39 else inf
            self.planned = min(super().next_tick(now), controllers.next_end, arrival)
        self.seen = decisions, controllers.changes
        return min(self.planned, now + 1)


def busy_hour(seed):
    rng, pods = random.Random(seed), []
    for at in range(40):
        details = {"team": rng.choice(["red", "blue", "other"]), "priority": rng.choice([0, 0, 1])}
        each = pod(rng.choice([1, 1, 1, 2, 4]), 60 * at, rng.randrange(60, 900), **details)
        pods += [replace(each, gang=str(at))] * 2 if rng.random() < 0.15 else [each]
    return nodes(4, 4, 4), pods, [quota("red", 400, 800), quota("blue", 400)]


@pytest.mark.parametrize("seed", range(2))
def test_skipping_idle_time_delays_no_decision_by_more_than_the_cores_own_retry(seed):
    late = []
    waits(*busy_hour(seed), lambda world: EverySecond(world, late), movable=True)
    assert len(late) > 3
    assert max(late) <= RETRY_SECONDS


def scattered(**details):
    """From 100 s on, each node has one small pod, and so the large one has no room."""
    first = [pod(1, 0, 5_000, **details), pod(1, 1, 99), pod(1, 2, 5_000, **details)]
    return nodes(2, 2), [*first, pod(2, 200, 100), pod(0, 10_000, 1)]


@pytest.mark.parametrize(
    ("label", "settings", "wait", "moves", "lost_seconds"),
    [
        (None, {}, 4_800, 0, 0),
        (False, {"movable": True}, 4_800, 0, 0),
        (True, {"patience": Patience(move_after=0)}, 4_800, 0, 0),
        (True, {}, 300, 1, 60),
        (None, {"movable": True, "patience": Patience(move_after=30)}, 30, 1, 60),
        (None, {"movable": True, "move_cost": None}, 300, 1, 499),
    ],
)
def test_a_move_lets_a_large_pod_run_and_costs_the_moved_one_work(
    label, settings, wait, moves, lost_seconds
):
    result = summary(*scattered(movable=label), **settings)
    _, small, large = result.waits_by_size
    assert (small.longest_seconds, large.longest_seconds) == (0, wait)
    assert (result.moves, large.moves, sum(it.moves for it in result.timeline)) == (moves,) * 3
    assert 400 * result.lost_work_percent == pytest.approx(lost_seconds, abs=1.5)


def test_a_reservation_ends_a_single_pods_starving():
    small = [pod(1, at, 200) for at in range(0, 5_000, 100)]
    pods = [small[0], pod(2, 1, 10), *small[1:]]
    assert waits(nodes(2), pods, patience=Patience(reserve_after=0))[1] == 5_099
    assert waits(nodes(2), pods, patience=Patience(reserve_after=450))[1] == 599
