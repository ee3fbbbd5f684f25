"""The same histories, with topology levels, gangs that cannot start, and gangs that are moved."""

import random
from functools import cache

import pytest

from tests.histories.caretaker import CaretakersReferee, TendedCluster
from tests.histories.test_rules import PODS_EACH, SEEDS


@cache
def live(seed):
    rng = random.Random(seed)
    cluster = TendedCluster(rng, CaretakersReferee, patient=seed % 3 == 2, greedy=seed % 5 == 4)
    while cluster.seen["pods"] < PODS_EACH:
        cluster.churn()
        cluster.step(rng.choice([1, 1, 2, 4]))
    return cluster.seen


@pytest.mark.parametrize("seed", SEEDS[::6])
def test_a_gang_keeps_its_topology_and_moves_whole_into_the_room_that_was_kept(seed):
    assert live(seed)["pods"] >= PODS_EACH


def test_the_histories_have_those_events():
    seen = live(0)
    assert seen["gangs moved"] and seen["missing volumes"], seen
