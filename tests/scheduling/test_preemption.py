"""One urgent pod: the room that cost its victims, and what kube-scheduler says of it."""

import pytest
from msgspec.structs import replace

from gpuslice.domain.steps import finish
from gpuslice.scheduling.actions import MakeRoom, Wake
from gpuslice.scheduling.patience import EVICTION_SECONDS, OVERDUE_SECONDS, RETRY_SECONDS
from gpuslice.scheduling.plan import Remedy, Stale
from tests.build import scheduler_with, unbound
from tests.scheduling.calls import nominated, run, woken
from tests.stack import cards

URGENT = unbound("urgent", gpu=70, cpu=10, spec={"priority": 10})


def claims(scheduler, now):
    return [it.pod.uid for it in scheduler.tick(now) if isinstance(it, MakeRoom)]


def victims(plan):
    return [victim.uid for victim in plan.victims]


@pytest.fixture
def crowded():
    """The urgent pod is refused, for a pod that holds 60% of the only card."""
    scheduler = scheduler_with(n=cards("n", 16))
    run(scheduler, unbound("victim", gpu=60), "n")
    scheduler.pod_pending(URGENT, None, 0)
    scheduler.filter(URGENT, ["n"], 0)
    return scheduler


@pytest.fixture
def plan(crowded):
    assert (claims(crowded, 0.1), claims(crowded, 1)) == ([], ["urgent"])
    plan = crowded.room.make("urgent", 1)
    assert victims(plan) == ["victim"]
    return plan


@pytest.fixture
def evicting(crowded, plan):
    return crowded


def test_only_a_higher_priority_takes_room_that_cost_a_victim(evicting):
    assert evicting.filter(unbound("", gpu=35), ["n"], 2).nodes == []
    evicting.pod_gone("victim", 3)
    assert woken(evicting, 3) == ["urgent"]
    assert evicting.filter(unbound("", gpu=70, age=9, spec={"priority": 10}), ["n"], 3).nodes == []
    assert evicting.filter(unbound("", gpu=70, spec={"priority": 11}), ["n"], 3).nodes == ["n"]


def test_the_room_is_kept_until_the_victim_is_overdue(evicting):
    evicting.pod_bound("victim", evicting.view.promise("victim").footprint, ends_by=600)
    assert (evicting.tick(599 + OVERDUE_SECONDS), nominated(evicting)) == ([], {"urgent": "n"})
    evicting.tick(600 + OVERDUE_SECONDS)
    assert nominated(evicting) == {}


def test_a_victim_that_does_not_go_ends_the_nomination_and_the_pod_tries_again(evicting):
    assert woken(evicting, 2 + EVICTION_SECONDS) == ["urgent"]
    assert nominated(evicting) == {}
    assert victims(evicting.room.make("urgent", 3 + EVICTION_SECONDS)) == ["victim"]


def test_a_pod_evicts_again_only_when_kube_scheduler_asks_and_where_its_victims_were(evicting):
    evicting.pod_gone("victim", 2)
    run(evicting, unbound("hog", cpu=64), "n")
    assert claims(evicting, 3) == []
    evicting.preempt(URGENT, {"other": frozenset({"someone"})}, 4)
    assert claims(evicting, 5) == []
    evicting.preempt(URGENT, {"n": frozenset({"hog"})}, 6)
    assert claims(evicting, 6) == ["urgent"]
    assert victims(evicting.room.make("urgent", 6)) == ["hog"]
    assert evicting.view.promise("urgent").victims == {"hog"}
    # So that kube-scheduler keeps the CPUs for it.
    assert Wake(URGENT, "n") in evicting.tick(6)


def test_a_refused_eviction_frees_the_room_and_is_tried_again_later(crowded):
    assert claims(crowded, 1) == ["urgent"]
    plan = finish(crowded.room.find("urgent", Remedy.PREEMPT, 1))
    crowded.room.commit(plan, 1), crowded.room.failed(plan)
    crowded.room.done("urgent", 1, helped=False)
    assert (claims(crowded, 3), nominated(crowded)) == ([], {})
    assert crowded.view.promise("victim").leaves_by is None
    assert claims(crowded, 1 + RETRY_SECONDS) == ["urgent"]


@pytest.mark.parametrize(("named", "told"), [("", []), ("other", [""])])
def test_a_nominated_node_name_is_cleared_unless_room_is_kept_there(crowded, named, told):
    crowded.track(replace(URGENT, nominated_node=named), 1)
    assert crowded.room.make("urgent", 1)
    assert [it.nominated_node for it in crowded.tick(1) if type(it) is Wake] == told


def test_nobody_goes_from_a_node_that_kube_scheduler_has_not_vouched_for():
    scheduler = scheduler_with(cheap=cards("cheap", 16), dear=cards("dear", 16))
    run(scheduler, unbound("low", gpu=60), "cheap")
    run(scheduler, unbound("middle", gpu=60, spec={"priority": 5}), "dear")
    scheduler.pod_pending(URGENT, True, 0)
    assert scheduler.room.make("urgent", 1) is None
    scheduler.preempt(URGENT, {"dear": frozenset({"middle"})}, 2)
    assert victims(scheduler.room.make("urgent", 2)) == ["middle"]


def test_kube_scheduler_deletes_by_itself_only_pods_that_have_no_gpu_for_one_that_has_none(crowded):
    run(crowded, unbound("hog", cpu=60), "n")
    plain, hog = unbound("plain", cpu=60, spec={"priority": 10}), frozenset({"hog"})
    assert crowded.preempt(plain, {"n": hog, "m": hog | {"victim"}}, 1) == ["n"]
    assert crowded.preempt(plain, {"n": hog | {"victim"}}, 1) == []
    assert crowded.preempt(URGENT, {"n": hog}, 1) == []


def test_a_node_that_is_proposed_with_no_victim_is_searched_and_never_returned(crowded):
    plain = unbound("plain", cpu=60, spec={"priority": 10})
    assert crowded.preempt(plain, {"n": frozenset()}, 0) == []
    assert crowded.preempt(URGENT, {"n": frozenset()}, 0) == []
    assert claims(crowded, 0.1) == ["urgent"]
    assert victims(crowded.room.make("urgent", 0.1)) == ["victim"]


def test_a_search_changes_nothing_and_its_plan_is_stale_once_its_room_is_taken(crowded):
    steps = crowded.room.find("urgent", Remedy.PREEMPT, 1)
    for _ in range(5):
        next(steps)
        assert crowded.view.promises_on("n").keys() == {"victim"}
    run(crowded, unbound("other", gpu=40, spec={"priority": 20}), "n")
    plan = finish(steps)
    assert (victims(plan), crowded.room.commit(plan, 2)) == (["victim"], Stale())
    assert crowded.view.promise("victim").leaves_by is None
