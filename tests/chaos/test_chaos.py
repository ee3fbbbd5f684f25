"""Churn pods, Jobs, gangs and teams through a full cluster while every part of it fails in turn.

`make chaos` runs it with 5,000 pods; CHAOS_PODS and CHAOS_SEED change that.
"""

import contextlib
import os
import random
import subprocess
import time
from collections import Counter

import pytest

from gpuslice.domain import names
from tests.chaos.audit import DO_NOT_DISRUPT, Audit, is_terminating, workload_of
from tests.chaos.cluster import CARDS, FAULTS, NODES, OWN_HOST_NAME, Cluster
from tests.chaos.users import MOVABLE, URGENT, Users
from tests.stack import allocated, pod_manifest
from tests.support import kinds
from tests.support.cluster import DEVICES, NAMESPACES
from tests.support.wait import eventually

TARGET = int(os.environ.get("CHAOS_PODS", "300"))
SEED = int(os.environ.get("CHAOS_SEED", "1"))
# At low tide there is free room in pieces, which is when pods are moved.
POPULATIONS = (60, 60, 30)
# The min and max of each, in percent of a card.
TEAMS = {"red": (400, 600), "blue": (200, 400)}


@pytest.fixture
def control_plane(plane_with_controllers):
    return plane_with_controllers


class Run:
    def __init__(self, stack, cluster, audit, rng):
        self.cluster, self.audit, self.rng = cluster, audit, rng
        self.users = Users(stack.admin, audit, rng, TEAMS)

    def until(self, check, timeout=120):
        def tended():
            self.cluster.revive()
            self.users.reap()
            return check()

        return eventually(tended, timeout, interval=0.1)

    def until_running(self, **expected):
        """How many pods of each workload."""

        def check():
            running = Counter(
                workload_of(name)
                for name, pod in dict(self.audit.pods).items()
                if "nodeName" in pod["spec"] and not is_terminating(pod)
            )
            assert {name: running[name] for name in expected} == expected
            return True

        self.until(check)

    def clear(self):
        self.until(lambda: self.users.end_all() or not self.audit.pods)

    def evict_by_every_rule(self, upset):
        """On an empty cluster, since chance alone may not bring each about in a short run."""
        users, spread = self.users, {names.NODE_POLICY: "spread", names.CARD_POLICY: "spread"}
        half = CARDS // 2
        for name, marks in (("fixed", DO_NOT_DISRUPT), ("loose", {})):
            pod = pod_manifest(name, gpu=20, labels=MOVABLE, annotations=spread | marks)
            users.add_servers("default", pod, half)
        self.until_running(fixed=half, loose=half)
        users.add_job("default", pod_manifest("wide", gpu=100), 2)
        upset()
        self.until_running(fixed=half, loose=half, wide=2)
        self.clear()

        # Each has more pods than a Job has retries.
        users.add_job("default", pod_manifest("rigid", gpu=100), half, half)
        users.add_job("default", pod_manifest("elastic", gpu=100), half, 2)
        self.until_running(rigid=half, elastic=half)
        protected = {names.PREEMPTIBLE: "false"}
        users.add_servers("red", pod_manifest("owner", gpu=100, labels=protected), 2)
        upset()
        self.until_running(rigid=half, elastic=half - 2, owner=2)
        users.add_job("default", pod_manifest("urgent", gpu=100, spec=URGENT), 12, 12)
        upset()
        self.until_running(rigid=0, owner=2, urgent=12)
        users.end(["urgent", "elastic"])
        self.until_running(rigid=half, owner=2)

    def churn_through(self, faults, target):
        start, bound = len(self.audit.ever_bound), self.audit.ever_bound
        for step, fault in enumerate([*faults, None], start=1):
            deadline = time.monotonic() + 240
            while len(bound) < start + (target - start) * step / (len(faults) + 1):
                assert time.monotonic() < deadline, f"stalled before step {step} of {faults}"
                self.cluster.revive()
                self.users.reap()
                self.users.churn(POPULATIONS[step % len(POPULATIONS)])
                time.sleep(0.05)
            if fault:
                self.cluster.inflict(fault, self.audit)
        self.cluster.proxy.watch_delay = 0

        def settled():
            assert {name: it for name, it in self.audit.gangs().items() if it.is_part_bound} == {}
            return True

        self.until(settled, 90)


def test_cards_teams_gangs_and_jobs_come_through_every_failure(stack, proxy):
    if subprocess.run([*OWN_HOST_NAME, "trial", "true"], check=False).returncode:
        assert not os.environ.get("CI"), "the chaos run must run in CI"
        pytest.skip("the chaos run needs a private UTS namespace")
    rng = random.Random(SEED)
    kinds.priority_class(stack.admin, URGENT["priorityClassName"], 100)
    kinds.install(stack.admin, kinds.ELASTIC, "ElasticQuota")
    for team, (least, most) in TEAMS.items():
        stack.add_namespace(team)
        kinds.set_quota(stack.admin, team, least, most)
        eventually(lambda team=team: stack.admin.list(f"{NAMESPACES}/{team}/serviceaccounts"), 60)
    cluster = Cluster(stack, proxy, rng)
    eventually(lambda: len(stack.admin.list(DEVICES)) == len(NODES), 60)
    rounds = max(1, TARGET // 1000)

    with contextlib.closing(Audit(stack.plane, TEAMS)) as audit:
        run = Run(stack, cluster, audit, rng)
        for index in range(rounds):
            # After the first time, something fails just as each eviction is due.
            run.evict_by_every_rule(
                lambda i=index: i and cluster.inflict(rng.choice(FAULTS), audit)
            )
            run.churn_through(rng.sample(FAULTS, len(FAULTS)), TARGET * (index + 1) / rounds)
            run.clear()

        run.users.add_servers("default", pod_manifest("whole", gpu=100), CARDS)
        run.until_running(whole=CARDS)
        whole = Counter(card for pod in list(audit.pods.values()) for card in allocated(pod))
        assert whole == dict.fromkeys(audit.sizes, 1)
        print(
            f"\n{len(audit.ever_bound)} pods, {len(audit.gangs_bound)} gangs, "
            f"{rounds} round(s) of faults, evictions {dict(audit.reasons())}"
        )
        assert audit.violations() == []
        assert audit.reasons().keys() >= {"Reclaimed", "Preempted", "Moved"}
        assert len(audit.gangs_bound) >= 3 + TARGET / 100
        cluster.revive()
