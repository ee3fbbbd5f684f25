"""No pod makes one call do much work. Work is counted in cards tried, never in time."""

import random

import pytest

from gpuslice.domain import placement
from gpuslice.domain.footprint import Footprint
from gpuslice.domain.inventory import Share
from gpuslice.domain.quantity import GI, MI
from gpuslice.domain.refusal import Cause, Refusal
from gpuslice.scheduling.plan import Remedy
from gpuslice.scheduling.room.pricing import FIRST_PASS_STEPS
from gpuslice.scheduling.scheduler import STEPS_PER_CALL
from tests.build import scheduler_with, unbound
from tests.scheduling.calls import nominated, wait
from tests.stack import cards, container

NODES = [f"n{number}" for number in range(100)]
MOST_STEPS = STEPS_PER_CALL + 2 * placement.MAX_SEARCH_STEPS


def with_free(least_gi, most_gi):
    rng, scheduler = random.Random(0), scheduler_with(**{n: cards(n, *[40] * 8) for n in NODES})
    for name in NODES:
        for card in range(8):
            used = Share(0, 40 * GI - rng.randint(least_gi * 1024, most_gi * 1024) * MI, 1)
            footprint = Footprint(node=name, shares=((f"GPU-{name}-{card}", used),))
            scheduler.pod_bound(f"{name}-{card}", footprint, priority=100 * (card > 0))
    return scheduler


def asking(*sizes, **details):
    containers = [container(f"c{at}", memory=f"{size}Gi") for at, size in enumerate(sizes)]
    return unbound("hard", *containers, **details)


@pytest.fixture
def steps(monkeypatch):
    """Returns how many steps of search there were since it was last called."""
    counted, options = [], placement._Search._options
    monkeypatch.setattr(placement._Search, "_options", lambda *a: counted.append(1) or options(*a))
    return lambda: (len(counted), counted.clear())[0]


def test_containers_that_clearly_cannot_fit_together_take_no_search(steps):
    outcome = with_free(18, 22).filter(asking(*[16] * 8, 8), NODES, 0)
    assert (outcome, steps()) == (([], {Refusal(Cause.CONTAINERS_TOGETHER): NODES}), 0)


def test_a_hard_pod_is_searched_for_a_little_at_a_time_and_only_once(steps):
    scheduler, pod = with_free(18, 21), asking(*[13] * 5, *[10] * 4, 9, 9, 9)
    scheduler.pod_pending(pod, None, 0)
    assert Refusal(Cause.NOT_SEARCHED) in scheduler.filter(pod, NODES, 0).refused
    work = [steps()]
    while work[-1]:
        scheduler.tick(0)
        work.append(steps())
    assert len(work) > 10
    assert max(work) <= MOST_STEPS
    assert scheduler.filter(pod, NODES, 1).refused == {Refusal(Cause.CONTAINERS_TOGETHER): NODES}
    assert steps() == 0


def test_the_search_goes_on_until_it_finds_the_one_node_with_room():
    scheduler = with_free(18, 21)
    # Here the cheapest cards do not do, so only a search finds the way.
    sizes = [*[13] * 5, *[10] * 4, 9, 9, 9]
    for card, free in enumerate([26, 26, 23, 20, 19, 18, 0, 0]):
        scheduler.pod_gone(f"n99-{card}", 0)
        used = (f"GPU-n99-{card}", Share(0, (40 - free) * GI, 1))
        scheduler.pod_bound(f"n99-{card}", Footprint(node="n99", shares=(used,)))
    scheduler.tick(0)
    wait(scheduler, asking(*sizes))
    for _ in range(200):
        scheduler.tick(0)
    assert nominated(scheduler) == {"hard": "n99"}


def test_a_search_for_victims_is_bounded_in_each_step_and_in_all(steps):
    scheduler = with_free(18, 21)
    pod = scheduler.track(asking(*[13] * 9, *[10] * 4, 9, 9, 9, spec={"priority": 10}), 0)
    work = [steps() for _ in scheduler.room.find(pod.uid, Remedy.PREEMPT, 0)]
    assert 0 < max(work) <= MOST_STEPS
    assert sum(work) <= FIRST_PASS_STEPS + MOST_STEPS
