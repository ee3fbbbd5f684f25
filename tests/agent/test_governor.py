"""Token limits reaching a cgroup v2 tree and vgpu-manager's file."""

import asyncio
import json
import struct
from pathlib import Path

import msgspec

from gpuslice.domain.allocation import Slice
from gpuslice.domain.inventory import Share
from gpuslice.domain.quantity import GI
from gpuslice_nodeagent.isolation import vgpu_config
from gpuslice_nodeagent.metering.reading import CardReading, MeteredContainer, Reading
from gpuslice_nodeagent.node.latest import Latest
from gpuslice_nodeagent.pods.node_pod import NodePod
from gpuslice_nodeagent.settings.tokens import TokenSettings
from gpuslice_nodeagent.tokens.governor import Governor
from tests.support.kubelet import container, pod
from tests.support.wait import eventually_async

ID = "c" * 64


async def test_a_loan_is_applied_and_is_called_in_when_the_agent_stops(tmp_path: Path) -> None:
    (group := tmp_path / "cgroup" / "kubepods" / ID).mkdir(parents=True)
    (tmp_path / "cgroup" / "cgroup.controllers").touch()
    (group / "cpu.max").write_text("max 100000")
    (group / "cpu.stat").write_text("usage_usec 0")
    manifest = pod("p", container("main", {"kuscale.com/token": 250, "cpu": "1500m"}))
    manifest["metadata"]["uid"] = "u"
    manifest["status"] = {"containerStatuses": [{"name": "main", "containerID": f"cri-o://{ID}"}]}
    metered = MeteredContainer(msgspec.convert(manifest, NodePod), "main", (Slice("A", 30, GI),))
    readings = Latest(Reading())
    governor = Governor(TokenSettings(count=250), readings, tmp_path / "pods", tmp_path / "cgroup")

    directory = governor.announce(metered)
    directory.folder("config")
    config = vgpu_config.config_path(directory.path)
    config.write_bytes(vgpu_config.encode(metered.pod.metadata, "main", metered.slices, 2))

    def in_force() -> tuple[str, int]:
        return (group / "cpu.max").read_text(), struct.unpack_from("=i", config.read_bytes(), 584)[
            0
        ]

    readings.set(
        Reading(1, {metered.key: metered}, {"A": CardReading(True, {metered.key: Share(100)})})
    )
    task = asyncio.create_task(governor.run())
    await eventually_async(lambda: in_force() == ("10000 100000", 80))
    assert json.loads(directory.limits.read_text())["tokens"]["gpuApplied"] is True

    task.cancel()
    await asyncio.wait([task])
    # The budget would allow 160%, but the container's own limit is lower.
    assert in_force() == ("150000 100000", 30)
