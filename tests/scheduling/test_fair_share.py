"""Spare room goes by weight and by past use, and a team far over its share gives cards back."""

from collections import Counter
from itertools import pairwise

import pytest

from gpuslice.domain.reasons import Reason
from gpuslice.scheduling.patience import Patience
from gpuslice.scheduling.teams.shares import Bid, fill
from tests.scheduling.play import Play, branch, quota

HOUR, DAY = 3_600, 86_400
ONLY_IN_ORDER = Patience(rebalance_after=0, reserve_after=0)


def cluster(*quotas, nodes="ab", patience=None):
    play = Play(patience or Patience(reserve_after=0), **dict.fromkeys(nodes, (80,) * 4))
    play.quotas(*quotas)
    play.replaces = True
    return play


def want(play, **counts):
    for team, count in counts.items():
        for at in range(count):
            play.submit(f"{team}-{play.now}.{at}", team=team, gpu=100, owner=team)


def after(play, seconds):
    """With a jump in time, and then long enough for every eviction that is due."""
    play.run(1)
    play.now += seconds
    return play.run(100)


def hand_out(play, **counts):
    """The cards come free one by one, while the teams wait."""
    play.exempt()
    play.pods("filler", 8, gpu=100), want(play, **counts), play.run(1)
    for at in range(8):
        play.end(f"filler-{at}"), play.run(1)
    return play.run(1)


def test_spare_room_goes_by_weight():
    play = cluster(quota("red", 100, weight=2), quota("blue", 100, weight=1))
    assert hand_out(play, red=8, blue=8) == {"red": 5, "blue": 3}
    shares = {"red": 500, "blue": 300, "(no quota)": 0}
    assert play.scheduler.view.fair_shares() == pytest.approx(shares, abs=0.1)


def test_an_idle_min_goes_to_siblings_first_and_the_rest_by_the_weights_above():
    teams = [quota("red", 100, parent="one", weight=1), quota("idle", 300, parent="one")]
    teams += [quota("blue", 100, parent="two", weight=100)]
    play = cluster(branch("one", 400, weight=1), branch("two", 100, weight=2), *teams)
    assert hand_out(play, red=8, blue=8) == {"red": 5, "blue": 3}
    shares = play.scheduler.view.fair_shares()
    assert [round(shares[it]) for it in ("one", "red", "idle", "blue")] == [500, 500, 0, 300]


def test_what_a_team_does_not_want_is_shared_by_the_others():
    assert fill(10, [Bid(1, 5, 0), Bid(20, 1, 0), Bid(20, 2, 0)]) == pytest.approx([1, 3, 6])
    assert fill(10, [Bid(20, 1, 4), Bid(20, 1, 0), Bid(20, 1, 99)]) == pytest.approx([3, 7, 0])
    assert fill(10, [Bid(1, 1, 0), Bid(2, 1e-6, 0)]) == pytest.approx([1, 2])


@pytest.mark.parametrize(("days_since", "red"), [(0, 2), (10, 4)])
@pytest.mark.parametrize("fails_over", [False, True])
def test_past_use_counts_against_the_spare_never_the_min_and_fades(days_since, red, fails_over):
    play = cluster(quota("red", 200), quota("blue", 200), patience=ONLY_IN_ORDER)
    want(play, red=8), after(play, DAY), play.end_all("red"), play.run(1)
    record = play.scheduler.view.past_use(play.now)
    assert record.borrowed == {"red": pytest.approx(300, 0.01)}
    if fails_over:
        play.fail_over(), play.scheduler.past_use_restored(record)
    after(play, days_since * DAY)
    assert hand_out(play, red=8, blue=8) == {"red": red, "blue": 8 - red}


def test_a_split_of_20_to_12_becomes_8_to_24_with_mins_of_4_and_12_and_stays():
    play = cluster(quota("red", 400), quota("blue", 1_200), nodes="abcdefgh")
    want(play, red=20), play.run(1), want(play, blue=32)
    assert play.run(60) == {"red": 20, "blue": 12}
    assert after(play, 60) == {"red": 8, "blue": 24}
    for _ in range(6):
        assert after(play, DAY / 2) == {"red": 8, "blue": 24}
    assert Counter(play.reasons.values())[Reason.REBALANCED] == 12


def test_a_team_that_is_only_a_little_over_keeps_its_cards():
    play = cluster(quota("red", weight=1), quota("blue", weight=1), nodes="abcdefgh")
    want(play, red=17), play.run(1), want(play, blue=32)
    assert (after(play, 5 * DAY), play.evicted) == ({"red": 17, "blue": 15}, [])


def test_long_work_goes_only_when_waiting_has_brought_nothing():
    play = cluster(quota("red", weight=1), quota("blue", weight=1))
    want(play, red=8), after(play, HOUR), want(play, blue=8)
    assert after(play, 3 * HOUR) == {"red": 8}
    play.end(min(play.nodes))
    assert (after(play, 3 * HOUR), play.evicted) == ({"red": 7, "blue": 1}, [])
    assert after(play, HOUR) == {"red": 4, "blue": 4}


def test_a_newcomer_takes_no_more_than_its_weight_however_long_the_other_has_borrowed():
    play = cluster(quota("red", weight=1), quota("blue", weight=1))
    want(play, red=8), after(play, 7 * DAY), want(play, blue=8)
    assert after(play, 5 * HOUR) == {"red": 4, "blue": 4}


def test_two_gangs_that_each_need_every_card_take_turns():
    play = cluster(quota("red", weight=1), quota("blue", weight=1))
    for team in ("red", "blue"):
        play.gang(team, 2, team=team, gpu=400, owner=team), play.run(1)
    holders = [min(after(play, 3 * HOUR)) for _ in range(32)]
    turns = sum(one != other for one, other in pairwise(holders))
    assert 14 <= holders.count("red") <= 18
    assert 4 <= turns <= 10


def test_a_department_takes_back_its_min_for_a_team_beyond_its_own():
    teams = quota("red", 100, parent="one"), quota("blue", 100, parent="two")
    play = cluster(branch("one", 600, weight=1), branch("two", 200, weight=9), *teams)
    want(play, blue=8), after(play, HOUR), want(play, red=8)
    assert after(play, 120) == {"red": 6, "blue": 2}


def test_siblings_even_out_under_their_parents_max_while_cards_are_free():
    teams = (quota(it, weight=1, parent="lab") for it in ("red", "blue"))
    play = cluster(branch("lab", most=400), *teams)
    want(play, red=4), play.run(1), want(play, blue=4)
    assert after(play, 120) == {"red": 2, "blue": 2}


@pytest.mark.parametrize("what", ["off", "min-runtime", "never"])
def test_nothing_is_given_back_against_a_protection(what):
    red = quota("red", weight=1, min_runtime=DAY if what == "min-runtime" else None)
    play = cluster(red, quota("blue", weight=1), patience=ONLY_IN_ORDER if what == "off" else None)
    want(play, red=8), play.run(1)
    policy = {"preemptionPolicy": "Never"} if what == "never" else {}
    play.submit("blue", team="blue", gpu=100, spec=policy)
    assert after(play, 10 * HOUR) == {"red": 8}
