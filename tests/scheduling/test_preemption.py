import pytest

from gpuslice.domain.victims import Candidate
from gpuslice.scheduling.actions import Preempt
from gpuslice.scheduling.preemption import EVICTION_SECONDS
from tests.build import scheduler_with, unbound
from tests.scheduling.calls import nominated, run, woken
from tests.stack import cards

URGENT = unbound("urgent", gpu=70, spec={"priority": 10})


@pytest.fixture
def evicting():
    """The urgent pod waits for a victim that holds 60% of the only card."""
    scheduler = scheduler_with(n=cards("n", 16))
    run(scheduler, unbound("victim", gpu=60), "n")
    scheduler.pod_pending(URGENT, None, 0)
    scheduler.filter(URGENT, ["n"], 0)
    assert scheduler.tick(1) == [Preempt(URGENT, ["n"])]
    pod, shares = scheduler.pods["urgent"], scheduler.ledger.get("victim").footprint.shares
    eviction = scheduler.preemption.choose(
        pod, "n", [Candidate(uid="victim", priority=0, shares=shares)]
    )
    assert scheduler.preemption.nominate(pod, "n", eviction, 1)
    return scheduler


def test_only_a_higher_priority_takes_room_that_cost_a_victim(evicting):
    assert evicting.filter(unbound("", gpu=35), ["n"], 2).nodes == []
    evicting.pod_gone("victim", 3)
    assert woken(evicting, 3) == ["urgent"]
    assert evicting.filter(unbound("", gpu=70, age=9, spec={"priority": 10}), ["n"], 3).nodes == []
    assert evicting.filter(unbound("", gpu=70, spec={"priority": 11}), ["n"], 3).nodes == ["n"]


def test_the_room_is_kept_for_as_long_as_the_victim_terminates(evicting):
    evicting.pod_bound("victim", evicting.ledger.get("victim").footprint, terminating=True)
    assert (evicting.tick(3_600), nominated(evicting)) == ([], {"urgent": "n"})


def test_a_victim_that_does_not_go_ends_the_nomination_and_the_pod_tries_again(evicting):
    assert woken(evicting, 1 + EVICTION_SECONDS) == ["urgent"]
    assert nominated(evicting) == {}
