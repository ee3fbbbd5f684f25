"""Passing one node, and the nodes that kube-scheduler's sample leaves out."""

import pytest
from msgspec.structs import replace

from gpuslice.domain.footprint import Footprint
from gpuslice.domain.node_rules import NodeTraits, Taint
from gpuslice.domain.refusal import Cause, Refusal
from gpuslice.domain.selectors import Selector
from gpuslice.scheduling.actions import MakeRoom, Wake
from gpuslice.scheduling.placing.waitlist import MAX_DECLINED
from gpuslice.scheduling.room import room
from tests.build import scheduler_with, unbound
from tests.scheduling.calls import nominated, run, woken
from tests.stack import cards

PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
NEAR_C = {"matchExpressions": [{"key": "name", "operator": "In", "values": ["c"]}]}
LIKES_C = {"affinity": {"nodeAffinity": {PREFERRED: [{"weight": 1, "preference": NEAR_C}]}}}
POD_TERM = {"weight": 1, "podAffinityTerm": {"labelSelector": {"matchLabels": {"app": "db"}}}}


@pytest.fixture
def three():
    return scheduler_with(**{name: cards(name, 16) for name in "abc"})


def passed(scheduler, pod):
    return scheduler.filter(pod, ["a", "b", "c"], 0, pick=True).nodes


def test_the_one_node_that_passes_is_the_one_that_scores_best(three):
    run(three, unbound("first", gpu=30), "b")
    assert three.prioritize(unbound("", gpu=30), ["a", "b", "c"], 0)[1] == 10
    assert passed(three, unbound("second", gpu=30)) == ["b"]
    assert three.view.promise("second").node == "b"


@pytest.mark.parametrize(
    "spec",
    [
        LIKES_C,
        {"affinity": {"podAffinity": {PREFERRED: [POD_TERM]}}},
        {"affinity": {"podAntiAffinity": {PREFERRED: [POD_TERM]}}},
        {"topologySpreadConstraints": [{"whenUnsatisfiable": "ScheduleAnyway"}]},
    ],
)
def test_every_node_passes_for_a_pod_with_a_soft_preference(three, spec):
    assert passed(three, unbound("p", gpu=30, spec=spec)) == ["a", "b", "c"]


def test_a_soft_taint_counts_while_it_lasts_and_is_not_tolerated(three):
    three.node_changed(
        NodeTraits(name="a", taints=(Taint(key="k", effect="PreferNoSchedule"),)), (0, 0)
    )
    assert len(passed(three, unbound("", gpu=1))) == 3
    assert (
        len(passed(three, unbound("", gpu=1, spec={"tolerations": [{"operator": "Exists"}]}))) == 1
    )
    three.node_changed(NodeTraits(name="a"), (0, 0))
    assert len(passed(three, unbound("", gpu=1))) == 1


def test_a_running_pods_preference_counts_for_the_pods_that_it_names(three):
    three.pod_bound("db", Footprint(node="a"), affinity=[Selector(match_labels={"app": "batch"})])
    batch = unbound("", gpu=1, labels={"app": "batch"})
    assert (len(passed(three, batch)), len(passed(three, unbound("", gpu=1)))) == (3, 1)
    three.pod_gone("db", 0)
    assert len(passed(three, batch)) == 1


def test_a_pod_whose_sample_has_no_room_is_sent_to_a_node_that_has(three):
    for name in "ab":
        run(three, unbound(f"on-{name}", gpu=60), name)
    pod = unbound("p", gpu=60, spec={"priority": 10})
    assert three.filter(pod, ["a"], 0, sampled=True).nodes == []
    assert three.tick(1) == [Wake(pod, "c")]
    assert run(three, pod, "c", now=1) == "c"


def test_a_complete_offer_is_taken_at_its_word(three):
    run(three, unbound("on-a", gpu=60), "a")
    assert three.filter(unbound("p", gpu=60), ["a"], 0).nodes == []
    assert three.tick(1) == []


def test_a_pod_is_not_sent_round_all_the_nodes_that_kube_scheduler_rules_out():
    scheduler = scheduler_with(**{f"n{at}": cards(f"n{at}", 16) for at in range(50)})
    run(scheduler, unbound("running", gpu=60), "n0")
    pod, sent_to = unbound("p", gpu=60), []
    scheduler.pod_pending(pod, None, 0)
    scheduler.filter(pod, ["n0"], 0, sampled=True)
    for now in range(1_000):
        for wake in scheduler.tick(now):
            sent_to.append(wake.nominated_node)
            scheduler.filter(pod, ["n0"], now, sampled=True)
    # The last wake clears the nominated node, for which kube-scheduler would else keep room.
    assert (len(set(sent_to[:-1]) - {""}), sent_to[-1]) == (MAX_DECLINED, "")
    assert nominated(scheduler) == {}


@pytest.mark.parametrize("offered_next", [["c"], ["a", "b"]], ids=["suits", "is-ruled-out"])
def test_a_preferred_node_outside_the_sample_is_tried_once(three, offered_next):
    pod = unbound("p", gpu=30, spec=LIKES_C)
    for now in (0, 0.05):
        outcome = three.filter(pod, ["a", "b"], now, pick=True, sampled=True)
        assert outcome == ([], {Refusal(Cause.LESS_PREFERRED): ["a", "b"]})
    assert three.tick(0.1) == [Wake(pod, "c")]
    directed = replace(pod, nominated_node="c")
    assert three.filter(directed, offered_next, 1, pick=True, sampled=True).nodes == offered_next


def test_an_urgent_pod_gets_more_samples_to_find_victims_in(three, monkeypatch):
    monkeypatch.setattr(room, "SMALLEST_SAMPLE", 1)
    for name in "abc":
        run(three, unbound(f"on-{name}", gpu=60, spec={"priority": 10 * (name != "c")}), name)
    pod = unbound("p", gpu=60, spec={"priority": 10})
    for now, node, expected in ((0, "a", ["p"]), (2, "b", ["p"]), (4, "a", ["p"]), (6, "b", [])):
        three.filter(pod, [node], now, sampled=True)
        assert three.tick(now + 1) == [MakeRoom(pod)]
        assert three.room.make("p", now + 1) is None
        assert woken(three, now + 1) == expected
