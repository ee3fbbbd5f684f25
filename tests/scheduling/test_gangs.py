"""A gang's minimum binds together or not at all."""

import pytest
from msgspec.structs import replace

from gpuslice.domain import names
from gpuslice.domain.gang import JOINED, SCHEDULER_PLUGINS, PodGroup
from gpuslice.domain.refusal import Refusal
from gpuslice.scheduling.actions import Bind, Dismiss, Wake
from gpuslice.scheduling.patience import Patience
from gpuslice.scheduling.plan import Budgets
from gpuslice.scheduling.promise import State
from tests.scheduling.play import Play
from tests.stack import cards

EIGHT = [80] * 8
HOSTNAME = "kubernetes.io/hostname"


def four_nodes(**options):
    return Play(**options, **dict.fromkeys("abcd", EIGHT))


def affinity(kind, labels, key=HOSTNAME):
    term = {"labelSelector": {"matchLabels": labels}, "topologyKey": key}
    return {"affinity": {kind: {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}}


def held(play):
    ledger = play.scheduler._ledger
    return {uid for state in State if state is not State.BOUND for uid in ledger.in_state(state)}


def test_two_gangs_that_each_need_the_whole_cluster_run_one_after_the_other():
    play = four_nodes()
    for index in range(4):
        for gang in ("one", "two"):
            play.gang(gang, 1, size=4, start=index, gpu=800)
        assert play.run() == ({"one": 4} if index == 3 else {})
    assert not held(play)
    assert "there is no room for all 4 members at once" in play.refusals["two-3"]
    play.end("one-0", "one-1", "one-2")
    assert play.run() == {"one": 1}
    play.end("one-3")
    assert play.run() == {"two": 4}


@pytest.mark.parametrize(
    "details",
    [
        {"gpu": 800},
        {"gpu": 10, "cpu": 40},
        {"cpu": 40},
        {"gpu": 10, "labels": {"a": "b"}, "spec": affinity("podAntiAffinity", {"a": "b"})},
    ],
    ids=["cards", "cpu", "no-gpu", "anti-affinity"],
)
def test_a_gang_that_cannot_fit_holds_nothing_and_starts_when_it_can(details):
    play = four_nodes()
    play.gang("big", 5, **details)
    play.submit("small-0", gpu=100)
    assert play.run(0.25) == {"small": 1}
    assert play.run(60) == {"small": 1}
    assert not held(play)
    play.end("small-0")
    play.add_node("e", cards("e", *EIGHT))
    play.run()
    assert play.nodes_of("big") == dict.fromkeys("abcde", 1)


def test_members_beyond_the_minimum_bind_as_room_allows():
    play = four_nodes()
    play.gang("job", 6, size=3, gpu=800)
    assert play.run() == {"job": 4}
    play.end("job-0")
    assert play.run() == {"job": 4}


def test_any_members_can_make_up_the_minimum():
    play = Play(a=[80, 80])
    play.gang("job", 1, size=3, gpu=200)
    play.gang("job", 3, size=3, start=1, gpu=50)
    play.run()
    assert sorted(play.nodes) == ["job-1", "job-2", "job-3"]


def test_a_member_that_few_nodes_suit_is_not_crowded_out_by_a_larger_one():
    for node in "ab":
        play = Play(a=[80], b=[80])
        play.gang("job", 1, size=2, gpu=100)
        play.gang("job", 1, size=2, start=1, gpu=50, spec={"nodeSelector": {HOSTNAME: node}})
        assert play.run() == {"job": 2}


@pytest.mark.parametrize(
    ("members", "percent", "expected"),
    [(2, 100, [2]), (4, 100, [4]), (9, 100, [8, 1]), (12, 100, [8, 4]), (20, 25, [20])],
)
def test_a_gang_takes_as_few_nodes_as_will_do(members, percent, expected):
    play = Play(a=[80], b=[80] * 2, c=[80] * 4, d=EIGHT, e=[80] * 3)
    play.gang("job", members, gpu=percent)
    play.run()
    assert [count for _, count in play.nodes_of("job").most_common()] == expected
    assert members > 4 or "d" not in play.nodes_of("job")


def racks():
    play = Play()
    for name in ("x1", "x2", "y1", "y2", "y3", "z1"):
        play.add_node(name, cards(name, 80), rack=name[0])
    play.add_node("loose", cards("loose", *EIGHT))
    return play


def test_a_gang_that_asks_stays_within_one_value_of_a_label():
    play, within = racks(), {names.GANG_TOPOLOGY: "rack"}
    for gang, members in (("four", 4), ("two", 2), ("three", 3)):
        play.gang(gang, members, annotations=within, gpu=100)
    assert play.run() == {"two": 2, "three": 3}
    assert sorted(play.nodes_of("two")) == ["x1", "x2"]
    # A replacement must return to its siblings' rack.
    node = play.nodes["two-0"]
    play.end("two-0")
    play.submit("other", gpu=100, spec={"nodeSelector": {HOSTNAME: node}})
    play.run()
    play.gang("two", 1, size=2, start=2, annotations=within, gpu=100)
    assert play.run()["two"] == 1
    play.end("other")
    play.run()
    assert play.nodes["two-2"] == node


def test_an_affinity_among_members_is_planned_for():
    play = racks()
    play.gang(
        "job", 3, gpu=100, labels={"a": "b"}, spec=affinity("podAffinity", {"a": "b"}, "rack")
    )
    play.run()
    assert sorted(play.nodes_of("job")) == ["y1", "y2", "y3"]


def test_a_leader_is_bound_first_if_kube_scheduler_tries_its_followers_only_then():
    play = four_nodes()
    play.offers = lambda spec, node: not spec.follows or play.nodes.get("job-2") == node
    play.gang("job", 2, size=3, gpu=100, spec=affinity("podAffinity", {"role": "leader"}))
    play.gang("job", 1, size=3, start=2, gpu=100, labels={"role": "leader"})
    play.run(8)
    assert list(play.nodes_of("job").values()) == [3]


def test_members_move_to_the_nodes_that_kube_scheduler_offers():
    play = four_nodes()
    allowed = {"job-0": "d", "job-1": "abcd", "job-2": "abcd", "job-3": "abcd"}
    play.offers = lambda spec, node: node in allowed[spec.uid]
    play.gang("job", 4, gpu=800)
    assert play.run() == {"job": 4}
    assert play.nodes["job-0"] == "d"


def test_a_gang_that_kube_scheduler_refuses_lets_go_and_rests_ever_longer():
    play = Play(a=EIGHT)
    play.offers = lambda spec, node: spec.uid != "job-1"
    play.gang("job", 2, gpu=400)
    holding = []
    for _ in range(400):
        assert play.run(1) == {}
        holding.append("#" if held(play) else " ")
    assert max(map(len, "".join(holding).split())) <= 16
    assert holding[200:].count("#") < 40
    play.offers = lambda spec, node: True
    assert play.run(140) == {"job": 2}


def in_bind():
    """Two of three members wait in bind."""
    play = Play(a=EIGHT)
    play.offers = lambda spec, node: spec.uid != "job-2"
    play.gang("job", 3, gpu=100)
    play.run(1)
    return play, play.scheduler


@pytest.mark.parametrize(
    "mishap",
    [
        lambda play: play.end("job-2"),
        lambda play: play.scheduler.pod_withdrawn("job-2"),
        lambda play: play.scheduler.bind_abandoned("job-0", "hung up", 1),
    ],
    ids=["deleted", "terminating", "hung-up"],
)
def test_a_turn_that_ends_fails_every_waiting_bind(mishap):
    play, scheduler = in_bind()
    mishap(play)
    assert {it.pod.uid for it in scheduler.tick(1) if type(it) is Dismiss} == {"job-0", "job-1"}
    assert not held(play)


def test_an_extender_that_no_longer_leads_ends_its_turns():
    play, scheduler = in_bind()
    assert [type(it) for it in scheduler.tick(1, leading=False)] == [Dismiss, Dismiss]
    assert not held(play)


def test_no_member_is_bound_if_a_card_fails_while_they_wait():
    play, scheduler = in_bind()
    last = play.specs["job-2"]
    assert scheduler.filter(last, ["a"], 1).nodes == ["a"]
    ((card, _),) = scheduler.view.promise("job-0").footprint.shares
    play.add_node("a", tuple(replace(it, healthy=it.uuid != card) for it in cards("a", *EIGHT)))
    assert scheduler.bind(last, "a", 1) is None
    assert not [it for it in scheduler.tick(1) if type(it) is Bind]


def test_a_member_cannot_bind_outside_a_turn():
    play = Play(a=EIGHT)
    play.gang("job", 1, size=2, gpu=100)
    assert isinstance(play.scheduler.bind(play.specs["job-0"], "a", 0), Refusal)


def test_in_a_large_cluster_each_member_is_nominated_to_its_node():
    play = Play(**{f"n{index:03}": [80] for index in range(150)})
    play.gang("job", 2, gpu=100)
    scheduler = play.scheduler
    planned = {it.pod.uid: it.nominated_node for it in scheduler.tick(0) if type(it) is Wake}
    sample = sorted({*scheduler.view.node_names} - {*planned.values()})[:100]
    assert scheduler.filter(play.specs["job-0"], sample, 0, sampled=True).nodes == []
    for uid, node in planned.items():
        spec = replace(play.specs[uid], nominated_node=node)
        assert scheduler.filter(spec, [node], 0).nodes == [node]


def test_members_that_kube_scheduler_nominates_as_it_binds_them_keep_their_turn():
    play = Play(a=[80], b=[80])
    play.gang("job", 2, gpu=100)
    scheduler, chosen = play.scheduler, {}
    scheduler.tick(0)
    for uid, spec in play.specs.items():
        (chosen[uid],) = scheduler.filter(spec, ["a", "b"], 0).nodes
        nominated = replace(spec, nominated_node=chosen[uid], resource_version="newer")
        scheduler.pod_pending(nominated, None, 0)
        assert scheduler.bind(nominated, chosen[uid], 0) is None
    bound = {it.pod.uid: it for it in scheduler.tick(0) if type(it) is Bind}
    assert {uid: it.node for uid, it in bound.items()} == chosen
    assert {it.pod.resource_version for it in bound.values()} == {"newer"}


def test_a_gang_waits_for_its_pod_group_and_follows_its_minimum():
    play = Play(a=EIGHT)
    play.pods("job", 2, gpu=100, labels={"scheduling.x-k8s.io/pod-group": "job"})
    assert play.run() == {}
    assert "no PodGroup default/job of scheduling.x-k8s.io" in play.refusals["job-0"]
    for minimum, bound in ((3, {}), (2, {"job": 2})):
        play.scheduler.pod_group_changed(SCHEDULER_PLUGINS, "default/job", PodGroup(minimum))
        assert play.run() == bound


def test_joined_gangs_start_together_each_with_its_minimum():
    play, joined = Play(a=EIGHT), {JOINED: '["default/ps", "default/workers"]'}
    play.gang("workers", 3, size=2, annotations=joined, gpu=100)
    assert play.run() == {}
    play.gang("ps", 1, size=2, annotations=joined, gpu=100)
    assert play.run() == {}
    play.gang("ps", 1, size=2, start=1, annotations=joined, gpu=100)
    assert play.run() == {"ps": 2, "workers": 3}


def test_a_replaced_member_gets_the_room_that_it_left_though_others_wait():
    play = four_nodes()
    play.gang("job", 4, gpu=800, owner="job")
    play.run()
    play.submit("other", gpu=100)
    play.end("job-1")
    assert play.run(25) == {"job": 3}
    play.gang("job", 1, size=4, start=4, gpu=800, owner="job")
    assert play.run() == {"job": 4}
    play.end("job-0")
    assert play.run(65) == {"job": 3, "other": 1}


def test_members_that_have_succeeded_count_and_leave_their_room_to_anyone():
    play = Play(a=[80, 80])
    play.gang("job", 2, gpu=100, owner="job")
    play.run()
    play.submit("other", gpu=100)
    for uid in ("job-0", "job-1"):
        membership = play.specs[uid].membership
        play.end(uid)
        play.scheduler.member_succeeded(uid, membership)
        assert play.run()["other"] == 1
    play.gang("job", 1, size=2, start=2, gpu=100, owner="job")
    assert play.run() == {"job": 1, "other": 1}
    # They do not count for another run under the same name.
    play.end("job-2")
    play.gang("job", 1, size=2, start=3, gpu=100, owner="again")
    assert play.run() == {"other": 1}


def test_freed_room_goes_to_the_older_of_a_gang_and_a_pod():
    for first in ("gang", "pod"):
        play = Play(a=[80, 80])
        play.pods("old", 1, gpu=200)
        for kind in sorted(("gang", "pod"), key=lambda it: it != first):
            play.gang("gang", 2, gpu=100) if kind == "gang" else play.submit("pod", gpu=100)
        play.run()
        play.end("old-0")
        assert list(play.run()) == [first]


def part_bound(**options):
    play = Play(**options, a=[80, 80])
    play.gang("job", 2, gpu=100)
    play.run()
    play.end("job-1")
    play.submit("other", gpu=100)
    play.run()
    play.gang("job", 1, size=2, start=2, gpu=100)
    return play


def test_a_part_bound_gang_goes_before_older_pods():
    play = part_bound()
    play.end("job-2")
    play.submit("older", gpu=100)
    play.gang("job", 1, size=2, start=3, gpu=100)
    play.run()
    play.end("other")
    assert play.run() == {"job": 2}


@pytest.mark.parametrize(("after", "evicted"), [(120, ["job-0"]), (0, [])])
def test_a_gang_that_cannot_be_made_whole_gives_up_its_cards(after, evicted):
    play = part_bound(patience=Patience(release_after=after))
    play.run(110)
    assert play.evicted == []
    play.run(20)
    assert play.evicted == evicted


@pytest.mark.parametrize(("after", "starts"), [(100, True), (0, False)])
def test_a_gang_does_not_starve_while_small_pods_keep_coming(after, starts):
    play = Play(Patience(reserve_after=after), a=[80] * 4, b=[80] * 4)
    play.pods("small", 8, gpu=100)
    play.gang("job", 2, gpu=400)
    for step in range(20):
        play.submit(f"small-{8 + step}", gpu=100)
        play.end(*[uid for uid in play.nodes if uid.startswith("small")][:1])
        assert play.run(10)["small"] == 8 or play.now > after > 0
    assert play.bound()["job"] == 2 * starts
    assert play.evicted == []


def test_reserved_room_yields_to_a_more_urgent_pod_and_is_given_up_if_it_does_not_drain():
    play = Play(Patience(reserve_after=100), a=[80] * 2)
    play.pods("endless", 1, gpu=100)
    play.gang("job", 2, gpu=100)
    play.run(110)
    play.submit("small", gpu=100)
    play.submit("urgent", gpu=100, priority=1)
    assert play.run() == {"endless": 1, "urgent": 1}
    play.end("urgent")
    assert play.run(3_000) == {"endless": 1}
    assert play.run(700) == {"endless": 1, "small": 1}


def test_nothing_is_reserved_for_a_gang_that_could_never_fit():
    play = Play(Patience(reserve_after=10), a=[80] * 2)
    play.pods("small", 1, gpu=100)
    play.gang("job", 3, gpu=100)
    play.run(60)
    assert not held(play)


def test_an_urgent_gang_evicts_only_if_all_of_it_would_then_fit():
    play = four_nodes()
    play.pods("low", 3, gpu=800)
    play.pods("high", 1, gpu=800, priority=20)
    play.gang("four", 4, gpu=800, priority=10)
    play.run(40)
    assert play.evicted == []
    play.end_all("four")
    play.gang("two", 2, gpu=800, priority=10)
    assert play.run() == {"low": 1, "high": 1, "two": 2}


def test_an_urgent_gang_takes_free_room_first_and_then_the_lowest_priorities():
    play = Play(a=[80], b=[80], c=[80], d=[80])
    for name, priority in (("five", 5), ("one", 1), ("three", 3)):
        play.pods(name, 1, gpu=100, priority=priority)
    play.gang("job", 3, gpu=100, priority=10)
    assert play.run() == {"five": 1, "job": 3}


def test_an_urgent_gang_of_slices_evicts_no_more_than_it_needs():
    play = Play(a=[80] * 2, b=[80] * 2)
    play.pods("low", 16, gpu=25)
    play.gang("job", 5, gpu=50, priority=10)
    assert play.run() == {"low": 6, "job": 5}


def test_an_urgent_gang_evicts_for_cpu_and_within_one_rack():
    play = racks()
    for node in play.scheduler.view.node_names:
        play.pods(f"hog-{node}", 1, cpu=60, gpu=1, spec={"nodeSelector": {HOSTNAME: node}})
    play.gang("job", 3, gpu=60, cpu=10, priority=10, annotations={names.GANG_TOPOLOGY: "rack"})
    assert play.run() == {"hog": 4, "job": 3}
    assert sorted(play.nodes_of("job")) == ["y1", "y2", "y3"]


def test_a_disruption_budget_counts_a_gangs_victims_on_all_nodes():
    play = four_nodes()
    play.pods("low", 4, gpu=800)
    play.budgets = Budgets(dict.fromkeys(play.nodes, "low"), {"low": 1})
    play.gang("job", 2, gpu=800, priority=10)
    assert play.run() == {"low": 4}
    play.budgets = Budgets(play.budgets.of, {"low": 2})
    assert play.run(20) == {"low": 2, "job": 2}


@pytest.mark.parametrize("as_gang", [False, True])
def test_a_victims_gang_goes_whole(as_gang):
    play = four_nodes()
    play.gang("victim", 4, size=5, gpu=800)
    play.gang("victim", 1, size=5, start=4, cpu=1)
    assert play.run() == {"victim": 5}
    play.gang("urgent", 2, gpu=100, priority=10) if as_gang else play.pods(
        "urgent", 2, gpu=100, priority=10
    )
    assert play.run(10) == {"urgent": 2}


def test_a_victims_gang_frees_a_card_that_its_members_share_only_once():
    play = Play(a=[80, 80])
    play.gang("victim", 2, gpu=25)
    play.run()
    play.pods("high", 2, gpu=50, priority=20, annotations={names.CARD_POLICY: "spread"})
    play.submit("urgent", gpu=75, priority=10)
    assert play.run(10) == {"victim": 2, "high": 2}


def test_a_victims_gang_stays_whole_if_one_member_may_not_go():
    play = four_nodes()
    play.gang("victim", 3, size=4, gpu=800)
    play.gang("victim", 1, size=4, start=3, gpu=800, priority=10)
    play.run()
    play.submit("urgent", gpu=100, priority=10)
    assert play.run(40) == {"victim": 4}


def test_a_gang_that_evicted_in_vain_does_not_do_so_again_soon():
    play = Play(a=[80, 80])
    play.offers = lambda spec, node: spec.uid != "job-1"
    play.pods("low", 2, gpu=100)
    play.gang("job", 2, gpu=100, priority=10)
    play.pods("next", 2, gpu=100)
    play.run(90)
    assert (sorted(play.evicted), play.bound()) == (["low-0", "low-1"], {"next": 2})


def test_a_large_reservation_does_not_keep_other_room_from_being_offered():
    play = Play(Patience(reserve_after=10), **{f"n{index}": EIGHT for index in range(4)})
    play.add_node("other", cards("other", 16, model="T4"))
    on_t4 = {"gpu": 100, "annotations": {names.INCLUDE_MODELS: "T4"}}
    play.pods("first", 1, **on_t4), play.pods("second", 1, **on_t4)
    play.pods("blocker", 1, gpu=100)
    play.gang("job", 320, gpu=10, annotations={names.INCLUDE_MODELS: "A100"})
    play.run(15)
    assert len(held(play) - {"second-0"}) == 320
    play.end("first-0")
    assert play.run() == {"blocker": 1, "second": 1}


def test_an_urgent_gang_evicts_pods_that_have_no_gpu_for_their_cpu():
    play = Play(a=[80])
    play.pods("hog", 1, cpu=60)
    play.gang("job", 2, gpu=50, cpu=10, priority=10)
    assert play.run() == {"job": 2}


def test_one_urgent_member_does_not_lend_its_priority_to_the_others():
    play = Play(a=[80, 80])
    play.pods("middle", 2, gpu=100, priority=5)
    play.gang("job", 1, size=2, gpu=100, priority=10)
    play.gang("job", 1, size=2, start=1, gpu=100)
    assert play.run(20) == {"middle": 2}


def test_members_beyond_the_minimum_do_not_go_before_an_older_gang():
    play = Play(a=[80] * 4)
    play.gang("elastic", 2, gpu=100)
    play.pods("filler", 1, gpu=200)
    play.gang("older", 2, gpu=100)
    play.gang("elastic", 2, size=2, start=2, gpu=100)
    play.run()
    play.end("filler-0")
    assert play.run() == {"elastic": 2, "older": 2}
