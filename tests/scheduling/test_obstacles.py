"""Gangs and teams evict for what only kube-scheduler counts, as a plain pod does."""

import pytest

from gpuslice.scheduling.plan import Facts, NodeFacts
from tests.scheduling.play import Play, quota
from tests.stack import container

CLAIMS = {"pod of a team": (1, {"team": "red"}), "gang": (2, {"priority": 9, "team": "blue"})}
claims = pytest.mark.parametrize(("members", "claim"), CLAIMS.values(), ids=CLAIMS)


def crowded(percent, count, **details):
    play = Play(a=[80] * 4)
    play.quotas(quota("red", 200), quota("blue"))
    play.pods("filler", count, team="blue", gpu=percent, **details)
    play.clashes = True
    return play


def submit(play, members, **details):
    if members > 1:
        play.gang("claim", members, **details)
    else:
        play.submit("claim", **details)


def tell(play, allocatable=(), **more):
    """What the extender would read of the node."""

    def facts():
        requests = {uid: play.specs[uid].requests for uid in play.nodes}
        plenty = {it: 10**18 for spec in play.specs.values() for it in spec.requests}
        node = NodeFacts(allocatable=plenty | dict(allocatable), requests=requests, **more)
        return Facts(nodes={"a": node})

    play.facts = facts


@claims
@pytest.mark.parametrize("percent", [100, 10], ids=["cards-full", "cards-free"])
def test_the_pods_that_an_anti_affinity_names_go_and_no_others(members, claim, percent):
    play = crowded(percent, 4)
    fillers = frozenset({"filler-0", "filler-1", "filler-2"})
    play.offers = lambda spec, node: fillers.isdisjoint(play.nodes)
    tell(play, must_go=fillers)
    submit(play, members, gpu=100, **claim)
    assert play.run(40) == {"filler": 1, "claim": members}
    assert set(play.evicted) == fillers


@claims
@pytest.mark.parametrize("resource", ["pods", "example.com/nic"])
def test_as_many_go_as_a_count_of_pods_or_devices_needs(members, claim, resource):
    asks = {} if resource == "pods" else {resource: 1}
    play = crowded(10, 3, **asks)
    play.offers = lambda spec, node: play.bound()["filler"] + members <= 3
    tell(play, {resource: 3_000})
    submit(play, members, gpu=10, **claim, **asks)
    assert play.run(40) == {"filler": 3 - members, "claim": members}


@claims
def test_nobody_goes_if_a_pod_in_the_way_must_stay(members, claim):
    play = crowded(100, 4)
    tell(play, must_go=frozenset({"filler-0"}), must_stay=frozenset({"filler-0"}))
    submit(play, members, gpu=100, **claim)
    assert (play.run(40), play.evicted) == ({"filler": 4}, [])


def test_a_gang_waits_out_the_grace_period_of_a_pod_whose_port_it_needs():
    play = crowded(10, 1)
    play.offers = lambda spec, node: "filler-0" not in play.nodes
    play.hangs = lambda uid: True
    tell(play, must_go=frozenset({"filler-0"}))
    submit(play, 2, gpu=10, team="blue", priority=9)
    play.run(70), play.end("filler-0")
    assert play.run(1) == {"claim": 2}


def test_no_other_pod_takes_the_port_of_one_whose_victims_are_leaving():
    play = Play(a=[80, 80])
    play.pods("filler", 2, gpu=60)
    play.hangs = lambda uid: True
    tell(play)
    ports = {"ports": [{"containerPort": 80, "hostPort": 80}]}
    play.submit("claim", container(gpu=50) | ports, priority=9)
    play.run(5)
    play.submit("other", container(gpu=10) | ports, priority=9)
    assert (play.run(5), len(play.evicted)) == ({"filler": 2}, 1)
    play.offers = lambda spec, node: not {"claim", "other"} & play.nodes.keys()
    play.end(*play.evicted)
    assert play.run(1) == {"filler": 1, "claim": 1}
