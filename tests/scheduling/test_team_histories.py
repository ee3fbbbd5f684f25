"""Random histories with gangs and teams."""

import os
import random
from collections import Counter
from fractions import Fraction

import pytest
from msgspec.structs import replace

from gpuslice.domain.allocation import peak_shares
from gpuslice.domain.gang import Membership
from gpuslice.domain.node_rules import NO_RULES
from gpuslice.domain.placement import SearchBudget
from gpuslice.scheduling.actions import Bind, Dismiss, Report
from gpuslice.scheduling.gangs.planner import Task
from gpuslice.scheduling.promise import State
from gpuslice.scheduling.teams.team import Total
from tests.build import demand
from tests.scheduling.play import quota
from tests.scheduling.world import GPUS, World

STEPS = {
    "create": 1.5,
    "delete": 0.2,
    "replace_a_member": 0.4,
    "reap": 3,
    "attempt": 20,
    "watch": 40,
    "deliver": 40,
    "tick": 10,
    "change_cards": 0.2,
    "restart": 0.1,
}
POPULATION = 18
PLAIN = [demand(gpu=percent) for percent in (25, 50, 100)] + [demand(cpu=1)]
MOST = {"red": 400, "blue": 600}
SIZES = {gpu.uuid: gpu.memory_bytes for gpus in GPUS.values() for gpu in gpus}


def percent_of_cards(grants):
    """Rounded down, so never more than the scheduler charges."""
    shares = peak_shares(grants).items()
    return sum(max(it.core, Fraction(100 * it.memory_bytes, SIZES[card])) for card, it in shares)


class TeamWorld(World):
    ticks = (*[0.1] * 8, 1, 1, 1, 7)

    def __init__(self, rng):
        self.in_bind = {}
        super().__init__(rng)

    def _start(self):
        self.in_bind.clear()
        super()._start()
        self.scheduler.quotas_changed([quota(it, most - 300, most) for it, most in MOST.items()])

    def create(self):
        rng = self.rng
        if len(self.pods) > POPULATION:
            doomed = rng.choice(list(self.pods.values())).spec
            for uid, pod in list(self.pods.items()):
                if pod.spec is doomed or (
                    doomed.membership and pod.spec.membership == doomed.membership
                ):
                    self.delete(uid)
        team, size = rng.choice(["red", "blue", "free"]), rng.choice([1, 1, 2, 3])
        name, priority = f"{team}/gang-{self.seen['created']}", rng.choice([0, 0, 10])
        gang = Membership(name=name, minimum=size, controller=rng.choice(["", name]))
        for _ in range(size + (size > 1 and rng.random() < 0.2)):
            self._add(namespace=team, priority=priority, membership=gang if size > 1 else None)

    def replace_a_member(self):
        if members := [it.spec for it in self.pods.values() if it.spec.membership]:
            old = self.rng.choice(members)
            self.delete(old.uid)
            self._add(namespace=old.namespace, priority=old.priority, membership=old.membership)

    def reap(self):
        for uid in [uid for uid, pod in self.pods.items() if pod.terminating][:1]:
            self.delete(uid)

    def _add(self, **fields):
        pod = self.new_pod()
        if self.rng.random() < 0.8:  # So that most gangs can fit.
            fields |= {"demand": self.rng.choice(PLAIN), "rules": NO_RULES, "may_preempt": True}
            pod.barred_from = None
        pod.spec = replace(pod.spec, **fields)
        self._announce(pod)

    def gangs(self):
        gangs = {}
        for pod in self.pods.values():
            if pod.spec.membership and not pod.terminating:
                gangs.setdefault(pod.spec.membership, []).append(pod)
        return gangs

    def assert_within_max(self):
        used = Counter()
        for pod in self.pods.values():
            used[pod.spec.namespace] += percent_of_cards(pod.grants)
        assert all(used[team] <= most for team, most in MOST.items())

    def _carry_out(self, action):
        match action:
            case Bind(spec, node, grants):
                pod = self.in_bind.pop(spec.uid)
                self.seen["members"] += 1
                self._send(pod, node, grants)
            case Dismiss(spec):
                self.seen["dismissed"] += 1
                self._retry(self.in_bind.pop(spec.uid))
            case Report():
                pass
            case _:
                super()._carry_out(action)

    def _wait_for_gang(self, pod):
        self.in_bind[pod.spec.uid] = pod


def live(seed):
    world = TeamWorld(random.Random(seed))
    for step in world.rng.choices(list(STEPS), list(STEPS.values()), k=3_000):
        getattr(world, step)()
        world.assert_not_oversold()
        world.assert_within_max()
    return world


def assert_nobody_waits_who_fits(world):
    """A fresh look finds no room that the scheduler failed to offer."""
    scheduler = world.scheduler
    for uid, pod in world.pods.items():
        if not (pod.node or pod.spec.membership or scheduler.view.promise(uid)):
            pending = scheduler._pods[uid]
            fitting, _ = scheduler._books.fitter.filter(
                pending, world.feasible(pod), SearchBudget()
            )
            assert not fitting, uid
    for gang in scheduler._gangs.roster.waiting:
        short = scheduler._gangs.roster.shortfall(gang)
        if not (short.absent or any(world.pods[it.uid].barred_from for it in short.waiting)):
            with scheduler._ledger.what_if():
                assert not scheduler._gangs.planner.plan(Task.of(short), SearchBudget()).complete


@pytest.mark.parametrize("seed", range(int(os.environ.get("HISTORIES", "10"))))
def test_no_history_passes_a_max_or_leaves_a_gang_part_bound_or_a_promise_behind(seed):
    world = live(seed)
    world.calm_down(500)
    world.assert_within_max()
    for membership, pods in world.gangs().items():
        bound = [pod for pod in pods if pod.node]
        whole = len(bound) >= membership.minimum
        assert whole or len(pods) < membership.minimum or not any(pod.grants for pod in bound)
    assert_nobody_waits_who_fits(world)

    for uid in list(world.pods):
        world.delete(uid)
    world.calm_down(2)
    scheduler = world.scheduler
    assert not (scheduler._pods or list(scheduler._gangs.roster) or world.in_bind)
    assert not [uid for state in State for uid in scheduler.view.promises(state)]
    assert not any(
        any(team.sums[Total.PROMISED].values()) or team.charges for team in scheduler._teams
    )


def test_the_histories_have_every_kind_of_event():
    seen = sum((live(seed).seen for seed in range(4)), Counter())
    assert min(seen[kind] for kind in ("members", "dismissed", "evicted", "lost")) >= 3
