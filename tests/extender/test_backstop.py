"""From a Device to an eviction and its record, under the chart's own account."""

import json
from itertools import count

from msgspec.structs import replace

from gpuslice.domain import names
from gpuslice.domain.inventory import Excess, Lasting
from gpuslice.domain.quantity import GI
from tests.cli.conftest import cluster, gpuslice  # noqa: F401
from tests.evictions.scene import BUDGETS, add_job, allow, made_by, marks, recorded
from tests.stack import cards, pod_manifest
from tests.support.cluster import PODS
from tests.support.wait import eventually

SENTENCE = (
    "evicted for staying over its GPU memory grant, in memory that pod default/calm was granted "
    "(it used at least 30Gi of gpu-0 on a grant of 20Gi)"
)


def test_an_offender_goes_within_its_budget_and_its_second_replacement_waits(cluster, gpuslice):  # noqa: F811
    stack, admin, seconds = cluster, cluster.admin, count(30, 10)
    job = add_job(admin, "train")

    def worker(name):
        manifest = pod_manifest(name, memory="20Gi", labels={names.PREEMPTIBLE: "false"})
        manifest["metadata"] |= made_by(job) | {"finalizers": made_by(job)["finalizers"][1:]}
        admin.create(PODS, manifest)

    def report(node, *pods):
        over = tuple(
            Excess(
                pod_uid=stack.pod(name)["metadata"]["uid"],
                namespace="default",
                pod=name,
                container="main",
                granted_bytes=20 * GI,
                excess_bytes=10 * GI,
                lasting=Lasting(seconds=next(seconds), pod_bytes=30 * GI),
            )
            for name in pods
        )
        card = replace(*cards("n", 80), unmanaged_bytes=10 * GI * len(over), over_grant=over)
        stack.publish(node, [card], evict_over_grant=node == "rogue")

    stack.add_gpu_node("n", 80)
    stack.add_node("rogue")
    report("rogue")
    stack.start_scheduling("--min-runtime=3600")
    stack.run("calm", memory="60Gi")
    worker("first")
    stack.bound("first")
    ready = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
    admin.patch(f"{PODS}/first/status", {"status": ready})

    # Another node's agent names the neighbour, and even its card.
    report("rogue", "calm")
    allow(admin, 0)
    report("n", "first")
    assert "budget default/all" in eventually(lambda: stack.events("GpuEvictionFailed"))[0]
    assert (marks(admin, "first"), recorded(admin)) == ({"tracked"}, [])

    admin.delete(BUDGETS)
    report("rogue", "calm")
    report("n", "first")
    assert eventually(lambda: stack.events("GpuEvicted")) == [SENTENCE]
    assert (marks(admin, "first"), marks(admin, "calm")) == ({"terminating", "stamped"}, set())
    assert stack.reap() == ["first"]
    (record,) = json.loads(gpuslice("history", "default/calm", "-o", "json").out)
    assert (record["name"], record["reason"], record["node"]) == ("first", "GpuEvicted", "n")
    assert SENTENCE in gpuslice("explain", "first").said

    worker("second")
    stack.bound("second")
    report("n", "second")
    assert eventually(stack.reap) == ["second"]
    worker("third")
    assert "only after a back-off" in stack.why_waiting("third")
    assert "It waits for up to 10 minutes" in gpuslice("explain", "third").said
