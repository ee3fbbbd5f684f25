"""Every manifest in the manual, through the real API server, webhook and scheduler."""

import yaml

from tests.docs.pages import blocks
from tests.stack import allocated, pod_manifest
from tests.support import kinds
from tests.support.cluster import PODS

EXAMPLES = [each for block in blocks("yaml") for each in yaml.safe_load_all(block)]


def as_pod(name, example):
    """An excerpt is a pod's metadata or a container's resources."""
    if example.get("kind") == "Pod":
        return example
    pod = pod_manifest(name, gpu=30)
    if example.keys() == {"metadata"}:
        pod["metadata"] |= example["metadata"]
    elif example.keys() == {"resources"}:
        pod["spec"]["containers"][0] |= example
    else:
        return None
    return pod


def test_the_example_pods_get_a_slice(stack):
    stack.start_webhook()
    stack.start_scheduling()
    stack.add_gpu_node("node", 80, 80)
    tokens = {"kuscale.com/token": "1000"}
    stack.admin.patch(
        "/api/v1/nodes/node/status", {"status": {"capacity": tokens, "allocatable": tokens}}
    )
    for each in (it for it in EXAMPLES if it.get("kind") == "PriorityClass"):
        kinds.priority_class(stack.admin, each["metadata"]["name"], **each)
    pods = [pod for at, each in enumerate(EXAMPLES) if (pod := as_pod(f"excerpt-{at}", each))]
    assert len(pods) >= 4
    for pod in pods:
        stack.admin.create(PODS, pod)
        assert allocated(stack.bound(pod["metadata"]["name"]))
        stack.delete(pod["metadata"]["name"])


def test_the_other_example_objects_are_accepted(control_plane):
    others = [each for each in EXAMPLES if each.get("kind", "Pod") not in ("Pod", "PriorityClass")]
    assert others
    kinds.install(control_plane.admin, kinds.ELASTIC, "ElasticQuota")
    kinds.install(control_plane.admin, kinds.TREE, "ElasticQuota")
    kinds.install(control_plane.admin, kinds.KAI_QUEUES, "Queue")
    # Only Kueue and the operators themselves can judge their objects.
    foreign = "kueue", "jobset", "leaderworkerset", "ray", "trainer"
    for each in (it for it in others if not it["apiVersion"].startswith(foreign)):
        path = kinds.path_of(each["apiVersion"], each["kind"]).replace("/apis/v1", "/api/v1")
        stored = control_plane.admin.create(f"{path}?dryRun=All&fieldValidation=Strict", each)
        assert stored["spec"].keys() >= each["spec"].keys()
