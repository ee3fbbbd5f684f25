"""Pods that consent are moved for one that has waited."""

import pytest
from msgspec.structs import replace

from gpuslice.domain import names
from gpuslice.domain.site import Site
from gpuslice.kube.autoscalers import DO_NOT_DISRUPT, SAFE_TO_EVICT
from gpuslice.scheduling.actions import Wake
from gpuslice.scheduling.patience import Patience
from gpuslice.scheduling.plan import Budgets
from gpuslice.scheduling.pods import MoveRequest, replica_of
from gpuslice.scheduling.promise import State
from gpuslice.scheduling.state.replicas import REST_SECONDS
from tests.scheduling.play import quota
from tests.scheduling.scatter import EIGHT, MOVABLE, cards_of, cluster, one_on_each, put
from tests.stack import cards


def kept(play):
    return [it.node for it in play.scheduler.view.promises(State.AWAITED).values()]


def test_a_blocked_pod_runs_after_one_move_and_not_before_its_time():
    play = one_on_each()
    play.submit("big", gpu=800)
    assert (play.run(9), play.evicted) == ({"small": 4}, [])
    assert play.run(8) == {"small": 4, "big": 1}
    (moved,) = play.evicted
    assert play.nodes["big"] == moved[-1] != play.nodes[f"{moved}+"]
    assert not kept(play)


@pytest.mark.parametrize(
    "details",
    [
        {"labels": {}},
        {"labels": {names.MOVABLE: "false"}},
        {"owner": None},
        {"annotations": {DO_NOT_DISRUPT: "true"}},
        {"annotations": {SAFE_TO_EVICT: "false"}},
        {"patience": Patience(move_after=10, reserve_after=0, min_runtime=500)},
        {"annotations": {names.GANG_SIZE: "1"}},
        {"patience": Patience(move_after=0, reserve_after=0)},
        {"patience": Patience(move_after=10, moves_per_hour=0, reserve_after=0)},
    ],
)
def test_nothing_moves_without_consent_and_a_controller_or_from_a_gang_or_when_off(details):
    play = one_on_each(**details)
    play.submit("big", gpu=800)
    assert (play.run(400), play.evicted) == ({"small": 4}, [])


def scratch(**source):
    return {"volumes": [{"name": "scratch", "emptyDir": source}]}


@pytest.mark.parametrize(
    ("details", "moves"),
    [
        ({}, 1),
        ({"kind": "StatefulSet", "spec": scratch(medium="Memory")}, 1),
        ({"labels": {names.MOVABLE: "false"}}, 0),
        ({"annotations": {DO_NOT_DISRUPT: "true"}}, 0),
        ({"kind": "Job"}, 0),
        ({"kind": "Job", "labels": MOVABLE}, 1),
        ({"kind": "StatefulSet", "labels": {"leaderworkerset.sigs.k8s.io/name": "llm"}}, 0),
        ({"spec": scratch()}, 0),
    ],
)
def test_a_namespace_consents_for_the_servers_that_do_not_refuse(details, moves):
    play = one_on_each(**{"labels": {}} | details)
    play.scheduler.namespace_changed("default", movable=True)
    play.submit("big", gpu=800)
    play.run(20)
    assert len(play.evicted) == moves


def test_the_fewest_are_moved_and_of_those_the_smallest_and_least_urgent():
    play = cluster(**dict.fromkeys("abcd", EIGHT))
    put(play, "tiny-0", "a", 0, gpu=10), put(play, "tiny-1", "a", 1, gpu=10)
    put(play, "urgent", "b", 0, priority=5)
    put(play, "two", "c", 0, 1), put(play, "three", "d", 0, 1, 2)
    play.submit("big", gpu=800)
    play.run(20)
    assert (play.evicted, play.nodes["big"]) == (["two"], "c")


def test_a_pod_moves_to_another_card_of_the_only_node():
    play = cluster(a=[80, 80])
    put(play, "small", "a", 0, gpu=30), put(play, "half", "a", 1, gpu=50)
    play.submit("whole", gpu=100)
    play.run(20)
    assert (play.evicted, cards_of(play, "small+")) == (["small"], ["GPU-a-1"])
    assert cards_of(play, "whole") == ["GPU-a-0"]


def test_nobody_moves_unless_all_that_must_go_fit_elsewhere_together():
    play = cluster(a=[80] * 2, b=[80] * 2)
    put(play, "one", "a", 0), put(play, "two", "a", 1), put(play, "stays", "b", 0, labels={})
    play.submit("big", gpu=200)
    assert (play.run(60)["big"], play.evicted, kept(play)) == (0, [], [])


def test_a_replacement_needs_cpu_and_a_node_that_its_rules_allow():
    play = cluster(a=[80] * 2, b=[80] * 2, c=[80] * 2)
    pinned = {"nodeSelector": {"kubernetes.io/hostname": "a"}}
    put(play, "pinned", "a", 0, spec=pinned, cpu=40)
    put(play, "hungry", "b", 0, cpu=40), put(play, "fixed", "c", 0, labels={}, cpu=40)
    play.submit("big", gpu=200)
    assert (play.run(60)["big"], play.evicted) == (0, [])


def test_both_the_freed_room_and_the_new_slice_are_kept_from_other_pods():
    play = cluster(a=[80] * 2, b=[80] * 2)
    play.replaces = False
    put(play, "small", "a", 0), put(play, "stays", "b", 0, labels={})
    spec = play.specs["small"]
    play.submit("big", gpu=200)
    while not play.evicted:
        play.run(0.2)
    play.pods("other", 3, gpu=100)
    assert (play.run(30), kept(play)) == ({"stays": 1, "big": 1}, ["b"])
    play.create(replace(spec, uid="small+", created=99))
    assert play.run() == {"stays": 1, "big": 1, "small+": 1}


def test_a_slice_that_no_replacement_takes_is_given_to_others():
    play = cluster(a=[80] * 2, b=[80] * 2)
    play.replaces = False
    put(play, "small", "a", 0), put(play, "stays", "b", 0, labels={})
    play.submit("big", gpu=200), play.run(20), play.submit("other", gpu=100)
    assert play.run(100)["other"] == 0
    assert (play.run(30)["other"], kept(play)) == (1, [])


def test_a_disruption_budget_turns_the_choice_to_another_pod():
    play = one_on_each()
    play.budgets = Budgets({f"small-{it}": "x/spent" for it in "abd"}, {"x/spent": 0})
    play.submit("big", gpu=800)
    play.run(20)
    assert play.evicted == ["small-c"]


def test_the_pods_of_a_team_at_its_max_move_together_and_never_pass_it():
    play = cluster(a=[80] * 4, b=[80] * 4)
    play.quotas(quota("red", 200, 200), quota("blue", 0, 400))
    put(play, "red-0", "a", 0, team="red"), put(play, "red-1", "a", 1, team="red")
    put(play, "stays", "b", 0, labels={})
    play.submit("red-late", gpu=100, team="red"), play.submit("big", gpu=400, team="blue")
    for _ in range(80):
        play.run(0.2)
        assert play.bound()["red"] <= 2
    assert set(play.nodes) == {"red-0+", "red-1+", "stays", "big"}


def test_nobody_moves_for_a_pod_whose_team_is_at_its_max():
    play = one_on_each(team="red")
    play.quotas(quota("red", 0, 1100))
    play.submit("big", gpu=800, team="red")
    assert (play.run(60)["big"], play.evicted) == (0, [])


def test_pods_move_for_a_gang_only_if_all_of_it_then_fits():
    play = one_on_each()
    play.gang("huge", 4, gpu=800)
    assert (play.run(30), play.evicted) == ({"small": 4}, [])
    play.gang("job", 3, gpu=800)
    assert (play.run(30), len(play.evicted)) == ({"small": 4, "job": 3}, 3)


def test_a_search_that_keeps_failing_comes_more_rarely_and_still_finds_new_room(monkeypatch):
    play = cluster(a=[80] * 2, b=[80] * 2)
    put(play, "small", "a", 0), put(play, "fixed", "b", 0, 1, labels={})
    agenda, searches = play.scheduler.room._agenda, []
    done = agenda.done
    monkeypatch.setattr(agenda, "done", lambda now, **how: searches.append(done(now, **how)))
    play.submit("big", gpu=200), play.run(1_500)
    assert len(searches) < 12
    play.add_node("c", cards("c", 80))
    assert play.run(310)["big"] == 1


def test_the_rate_of_moves_is_limited():
    play = one_on_each(Patience(move_after=10, moves_per_hour=2, reserve_after=0))
    play.pods("big", 3, gpu=800)
    assert play.run(1_700)["big"] == 2
    assert play.run(200)["big"] == 3


def test_a_moved_pod_rests_and_never_goes_back():
    play = cluster(a=[80] * 2, b=[80] * 2)
    put(play, "small", "a", 0), put(play, "fixed", "b", 0, labels={})
    play.submit("big", gpu=200), play.run(20), play.end("big", "fixed")
    put(play, "later", "a", 0, labels={})
    play.submit("next", gpu=200)
    play.run(2 * REST_SECONDS)
    assert play.evicted == ["small"]

    play = cluster(a=[80] * 2, b=[80] * 2)
    put(play, "small", "a", 0), put(play, "fixed", "b", 0, labels={})
    play.submit("big", gpu=200), play.run(20), play.end("fixed")
    play.add_node("c", cards("c", 80))
    play.submit("next", gpu=200)
    assert play.run(REST_SECONDS - 100)["next"] == 0
    assert (play.run(200)["next"], play.nodes["small++"]) == (1, "c")


def test_a_replacement_is_sent_to_its_slice_when_that_is_outside_the_sample():
    play = one_on_each()
    play.replaces, specs = False, dict(play.specs)
    play.submit("big", gpu=800), play.run(20)
    (node,), spec = kept(play), replace(specs[play.evicted[0]], uid="new")
    sample = sorted({*"abcd"} - {node})
    assert play.scheduler.filter(spec, sample, play.now, sampled=True).nodes == []
    wakes = [it for it in play.scheduler.tick(play.now) if isinstance(it, Wake)]
    assert [it.nominated_node for it in wakes] == [node]
    assert play.scheduler.filter(spec, [*"abcd"], play.now).nodes == [node]


def ask(play, uid, site):
    replica = replace(replica_of(play.specs[uid]), request=MoveRequest(uid, site))
    bound = play.scheduler.view.promise(uid)
    play.scheduler.pod_bound(uid, bound.footprint, replica=replica, marks=bound.marks)
    play.run()


def test_a_pod_that_asks_moves_to_the_very_cards_and_needs_no_label():
    play = one_on_each(labels={})
    ask(play, "small-a", Site("c", ("GPU-c-5",)))
    assert cards_of(play, "small-a+") == ["GPU-c-5"]


@pytest.mark.parametrize(
    ("site", "reason"),
    [(Site("c", ("GPU-c-0",)), "no room"), (Site("gone"), "no room"), (None, "cannot be read")],
)
def test_a_request_that_cannot_be_met_is_refused(site, reason):
    play = one_on_each()
    ask(play, "small-a", site)
    assert reason in play.refusals["small-a"]
    assert (play.evicted, kept(play)) == ([], [])


def test_not_even_a_request_moves_a_pod_that_must_not_be_disrupted():
    play = one_on_each(annotations={SAFE_TO_EVICT: "false"})
    ask(play, "small-a", Site("c"))
    assert (play.evicted, play.refusals["small-a"]) == ([], "it is marked as not to be disrupted")


def test_another_pod_is_moved_if_the_first_does_not_end():
    play = one_on_each()
    play.hangs = lambda uid: len(play.evicted) == 1
    play.submit("big", gpu=800)
    assert (play.run(95)["big"], len(play.evicted)) == (0, 1)
    assert (play.run(20)["big"], len(play.evicted)) == (1, 2)


def test_a_shared_card_is_told_where_the_other_replicas_are():
    play = cluster(a=[80] * 4)
    put(play, "web-0", "a", 2, gpu=20, owner="web"), put(play, "db", "a", 1, gpu=20)
    play.submit("web-1", gpu=20, owner="web", labels=MOVABLE)
    demand = play.scheduler._books.fitter.demand(play.scheduler._pods["web-1"])
    assert demand.replica_cards == {("a", "GPU-a-2")}
