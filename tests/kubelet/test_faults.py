"""Failing cards, restarts and a conflicting plugin, through the real scheduler and kubelet."""

import asyncio
import json
from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from gpuslice.domain import names
from gpuslice.kube.devices import DETAILS_ANNOTATION
from gpuslice_nodeagent.kubelet.paths import KubeletPaths
from gpuslice_nodeagent.kubelet.registration import Registration
from tests.stack import Stack, limits
from tests.support.cluster import DEVICES, PODS
from tests.support.grants import published_uuids
from tests.support.kubelet import KubeletNode, container, pod
from tests.support.wait import eventually, eventually_async

MOUNTS = "/var/run/nvidia-container-devices"


class WholeCards:
    """Lists cards as NVIDIA's plugin does."""

    resource = names.NVIDIA_GPU

    def __init__(self, uuids: Sequence[str]) -> None:
        self._uuids = uuids

    async def devices(self) -> AsyncIterator[Mapping[str, bool]]:
        yield dict.fromkeys(self._uuids, True)
        await asyncio.Event().wait()


async def test_running_pods_outlive_every_fault(
    kubelet: KubeletNode, stack: Stack, tmp_path: Path
) -> None:
    conditions = tmp_path / "conditions.json"
    conditions.write_text('{"version": 1}')
    flags = ["--simulate=t4:3", f"--simulate-conditions={conditions}", "--scan-seconds=0.2"]
    flags += ["--device-list-strategy=volume-mounts"]
    stack.start("reconciler")
    agent = kubelet.start_agent(*flags)
    stack.start_scheduling()
    cards = published_uuids(stack.admin, kubelet.name)

    def offered(resource: str = names.GPU_SHARED) -> str:
        return stack.node(kubelet.name)["status"]["allocatable"][resource]

    def submit(name: str, card: str, percent: int, *others: dict[str, Any]) -> None:
        main = container("main", limits(shared=1, core=percent, ratio=percent), look)
        manifest = pod(name, main, *others, schedulerName=names.SCHEDULER_NAME)
        manifest["metadata"]["annotations"] = {names.INCLUDE_UUIDS: card}
        stack.admin.create(PODS, manifest)

    def sees(name: str, label: str = "main") -> str:
        return eventually(lambda: kubelet.output(name, label), timeout=60).strip()

    def running(name: str) -> bool:
        status = stack.pod(name)["status"]
        return status["phase"] == "Running" and not status["containerStatuses"][0]["restartCount"]

    # The mounts are all that the toolkit heeds, whatever the environment claims.
    look = f"ls {MOUNTS} 2>/dev/null || echo none; exec sleep 3600"
    cuda = {"env": [{"name": names.VISIBLE_DEVICES_ENV, "value": "all"}]}
    cpu, zero = container("cpu", {}, look) | cuda, container("zero", limits(shared=0), look) | cuda
    submit("doomed", cards[0], 60)
    submit("safe", cards[1], 100, cpu, zero)
    assert [sees("safe", label) for label in ("main", "cpu", "zero")] == [cards[1], "none", "none"]
    eventually(lambda: running("doomed") and running("safe"), timeout=60)

    conditions.write_text('{"version": 1, "cards": [{"minor": 0, "lost": true}]}')
    eventually(lambda: (offered(), offered(names.GPU_CORE)) == ("201", "260"))
    (event,) = eventually(lambda: stack.events("GpuUnhealthy"))
    assert event.startswith(f"GPU {cards[0]} is out of service: lost")

    assert agent.stop() == 0
    submit("patient", cards[2], 50)
    assert f"Insufficient {names.GPU_SHARED}" in stack.why_waiting("patient")
    kubelet.start_agent(*flags)
    assert sees("patient") == cards[2]
    assert offered() == "201"
    eventually(lambda: running("patient"))

    registered = kubelet.plugin_connections()
    kubelet.restart_kubelet()
    eventually(lambda: kubelet.plugin_connections() > registered, timeout=60)
    submit("late", cards[2], 50)
    assert sees("late") == cards[2]
    assert all(map(running, ("doomed", "safe", "patient")))

    stack.delete("doomed")
    eventually(lambda: (offered(), offered(names.GPU_CORE)) == ("200", "200"))

    paths = KubeletPaths(kubelet.kubelet_dir)
    other_plugin = Registration(
        WholeCards(cards[1:2]), paths, "other_plugin.sock", lambda ids: None
    )
    task = asyncio.create_task(other_plugin.run())
    try:
        await eventually_async(lambda: offered() == "101")
    finally:
        task.cancel()
        await asyncio.wait([task])
    device = stack.admin.get(f"{DEVICES}/{kubelet.name}")
    assert [card["health"] for card in device["spec"]["devices"]] == [False, False, True]
    findings = json.loads(device["metadata"]["annotations"][DETAILS_ANNOTATION])["findings"]
    assert f"another device plugin offers {cards[1]} as nvidia.com/gpu" in findings[0]
