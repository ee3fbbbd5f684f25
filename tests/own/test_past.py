"""Recent waits, and GPU-hours with no Prometheus."""

import pytest

from gpuslice.domain.duration import DAY, HOUR
from gpuslice.domain.quantity import GI
from gpuslice.reports.own.tally import KEEP_DAYS, Tally, hours_from
from gpuslice.reports.own.waits import RecentWait, Waits, size_of
from gpuslice.reports.usage.metering import SliceUse
from gpuslice.reports.usage.period import Period
from tests.build import decode
from tests.own.clusters import Cluster

START = 1_000 * DAY


def test_waits_are_told_only_with_a_history_of_that_size():
    cluster = Cluster()
    for seconds in range(1, 11):
        cluster.run_pod("red", "n", 0, 20 + seconds // 2, created=START - seconds, bound=START)
    for _ in range(4):
        cluster.run_pod("red", "n", 0, 100, created=START - 500, bound=START)
    cluster.add_pod("red", gpu=100)
    waits = Waits(map(decode, cluster.lists["pods"] * 2))
    small = RecentWait(size="up to 25% of a card", pods=10, median_seconds=6, p90_seconds=9)
    assert waits.recent(START + HOUR) == [small]
    assert waits.recent(START + DAY + 1) == []


@pytest.mark.parametrize(
    ("asked", "size"),
    [
        ({"memory": "4Gi"}, "up to 4Gi"),
        ({"memory": "4097Mi"}, "over 4Gi and up to 8Gi"),
        ({"memory": "16Gi", "core": 30}, "over 8Gi and up to 16Gi"),
        ({"gpu": 50}, "26% to 50% of a card"),
        ({"gpu": 400}, "4 cards"),
        ({"cpu": 1}, ""),
    ],
)
def test_a_pod_s_class_of_size(asked, size):
    assert size_of(decode(Cluster().add_pod("red", **asked))) == size


def half_a_card(pod, core):
    where = {"namespace": "ml", "container": "c", "node": "n", "uuid": "u", "minor": 0}
    grant = {"granted_gpus": 0.5, "granted_core": 50, "granted_memory_bytes": 40 * GI}
    use = {"used_core": core, "used_memory_bytes": None if core is None else 20 * GI}
    return SliceUse(pod=pod, model="A100", idle_seconds=0, idle=core == 0, **where, **grant, **use)


def test_hours_add_up_and_a_gap_is_not_counted():
    tally, held = Tally(), []

    def run(since, until, *slices):
        nonlocal held
        for now in range(START + since, START + until + 1, 450):
            tally.add(held, slices, now, {"u": 80 * GI})
            held = slices

    busy = half_a_card("busy", 30)
    run(0, HOUR, busy)
    run(HOUR, 2 * HOUR, busy, half_a_card("idle", 0), half_a_card("unknown", None))
    run(5 * HOUR, 6 * HOUR, busy)
    hours = hours_from(tally, Period(START, START + 6 * HOUR), "model", "ml")
    (row,) = hours.rows
    assert (row.name, row.pods, row.granted_gpu_hours, row.used_gpu_hours) == ("A100", 3, 2.5, 0.9)
    assert (row.memory_gpu_hours, row.idle_gpu_hours, row.unmeasured_gpu_hours) == (1, 0.5, 0.5)
    assert [it.seconds for it in hours.gaps] == [3 * HOUR]
    first = hours_from(tally, Period(START - DAY, START + HOUR), "namespace", "ml")
    assert (first.total.pods, first.total.granted_gpu_hours, first.gaps) == (1, 0.5, [])
    assert "nothing is on record before" in first.warnings[-1]
    tally.add([], [], START + (KEEP_DAYS + 1) * DAY, {})
    assert tally.hours == []
