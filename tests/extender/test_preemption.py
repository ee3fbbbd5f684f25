"""A real kube-scheduler preempts. With no kubelet, a victim terminates until we delete it."""

import time

import pytest

from gpuslice.domain import names
from tests.stack import allocated, limits
from tests.support.cluster import PODS
from tests.support.wait import eventually

CLASSES = "/apis/scheduling.k8s.io/v1/priorityclasses"
BUDGETS = "/apis/policy/v1/namespaces/default/poddisruptionbudgets"
PRIORITIES = {"low": 10, "middle": 20, "urgent": 1000, "polite": 1001}
# With 60% of each of two cards taken, the node's totals are short of 90% and suffice for 70%.
both_cases = pytest.mark.parametrize("percent", [90, 70], ids=["totals-short", "totals-suffice"])


@pytest.fixture
def cluster(stack):
    for name, value in PRIORITIES.items():
        policy = "Never" if name == "polite" else "PreemptLowerPriority"
        kind = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass"}
        details = {"metadata": {"name": name}, "value": value, "preemptionPolicy": policy}
        stack.admin.apply(CLASSES, kind | details)
    stack.add_gpu_node("n", 16, 16, totals=limits(gpu=200))
    stack.start_scheduling()
    return stack


def tenant(stack, name, percent, card, priority="low"):
    stack.run(
        name,
        gpu=percent,
        spec={"priorityClassName": priority},
        annotations={names.INCLUDE_UUIDS: f"GPU-n-{card}"},
        labels={"app": name},
    )


def terminating(stack):
    pods = stack.admin.list(PODS)
    return [pod["metadata"]["name"] for pod in pods if "deletionTimestamp" in pod["metadata"]]


def protect(stack, app):
    spec = {"minAvailable": 1, "selector": {"matchLabels": {"app": app}}}
    stack.admin.create(BUDGETS, {"metadata": {"name": app}, "spec": spec})
    status = {"observedGeneration": 1, "disruptionsAllowed": 0}
    stack.admin.patch(f"{BUDGETS}/{app}/status", {"status": status})


@both_cases
def test_one_victim_goes_and_its_slice_is_kept(cluster, percent):
    tenant(cluster, "cheap", 60, card=1)
    tenant(cluster, "dear", 60, card=0, priority="middle")
    cluster.submit("urgent", gpu=percent, spec={"priorityClassName": "urgent"})
    assert eventually(lambda: terminating(cluster)) == ["cheap"]

    # It would fit beside the victim, and then be in the urgent pod's way.
    cluster.submit("thief", gpu=35, annotations={names.INCLUDE_UUIDS: "GPU-n-1"})
    cluster.why_waiting("thief")
    assert terminating(cluster) == ["cheap"]
    cluster.delete("cheap")
    assert list(allocated(cluster.bound("urgent"))) == ["GPU-n-1"]
    assert terminating(cluster) == []
    assert "nodeName" not in cluster.pod("thief")["spec"]
    assert eventually(lambda: cluster.events("Preempting")) == [
        "evicting 1 pod(s) of lower priority on n"
    ]


@both_cases
def test_a_budget_steers_the_choice_even_to_more_victims(cluster, percent):
    tenant(cluster, "guarded", 60, card=0)
    tenant(cluster, "a", 35, card=1, priority="middle")
    tenant(cluster, "b", 25, card=1, priority="middle")
    protect(cluster, "guarded")
    cluster.submit("urgent", gpu=percent, spec={"priorityClassName": "urgent"})
    expected = ["a", "b"] if percent == 90 else ["a"]
    eventually(lambda: terminating(cluster) == expected)
    for name in expected:
        cluster.delete(name)
    assert list(allocated(cluster.bound("urgent"))) == ["GPU-n-1"]


def test_nobody_is_evicted_in_vain(cluster):
    for card in (0, 1):
        tenant(cluster, f"peer-{card}", 40, card, priority="urgent")
        tenant(cluster, f"low-{card}", 20, card)
    protect(cluster, "low-1")
    on_guarded_card = {names.INCLUDE_UUIDS: "GPU-n-1"}
    waiting = {
        "totals-short": ("urgent", 90, {}),
        "totals-suffice": ("urgent", 70, {}),
        "never-preempts": ("polite", 50, {}),
        "budget-forbids": ("urgent", 50, on_guarded_card),
        "not-higher": ("low", 50, {}),
    }
    for name, (priority, percent, annotations) in waiting.items():
        spec = {"priorityClassName": priority}
        cluster.submit(name, gpu=percent, spec=spec, annotations=annotations)
        cluster.why_waiting(name)
    time.sleep(2)
    assert terminating(cluster) == []


def test_two_urgent_pods_get_a_victim_each_and_a_cpu_pod_preempts_as_usual(cluster):
    for card in (0, 1):
        tenant(cluster, f"low-{card}", 60, card)
    cluster.run("hog", cpu=60, spec={"priorityClassName": "low"})
    urgent = {"priorityClassName": "urgent"}
    cluster.submit("first", gpu=70, spec=urgent)
    cluster.submit("second", gpu=70, spec=urgent)
    eventually(lambda: terminating(cluster) == ["low-0", "low-1"])
    for card in (0, 1):
        cluster.delete(f"low-{card}")
    assert allocated(cluster.bound("first")).keys() != allocated(cluster.bound("second")).keys()
    cluster.submit("cpu", cpu=60, spec=urgent)
    assert eventually(lambda: terminating(cluster)) == ["hog"]
