"""Room is left to drain for a pod that has waited long."""

import pytest
from msgspec.structs import replace

from gpuslice.domain.inventory import Inventory
from gpuslice.scheduling.patience import RESERVATION_SECONDS, Patience
from tests.scheduling.play import quota
from tests.scheduling.scatter import cluster, one_on_each, put
from tests.stack import cards

PATIENCE = Patience(reserve_after=10)


def reserved(play):
    return {uid: it.reserved.node for uid, it in play.specs.items() if it.reserved}


def starving(patience=PATIENCE, **details):
    play = one_on_each(patience, labels={})
    play.submit("big", gpu=800, **details)
    play.run(20)
    return play


@pytest.mark.parametrize("fails_over", [False, True])
def test_a_starving_pod_gets_a_node_that_drains_while_small_pods_keep_arriving(fails_over):
    play = starving()
    node = reserved(play)["big"]
    if fails_over:
        play.fail_over()
    play.pods("more", 25, gpu=100)
    assert (play.bound()["more"], play.nodes_of("more")[node]) == (21, 0)
    play.end(f"small-{node}")
    play.run()
    assert (play.nodes["big"], reserved(play), play.evicted) == (node, {}, [])


def test_nothing_is_reserved_before_its_time_or_when_that_is_off():
    assert not reserved(starving(Patience(reserve_after=30)))
    play = starving(Patience(reserve_after=0))
    play.run(2_000)
    assert not reserved(play)


def test_a_pod_of_one_card_reserves_only_a_card():
    play = cluster(PATIENCE, a=[80] * 2)
    put(play, "one", "a", 0, gpu=10, labels={})
    put(play, "two", "a", 1, gpu=10, labels={}), put(play, "three", "a", 1, gpu=10, labels={})
    play.submit("whole", gpu=100), play.run(20), play.pods("more", 3, gpu=40)
    assert (play.specs["whole"].reserved.cards, play.bound()["more"]) == (("GPU-a-0",), 2)


@pytest.mark.parametrize("waits_first", [False, True])
def test_a_more_urgent_pod_may_take_reserved_room_which_then_drains_again(waits_first):
    play = cluster(PATIENCE, a=[80] * 2)
    put(play, "one", "a", 0, labels={}), put(play, "two", "a", 1, labels={})
    play.submit("big", gpu=200), play.run(20), play.submit("equal", gpu=100)
    if not waits_first:
        play.end("one"), play.run()
    play.submit("urgent", gpu=100, priority=1, spec={"preemptionPolicy": "Never"}), play.run()
    if waits_first:
        play.end("one")
    assert play.run() == {"two": 1, "urgent": 1}
    play.end("two"), play.run(), play.end("urgent")
    assert play.run() == {"big": 1}


def test_few_are_reserved_and_for_the_most_urgent_and_then_the_oldest():
    play = one_on_each(PATIENCE, nodes="abcdefghijklmnop", labels={}, priority=9)
    play.pods("big", 4, gpu=800), play.run(20)
    assert sorted(reserved(play)) == ["big-0", "big-1"]
    play.submit("urgent", gpu=800, priority=5), play.run(20)
    assert sorted(reserved(play)) == ["big-0", "urgent"]


def test_the_pod_takes_room_that_comes_free_elsewhere_even_at_its_teams_max():
    play = one_on_each(PATIENCE, labels={})
    play.quotas(quota("red", 0, 800))
    play.submit("big", gpu=800, team="red"), play.run(20)
    other = min({*"abcd"} - {reserved(play)["big"]})
    play.end(f"small-{other}"), play.run(), play.pods("more", 21, gpu=100)
    assert (play.nodes["big"], play.bound()["more"], reserved(play)) == (other, 21, {})


def test_a_node_that_does_not_drain_is_given_up_for_another():
    play = starving()
    first = reserved(play)["big"]
    play.run(RESERVATION_SECONDS - 30)
    assert reserved(play) == {"big": first}
    play.run(60)
    assert reserved(play)["big"] != first


def test_a_node_that_drains_slowly_is_kept():
    play = cluster(PATIENCE, a=[80] * 2)
    put(play, "one", "a", 0, labels={}), put(play, "two", "a", 1, labels={})
    play.submit("big", gpu=200), play.run(RESERVATION_SECONDS - 100)
    play.end("one"), play.submit("small", gpu=100)
    assert play.run(1_000) == {"two": 1}


def test_a_reservation_ends_with_its_cards_health_or_its_pod():
    play = starving()
    first = reserved(play)["big"]
    broken = tuple(replace(it, healthy=it.minor != 3) for it in cards(first, *[80] * 8))
    play.scheduler.device_changed(first, Inventory(gpus=broken, served_by_agent=False))
    play.run(20)
    assert reserved(play)["big"] != first
    play.end("big"), play.pods("more", 27, gpu=100)
    assert play.bound()["more"] == 27


@pytest.mark.parametrize("details", [{"gpu": 1600}, {"gpu": 800, "team": "red"}])
def test_nothing_is_reserved_for_a_pod_that_could_not_use_it(details):
    play = one_on_each(PATIENCE, labels={})
    play.quotas(quota("red", 0, 400))
    play.submit("big", **details), play.run(30)
    assert not reserved(play)


def test_a_gangs_reservation_is_shown_and_survives_a_failover():
    play = one_on_each(PATIENCE, labels={})
    play.gang("job", 2, gpu=800), play.run(20)
    nodes = set(reserved(play).values())
    play.fail_over(), play.pods("more", 20, gpu=100)
    assert (len(nodes), play.bound()["more"]) == (2, 14)
    play.end(*(f"small-{node}" for node in nodes))
    assert (play.run()["job"], reserved(play)) == (2, {})


def test_a_move_is_still_made_for_a_pod_that_has_a_reservation():
    play = one_on_each(Patience(reserve_after=5, move_after=30))
    play.submit("big", gpu=800), play.run(20)
    assert reserved(play)
    assert (play.run(30), reserved(play)) == ({"small": 4, "big": 1}, {})


def test_a_gangs_reservation_moves_to_the_nodes_that_drain_first_and_lasts_while_they_do():
    play = one_on_each(PATIENCE, labels={})
    play.gang("job", 2, gpu=800), play.run(20)
    first, second = sorted({*"abcd"} - {*reserved(play).values()})
    play.end(f"small-{first}"), play.run(1), play.submit("big", gpu=800), play.run(1)
    play.now += RESERVATION_SECONDS + 600
    play.run(1), play.end(f"small-{second}"), play.run()
    assert (play.nodes_of("job"), "big" in play.nodes) == ({first: 1, second: 1}, False)


@pytest.mark.parametrize(("hours", "is_kept"), [(2.9, True), (3.1, False)])
def test_a_gang_that_has_gathered_two_nodes_keeps_them_for_three_hours(hours, is_kept):
    play = one_on_each(PATIENCE, labels={})
    play.gang("job", 3, gpu=800), play.run(20)
    play.end("small-a", "small-b"), play.run(1), play.submit("big", gpu=800), play.run(1)
    play.now += hours * RESERVATION_SECONDS
    assert ("big" not in play.run(2)) == is_kept
