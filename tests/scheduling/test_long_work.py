"""A claim on a min waits for a while before it ends long work, if other pods come and go."""

import pytest

from gpuslice.domain.steps import finish
from gpuslice.scheduling.patience import YOUNG_SECONDS, Patience
from gpuslice.scheduling.plan import Protection, Remedy
from tests.scheduling.play import branch, quota
from tests.scheduling.test_fair_share import DAY, HOUR, after, cluster
from tests.stack import cards


def lent(ran, *, gang=False, turnover=True, claim=None, patience=None):
    """Red borrows seven cards of eight. Green has the other, and blue claims one."""
    play = cluster(quota("red", 0), quota("blue", 900), quota("green", 200), patience=patience)
    if gang:
        play.gang("job", 7, team="red", gpu=100, owner="job")
    else:
        play.pods("job", 7, team="red", gpu=100, owner="job")
    play.run(1)
    if not turnover:
        play.submit("other", team="green", gpu=100)
    after(play, ran)
    if turnover:
        play.submit("other", team="green", gpu=100), play.run(1)
    play.submit("claim", team="blue", **(claim or {"memory": "80Gi"})), play.run(20)
    return play


def minutes_waited(play):
    """While a small pod starts every ten minutes, on a card that is of no use to the claim."""
    began = play.now
    play.add_node("c", cards("c", 16))
    while not play.evicted:
        play.submit(f"tiny-{play.now}", team="green", gpu=1), after(play, 500)
    return (play.now - began) / 60


@pytest.mark.parametrize("gang", [False, True])
def test_a_claim_takes_the_room_of_a_pod_that_ends_and_no_work_is_lost(gang):
    play = lent(DAY, gang=gang)
    blocked = finish(play.scheduler.room.find("claim", Remedy.RECLAIM, play.now))
    assert {blocked.protected[f"job-{at}"] for at in range(7)} == {Protection.WORK}
    play.end("other")
    assert (play.run(), play.evicted) == ({"job": 7, "claim": 1}, [])


@pytest.mark.parametrize("gang", [False, True])
@pytest.mark.parametrize(
    "case",
    [
        {"ran": YOUNG_SECONDS / 2},
        {"ran": DAY, "turnover": False},
        {"ran": DAY, "claim": {"gpu": 200}},
        {"ran": DAY, "patience": Patience(spare_work_for=0)},
    ],
    ids=["young work", "nothing comes or goes", "too little does", "it is turned off"],
)
def test_the_min_is_honoured_at_once_when_there_is_nothing_to_wait_for(case, gang):
    assert "claim" in lent(**case, gang=gang).nodes


def test_pods_that_filled_the_cluster_together_are_no_sign_that_any_will_end():
    play = cluster(quota("red", 0), quota("blue", 800))
    for at in range(8):
        play.submit(f"job-{at}", team="red", gpu=100), play.run(5)
    after(play, HOUR / 2), play.submit("claim", team="blue", gpu=100), play.run(20)
    assert play.evicted == ["job-7"]


def test_nor_is_a_pod_of_the_same_team_that_took_the_last_idle_card():
    play = cluster(quota("red", 0), quota("blue", 800))
    play.pods("job", 7, team="red", gpu=100), after(play, DAY)
    play.pods("claim", 2, team="blue", gpu=100)
    assert play.run(20) == {"job": 6, "claim": 2}


def test_nor_are_pods_that_started_by_evicting():
    play = cluster(quota("red", 0), quota("blue", 800))
    play.pods("job", 8, team="red", gpu=100), after(play, DAY)
    for at in range(8):
        play.submit(f"claim-{at}", team="blue", gpu=100)
        assert play.run(20)["claim"] == at + 1


def test_nor_is_a_pod_that_started_over_four_hours_ago():
    play = lent(DAY)
    play.end("claim"), after(play, 3 * HOUR), play.submit("later", team="blue", gpu=100)
    assert "later" not in after(play, HOUR - 600)
    assert "later" in after(play, 600)


def test_a_gang_that_has_just_started_after_a_long_wait_is_long_work():
    play = cluster(quota("red", 0), quota("blue", 800))
    play.pods("early", 8, team="blue", gpu=100)
    play.gang("job", 8, team="red", gpu=100, owner="job"), after(play, DAY)
    play.end_all("early"), play.run(20), play.submit("claim", team="blue", gpu=100)
    assert after(play, 3 * HOUR) == {"job": 8}
    assert after(play, HOUR) == {"claim": 1}


@pytest.mark.parametrize(
    ("ran", "gang", "minutes"),
    [(HOUR / 2, False, 30), (2 * HOUR, False, 120), (HOUR / 3, True, 150), (DAY, False, 240)],
)
def test_the_wait_costs_as_much_as_the_eviction_and_at_most_four_hours(ran, gang, minutes):
    play = lent(ran, gang=gang)
    assert minutes <= minutes_waited(play) <= minutes + 15
    assert "claim" in play.run(20)


def test_a_departments_min_spares_long_work_too():
    teams = quota("red", 0, parent="one"), quota("blue", 0, parent="two")
    play = cluster(branch("one", 0), branch("two", 800), *teams)
    play.pods("job", 8, team="red", gpu=100, owner="job"), after(play, DAY)
    play.pods("claim", 2, team="blue", gpu=100), play.run(70), play.end("job-0")
    assert after(play, 3 * HOUR) == {"job": 7, "claim": 1}
    assert after(play, HOUR) == {"job": 6, "claim": 2}
