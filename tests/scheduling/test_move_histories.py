"""Random histories with moves and reservations, among gangs and teams."""

import os
import random
from collections import Counter
from functools import partial

import pytest
from msgspec.structs import replace

from gpuslice.scheduling.actions import Announce
from gpuslice.scheduling.patience import Patience
from gpuslice.scheduling.promise import State
from gpuslice.scheduling.room.relocator import replacement_of
from gpuslice.scheduling.teams.team import Total
from tests.build import demand
from tests.scheduling.test_team_histories import STEPS, TeamWorld, assert_nobody_waits_who_fits
from tests.scheduling.world import Pod

SIZES = [demand(gpu=percent) for percent in (10, 25, 25, 40, 50, 100, 200)]


class MoveWorld(TeamWorld):
    patience = Patience(reserve_after=20, move_after=3, moves_per_hour=3_600)

    def create(self):
        if self.rng.random() < 0.2 or len(self.pods) > 14:
            return super().create() if len(self.pods) < 14 else self.delete()
        pod, rng = self.new_pod(), self.rng
        pod.spec = replace(
            pod.spec,
            demand=rng.choice(SIZES),
            namespace=rng.choice(["red", "free", "free"]),
            priority=rng.choice([0, 0, 0, 10]),
            controller=rng.choice(["web", "api", pod.spec.uid]),
            movable=rng.random() < 0.85,
        )
        return self._announce(pod)

    def _carry_out(self, action):
        if isinstance(action, Announce):
            self.in_flight.append(partial(self._show, action))
        else:
            super()._carry_out(action)

    def _show(self, action):
        if (pod := self.pods.get(action.pod.uid)) and not self._fails():
            self.seen["reserved"] += bool(action.reserved)
            pod.spec = replace(pod.spec, reserved=action.reserved)
            self._announce(pod)

    def _evict(self, plan):
        for pod in filter(None, map(self.pods.get, plan.destinations)):
            kept = self.scheduler.view.promise(replacement_of(pod.spec.uid))
            if kept and not pod.terminating:
                assert pod.spec.movable
                assert self.scheduler._ledger.has_room_for(kept.footprint)
                self.seen["moved"] += 1
                self.in_flight.append(partial(self._replace, pod))
        super()._evict(plan)

    def _replace(self, old):
        spec = replace(old.spec, uid=f"{old.spec.uid}+", nominated_node="", reserved=None)
        self.pods[spec.uid] = Pod(spec, old.barred_from)
        self._announce(self.pods[spec.uid])


def live(seed):
    world = MoveWorld(random.Random(seed))
    for step in world.rng.choices(list(STEPS), list(STEPS.values()), k=4_000):
        getattr(world, step)()
        world.assert_not_oversold()
        world.assert_within_max()
    return world


@pytest.mark.parametrize("seed", range(int(os.environ.get("HISTORIES", "4"))))
def test_no_history_oversells_or_moves_without_a_slice_or_leaves_a_promise_behind(seed):
    world = live(seed)
    world.calm_down(300)
    world.assert_within_max()
    assert_nobody_waits_who_fits(world)

    for uid in list(world.pods):
        world.delete(uid)
    world.calm_down(130)
    scheduler = world.scheduler
    assert not (scheduler._pods or scheduler._replicas.bound or len(scheduler._reservations))
    assert not [uid for state in State for uid in scheduler.view.promises(state)]
    assert not any(
        any(team.sums[Total.PROMISED].values()) or team.charges for team in scheduler._teams
    )


def test_the_histories_have_moves_and_reservations():
    seen = sum((live(seed).seen for seed in range(3)), Counter())
    assert min(seen["moved"], seen["reserved"]) >= 3, seen
