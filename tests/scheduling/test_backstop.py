"""Who is evicted for staying over a memory grant, when, and how soon a replacement starts."""

from itertools import count, pairwise

import pytest
from msgspec.structs import replace

from gpuslice.domain import names
from gpuslice.domain.inventory import Lasting, Mode
from gpuslice.domain.quantity import GI, MI
from gpuslice.domain.reasons import Reason
from gpuslice.scheduling.patience import Patience
from gpuslice.scheduling.plan import Stale
from tests.scheduling.excess import excess, publish
from tests.scheduling.play import Play, quota
from tests.stack import cards

SECONDS = count(30, 10)


def node_with(patience=None, overcommit=100, **grants_gi):
    """One card of 80Gi."""
    play = Play(patience)
    play.add_node("n", (replace(*cards("n", 80), memory_percent=overcommit),))
    for name, size in grants_gi.items():
        play.submit(name, memory=f"{size}Gi", owner=name)
        play.run(0.5)
    assert play.nodes.keys() == grants_gi.keys()
    return play


def report(play, uses_gi, node="n", strict=False, lasts=True, outsiders=0, **changes):
    """As an agent does. What is held back is far too much, which must count for nothing."""
    over = []
    for uid, size in uses_gi.items():
        lasting = Lasting(
            seconds=next(SECONDS), pod_bytes=int(size * GI), outsiders_bytes=outsiders
        )
        over.append(excess(uid, 80 * GI, lasting=lasting if lasts else None))
    changes |= {"unmanaged_bytes": 95 * GI * len(over), "over_grant": tuple(over)}
    publish(play, node, {play.scheduler.view.node(node).gpus[0].uuid: changes}, strict)


def evicted(play, uses_gi, **details):
    report(play, uses_gi, **details)
    play.run(1)
    return play.evicted


@pytest.mark.parametrize(
    ("grants", "uses", "gone"),
    [
        ({"a": 20, "calm": 40}, {"a": 40}, []),
        ({"a": 20, "calm": 40}, {"a": 40.001}, ["a"]),
        ({"a": 20}, {"a": 81}, []),
        # One container is over, and another of its pod leaves as much unused.
        ({"a": 40, "calm": 40}, {"a": 40}, []),
        # The larger excess goes, though either would do.
        ({"a": 20, "b": 20, "calm": 30}, {"a": 26, "b": 28}, ["b"]),
        ({"a": 2, "b": 30, "calm": 40}, {"a": 22, "b": 31}, ["a"]),
        # The smaller one would have to go in any case, and that is enough.
        ({"a": 1, "b": 9, "calm": 65}, {"a": 9, "b": 16}, ["b"]),
        ({"a": 2, "b": 2, "c": 2, "calm": 72}, {"a": 14, "b": 12, "c": 3}, ["a", "b"]),
    ],
)
def test_no_more_go_than_give_the_neighbour_its_grant_back(grants, uses, gone):
    play = node_with(**grants)
    assert evicted(play, uses) == gone
    assert set(play.reasons.values()) <= {Reason.OVER_GRANT}


def test_a_peak_that_has_not_lasted_evicts_nobody():
    assert evicted(node_with(a=20, calm=60), {"a": 70}, lasts=False, strict=True) == []


@pytest.mark.parametrize(("calm", "gone"), [(50, []), (60, ["a"])])
def test_overcommit_lends_only_memory_that_the_card_has(calm, gone):
    assert evicted(node_with(overcommit=150, a=25, calm=calm), {"a": 26}) == gone


@pytest.mark.parametrize(
    ("outsiders", "gone"), [(10 * GI, []), (10 * GI + MI, ["a"]), (45 * GI, [])]
)
def test_outsiders_count_only_if_an_eviction_helps(outsiders, gone):
    assert evicted(node_with(a=20, calm=40), {"a": 30}, outsiders=outsiders) == gone


def test_an_offender_that_must_stay_costs_another_its_work_only_if_that_helps():
    play = node_with(a=10, b=10, calm=45)
    for uses, second in (({"a": 22, "b": 20}, "b"), ({"a": 40, "b": 11}, None)):
        report(play, uses)
        play.scheduler.tick(play.now)
        plans = [play.scheduler.room.find_offender("n", play.now, it) for it in ((), {"a"})]
        assert [it and it.victims[0].uid for it in plans] == ["a", second]
        assert plans[0].neighbour.uid == "calm"


def test_room_that_is_held_or_being_left_is_nobodys():
    play = node_with(a=20, leaving=30)
    play.terminate("leaving")
    play.submit("held", memory="30Gi")
    assert play.scheduler.filter(play.specs["held"], ["n"], play.now).nodes == ["n"]
    report(play, {"a": 60})
    assert play.scheduler.tick(play.now) == []
    play.see_bound("held", play.scheduler.view.promise("held").footprint)
    assert evicted(play, {"a": 60}) == ["a"]


def test_no_label_min_or_run_time_protects():
    play = node_with(Patience(min_runtime=3_600), calm=60)
    play.quotas(quota("red", 100))
    play.submit("a", memory="20Gi", team="red", priority=1_000, labels={names.PREEMPTIBLE: "false"})
    play.run()
    play.mark("a", pinned=True)
    assert evicted(play, {"a": 30}) == ["a"]


def test_a_strict_node_evicts_those_that_harm_nobody():
    assert evicted(node_with(a=10, b=10, calm=10), {"a": 11, "b": 11}, strict=True) == ["a", "b"]


def test_a_device_reaches_only_the_pods_of_its_own_node_and_card():
    play = Play(n=[80, 80], other=[80])
    for name, card in (("far", "GPU-other-0"), ("beside", "GPU-n-1"), ("calm", "GPU-n-0")):
        play.submit(name, memory="40Gi", annotations={names.INCLUDE_UUIDS: card})
    assert play.run().total() == 3
    assert evicted(play, {"far": 80, "beside": 80, "unknown": 80}, strict=True) == []
    assert evicted(play, {"far": 80, "beside": 80}, strict=True, mode=Mode.MPS) == ["beside"]


def test_a_new_leader_waits_for_a_sign_that_the_agent_still_measures():
    play = node_with(a=20, calm=60)
    report(play, {"a": 30})
    play.fail_over()
    play.run(60)
    assert play.evicted == []
    assert evicted(play, {"a": 30}) == ["a"]


@pytest.mark.parametrize(
    "change",
    [
        lambda play: setattr(play, "now", play.now + 15),
        lambda play: report(play, {"a": 30}, lasts=False),
        lambda play: play.end("calm"),
    ],
    ids=["the agent is silent", "use has fallen", "the neighbour has ended"],
)
def test_a_plan_is_checked_again_before_anybody_goes(change):
    play = node_with(a=20, calm=60)
    report(play, {"a": 30})
    assert play.scheduler.tick(play.now, leading=False) == []
    plan = play.scheduler.room.find_offender("n", play.now)
    change(play)
    assert isinstance(play.scheduler.room.commit(plan, play.now), Stale)


def test_only_the_offender_of_a_gang_goes_and_its_replacement_completes_it():
    play = Play(n=[80])
    play.gang("g", 2, memory="40Gi", owner="job", kind="Job")
    play.run()
    play.replaces = True
    assert evicted(play, {"g-0": 50}) == ["g-0"]
    report(play, {})
    play.run()
    assert play.nodes.keys() == {"g-0+", "g-1"}


def offend(play, uid):
    """Returns the seconds until its replacement is bound."""
    play.replaces, began = True, play.now
    assert evicted(play, {uid: 70})[-1] == uid
    report(play, {})
    while f"{uid}+" not in play.nodes:
        assert play.now < began + 700
        play.run(5)
    return round(play.now - began, -1) // 20 * 20


@pytest.mark.parametrize("gang", [False, True])
def test_replacements_that_offend_again_wait_ever_longer(gang):
    play = node_with(calm=40)
    if gang:
        play.gang("g", 2, memory="20Gi", owner="job", kind="Job")
    else:
        play.pods("g", 2, memory="20Gi", owner="job", kind="Job")
    play.run()
    waits = [offend(play, "g-0" + "+" * n) for n in range(7)]
    assert waits == [0, 60, 120, 240, 480, 600, 600]
    assert all(new == f"{old}+" for old, new in pairwise(play.evicted))
    play.run(3_600)
    assert offend(play, "g-0" + "+" * 7) == 0


def test_only_the_replacement_waits_and_it_takes_nobodys_room_meanwhile():
    play = node_with(calm=40)
    play.submit("a", memory="20Gi", owner="web", priority=10)
    play.run()
    offend(play, "a")
    evicted(play, {"a+": 70})
    report(play, {})
    play.submit("sibling", memory="20Gi", owner="web", priority=10)
    play.submit("low", memory="20Gi")
    play.run(30)
    assert (play.nodes.keys(), play.evicted) == ({"calm", "sibling", "low"}, ["a", "a+"])
    assert "back-off" in play.refusals["a++"]
    assert play.scheduler.waiting_pods == 1


def test_a_replacement_that_asks_for_more_starts_at_once():
    play = node_with(a=20, calm=40)
    offend(play, "a")
    play.replaces = False
    evicted(play, {"a+": 70})
    report(play, {})
    play.submit("mended", memory="40Gi", owner="a")
    assert play.run()["mended"]


def test_an_eviction_that_is_refused_counts_against_no_replacement():
    play = node_with(a=20, calm=40)
    offend(play, "a")
    report(play, {"a+": 70})
    play.scheduler.tick(play.now)
    plan = play.scheduler.room.find_offender("n", play.now)
    play.scheduler.room.commit(plan, play.now)
    play.scheduler.room.failed(plan)
    report(play, {})
    play.submit("more", memory="20Gi", owner="a")
    assert play.run()["more"]
