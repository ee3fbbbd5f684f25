"""What the agent tells the extender of use, how often, and how it throttles."""

import random
from itertools import pairwise

import pytest

from gpuslice.domain import names
from gpuslice.domain.inventory import Share
from gpuslice_nodeagent.isolation.throttle import limits_for
from gpuslice_nodeagent.metering.use_log import UseLog
from gpuslice_nodeagent.settings.metering import MeterSettings
from tests.support.metered import MeteredNode, bound_pod


def running(name, core, wanted=0):
    pod = bound_pod(f"ml/{name}", "n", core, 4, uid=name)
    pod["status"]["phase"] = "Running"
    if wanted:
        pod["metadata"]["labels"] = {names.OPPORTUNISTIC: "true"}
        pod["metadata"]["annotations"][names.OPPORTUNISTIC_CORE] = str(wanted)
    return pod


PODS = {
    "owner": running("owner", 50),
    "plain": running("plain", 0),
    "big": running("big", 0, 60),
    "small": running("small", 0, 20),
    "starting": bound_pod("ml/starting", "n", 10, 4, uid="starting"),
}


class Agent:
    def __init__(self):
        self.node, self.log, self.now = MeteredNode("n"), UseLog(MeterSettings()), 0
        self.records = []

    def run(self, seconds, card=None, **cores):
        """Returns the last record's pods."""
        for _ in range(seconds // 2):
            self.now += 2
            self.node.read(self.now, *((PODS[it], n, 1) for it, n in cores.items()), **card or {})
            self.log.add(self.node.reading)
            if record := self.log.due(self.now):
                self.records.append(record)
                self.log.written(record)
        return self.records[-1].pods if self.records else {}


def test_a_node_writes_once_a_period_and_an_empty_one_never():
    agent = Agent()
    agent.run(600)
    assert agent.records == []
    pods = agent.run(3_600, owner=0, plain=7, starting=0)
    assert len(agent.records) == 30
    assert {uid: (it.core, it.quiet_seconds) for uid, it in pods.items()} == {
        "owner": (0, 3_540),
        "plain": (7, 0),
    }
    assert pods["plain"].slices == {"main": ((7, 1_024),)}
    assert (agent.run(600), len(agent.records)) == ({}, 31)


def test_an_agent_that_starts_beside_pods_takes_back_what_the_last_one_said():
    agent = Agent()
    assert (agent.run(2, owner=0), len(agent.records)) == ({}, 1)
    assert (list(agent.run(60, owner=0)), len(agent.records)) == (["owner"], 2)


def test_nothing_makes_it_write_more_than_every_10_seconds():
    agent, rng = Agent(), random.Random(0)
    for _ in range(100):
        agent.run(rng.choice([2, 14, 130]), **{it: rng.choice([0, 0, 30, 70]) for it in PODS})
    times = [it.time for it in agent.records]
    assert min(later - earlier for earlier, later in pairwise(times)) == 10


@pytest.mark.parametrize(
    "blip", [{"owner": 1}, {"card": {"core_known": False}}, {"card": {"unseen": {7: Share(5)}}}]
)
def test_work_or_doubt_takes_back_at_once_that_a_pod_is_quiet(blip):
    agent = Agent()
    assert agent.run(1_000, owner=0)["owner"].quiet_seconds > 800
    assert not any(it.quiet_seconds for it in agent.run(2, **{"owner": 0} | blip).values())
    agent.run(20, **{"owner": 0} | blip)
    assert 0 < agent.run(300, owner=0)["owner"].quiet_seconds <= 300


@pytest.mark.parametrize(
    ("cores", "yielding"),
    [
        ({"owner": 20, "big": 60, "small": 20}, {"big": "owner"}),
        ({"owner": 5, "big": 35, "small": 30, "plain": 30}, {"big": "owner", "small": "owner"}),
        ({"plain": 30, "big": 70}, {"big": "plain"}),
        # The card has room, the owner has its grant, or it does not work.
        ({"owner": 20, "big": 60}, {}),
        ({"owner": 50, "big": 50}, {}),
        ({"owner": 0, "big": 100}, {}),
        # Owners have filled the card themselves.
        ({"owner": 40, "plain": 59, "big": 1}, {}),
    ],
)
def test_the_fewest_pods_yield_and_only_to_an_owner_that_stays_short(cores, yielding):
    agent = Agent()
    assert agent.run(8, **cores) == {}
    pods = agent.run(6, **cores)
    assert {uid: it.yields_to for uid, it in pods.items() if it.yields_to} == yielding


def test_an_owner_that_was_starved_shows_so_until_it_has_been_quiet():
    agent = Agent()
    agent.run(14, owner=20, big=80)
    assert agent.run(1_000, owner=30)["owner"].starved
    assert not agent.run(250, owner=0)["owner"].starved


@pytest.mark.parametrize(
    ("owner", "big", "limits"),
    [
        (0, 60, (75, 25)),
        (10, 60, (60, 20)),
        (50, 20, (30, 10)),
        (30, 70, (30, 10)),
        (95, 1, (1, 1)),
    ],
)
def test_the_throttle_leaves_owners_their_use_and_what_they_lack(owner, big, limits):
    agent = Agent()
    agent.run(2, owner=owner, big=big, small=0)
    found = limits_for(agent.node.reading)
    assert found == {("big", "main"): limits[0], ("small", "main"): limits[1]}
