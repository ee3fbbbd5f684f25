"""A new leader goes on with every waiting clock, and with all the room that was kept."""

import pytest
from msgspec.structs import replace

from gpuslice.domain import names
from gpuslice.domain.kept_room import Kept, KeptFor, KeptSlice, decode_kept, encode_kept
from gpuslice.domain.reasons import Reason
from gpuslice.scheduling.patience import Patience
from gpuslice.scheduling.pods import JobTerms
from tests.scheduling.play import Play, quota
from tests.scheduling.scatter import cluster, one_on_each, put
from tests.stack import cards

VERSION_1 = (
    '{"version":1,"kept":[{"keptFor":"replacement","uid":"u","namespace":"web","priority":5,'
    '"slices":[{"uuid":"GPU-1","core":30,"memoryBytes":1024,"slots":1}],"cpuMillis":500,'
    '"ramBytes":2048,"controller":"c","movedFrom":"a","volumeClaims":["web/data"]}]}'
)


def test_version_1_of_the_record_is_read_whole():
    (kept,) = decode_kept(VERSION_1)
    assert kept == Kept(
        kept_for=KeptFor.REPLACEMENT,
        uid="u",
        namespace="web",
        priority=5,
        slices=(KeptSlice("GPU-1", 30, 1024, 1),),
        cpu_millis=500,
        ram_bytes=2048,
        controller="c",
        moved_from="a",
        volume_claims=("web/data",),
    )
    assert encode_kept([kept]) == VERSION_1


@pytest.mark.parametrize(
    "text",
    ["", "{", "[" * 5_000, VERSION_1.replace(":1,", ":2,", 1), VERSION_1.replace(":30", ":-30")],
)
def test_a_record_that_cannot_be_read_keeps_nothing(text):
    assert decode_kept(text) == ()


@pytest.mark.parametrize("members", [1, 2])
@pytest.mark.parametrize("help_", ["reserve_after", "move_after"])
def test_the_clock_of_a_waiting_pod_or_gang_goes_on(members, help_):
    play = one_on_each(Patience(**{"reserve_after": 0, "move_after": 0, help_: 900}))
    play.gang("big", members, gpu=800) if members > 1 else play.submit("big", gpu=800)
    play.run(800), play.fail_over(), play.run(90)
    assert not (play.evicted or play.scheduler.view.counts().reservations)
    play.run(20)
    assert play.evicted or play.scheduler.view.counts().reservations


def test_the_clock_of_a_gang_that_is_bound_in_part_goes_on():
    play = Play(a=[80, 80])
    play.gang("job", 2, gpu=100), play.run(500), play.end("job-1")
    play.pods("other", 1, gpu=100), play.gang("job", 1, size=2, start=2, gpu=100)
    play.run(90), play.fail_over(), play.run(20)
    assert play.evicted == []
    play.run(20)
    assert play.evicted == ["job-0"]


@pytest.mark.parametrize("members", [1, 2])
@pytest.mark.parametrize("victim_is_gone", [False, True])
def test_room_that_cost_a_victim_stays_with_the_pod_that_it_was_made_for(members, victim_is_gone):
    play = Play(a=[80])
    play.quotas(quota("red", 100), quota("blue"))
    play.hangs = lambda uid: True
    play.pods("victim", 1, team="blue", gpu=100)
    play.submit("older", team="red", gpu=100, spec={"preemptionPolicy": "Never"})
    play.gang("owed", 2, team="red", gpu=50) if members > 1 else play.submit(
        "owed", team="red", gpu=100
    )
    play.run(5)
    if victim_is_gone:
        play.end("victim-0")
    play.fail_over()
    if not victim_is_gone:
        play.run(20), play.end("victim-0")
    assert (play.run(), play.evicted) == ({"owed": members}, ["victim-0"])


@pytest.mark.parametrize("replacement_exists", [False, True])
def test_the_slice_of_a_moved_pods_replacement_is_still_kept(replacement_exists):
    play = cluster(a=[80] * 2, b=[80] * 2)
    play.replaces = False
    put(play, "small", "a", 0), put(play, "stays", "b", 0, labels={})
    spec = replace(play.specs["small"], uid="small+", created=99)
    play.submit("big", gpu=200), play.run(20), play.submit("other", gpu=100), play.run()
    if replacement_exists:
        play.create(spec)
    play.fail_over()
    if not replacement_exists:
        play.run(60), play.create(spec)
    assert play.run() == {"stays": 1, "big": 1, "small+": 1}


def test_the_room_of_a_gangs_missing_member_is_still_kept():
    play = Play(a=[80, 80])
    play.gang("job", 2, gpu=100, owner="job"), play.run()
    play.submit("other", gpu=100), play.end("job-1"), play.run()
    play.fail_over(), play.run(30)
    play.gang("job", 1, size=2, start=2, gpu=100, owner="job")
    assert play.run() == {"job": 2}


def test_a_members_room_is_kept_for_as_long_as_its_job_may_back_off():
    play = Play(a=[80, 80])
    play.scheduler.job_changed("job", JobTerms(own=False))
    play.gang("job", 2, gpu=100, owner="job", kind="Job"), play.run()
    play.submit("other", gpu=10), play.end("job-1")
    assert play.run(640) == {"job": 1}
    assert play.run(30) == {"job": 1, "other": 1}


def test_a_gang_that_has_lost_a_node_of_its_rack_starts_afresh_in_another():
    play = Play()
    for node in ("x1", "x2", "y1", "y2"):
        play.add_node(node, cards(node, 80), rack=node[0])
    play.replaces, racked = True, {names.GANG_TOPOLOGY: "rack"}
    play.gang("job", 2, gpu=100, owner="job", annotations=racked), play.run()
    lost = play.nodes["job-1"]
    play.end("job-1"), play.scheduler.node_gone(lost)
    play.gang("job", 1, size=2, start=2, gpu=100, owner="job", annotations=racked)
    assert play.run() == {"job": 2}
    assert {node[0] for node in play.nodes.values()} == {"x", "y"} - {lost[0]}
    assert play.reasons == {"job-0": Reason.RELEASED}
