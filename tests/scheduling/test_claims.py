"""What a claim has evicted for is its own, even where the books do not count it."""

import pytest

from gpuslice.domain.steps import finish
from gpuslice.scheduling.patience import Patience
from gpuslice.scheduling.plan import Facts, NodeFacts
from gpuslice.scheduling.rehearsal import Rehearsal
from gpuslice.scheduling.teams.standing import standing_of
from tests.scheduling.play import Play, quota
from tests.scheduling.test_obstacles import claims, crowded, submit


def shunning_the_fillers(members, claim, percent):
    """Each filler is replaced as it is evicted, and two of them take their time to end."""
    play = crowded(percent, 4, owner="fillers")

    def fillers():
        return frozenset(it for it in play.nodes if it.startswith("filler"))

    def facts():
        plenty = {it: 10**18 for spec in play.specs.values() for it in spec.requests}
        return Facts(nodes={"a": NodeFacts(allocatable=plenty, must_go=fillers())})

    play.offers = lambda spec, node: not (spec.uid.startswith("claim") and fillers())
    play.facts, play.replaces, play.hangs = facts, True, {"filler-0", "filler-1"}.__contains__
    submit(play, members, gpu=100, **claim)
    return play


@claims
@pytest.mark.parametrize("percent", [100, 10], ids=["cards-full", "cards-free"])
@pytest.mark.parametrize("fails_over", [False, True], ids=["one-leader", "failover"])
def test_replacements_stay_off_the_node_until_the_claim_is_bound(
    members, claim, percent, fails_over
):
    play = shunning_the_fillers(members, claim, percent)
    assert play.run(20) == {"filler": 2}
    if fails_over:
        play.fail_over()
    assert play.run(20) == {"filler": 2}
    play.end("filler-0", "filler-1")
    # Nothing shuns them after that, so they get what is left.
    assert play.run(3) == {"claim": members, "filler": 4 - members * (percent == 100)}
    assert len(play.evicted) == 4


@claims
def test_the_node_opens_when_the_claim_is_withdrawn(members, claim):
    play = shunning_the_fillers(members, claim, 10)
    play.run(20), play.end(*(it for it in list(play.specs) if it.startswith("claim")))
    assert play.run(3) == {"filler": 6}


@pytest.mark.parametrize("name", ["ant", "bee", "cat", "dog"])
def test_of_pods_that_started_together_the_newest_is_the_borrower(name):
    """Several names, since the order of a set must not decide."""
    play = Play(a=[80] * 8)
    play.quotas(quota("red", 700), quota("blue", 100))
    for index in range(8):
        play.submit(f"{name}-{index}", team="red", gpu=100)
    play.run(), play.fail_over()
    play.submit("owner", team="blue", gpu=100), play.run()
    assert play.evicted == [f"{name}-7"]


@claims
def test_a_claim_rests_when_pods_with_no_slice_keep_coming_back(members, claim):
    play = crowded(10, 0)
    play.pods("noisy", 1, cpu=1, priority=-1, owner="noisy")

    def noisy():
        return frozenset(it for it in play.nodes if it.startswith("noisy"))

    def facts():
        plenty = {it: 10**18 for spec in play.specs.values() for it in spec.requests}
        return Facts(nodes={"a": NodeFacts(allocatable=plenty, must_go=noisy())})

    play.offers = lambda spec, node: not (spec.uid.startswith("claim") and noisy())
    play.facts, play.replaces = facts, True
    submit(play, members, gpu=100, **claim)
    assert play.run(500) == {"noisy": 1}
    assert 1 <= len(play.evicted) <= 3


def test_a_rehearsal_counts_a_gangs_reservation_against_its_teams_max():
    play = Play(Patience(reserve_after=5), a=[80] * 2)
    play.quotas(quota("red", most=200))
    play.pods("old", 1, team="blue", gpu=100), play.gang("job", 2, team="red", gpu=100)
    play.run(10)
    rehearsal = Rehearsal()
    rehearsal.device_changed("a", play.scheduler.view.node("a").inventory)
    rehearsal.keep_room_for(play.specs["job-0"], 0)
    assert rehearsal.view.promise("job-0").charged
    assert play.scheduler.view.promise("job-0").charged


def test_a_gang_that_started_in_one_second_is_wholly_inside_its_min():
    play = Play(a=[80] * 4)
    play.quotas(quota("red", 400))
    play.gang("job", 4, size=1, team="red", gpu=100), play.run(3)
    for uid in play.nodes:
        play._started[uid] = 1.0
        play.see_bound(uid, play.scheduler.view.promise(uid).footprint)
    books = play.scheduler._books
    assert finish(standing_of(books, books.teams.named("red"))).inside == {*play.specs}


def test_no_reservation_crowds_out_room_that_cost_a_victim():
    play = Play(Patience(reserve_after=5), a=[80])
    play.quotas(quota("red", 50), quota("blue"))
    play.pods("old", 2, team="blue", gpu=50)
    play.hangs = lambda uid: True
    play.submit("claim", team="red", gpu=50), play.run(2)
    play.submit("late", team="blue", gpu=50), play.run(20)
    assert play.scheduler.view.promise("late") is None
    play.end(*play.evicted)
    assert play.run() == {"old": 1, "claim": 1}
