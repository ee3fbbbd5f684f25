"""Waiting pods, volumes and sampling, behind a real kube-scheduler."""

import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import httpx
import pytest

from gpuslice.domain import names
from tests.stack import allocated, limits, pod_manifest
from tests.support.cluster import PODS
from tests.support.kinds import gang, priority_class
from tests.support.versions import MINOR
from tests.support.wait import eventually

CLAIMS = "/api/v1/namespaces/default/persistentvolumeclaims"
VOLUMES = "/api/v1/persistentvolumes"
SELECTED_NODE = "volume.kubernetes.io/selected-node"


def prefers(node):
    term = {"key": "kubernetes.io/hostname", "operator": "In", "values": [node]}
    preferred = [{"weight": 100, "preference": {"matchExpressions": [term]}}]
    return {
        "affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferred}}
    }


def waiting_pods(stack):
    text = httpx.get(f"http://127.0.0.1:{stack.extender_port}/metrics", trust_env=False).text
    return float(text.partition("\ngpuslice_extender_waiting_pods ")[2].split()[0])


@pytest.mark.parametrize("totals", [limits(gpu=100), None], ids=["totals-short", "totals-suffice"])
def test_each_freed_slice_goes_to_the_next_in_line_and_wakes_nobody_else(stack, proxy, totals):
    polite = priority_class(stack.admin, "polite", 1001, preemptionPolicy="Never")
    stack.add_gpu_node("n", 16, totals=totals)
    stack.start_scheduling(kubeconfig=proxy.kubeconfig)
    stack.run("running", gpu=100)
    ordinary = [f"ordinary-{9 - number}" for number in range(8)]
    for name in ordinary:
        stack.submit(name, gpu=100)
    stack.submit("urgent", gpu=100, spec=polite)
    for name in (*ordinary, "urgent"):
        stack.why_waiting(name)
    eventually(lambda: waiting_pods(stack) == 9)

    line = ["running", "urgent", *ordinary[:2]]
    for leaving, following in pairwise(line):
        stack.delete(leaving)
        stack.bound(following)
    assert waiting_pods(stack) == 6
    patched = {
        request.rpartition("/")[2] for request in proxy.requests if request.startswith("PATCH")
    }
    assert patched <= set(line)


@pytest.fixture
def claim(stack):
    kind = {"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": {"name": "slow"}}
    details = {"provisioner": "example.com/slow", "volumeBindingMode": "WaitForFirstConsumer"}
    stack.admin.apply("/apis/storage.k8s.io/v1/storageclasses", kind | details)
    size = {"requests": {"storage": "1Gi"}}
    spec = {"storageClassName": "slow", "accessModes": ["ReadWriteOnce"], "resources": size}
    yield stack.admin.create(CLAIMS, {"metadata": {"name": "data"}, "spec": spec})
    for collection in (CLAIMS, VOLUMES):
        for each in stack.admin.list(collection):
            path = f"{collection}/{each['metadata']['name']}"
            stack.admin.patch(path, {"metadata": {"finalizers": None}})
            stack.admin.delete(path)


def provision(stack):
    spec = {
        "capacity": {"storage": "1Gi"},
        "accessModes": ["ReadWriteOnce"],
        "hostPath": {"path": "/none"},
    }
    stack.admin.create(VOLUMES, {"metadata": {"name": "made"}, "spec": spec})
    done = {"annotations": {"pv.kubernetes.io/bind-completed": "yes"}}
    stack.admin.patch(f"{CLAIMS}/data", {"metadata": done, "spec": {"volumeName": "made"}})


def test_a_pod_keeps_its_slice_on_the_node_where_its_volume_is_made(stack, claim):
    for name in "ab":
        stack.add_gpu_node(name, 16)
    stack.start_scheduling()
    # Packing favours a, so the hold must follow kube-scheduler's choice.
    volumes = [{"name": "v", "persistentVolumeClaim": {"claimName": "data"}}]
    stack.submit("first", gpu=100, spec={"volumes": volumes, **prefers("b")})
    eventually(lambda: stack.fits("a", gpu=100) and not stack.fits("b", gpu=1))
    time.sleep(6)
    assert stack.run("second", gpu=100, spec=prefers("b"))["spec"]["nodeName"] == "a"

    provision(stack)
    assert list(allocated(stack.bound("first"))) == ["GPU-b-0"]


def test_a_gang_waits_whole_for_one_members_volume(stack, claim):
    for name in "ab":
        stack.add_gpu_node(name, 16)
    stack.start_scheduling()
    volumes = [{"name": "v", "persistentVolumeClaim": {"claimName": "data"}}]
    stack.submit("job-0", gpu=100, annotations=gang("job", 2), spec={"volumes": volumes})
    stack.submit("job-1", gpu=100, annotations=gang("job", 2))
    node = eventually(
        lambda: stack.admin.get(f"{CLAIMS}/data")["metadata"]["annotations"][SELECTED_NODE]
    )
    if MINOR >= 35:
        assert stack.pod("job-0")["status"]["nominatedNodeName"] == node
    assert stack.running() == {}

    provision(stack)
    assert stack.bound("job-0")["spec"]["nodeName"] == node
    assert stack.bound("job-1")["spec"]["nodeName"] != node


def test_room_and_preferences_outside_kube_schedulers_sample_are_found(stack):
    """Of 300 nodes it offers 100 at a time, and six in a row would not each be lucky."""
    large = [f"n{number:03}" for number in range(7, 300, 50)]
    with ThreadPoolExecutor(4) as pool:
        nodes = (f"n{number:03}" for number in range(300))
        list(pool.map(lambda name: stack.add_gpu_node(name, 80 if name in large else 16), nodes))
    stack.start_extender()  # Not dedicated, or a self-contained pod would need no second attempt.
    stack.start_scheduler()
    on_one_card = [{names.INCLUDE_UUIDS: f"GPU-{node}-0"} for node in large]
    stack.submit_all(
        pod_manifest(f"needs-{node}", memory="40Gi", annotations=card)
        for node, card in zip(large, on_one_card, strict=True)
    )
    stack.submit_all(pod_manifest(f"likes-{node}", gpu=10, spec=prefers(node)) for node in large)
    for name in (f"{how}-{node}" for how in ("needs", "likes") for node in large):
        assert name.endswith(stack.bound(name, 30)["spec"]["nodeName"])
    pods = stack.admin.list(PODS)
    if MINOR < 35:
        assert any(pod["status"].get("nominatedNodeName") for pod in pods)
    else:  # A Binding clears that field, so only the refusals before it are left to see.
        refusals = stack.events("FailedScheduling")
        assert any("node(s)" in str(it) for it in refusals)
