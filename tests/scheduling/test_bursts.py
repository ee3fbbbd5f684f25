"""Where pods with a memory limit go, and who leaves when a newcomer needs the memory."""

import pytest

from gpuslice.domain import names
from gpuslice.domain.demand import Policy
from gpuslice.domain.inventory import Lasting
from gpuslice.domain.measured_use import PodUse
from gpuslice.domain.quantity import GI
from gpuslice.domain.reasons import Reason
from gpuslice.domain.steps import finish
from gpuslice.scheduling.plan import Budgets, Remedy, Stale
from tests.scheduling.excess import excess, publish
from tests.scheduling.play import Play, quota
from tests.scheduling.scatter import cluster, put
from tests.scheduling.test_opportunistic import guest
from tests.stack import container


def run(play, name, size, limit=None, **details):
    annotations = details.pop("annotations", {}) | ({names.MEMORY_LIMIT: limit} if limit else {})
    play.submit(name, memory=f"{size}Gi", annotations=annotations, **details)
    play.run(3)


def card_of(play, uid):
    return play.scheduler.view.promise(uid).footprint.shares[0][0]


def report(play, node="n", limit=80, strict=False, **excess_gi):
    """Each pod's excess, on its own card."""
    lasting, by_card = Lasting(seconds=int(play.now), pod_bytes=50 * GI) if strict else None, {}
    for gpu in play.scheduler.view.node(node).gpus:
        over = tuple(
            excess(uid, size * GI, limit_bytes=limit * GI, lasting=lasting)
            for uid, size in excess_gi.items()
            if card_of(play, uid) == gpu.uuid
        )
        held_back = sum(it.excess_bytes for it in over)
        by_card[gpu.uuid] = {"unmanaged_bytes": held_back, "over_grant": over}
    publish(play, node, by_card, strict)


@pytest.mark.parametrize("policy", [Policy.TIGHT, Policy.BINPACK])
@pytest.mark.parametrize("nodes", [{"n": [80, 80]}, {"n": [80], "m": [80]}])
def test_pods_go_where_all_can_reach_their_limits_and_else_anywhere(policy, nodes):
    play, chosen = Play(**nodes), dict.fromkeys((names.NODE_POLICY, names.CARD_POLICY), policy)
    run(play, "a", 20, "60Gi", annotations=chosen)
    run(play, "b", 20, "50%", annotations=chosen)
    run(play, "plain", 30, annotations=chosen)
    assert card_of(play, "a") != card_of(play, "b") == card_of(play, "plain")
    run(play, "large", 60, annotations=chosen)
    assert card_of(play, "large") == card_of(play, "a") and play.evicted == []


def test_a_pod_of_several_containers_keeps_off_a_contended_card_too():
    play = Play(n=[80, 80])
    run(play, "a", 20, "100%")
    play.submit("b", container("x", memory="10Gi"), container("y", memory="10Gi"))
    play.run()
    assert card_of(play, "a") not in dict(play.scheduler.view.promise("b").footprint.shares)


def test_a_burst_goes_only_when_no_card_is_free_and_the_newcomer_waits_for_it():
    play = Play(n=[80], m=[40])
    run(play, "a", 50, "80Gi", priority=1_000)
    report(play, a=25)
    run(play, "first", 30)
    assert (play.nodes["first"], play.evicted) == ("m", [])
    play.hangs = lambda uid: True
    run(play, "second", 30)
    assert play.reasons == {"a": Reason.BURST} and "second" not in play.nodes
    play.fail_over()
    play.end("a")
    assert play.run()["second"] == 1


@pytest.mark.parametrize(
    ("size", "details", "limit"),
    [(61, {}, 80), (40, {}, 0), (40, {"spec": {"preemptionPolicy": "Never"}}, 80)],
    ids=["it needs the request too", "an excess with no limit", "it never preempts"],
)
def test_who_is_not_displaced(size, details, limit):
    play = Play(n=[80])
    run(play, "a", 20, "80Gi")
    report(play, limit=limit, a=40)
    run(play, "new", size, **details)
    assert play.evicted == [] and "new" not in play.nodes


@pytest.mark.parametrize(
    ("size", "gone"), [(10, []), (15, ["low"]), (30, ["high"]), (45, ["high", "low"])]
)
def test_the_fewest_and_least_urgent_bursts_go(size, gone):
    play = Play(n=[80])
    for name, priority in (("low", 0), ("high", 10), ("calm", -10)):
        run(play, name, 10, "80Gi", priority=priority)
    report(play, low=10, high=30)
    run(play, "new", size, priority=-10)
    assert sorted(play.evicted) == gone and "new" in play.nodes


def test_no_pod_is_preempted_to_make_up_for_a_burst():
    play = Play(n=[80])
    run(play, "burst", 20, "80Gi", priority=100)
    for name in ("old", "young"):
        run(play, name, 15)
    report(play, burst=20)
    run(play, "new", 35, priority=10)
    assert play.reasons == {"young": Reason.PREEMPTED, "burst": Reason.BURST}
    assert play.nodes.keys() == {"old", "new"}


@pytest.mark.parametrize(
    ("size", "gone"),
    [(30, {"a": Reason.BURST}), (50, {"a": Reason.BURST, "guest": Reason.DISPLACED})],
)
def test_a_burst_goes_before_an_opportunistic_pod_whose_memory_is_granted(size, gone):
    play = Play(n=[80])
    run(play, "a", 20, "80Gi")
    play.measure(a=PodUse())
    guest(play, "guest", gi=30)
    play.run()
    report(play, a=25)
    run(play, "new", size)
    assert play.reasons == gone and "new" in play.nodes


@pytest.mark.parametrize("elsewhere", [[80], [80, 80]], ids=["no room", "room"])
def test_a_move_counts_a_burst_as_free_for_the_newcomer_but_not_for_the_pod_that_moves(elsewhere):
    play, limit = cluster(n=[80], m=elsewhere), {names.MEMORY_LIMIT: "100%"}
    put(play, "a", "n", 0, gpu=20, labels={}, annotations=limit)
    put(play, "mover", "n", 0, gpu=30)
    for minor in range(len(elsewhere)):
        put(play, f"b{minor}", "m", minor, gpu=60 + 5 * minor, labels={}, annotations=limit)
    report(play, a=30)
    report(play, "m", b0=20)
    play.submit("new", gpu=70)
    play.run(20)
    has_room = len(elsewhere) > 1
    assert play.reasons == ({"mover": Reason.MOVED, "a": Reason.BURST} if has_room else {})
    assert ("new" in play.nodes) == has_room
    assert not has_room or card_of(play, "mover+") == card_of(play, "b1")


def test_only_a_budget_protects_a_burst_and_quotas_count_the_request():
    play = Play(n=[80])
    play.quotas(quota("red", {names.GPU_MEMORY: "20Gi"}, {names.GPU_MEMORY: "20Gi"}, 3_600))
    run(play, "a", 20, "80Gi", team="red", labels={names.PREEMPTIBLE: "false"})
    report(play, a=50)
    play.budgets = Budgets({"a": "pdb"}, {"pdb": 0})
    run(play, "new", 40)
    assert (play.evicted, [*play.nodes]) == ([], ["a"])
    play.budgets = Budgets()
    assert play.run(40)["new"] == 1 and play.reasons == {"a": Reason.BURST}


def test_two_bursts_under_one_budget_do_not_both_go():
    play = Play(n=[80])
    for name in "abc":
        run(play, name, 10, "80Gi", priority=10 * (name == "c"))
    report(play, a=10, b=10, c=10)
    play.budgets = Budgets({"a": "pdb", "b": "pdb"}, {"pdb": 1})
    run(play, "new", 40)
    assert len(play.evicted) == 2 and "c" in play.evicted and "new" in play.nodes


def test_a_gang_displaces_for_all_its_members_and_loses_only_the_one_that_bursts():
    play = Play(n=[80, 80])
    play.gang("old", 2, memory="41Gi", annotations={names.MEMORY_LIMIT: "100%"})
    play.run()
    report(play, **{"old-0": 30})
    play.gang("new", 2, memory="30Gi")
    assert play.run(10) == {"old": 1, "new": 2} and play.reasons == {"old-0": Reason.BURST}


def test_a_replacement_has_its_request_back_and_displaces_nobody():
    play = Play(n=[80])
    play.replaces = True
    for name in "ab":
        run(play, name, 20, "80Gi", owner=name)
    report(play, a=20, b=20)
    run(play, "new", 20)
    play.run(30)
    assert play.evicted == ["b"] and play.nodes.keys() == {"a", "b+", "new"}


def test_a_plan_is_stale_once_its_victim_is_within_its_request():
    play = Play(n=[80])
    run(play, "a", 20, "80Gi")
    report(play, a=50)
    play.submit("new", memory="40Gi")
    play.scheduler.filter(play.specs["new"], ["n"], play.now)
    plan = finish(play.scheduler.room.find("new", Remedy.END_BURST, play.now))
    report(play, limit=0, a=50)
    assert [it.uid for it in plan.victims] == ["a"]
    assert isinstance(play.scheduler.room.commit(plan, play.now), Stale)


@pytest.mark.parametrize(("limit", "gone"), [(50, []), (49, ["a"])])
def test_a_node_that_allows_no_excess_allows_a_burst_up_to_its_limit(limit, gone):
    play = Play(n=[80])
    run(play, "a", 20, f"{limit}Gi")
    report(play, limit=limit, strict=True, a=30)
    play.run()
    assert play.evicted == gone
