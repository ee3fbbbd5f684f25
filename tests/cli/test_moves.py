"""Moves and reservations under the real kube-scheduler and the real controllers."""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest

from gpuslice.domain import names
from tests.stack import allocated, limits, pod_manifest
from tests.support.cluster import NAMESPACES, PODS
from tests.support.wait import eventually

REPLICA_SETS = "/apis/apps/v1/namespaces/default/replicasets"
JOBS = "/apis/batch/v1/namespaces/default/jobs"
BUDGETS = "/apis/policy/v1/namespaces/default/poddisruptionbudgets"
MOVABLE = {names.MOVABLE: "true"}
# The nodes have no kubelet, which the node controller soon notices.
TOLERANT = {
    "tolerations": [
        {"key": f"node.kubernetes.io/{key}", "operator": "Exists"}
        for key in ("not-ready", "unreachable")
    ]
}


@pytest.fixture
def control_plane(plane_with_controllers):
    return plane_with_controllers


@pytest.fixture
def pool(cluster):
    """Four nodes of eight cards, on which a terminating pod ends at once."""
    for node in "abcd":
        labels = {"kubernetes.io/hostname": node}
        cluster.add_gpu_node(node, *[80] * 8, totals=limits(gpu=800), labels=labels)
    ended = Event()

    def reap():
        while not ended.wait(0.3):
            cluster.reap()

    with ThreadPoolExecutor(1) as thread:
        reaping = thread.submit(reap)
        yield cluster
        ended.set()
        reaping.result()


def template(name, labels=None, spec=None, gpu=100):
    pod = pod_manifest(
        name,
        gpu=gpu,
        labels={"app": name} | (labels or {}),
        annotations={names.NODE_POLICY: "spread"},
        spec=TOLERANT | (spec or {}),
    )
    del pod["metadata"]["name"]
    return {"metadata": pod["metadata"], "spec": pod["spec"]}


def scatter(pool, name="small", replicas=4, **details):
    selector = {"matchLabels": {"app": name}}
    spec = {"replicas": replicas, "selector": selector, "template": template(name, **details)}
    pool.admin.create(REPLICA_SETS, {"metadata": {"name": name}, "spec": spec})
    eventually(lambda: pool.running()[name] == replicas, 30)


def pods_of(pool, app):
    pods = pool.admin.list(f"{PODS}?labelSelector=app={app}")
    return [it for it in pods if "deletionTimestamp" not in it["metadata"]]


def nodes_of(pool, app):
    return Counter(pod["spec"].get("nodeName") for pod in pods_of(pool, app))


def reservation(pod):
    conditions = pod["status"].get("conditions", ())
    return next(
        (json.loads(it["message"]) for it in conditions if it["type"] == names.RESERVED), None
    )


def test_a_blocked_pod_runs_after_one_move_and_the_moved_pod_runs_again(pool):
    pool.start_scheduling("--move-after=2")
    scatter(pool)
    assert nodes_of(pool, "small") == dict.fromkeys("abcd", 1)
    pool.admin.patch(f"{NAMESPACES}/default", {"metadata": {"labels": MOVABLE}})
    pool.submit("big", gpu=800, spec=TOLERANT)
    node = pool.bound("big", 40)["spec"]["nodeName"]
    eventually(lambda: pool.running() == {"small": 4, "big": 1}, 30)
    left = [it["metadata"]["annotations"].get(names.MOVED_FROM) for it in pods_of(pool, "small")]
    assert Counter(left) == {None: 3, node: 1}
    assert len(eventually(lambda: pool.events("Moved"))) == 1
    assert eventually(lambda: pool.events("MakingRoom")) == ["moving 1 pod(s) to other cards"]


def test_without_consent_it_runs_once_its_reserved_node_drains_even_after_a_restart(pool, gpuslice):
    extender = pool.start_scheduling("--move-after=1", "--reserve-after=2")
    scatter(pool)
    pool.submit("big", gpu=800, spec=TOLERANT)
    node = eventually(lambda: reservation(pool.pod("big")), 30)["node"]
    (blocker,) = (it for it in pods_of(pool, "small") if it["spec"]["nodeName"] == node)
    blocker = blocker["metadata"]["name"]
    assert f"Reserved node {node} for default/big, once 1 pod there" in gpuslice("status").said
    assert (
        f"Reserved for it, and left to drain: node {node}. It waits for default/{blocker} to end."
    ) in gpuslice("explain", "big").said

    extender.kill()
    pool.start_extender()
    pool.submit_all(pod_manifest(f"more-{it}", gpu=100, spec=TOLERANT) for it in range(22))
    eventually(lambda: pool.running()["more"] == 21, 40)
    (late,) = (
        it for it in pool.admin.list(PODS) if "nodeName" not in it["spec"] and not reservation(it)
    )
    said = gpuslice("explain", late["metadata"]["name"]).said
    assert f"Node {node} has room, which is reserved for the waiting pod default/big" in said
    pool.delete(blocker)
    assert pool.bound("big", 30)["spec"]["nodeName"] == node
    eventually(lambda: not reservation(pool.pod("big")))
    assert not pool.events("Moved")


def test_defrag_prints_its_plan_and_gain_and_then_carries_it_out(pool, gpuslice):
    pool.start_scheduling()
    assert "No pod may be moved" in gpuslice("defrag").said
    scatter(pool, labels=MOVABLE)
    pool.submit("big", gpu=800, spec=TOLERANT), pool.why_waiting("big")
    assert "would make room. The extender does so after" in gpuslice("explain", "big").said
    said = gpuslice("defrag").said
    assert "Gain default/big starts on a idle nodes: 1 in place of 0" in said
    assert nodes_of(pool, "small") == dict.fromkeys("abcd", 1)

    result = gpuslice("defrag", "--apply", "-ojson")
    plan = json.loads(result.out)
    assert (result.code, result.err.count(" moved\n")) == (0, 2), result.err
    eventually(lambda: pool.running() == {"small": 4, "big": 1}, 30)
    cards = {card for pod in pods_of(pool, "small") for card in allocated(pod)}
    assert len(nodes_of(pool, "small")) == 2
    assert cards > {card for move in plan["moves"] for card in move["to"]["uuids"]}


def test_drain_says_what_fits_and_empties_only_with_consent_or_force(pool, gpuslice):
    pool.start_scheduling()
    scatter(pool, labels=MOVABLE)
    result = gpuslice("drain", "a")
    assert (result.code, result.out.splitlines()[-1]) == (0, "node a is drained"), result
    assert pool.node("a")["spec"]["unschedulable"]
    eventually(lambda: pool.running()["small"] == 4 and "a" not in nodes_of(pool, "small"))

    on_b = {"nodeSelector": {"kubernetes.io/hostname": "b"}}
    scatter(pool, "pinned", 1, labels=MOVABLE, spec=on_b)
    pool.run("bare", gpu=100, spec=TOLERANT | on_b)
    job = {
        "backoffLimit": 0,
        "template": template("once", MOVABLE, on_b | {"restartPolicy": "Never"}),
    }
    pool.admin.create(JOBS, {"metadata": {"name": "once"}, "spec": job})
    eventually(lambda: pool.running()["once"])
    (card,) = allocated(pods_of(pool, "once")[0])
    assert "its Job has no retry left" in gpuslice("drain", "b", card, "--dry-run").said
    result = gpuslice("drain", "b")
    assert "default/bare: no controller would replace it" in result.said
    assert "no other card has room for it" in result.said
    assert (result.code, "nothing was changed" in result.err) == (1, True)
    assert "unschedulable" not in pool.node("b")["spec"]

    assert gpuslice("drain", "b", "--force").code == 0
    eventually(lambda: pool.running() == {"small": 4} and set(nodes_of(pool, "small")) == {*"cd"})


def test_drain_waits_for_a_disruption_budget_and_takes_its_request_back(pool, gpuslice):
    pool.start_scheduling()
    scatter(pool, labels=MOVABLE)
    ready = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
    for pod in pods_of(pool, "small"):
        pool.admin.patch(f"{PODS}/{pod['metadata']['name']}/status", {"status": ready})
    spec = {"minAvailable": 4, "selector": {"matchLabels": {"app": "small"}}}
    pool.admin.create(BUDGETS, {"metadata": {"name": "all"}, "spec": spec})
    result = gpuslice("drain", "a", "--timeout=4")
    assert "is still there: disruption budget default/all does not let" in result.said
    assert (result.code, nodes_of(pool, "small")["a"]) == (1, 1)
    assert not any(names.MOVE_TO in it["metadata"]["annotations"] for it in pods_of(pool, "small"))
    for line in ("drain absent", "drain a 9"):
        assert gpuslice(*line.split()).code == 1
