"""Who gets freed room, and who is woken."""

import pytest
from msgspec.structs import replace

from gpuslice.domain import names
from gpuslice.domain.inventory import Inventory
from gpuslice.domain.node_rules import NodeTraits, Taint
from gpuslice.domain.quantity import GI
from gpuslice.scheduling.placing.waitlist import NOMINATION_SECONDS
from tests.build import scheduler_with, unbound
from tests.scheduling.calls import nominated, run, wait, woken
from tests.stack import cards, container

APART = {
    "podAntiAffinity": {
        "requiredDuringSchedulingIgnoredDuringExecution": [
            {"labelSelector": {"matchLabels": {"app": "web"}}}
        ]
    }
}


@pytest.fixture
def full():
    """One card, in four slices."""
    scheduler = scheduler_with(n=cards("n", 16))
    for number in range(4):
        run(scheduler, unbound(f"running-{number}", gpu=25), "n")
    return scheduler


def test_freed_slices_go_by_priority_and_then_by_age(full):
    polite = {"priority": 1000, "preemptionPolicy": "Never"}
    young, old = unbound("young", gpu=25), unbound("old", gpu=25, age=5)
    too_large = unbound("too-large", gpu=50, spec={"priority": 2000})
    urgent = unbound("urgent", gpu=25, spec=polite)
    wait(full, young, old, too_large, urgent)
    assert woken(full, 0) == []
    for number, pod in enumerate((urgent, old, young)):
        full.pod_gone(f"running-{number}", 1)
        # Whoever kube-scheduler happens to try first is refused.
        assert full.filter(unbound("newcomer", gpu=25, age=-1), ["n"], 1).nodes == []
        assert woken(full, 1) == [pod.uid]
        run(full, pod, "n", now=1)


def test_a_more_urgent_newcomer_takes_a_nominated_slice_and_its_nominee_stays_in_line(full):
    wait(full, unbound("ordinary", gpu=25))
    full.pod_gone("running-0", 0)
    assert woken(full, 0) == ["ordinary"]
    run(full, unbound("urgent", gpu=25, spec={"priority": 1}), "n")
    assert nominated(full) == {}
    full.pod_gone("running-1", 1)
    assert woken(full, 1) == ["ordinary"]


def test_no_more_pods_are_woken_than_the_room_takes(full):
    wait(full, *(unbound(f"p{number}", gpu=10) for number in range(50)))
    full.pod_gone("running-0", 0)
    assert woken(full, 0) == ["p0", "p1"]
    assert woken(full, 5) == []


def test_a_pod_that_kube_scheduler_has_retried_by_itself_is_not_woken(full):
    wait(full, pod := unbound("p", gpu=25))
    full.pod_gone("running-0", 0)
    run(full, pod, "n")
    assert woken(full, 0) == []


@pytest.mark.parametrize(
    "details",
    [
        {"gpu": 25, "spec": {"nodeSelector": {"name": "n"}}},
        {"gpu": 25, "annotations": {names.INCLUDE_MODELS: "A100"}},
        {"gpu": 25, "labels": {names.ISOLATION_PROVIDER: "mps"}},
        {"memory": "17Gi"},
        {"gpu": 200},
    ],
    ids=["selector", "model", "isolation", "size", "count"],
)
def test_room_that_a_pod_cannot_use_does_not_wake_it(full, details):
    other = Inventory(gpus=cards("other", 16, model="T4"), served_by_agent=False)
    wait(full, *(unbound(f"p{number}", **details) for number in range(50)))
    full.device_changed("other", other)
    full.node_changed(NodeTraits(name="other"), (64_000, 512 * GI))
    for number in range(10):
        run(full, unbound(f"elsewhere-{number}", gpu=5), "other")
        full.pod_gone(f"elsewhere-{number}", number)
        assert woken(full, number) == []


def test_cpu_and_taints_count_too_and_their_end_wakes(full):
    hungry = unbound("hungry", gpu=25)
    wait(full, replace(hungry, demand=replace(hungry.demand, cpu_millis=65_000)))
    full.pod_gone("running-0", 0)
    assert woken(full, 0) == []
    full.node_changed(
        NodeTraits(name="n", taints=(Taint(key="k", effect="NoSchedule"),)), (96_000, 0)
    )
    assert woken(full, 1) == []
    full.node_changed(NodeTraits(name="n"), (96_000, 0))
    assert woken(full, 2) == ["hungry"]


def test_a_pod_that_is_kept_away_by_something_else_holds_up_the_others_once(full):
    replicas = [unbound(f"web-{n}", gpu=25, age=9, spec={"affinity": APART}) for n in range(50)]
    wait(full, *replicas, plain := unbound("plain", gpu=25))
    full.pod_gone("running-0", 0)
    assert woken(full, 0) == ["web-0"]
    assert woken(full, NOMINATION_SECONDS) == ["plain"]
    run(full, plain, "n", now=16)
    full.pod_gone("running-1", 17)
    assert woken(full, 17) == []
    # Once kube-scheduler offers the node, it is theirs to have again.
    assert full.filter(replicas[7], ["n"], 18).nodes == ["n"]


def test_a_nomination_waits_for_a_wake_that_failed(full):
    wait(full, unbound("first", gpu=25), unbound("second", gpu=25))
    full.pod_gone("running-0", 0)
    for now in range(0, 60, 10):
        assert woken(full, now) == ["first"]
        full.wake("first", now + 10)


def test_a_standby_nominates_nothing_until_it_leads(full):
    wait(full, unbound("p", gpu=25))
    full.pod_gone("running-0", 0)
    assert (full.tick(0, leading=False), nominated(full)) == ([], {})
    assert woken(full, 100) == ["p"]


def test_a_pods_end_tries_only_the_pod_that_gets_the_room(full, monkeypatch):
    sizes = [f"{4_100 + number}Mi" for number in range(1_000)]
    wait(full, *(unbound(f"one-{size}", memory=size, age=1) for size in sizes))
    halves = [
        (container("a", memory=size), container("b", memory="1Gi")) for size in ("3500Mi",) * 50
    ]
    wait(full, *(unbound(f"two-{at}", *pair, age=1) for at, pair in enumerate(halves)))
    wait(full, unbound("fits", memory="4Gi"))
    for now in range(100):
        full.tick(now)
    tried, grant = [], full._ledger.grant
    monkeypatch.setattr(
        full._ledger, "grant", lambda uid, *a, **k: tried.append(uid) or grant(uid, *a, **k)
    )
    full.pod_gone("running-0", 100)
    assert woken(full, 100) == tried == ["fits"]


def test_every_gpu_pod_without_a_slice_counts_as_waiting(full):
    wait(full, unbound("short-of-totals", gpu=25), unbound("no-gpu", cpu=1))
    full.pod_pending(unbound("short-of-a-volume", gpu=25), False, 0)
    full.pod_pending(unbound("invalid", shared=1), False, 0)
    full.filter(unbound("does-not-exist", gpu=25), ["n"], 0)
    assert full.waiting_pods == 3
    full.pod_gone("running-0", 0)
    run(full, unbound("short-of-totals", gpu=25), "n")
    full.pod_withdrawn("invalid")
    assert full.waiting_pods == 1
    full.tick(60)
    assert "does-not-exist" not in full._pods
