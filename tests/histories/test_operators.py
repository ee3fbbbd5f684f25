"""The same histories, with gangs that have roles, roll out and restart."""

import random
from functools import cache

import pytest

from tests.histories.operators import OperatedCluster, OperatorsReferee
from tests.histories.test_rules import PODS_EACH, SEEDS


@cache
def live(seed):
    rng = random.Random(seed)
    cluster = OperatedCluster(rng, OperatorsReferee, patient=seed % 3 == 2)
    while cluster.seen["pods"] < PODS_EACH:
        cluster.churn()
        cluster.step(rng.choice([1, 1, 2, 4]))
    return cluster.seen


@pytest.mark.parametrize("seed", SEEDS[1::6])
def test_roles_keep_their_minimums_and_a_restart_keeps_its_room(seed):
    assert live(seed)["pods"] >= PODS_EACH


def test_the_histories_have_those_events():
    kinds = ["roles started", "rollouts", "restarts"]
    for seed in range(1, 20):
        if not (kinds := [kind for kind in kinds if not live(seed)[kind]]):
            break
    assert kinds == []
