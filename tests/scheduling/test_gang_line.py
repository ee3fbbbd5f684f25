"""A gang that cannot start delays no other, and no gang starves."""

import pytest

from gpuslice.scheduling.patience import Patience
from tests.scheduling.play import Play, quota
from tests.scheduling.test_gangs import EIGHT, four_nodes, held
from tests.stack import cards

RDMA = {"example.com/rdma": 1}
VOLUME = {"spec": {"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]}}


def ten_that_cannot_start(play, **details):
    play.offers = lambda spec, node: not (spec.uid.startswith("bad") and spec.uid.endswith("-1"))
    for index in range(10):
        play.gang(f"bad{index}", 2, **details)


@pytest.mark.parametrize("after", [1, 20, 200])
@pytest.mark.parametrize(
    ("bad", "sound"),
    [
        ({"gpu": 100} | VOLUME, {"gpu": 100} | RDMA),
        ({"gpu": 100} | VOLUME, {"gpu": 100} | VOLUME),
        ({"gpu": 400} | VOLUME, {"gpu": 400}),
        ({"gpu": 400, "priority": 10, "spec": {"preemptionPolicy": "Never"}}, {"gpu": 400} | RDMA),
    ],
    ids=["another-device", "volumes-too", "all-cards", "more-urgent"],
)
def test_gangs_that_kube_scheduler_refuses_keep_no_other_waiting(bad, sound, after):
    play = Play(a=EIGHT)
    ten_that_cannot_start(play, **bad)
    play.run(after)
    play.gang("sound", 2, **sound)
    assert play.run(4) == {"sound": 2}


def test_nor_do_gangs_that_only_a_turn_shows_to_be_stuck():
    play = Play(a=EIGHT)
    play.clashes = True
    ten_that_cannot_start(play, gpu=400, **RDMA)
    play.run(400)
    play.gang("sound", 2, gpu=400, **RDMA)
    assert play.run(4) == {"sound": 2}


@pytest.mark.parametrize(("clashes", "after"), [(False, 1), (False, 20), (False, 400), (True, 400)])
@pytest.mark.parametrize("lacks", ["cards", "max"])
def test_nor_do_they_keep_a_single_pod_waiting(clashes, after, lacks):
    play = Play(a=EIGHT)
    if lacks == "max":
        play.add_node("b", cards("b", 80)), play.quotas(quota("default", 0, 800))
    play.clashes = clashes
    ten_that_cannot_start(play, gpu=400)
    play.run(after)
    play.submit("single", gpu=100)
    assert play.run(4.5) == {"single": 1}


def test_a_pod_that_would_not_fit_anyway_ends_no_turn():
    play = Play(a=EIGHT)
    play.offers = lambda spec, node: spec.uid != "slow-1"
    play.gang("slow", 2, gpu=400), play.run(1), play.submit("huge", gpu=900), play.run(10)
    assert held(play) == {"slow-0", "slow-1"}


def test_gangs_in_doubt_take_turns_in_rotation():
    play = Play(a=EIGHT)
    play.clashes = True
    ten_that_cannot_start(play, gpu=400)
    play.gang("bad10", 2, gpu=400)
    play.run(600)
    stuck = play.offers
    play.offers = lambda spec, node: stuck(spec, node) or spec.uid == "bad10-1"
    assert play.run(300) == {"bad10": 2}


def test_only_gangs_that_may_want_the_same_uncounted_thing_wait_for_each_other():
    play = four_nodes()
    play.clashes, play.offers = True, lambda spec, node: spec.uid != "one-1"
    play.gang("one", 2, gpu=100, **RDMA), play.gang("two", 2, gpu=100, **RDMA)
    play.gang("plain", 2, gpu=100), play.gang("stored", 2, gpu=100, **VOLUME)
    assert play.run(2) == {"plain": 2, "stored": 2}
    assert held(play) == {"one-0", "one-1"}
    assert play.run(3)["two"] == 2


def test_two_that_each_got_half_of_it_then_go_one_at_a_time():
    play = four_nodes()
    play.clashes = True

    def offers(spec, node):
        alone = play.now > 10 and all(it.startswith(spec.uid[:3]) for it in held(play))
        return alone or spec.uid.endswith("0")

    play.offers = offers
    play.gang("one", 2, gpu=100, **RDMA), play.gang("two", 2, gpu=100, **RDMA)
    assert play.run(40) == {"one": 2, "two": 2}


def test_gangs_whose_reserved_room_never_drains_do_not_keep_a_third_from_reserving():
    play = Play(Patience(reserve_after=100), a=[80] * 2, b=[80] * 2)
    on_a, on_b = ({"spec": {"nodeSelector": {"kubernetes.io/hostname": it}}} for it in "ab")
    play.pods("endless", 1, gpu=100, **on_a), play.pods("small", 1, gpu=100, **on_b)
    play.gang("one", 2, gpu=100, **on_a), play.gang("two", 2, gpu=100, **on_a)
    play.gang("third", 2, gpu=100, **on_b)
    play.run(7_400)
    assert held(play) == {"third-0", "third-1"}
