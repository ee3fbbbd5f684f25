"""A search for victims that found none is not repeated until its answer may differ."""

from msgspec.structs import replace

from gpuslice.domain.steps import finish
from gpuslice.scheduling.patience import Patience
from gpuslice.scheduling.plan import Blocked, Plan, Remedy
from gpuslice.scheduling.scheduler import Scheduler
from tests.build import scheduler_with, unbound
from tests.scheduling.calls import run
from tests.stack import cards

URGENT = unbound("urgent", gpu=200, spec={"priority": 5})


def crowded(priority=9):
    scheduler = scheduler_with(n=cards("n", 16, 16))
    run(scheduler, unbound("low", gpu=100), "n")
    run(scheduler, unbound("other", gpu=100, spec={"priority": priority}), "n")
    scheduler.filter(URGENT, ["n"], 0)
    return scheduler


def steps(scheduler, now):
    return sum(1 for _ in scheduler.room.find("urgent", Remedy.PREEMPT, now))


def outcome(scheduler, now):
    return type(finish(scheduler.room.find("urgent", Remedy.PREEMPT, now)))


def test_it_is_repeated_only_now_and_then_on_a_still_cluster():
    scheduler = crowded()
    assert [steps(scheduler, now) > 0 for now in (0, 15, 30, 400)] == [True, False, False, True]


def test_a_change_to_the_cluster_or_the_pod_brings_a_new_search():
    scheduler = crowded()
    assert outcome(scheduler, 0) is Blocked
    scheduler.track(replace(URGENT, priority=10), 1)
    assert outcome(scheduler, 1) is Plan
    scheduler.track(URGENT, 2)
    assert outcome(scheduler, 2) is Blocked
    scheduler.pod_gone("other", 3)
    assert outcome(scheduler, 3) is Plan


def test_a_protection_that_ends_by_itself_is_looked_at_again(monkeypatch):
    patient = Patience(min_runtime=20)
    monkeypatch.setattr("tests.build.Scheduler", lambda it: Scheduler(it, patience=patient))
    scheduler = crowded(priority=0)
    assert [outcome(scheduler, now) for now in (10, 25)] == [Blocked, Plan]
