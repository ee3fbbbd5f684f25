"""A gang that consents moves whole, for `drain` and `defrag`."""

import pytest
from msgspec.structs import replace

from gpuslice.domain import names
from gpuslice.domain.gang_topology import PREFERRED_TOPOLOGY
from gpuslice.domain.site import Site, site_of
from gpuslice.domain.steps import finish
from gpuslice.kube.autoscalers import DO_NOT_DISRUPT
from gpuslice.kube.full_pod import FullPod
from gpuslice.kube.moves import own_consent_of, replacing_controller
from gpuslice.scheduling.actions import Evict
from gpuslice.scheduling.patience import Patience
from gpuslice.scheduling.plan import Budgets, Plan, Remedy, Stale
from gpuslice.scheduling.pods import MoveRequest, replica_of
from gpuslice.scheduling.room.consolidation import consolidate, evacuate, rehouse
from tests.build import decode
from tests.scheduling.operators import Stage, of_ray, size
from tests.scheduling.play import quota
from tests.scheduling.scatter import MOVABLE, cards_of, cluster, put
from tests.scheduling.test_moves import kept
from tests.stack import cards

IN_X = {"nodeSelector": {"rack": "x"}}


def two_racks(size=2, annotations=None, **details):
    """The gang runs in rack x, which has no node to spare."""
    play = cluster(Patience(move_after=0, reserve_after=0))
    within = {names.GANG_TOPOLOGY: "rack"} | (annotations or {})
    details = {"gpu": 100, "labels": MOVABLE, "owner": "job"} | details
    for rack in "xy":
        for name in (f"{rack}1", f"{rack}2"):
            play.add_node(name, cards(name, 80), rack=rack)
        if rack == "x":
            play.gang("job", 2, size=size, annotations=within, **details)
            play.run()
    play.add_node("z1", cards("z1", 80), rack="z")
    return play


def drain_plan(play, node="x1"):
    uids = [uid for uid, its in play.nodes.items() if its == node]
    moves = finish(evacuate(play.scheduler._books.fork(), Site(node), uids, play.now))
    return {uid: site_of(it.footprint) for uid, it in moves.items()}


def ask(play, sites):
    for uid, site in sites.items():
        spec, bound = play.specs[uid], play.scheduler.view.promise(uid)
        play.scheduler.pod_bound(
            uid,
            bound.footprint,
            namespace=spec.namespace,
            marks=bound.marks,
            membership=spec.membership,
            replica=replace(replica_of(spec), request=MoveRequest(uid, site)),
        )


def defrag(play, most=32):
    fork = play.scheduler._books.fork()
    fork.replicas.gangs_may_move = True
    moves = finish(consolidate(fork, most, Budgets(), play.now))
    return {uid: site_of(it.footprint) for uid, it in moves.items()}


@pytest.mark.parametrize("size", [1, 2])
def test_a_drained_gang_moves_whole_to_a_rack_that_holds_it(size):
    play = two_racks(size)
    ask(play, drain_plan(play))
    assert (play.run(), sorted(play.nodes.values())) == ({"job": 2}, ["y1", "y2"])
    assert (sorted(play.evicted), kept(play)) == (["job-0", "job-1"], [])


@pytest.mark.parametrize(
    "details",
    [{"labels": {}}, {"owner": None}, {"annotations": {DO_NOT_DISRUPT: "true"}}],
    ids=["no-consent", "no-controller", "marked"],
)
def test_one_member_that_must_stay_keeps_the_gang(details):
    play = two_racks()
    play.add_node("x3", cards("x3", 80), rack="x"), play.add_node("y3", cards("y3", 80), rack="y")
    play.gang("job", 1, 2, 2, **{"gpu": 100, "labels": MOVABLE, "owner": "job"} | details)
    assert (play.run(), drain_plan(play)) == ({"job": 3}, {})


@pytest.mark.parametrize("fails_over", [False, True])
def test_the_room_waits_for_the_last_member_whatever_controller_makes_it(fails_over):
    play = two_racks()
    play.replaces, play.hangs = False, lambda uid: uid == "job-1"
    specs = list(play.specs.values())
    ask(play, drain_plan(play))
    play.run(1), play.terminate("job-1", grace=300)
    if fails_over:
        play.fail_over()
    play.pods("other", 5, gpu=100), play.run(200), play.end("job-1"), play.run()
    for spec in specs:
        play.create(replace(spec, uid=f"{spec.uid}+", controller="another"))
    assert (play.run(), sorted(play.nodes_of("job"))) == ({"job": 2, "other": 3}, ["y1", "y2"])


def test_at_its_teams_max_it_waits_for_its_old_pods_and_evicts_nobody():
    play = two_racks(team="red", priority=10)
    play.quotas(quota("red", 0, 300))
    play.pods("low", 1, gpu=100, team="red", spec={"nodeSelector": {"rack": "z"}})
    play.hangs = lambda uid: True
    ask(play, drain_plan(play))
    play.run(20), play.end("job-0", "job-1")
    assert (play.run(), sorted(play.nodes_of("job"))) == ({"job": 2, "low": 1}, ["y1", "y2"])
    assert len(play.evicted) == 2


def test_members_of_an_edited_template_are_not_kept_out_by_the_kept_room():
    play = two_racks()
    play.replaces = False
    ask(play, drain_plan(play)), play.run()
    play.gang("job", 2, start=2, gpu=90, spec={"nodeSelector": {"rack": "y"}})
    assert (play.run(), kept(play)) == ({"job": 2}, [])


@pytest.mark.parametrize(
    ("nodes", "reason"),
    [(["y1"], "not all of it was asked"), (["y1", "z1"], "topology"), (["y1", "y1"], "no room")],
)
def test_a_request_that_would_split_the_gang_is_refused(nodes, reason):
    play = two_racks()
    ask(play, {f"job-{index}": Site(node) for index, node in enumerate(nodes)})
    play.run(65)
    assert reason in play.refusals["job-0"]
    assert (play.evicted, kept(play)) == ([], [])


def test_a_plan_is_stale_once_the_gang_has_another_member():
    play = two_racks(size=1)
    ask(play, drain_plan(play))
    (plan,) = (it.plan for it in play.scheduler.tick(play.now) if type(it) is Evict)
    play.add_node("x3", cards("x3", 80), rack="x")
    play.gang("job", 1, start=2, gpu=100, owner="job")
    assert play.run()["job"] == 3
    assert isinstance(play.scheduler.room.commit(plan, play.now), Stale)


def with_a_head(annotations=None, head=None):
    """Its head has no slice, and is in rack x with the workers."""
    play, stated = Stage(1), size(3) | (annotations or {})
    play.add_node("x1", cards("x1", 80, 80), rack="x")
    play.add(of_ray("ray-head", "headgroup", stated | (head or {}), cpu=1, spec=IN_X))
    for worker in (of_ray(f"ray-{it}", "workers", stated) for it in range(2)):
        worker["metadata"]["labels"] |= MOVABLE
        play.add(worker)
    assert play.run() == {"ray": 3} and set(play.nodes.values()) == {"x1"}
    play.add_node("y1", cards("y1", 80, 80), rack="y")
    play.replaces = True
    return play


@pytest.mark.parametrize("head_restarts", [False, True])
def test_a_gangs_workers_move_and_its_member_with_no_slice_stays(head_restarts):
    play = with_a_head()
    ask(play, plan := drain_plan(play))
    play.run(0.25)
    if head_restarts:
        play.add_node("z1", cards("z1", 80, 80))
        play.end("ray-head"), play.add(of_ray("ray-head2", "headgroup", size(3), cpu=1))
    assert (play.run(), sorted(play.evicted), kept(play)) == ({"ray": 3}, ["ray-0", "ray-1"], [])
    assert {uid: play.nodes[f"{uid}+"] for uid in plan} == {"ray-0": "y1", "ray-1": "y1"}


def test_the_member_that_stays_ties_the_others_to_its_domain():
    play = with_a_head({names.GANG_TOPOLOGY: "rack"})
    assert drain_plan(play) == {}
    play.add_node("x2", cards("x2", 80, 80), rack="x")
    assert {it.node for it in drain_plan(play).values()} == {"x2"}


def test_a_mark_on_the_member_that_would_stay_keeps_the_gang():
    assert drain_plan(with_a_head(head={DO_NOT_DISRUPT: "true"})) == {}


def test_defrag_moves_such_a_gang_for_a_waiting_pod():
    play = with_a_head()
    play.submit("big", gpu=200, spec=IN_X), play.run()
    play.scheduler._books.replicas.gangs_may_move = True
    plan = finish(play.scheduler.room.find("big", Remedy.MOVE, play.now))
    assert {it.uid for it in plan.victims} == plan.destinations.keys() == {"ray-0", "ray-1"}
    assert not isinstance(play.scheduler.room.commit(plan, play.now), Stale)


def test_a_ray_worker_needs_its_own_consent_and_a_head_never_moves():
    worker, head = (decode(of_ray("ray-0", it), FullPod) for it in ("workers", "headgroup"))
    assert (own_consent_of(worker), replacing_controller(head.metadata)) == (False, None)


def scattered(**annotations):
    """A member on each of a and b, and room for both beside a pod that stays on c."""
    play = cluster()
    for name in "abc":
        play.add_node(name, cards(name, *[80] * 4), rack=name)
    stated = {names.GANG_NAME: "job", names.GANG_SIZE: "1"} | annotations
    for node in "ab":
        put(play, f"job-{node}", node, 0, owner="job", annotations=stated)
    put(play, "fixed", "c", 0, labels={})
    return play


def test_defrag_moves_a_gang_whole_to_the_very_cards_or_not_at_all():
    play = scattered()
    assert defrag(play, most=1) == {}
    plan = defrag(play)
    assert {uid: site.node for uid, site in plan.items()} == {"job-a": "c", "job-b": "c"}
    ask(play, plan), play.run()
    taken = {card for uid in plan for card in cards_of(play, f"{uid}+")}
    assert taken == {card for site in plan.values() for card in site.cards}


def test_defrag_does_not_spread_a_gang_over_more_of_the_racks_that_it_prefers():
    for annotations, moves in (({}, 2), ({PREFERRED_TOPOLOGY: "rack"}, 0)):
        play = cluster()
        for name in "abc":
            play.add_node(name, cards(name, 80, 80), rack=name)
        put(play, "one", "b", 0, labels={}), put(play, "two", "c", 0, labels={})
        play.gang("job", 2, gpu=100, labels=MOVABLE, owner="job", annotations=annotations)
        play.run()
        assert len(defrag(play)) == moves


def test_only_defrag_moves_a_gang_for_a_waiting_pod_and_nothing_does_to_empty_a_node():
    play = scattered()
    play.submit("big", gpu=400)
    assert (play.run(60)["big"], play.evicted) == (0, [])
    books = play.scheduler._books
    assert finish(rehouse(books.fork(), ["job-a"], ["a"], Budgets(), play.now)) == {}
    books.replicas.gangs_may_move = True
    plan = finish(play.scheduler.room.find("big", Remedy.MOVE, play.now))
    assert isinstance(plan, Plan) and plan.destinations.keys() == {"job-a", "job-b"}
    assert play.run(310) == {"job": 2, "fixed": 1, "big": 1}
