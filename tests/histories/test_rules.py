"""Random histories of team trees, gangs, priorities, moves, budgets, bursts, resizes and failovers.

`make histories` runs a million pods. HISTORY_PODS and HISTORY_SEED change that.
"""

import os
import random
from functools import cache

import pytest

from gpuslice.domain.reasons import Reason
from gpuslice.scheduling.patience import YOUNG_SECONDS
from tests.histories import thrift
from tests.histories.cluster import Cluster
from tests.histories.oracle import predict
from tests.histories.referee import BACK_OFF_SECONDS, Referee

PODS_EACH = 1_000
FIRST = int(os.environ.get("HISTORY_SEED", "0"))
SEEDS = range(FIRST, FIRST + -(-int(os.environ.get("HISTORY_PODS", "6000")) // PODS_EACH))


def assert_that_explain_predicts_the_scheduler(cluster):
    workload = cluster.new_workload()
    workload.replicas = workload.minimum or 1
    starts, victims = predict(cluster, workload, cluster.now + 1)
    before = set(cluster.pods)
    cluster.start(workload)
    cluster.referee.victims_of[workload] = []
    for seconds in (0, 1, 0, 0, *[1] * 12):
        cluster.step(seconds)
    first_victims = next(iter(cluster.referee.victims_of.pop(workload)), set())
    started = any(pod.node for pod in workload.pods.values()) or bool(first_victims)
    assert (started, first_victims & before) == (starts, victims), workload
    cluster.seen["predicted evictions" if victims else "predicted"] += 1


def age(cluster):
    """Nothing comes until the pods that run are long work."""
    until = cluster.now + YOUNG_SECONDS
    while cluster.now <= until:
        cluster.step(5 if cluster.referee.claims else 100)


@cache
def live(seed):
    patient = seed % 3 == 2
    traits = {"greedy": seed % 5 in (2, 4), "thrifty": seed % 7 in (3, 5)}
    traits |= {"resizes": seed % 5 in (3, 4), "slow": seed % 4 in (0, 3)}
    cluster = Cluster(random.Random(seed), Referee, patient=patient, **traits)
    ageing = random.Random(f"ageing {seed}")
    while cluster.seen["pods"] < PODS_EACH:
        cluster.churn()
        flies = patient and not cluster.referee.claims
        cluster.step(cluster.rng.choice([1, 10, 30] if flies else [1, 1, 2, 4]))
        if seed % 3 == 1 and ageing.random() < 0.05:
            age(cluster)
    backs_off_until = cluster.referee.last_eviction.get(Reason.OVER_GRANT, 0) + BACK_OFF_SECONDS
    cluster.calm_down(260 + max(backs_off_until - cluster.now, 0))
    settled = cluster.now
    cluster.calm_down(60)
    last = cluster.referee.last_eviction
    reasons = Reason.PREEMPTED, Reason.RECLAIMED, Reason.REBALANCED, *thrift.REASONS
    assert all(last.get(it, 0) <= settled for it in reasons)
    cluster.referee.assert_mins_are_honoured()
    assert_that_explain_predicts_the_scheduler(cluster)
    return cluster.seen


@pytest.mark.parametrize("seed", SEEDS)
def test_every_eviction_keeps_the_rules_and_evictions_end(seed):
    assert live(seed)["pods"] >= PODS_EACH


def test_the_histories_have_every_kind_of_event():
    kinds = [Reason.PREEMPTED, Reason.RECLAIMED, Reason.MOVED, Reason.RELEASED, "gangs shrunk"]
    kinds += ["gangs ended", "claims met", "failovers", "hung", "stale", "reservations"]
    kinds += [Reason.OVER_GRANT, "protected offenders", "offenders in gangs", "back-offs"]
    kinds += ["offenders under a budget", "gangs scaled", Reason.REBALANCED]
    kinds += [*thrift.REASONS, "idle replacements", "idle gang members", "opportunistic starts"]
    kinds += [Reason.BURST, "grown", "shrunk", "growths refused", "resizes lost"]
    kinds += ["long work spared", "beyond the sample", "overtakes"]
    # Further histories are lived, and judged, until each has come about. Two come early, as they
    # have the rare ones: a protected offender, and a release.
    for seed in (*range(6), 14, 53, *range(6, 60)):
        if not (kinds := [kind for kind in kinds if not live(seed)[kind]]):
            break
    assert kinds == []
