import pytest
from msgspec.structs import replace

from gpuslice.domain.victims import Candidate
from gpuslice.scheduling.actions import Preempt, Wake
from gpuslice.scheduling.preemption import EVICTION_SECONDS, RETRY_SECONDS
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


def test_a_pod_may_evict_again_only_where_its_victims_were(evicting):
    preemption = evicting.preemption
    evicting.pod_gone("victim", 2)
    assert not preemption.is_allowed("urgent")
    assert not preemption.is_allowed("urgent", proposed=["other"])
    assert preemption.is_allowed("urgent", proposed=["n"])

    run(evicting, unbound("hog", cpu=64), "n")
    hog, pod = Candidate(uid="hog", priority=0, requests={"cpu": 64}), evicting.pods["urgent"]
    assert preemption.nominate(pod, "n", preemption.choose(pod, "n", [hog], {"cpu": 1}), 3)
    assert evicting.ledger.get("urgent").victims == {"hog"}


def test_a_refused_eviction_frees_the_room_and_is_tried_again_later(evicting):
    evicting.preemption.failed("urgent")
    evicting.preemption.retry_later("urgent", 2)
    assert (woken(evicting, 3), nominated(evicting)) == ([], {})
    assert woken(evicting, 2 + RETRY_SECONDS) == ["urgent"]


@pytest.mark.parametrize(("named", "cleared"), [("", False), ("n", False), ("other", True)])
def test_a_nominated_node_name_is_cleared_unless_room_is_kept_there(evicting, named, cleared):
    pod = evicting.track(replace(URGENT, nominated_node=named), 2)
    evicting.preemption.clear_stale_nomination(pod, 2)
    assert evicting.tick(2) == [Wake(pod.spec, "")] * cleared


def test_unsettled_pods_are_the_nominees_with_rules_or_claims_that_reach_across_nodes(evicting):
    def unsettled(priority=10, **details):
        spec = replace(unbound("next", gpu=70, spec={"priority": priority}), **details)
        return evicting.preemption.unsettled(evicting.track(spec, 2))

    evicting.track(replace(URGENT, volume_claims=("default/data",)), 2)
    assert unsettled() == unsettled(volume_claims=("default/other",)) == {}
    assert (
        unsettled(pod_rules="some") == unsettled(volume_claims=("default/data",)) == {"urgent": "n"}
    )
    assert unsettled(priority=11, pod_rules="some") == {}
