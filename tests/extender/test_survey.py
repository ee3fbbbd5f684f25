"""A pod that has room kept on one node can rule out another, before kube-scheduler counts it."""

import asyncio

import pytest

from gpuslice.domain.kept_room import Kept, KeptFor
from gpuslice.kube.feed import unbound_pod
from gpuslice.kube.fit.survey import Surveyor
from gpuslice.kube.objects import Node
from gpuslice.reports.explain.imagined import ImaginedReader
from gpuslice.reports.snapshot import snapshot_of
from tests.build import decode
from tests.extender.test_needs import apart, pod

APART = apart(topologyKey="zone")


def is_ruled_out(ours=None, theirs=None, zone="a", priority=10, ignored=()):
    """Node `here` of zone a, for a pod of priority 10, by a nominee of node `there`."""
    nodes = [
        decode({"metadata": {"name": name, "labels": {"zone": its_zone}}}, Node)
        for name, its_zone in (("here", "a"), ("there", zone))
    ]
    claimant, nominee = (
        pod("claimant", ours, priority=10),
        pod("nominee", theirs, priority=priority),
    )
    snapshot = snapshot_of(nodes, [], [claimant, nominee])
    for each in (claimant, nominee):
        snapshot.scheduler.track(unbound_pod(each), snapshot.now)
    kept = Kept(kept_for=KeptFor.POD, uid="nominee", namespace="default", priority=priority)
    snapshot.scheduler.room.shown_on("there", [kept])
    snapshot.scheduler.room.take_over(snapshot.now)
    assert snapshot.view.promise("nominee").node == "there"
    surveyor = Surveyor(ImaginedReader(None, snapshot, snapshot.pods, {}, {}), snapshot.view)
    return asyncio.run(surveyor.facts_of("here", [claimant], {"claimant", *ignored})) is None


@pytest.mark.parametrize("whose", ["ours", "theirs"])
def test_either_pods_anti_affinity_reaches_across_the_zone_and_no_further(whose):
    assert is_ruled_out(**{whose: APART})
    assert not is_ruled_out(**{whose: APART}, zone="b")


def test_a_nominee_is_no_obstacle_without_a_rule_or_if_it_must_give_way():
    assert not is_ruled_out()
    assert not is_ruled_out(APART, priority=9)
    assert not is_ruled_out(APART, ignored=["nominee"])
