"""The plans of `defrag` and `drain`."""

from gpuslice.domain.site import Site, site_of
from gpuslice.domain.steps import finish
from gpuslice.scheduling.plan import Budgets
from gpuslice.scheduling.promise import State
from gpuslice.scheduling.room.consolidation import consolidate, evacuate
from tests.scheduling.scatter import cluster, one_on_each, put
from tests.stack import cards


def defrag(play, most=32, budgets=None):
    plan = finish(consolidate(play.scheduler._books.fork(), most, budgets or Budgets(), 0))
    assert not play.scheduler.view.promises(State.AWAITED)
    return {uid: site_of(kept.footprint) for uid, kept in plan.items()}


def test_scattered_pods_gather_on_one_node_and_never_on_an_idle_one():
    play = one_on_each()
    play.add_node("e", cards("e", *[80] * 8))
    plan = defrag(play)
    (node,) = {site.node for site in plan.values()}
    assert {*plan, f"small-{node}"} == {f"small-{it}" for it in "abcd"}
    assert len(set(plan.values())) == 3


def test_shares_gather_on_cards_that_are_in_use():
    play = cluster(a=[80] * 4)
    for minor, percent in enumerate((20, 30, 60)):
        put(play, f"p{percent}", "a", minor, gpu=percent)
    plan = defrag(play)
    assert len(plan) == 1
    assert plan["p20"].cards in (("GPU-a-1",), ("GPU-a-2",))


def test_nothing_moves_that_would_free_nothing():
    play = cluster(a=[80] * 2, b=[80] * 2)
    put(play, "one", "a", 0, gpu=60), put(play, "fixed", "a", 1, gpu=60, labels={})
    put(play, "two", "b", 0, gpu=60), put(play, "three", "b", 1, gpu=60)
    assert defrag(play) == {}


def test_a_plan_keeps_to_its_length_and_to_disruption_budgets():
    play = one_on_each()
    assert len(defrag(play, most=2)) == 2
    budgets = Budgets({f"small-{it}": "x/one" for it in "abcd"}, {"x/one": 1})
    assert len(defrag(play, budgets=budgets)) == 1


def test_a_drain_places_the_largest_first_and_each_slice_once():
    play = cluster(a=[80] * 4, b=[80] * 2)
    put(play, "one", "a", 0, labels={}), put(play, "two", "a", 1, 2, labels={})
    plan = finish(evacuate(play.scheduler._books.fork(), Site("a"), ["one", "two"], 0))
    assert {uid: kept.node for uid, kept in plan.items()} == {"two": "b"}


def test_the_pods_of_a_drained_card_may_stay_on_its_node():
    play = cluster(a=[80] * 2)
    put(play, "one", "a", 0, gpu=30), put(play, "two", "a", 0, gpu=30)
    plan = finish(
        evacuate(play.scheduler._books.fork(), Site("a", ("GPU-a-0",)), ["one", "two"], 0)
    )
    assert [site_of(kept.footprint).cards for kept in plan.values()] == [("GPU-a-1",)] * 2
