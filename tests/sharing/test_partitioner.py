"""The reconciler's planner on a real API server, with the agents' part played by the test."""

import asyncio
from collections import Counter

from gpuslice.domain.card_models import MODELS
from gpuslice.domain.sharing import annotations as nos
from gpuslice.domain.sharing.geometry import Shape
from gpuslice.kube.api import connect
from gpuslice_reconciler.partitioning.controller import PartitionTimes
from gpuslice_reconciler.service import ReconcilerSettings, run_reconciler
from tests.stack import Stack
from tests.support.cluster import NODES, PODS
from tests.support.wait import eventually

SETTINGS = ReconcilerSettings(
    config_map=("default", "none"),
    lease=("default", "reconciler"),
    partitioning=PartitionTimes(batch_seconds=0.1, stuck_seconds=1.5),
)
WHOLE = {0: Counter(["7g.80gb"])}


def scenario(stack: Stack) -> None:
    def annotations(node):
        return stack.node(node)["metadata"].get("annotations", {})

    def spec(node):
        return nos.read_spec(annotations(node))

    def report(node, **card):
        shapes = (Shape(80, MODELS["a100-80gb"].mig),)
        found = nos.PartitionReport(
            shapes=shapes, cards=(nos.CardReport(uuid=node, shape=0, **card),)
        )
        now = annotations(node)
        patch = nos.status_patch(now, found, now.get(nos.SPEC_PLAN, ""))
        stack.admin.patch(f"{NODES}/{node}", {"metadata": {"annotations": patch}})

    def wait_for(name, limits):
        stack.submit(name, **limits)
        condition = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
        stack.admin.patch(f"{PODS}/{name}/status", {"status": {"conditions": [condition]}})

    for node in ("a-tainted", "b-small", "c-stuck", "d-failing", "e-good"):
        stack.add_node(
            node, {"cpu": "1" if node == "b-small" else "8"}, {nos.PARTITIONING_LABEL: "mig"}
        )
        report(node)
    taints = [{"key": "reserved", "effect": "NoSchedule"}]
    stack.admin.patch(f"{NODES}/a-tainted", {"spec": {"taints": taints}})
    wait_for("pod", {"nvidia.com/mig-7g.80gb": 1, "cpu": 2})
    wait_for("greedy", {"nvidia.com/gpu-10gb": 2})

    eventually(lambda: spec("c-stuck") == WHOLE)
    assert not spec("d-failing")
    eventually(lambda: spec("d-failing") == WHOLE and stack.events("PartitioningStuck"))
    report("d-failing", locked="failed lately", error="the driver refused")
    eventually(lambda: spec("e-good") == WHOLE and not spec("d-failing"))

    assert not spec("a-tainted") and not spec("b-small")
    assert "only one MPS share" in stack.events("NotPartitioned")[0]


async def test_a_plan_skips_unsuitable_nodes_and_moves_on_from_stuck_and_failing_ones(stack):
    async with connect(stack.plane.kubeconfig) as api:
        reconciler = asyncio.create_task(run_reconciler(api, SETTINGS))
        try:
            await asyncio.to_thread(scenario, stack)
        finally:
            reconciler.cancel()
            await asyncio.wait([reconciler])
