"""Random histories of events, lost replies, restarts and ticks."""

import os
import random
from collections import Counter

import pytest

from gpuslice.domain.inventory import NOTHING
from gpuslice.scheduling.actions import MakeRoom
from gpuslice.scheduling.promise import State
from tests.scheduling.world import GPUS, World

STEPS = {
    World.create: 8,
    World.delete: 4,
    World.attempt: 16,
    World.watch: 30,
    World.deliver: 30,
    World.tick: 10,
    World.change_cards: 1,
    World.restart: 0.2,
}


def live(seed):
    world = World(random.Random(seed))
    for step in world.rng.choices(list(STEPS), list(STEPS.values()), k=1_000):
        step(world)
        world.assert_not_oversold()
    return world


@pytest.mark.parametrize("seed", range(int(os.environ.get("HISTORIES", "20"))))
def test_no_history_oversells_a_card_leaks_a_promise_or_leaves_a_pod_waiting_that_fits(seed):
    world = live(seed)
    world.calm_down(240)  # Less than kube-scheduler's own five minutes.
    scheduler, ledger = world.scheduler, world.scheduler._ledger
    waiting = {uid: pod for uid, pod in world.pods.items() if not pod.node}
    for uid, pod in waiting.items():
        assert not [name for name in world.feasible(pod) if world.fits(pod, name)], uid
    assert scheduler._pods.keys() == waiting.keys()
    assert scheduler.waiting_pods == sum(pod.spec.asks_for_gpu for pod in waiting.values())
    promised = {uid: state for state in State for uid in ledger.in_state(state)}
    assert promised == dict.fromkeys(world.pods.keys() - waiting.keys(), State.BOUND)
    for action in scheduler.tick(world.now + 1):  # Only a search that has failed is repeated.
        assert isinstance(action, MakeRoom)
        assert scheduler.room.make(action.pod.uid, world.now + 1) is None

    for uid in list(world.pods):
        world.delete(uid)
    while world.events:
        world.watch()
    assert not scheduler._pods
    for name, gpus in GPUS.items():
        node = ledger.placer.node(name)
        assert (node.used, node.used_cpu_millis) == ((NOTHING,) * len(gpus), 0)


def test_the_histories_have_every_kind_of_event():
    seen = sum((live(seed).seen for seed in range(3)), Counter())
    assert min(seen[kind] for kind in ("bound", "lost", "wakes", "evicted")) >= 3
