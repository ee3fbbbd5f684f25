"""The backstop under a real kubelet, with every component and real PIDs on a simulated card."""

import json
from pathlib import Path

import httpx

from gpuslice.domain import names
from gpuslice.domain.quantity import GI
from gpuslice.sim.cluster import free_port
from tests.evictions.scene import recorded
from tests.stack import Stack, limits
from tests.support.cluster import PODS
from tests.support.kubelet import NodeSetup, container, pod
from tests.support.wait import eventually


def test_a_pod_in_its_neighbours_memory_goes_and_the_neighbour_runs_on(
    start_node, tmp_path: Path
) -> None:
    kubelet, conditions, port = start_node(NodeSetup()), tmp_path / "conditions.json", free_port()

    def use(**gi_by_pod: int) -> None:
        processes = [{"pid": pids[it], "memoryBytes": n * GI} for it, n in gi_by_pod.items()]
        cards = [{"minor": 0, "processes": processes}]
        conditions.write_text(json.dumps({"version": 1, "cards": cards}))

    def counted(port: int, name: str) -> bool:
        text = httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False).text
        return f"\ngpuslice_{name}_total 1.0\n" in text

    use()
    with Stack(kubelet.plane, tmp_path) as stack:
        stack.start("reconciler")
        # Only the pace differs from the defaults.
        kubelet.start_agent(
            *("--simulate=t4:1", f"--simulate-conditions={conditions}"),
            *("--meter-seconds=0.2", "--grace-seconds=1", f"--listen=127.0.0.1:{port}"),
        )
        stack.start_webhook()
        stack.start_scheduling()
        eventually(lambda: stack.node(kubelet.name)["status"]["allocatable"][names.GPU] == "100")
        for name, percent in (("greedy", 30), ("calm", 50)):
            stack.admin.create(PODS, pod(name, container("main", limits(gpu=percent))))
        eventually(
            lambda: [it["status"]["phase"] for it in stack.admin.list(PODS)] == ["Running"] * 2, 60
        )
        pids = {name: kubelet.pid(name) for name in ("greedy", "calm")}

        # Of the card's 15Gi, 3Gi is nobody's.
        use(greedy=7, calm=1)
        eventually(lambda: stack.events("GpuMemoryOverGrant"))
        assert "deletionTimestamp" not in stack.pod("greedy")["metadata"]

        use(greedy=13, calm=1)
        (message,) = eventually(lambda: stack.events("GpuEvicted"), 30)
        assert "that pod default/calm was granted (it used at least 13Gi of gpu-0" in message
        eventually(
            lambda: [it["metadata"]["name"] for it in stack.admin.list(PODS)] == ["calm"], 60
        )
        assert recorded(stack.admin) == ["greedy"]
        assert (stack.pod("calm")["status"]["phase"], kubelet.pid("calm")) == (
            "Running",
            pids["calm"],
        )
        eventually(lambda: counted(port, "agent_evictions"))
        assert counted(stack.extender_port, "extender_over_grant_pods")
