"""Plain Jobs as gangs, under the real Job controller."""

from collections import Counter

import pytest

from gpuslice.domain import names
from tests.stack import limits, pod_manifest
from tests.support.cluster import NODES, PODS
from tests.support.wait import eventually

JOBS = "/apis/batch/v1/namespaces/default/jobs"


@pytest.fixture
def control_plane(plane_with_controllers):
    return plane_with_controllers


def job(name, completions):
    pod = pod_manifest(name, gpu=800, annotations={names.GANG_SIZE: "all"})
    # The nodes have no kubelet, which the node controller soon notices.
    spec = pod["spec"] | {"restartPolicy": "Never", "tolerations": [{"operator": "Exists"}]}
    template = {"metadata": {"annotations": pod["metadata"]["annotations"]}, "spec": spec}
    return {
        "metadata": {"name": name},
        "spec": {"parallelism": 4, "completions": completions, "template": template},
    }


def test_two_jobs_that_each_need_every_card_run_one_after_the_other(stack):
    for node in "abcd":
        stack.add_gpu_node(node, *[80] * 8, totals=limits(gpu=800))
        stack.admin.patch(f"{NODES}/{node}", {"spec": {"taints": None}})
    stack.admin.create(JOBS, job("one", 4))
    # Were the other one first, its fifth pod would wait behind this one.
    eventually(lambda: len(stack.admin.list(PODS)) == 4)
    stack.admin.create(JOBS, job("two", 5))
    eventually(lambda: len(stack.admin.list(PODS)) == 8)
    stack.start_scheduling()

    def live(name):
        pods = stack.admin.list(f"{PODS}?labelSelector=job-name={name}")
        bound = (
            it for it in pods if "nodeName" in it["spec"] and it["status"]["phase"] == "Pending"
        )
        return [pod["metadata"]["name"] for pod in bound]

    def counts():
        return +Counter({name: len(live(name)) for name in ("one", "two")})

    first, second = "one", "two"
    eventually(lambda: counts() == {first: 4}, 30)
    # A failed member's room waits for its replacement, which the controller makes after 10 s.
    stack.finish(live(first)[0], "Failed")
    eventually(lambda: counts() == {first: 3})
    eventually(lambda: counts() == {first: 4}, 40)

    def completes(name):
        """A Job's fifth pod runs on its own, as four have succeeded."""
        for pod in live(name):
            stack.finish(pod)
        return stack.admin.get(f"{JOBS}/{name}")["status"].get("completionTime")

    eventually(lambda: completes(first), 40)
    eventually(lambda: counts() == {second: 4}, 30)
    eventually(lambda: completes(second), 40)
