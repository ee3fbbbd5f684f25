"""Which node is emptied so that an autoscaler can remove it."""

import pytest

from gpuslice.domain.demand import Demand
from gpuslice.domain.footprint import footprint_of
from gpuslice.domain.steps import finish
from gpuslice.kube.autoscalers import DO_NOT_DISRUPT
from gpuslice.scheduling.patience import Patience
from gpuslice.scheduling.plan import Budgets
from tests.scheduling.scatter import cluster, put

AFTER = 300


def emptied(play, staying=(), budgets=None, waited=AFTER):
    """The node, and where each of its pods would go."""
    emptying, now = play.scheduler.emptying, play.now + waited
    assert finish(emptying.take_due(play.now, staying)) is None
    node = finish(emptying.take_due(now, staying))
    moves = finish(emptying.plan(node, budgets or Budgets(), now)).destinations if node else {}
    return {uid: (node, kept.node) for uid, kept in moves.items()}


def two_nodes(taken=(60, 40), patience=None, **details):
    patience = patience or Patience(move_after=AFTER)
    play = cluster(patience, busy=[80] * len(taken), last=[80] * 4, idle=[80] * 4)
    for minor, gpu in enumerate(taken):
        put(play, f"stay{minor}", "busy", minor, gpu=gpu, labels={})
    put(play, "pod", "last", 0, gpu=60, **details)
    return play


def test_a_nearly_empty_node_is_emptied_into_one_that_is_in_use():
    assert emptied(two_nodes()) == {"pod": ("last", "busy")}


def test_a_node_stays_if_its_slices_fit_elsewhere_only_by_totals_or_on_an_idle_node():
    assert not emptied(two_nodes(taken=(60, 60)))


def test_no_pod_moves_unless_all_of_them_have_a_place():
    play = two_nodes()
    put(play, "second", "last", 1, gpu=60)
    assert not emptied(play)


@pytest.mark.parametrize(
    "details", [{"labels": {}}, {"owner": None}, {"annotations": {DO_NOT_DISRUPT: "true"}}]
)
def test_one_pod_that_may_not_move_keeps_all_the_others_there(details):
    play = two_nodes()
    put(play, "second", "last", 1, gpu=10, **details)
    assert not emptied(play)


def test_a_node_that_is_half_full_is_left_alone():
    play = two_nodes(taken=(10, 10, 10, 10))
    for minor in (1, 2):
        put(play, f"more{minor}", "last", minor, gpu=70)
    assert not emptied(play)
    play.end("more2")
    assert len(emptied(play)) == 2


def test_a_node_that_other_pods_keep_busy_is_left_alone():
    play = two_nodes()
    play.scheduler.pod_bound("cpu", footprint_of("last", Demand(cpu_millis=40_000), {}))
    assert not emptied(play)


def test_time_budgets_the_rate_of_moves_and_an_owners_wish_are_respected():
    assert not emptied(two_nodes(), waited=AFTER - 1)
    assert not emptied(two_nodes(patience=Patience(move_after=0)))
    assert not emptied(two_nodes(), staying={"last"})
    assert not emptied(two_nodes(), budgets=Budgets({"pod": "pdb"}, {"pdb": 0}))
    assert not emptied(two_nodes(patience=Patience(moves_per_hour=0)))


def test_no_pod_moves_to_a_node_that_its_last_pods_are_leaving():
    play = two_nodes()
    for uid in ("stay0", "stay1"):
        play.terminate(uid)
    assert not emptied(play)


def test_a_pod_that_was_moved_is_not_moved_again_at_once():
    play = cluster(a=[80] * 4, b=[80] * 4, c=[80] * 4)
    for node, gpu in zip("abc", (10, 20, 30), strict=True):
        put(play, f"on-{node}", node, 0, gpu=gpu)
    scheduler = play.scheduler
    for _ in range(20):
        if node := finish(scheduler.emptying.take_due(play.now)):
            plan = finish(scheduler.emptying.plan(node, Budgets(), play.now))
            scheduler.room.commit(plan, play.now)
            play._evict(plan.victims)
        play.run(5)
    assert play.evicted[0] == "on-a"
    assert not any(uid.endswith("+") for uid in play.evicted)
    assert len(play.nodes) == 3
    assert len(set(play.nodes.values())) == 1
