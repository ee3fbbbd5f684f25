"""What release 0.1.0 left on a node opens whole. Only the samples' boot ID has been edited."""

import asyncio
import json
import shutil
from pathlib import Path

import msgspec

from gpuslice.domain.allocation import Slice
from gpuslice.domain.inventory import Control, Enforcement, Mode
from gpuslice.kube.devices import inventory_of
from gpuslice.kube.objects import Device
from gpuslice_nodeagent.isolation.enforcement import outdated_annotations
from gpuslice_nodeagent.kubelet.checkpoint import CheckpointEntry
from gpuslice_nodeagent.metering.reading import MeteredContainer
from gpuslice_nodeagent.settings.agent import AgentSettings
from tests.agent.harness import running_agent
from tests.agent.test_isolation import stored
from tests.support.cluster import DEVICES, NODES
from tests.support.wait import eventually_async

SAMPLES = Path(__file__).with_name("written_by_0.1.0")
BOOT_ID = Path("/proc/sys/kernel/random/boot_id").read_text().strip()


async def test_the_agent_takes_up_its_predecessors_cards_as_they_were(control_plane, socket_dir):
    admin, state = control_plane.admin, shutil.copytree(SAMPLES / "state", socket_dir / "gpuslice")
    health = state / "health.json"
    health.write_text(health.read_text().replace("BOOT", BOOT_ID))
    before = {path: json.loads(path.read_text()) for path in state.iterdir()}
    admin.create(NODES, json.loads((SAMPLES / "node.json").read_text()))
    old = inventory_of(msgspec.json.decode((SAMPLES / "device.json").read_bytes(), type=Device))
    assert [(gpu.mode, gpu.note[:6]) for gpu in old.gpus] == [
        (Mode.TIME_SLICING, ""),
        (Mode.MIG, ""),
        (Mode.SLICES, "XID 79"),
        (Mode.SLICES, ""),
    ]
    # The config that it had is gone, so the last good one must serve.
    settings = AgentSettings(
        node_name="node",
        simulate="h100:4",
        kubelet_dir=socket_dir,
        config=socket_dir / "gone.yaml",
        scan_seconds=0.05,
    )

    async with running_agent(control_plane, settings):
        await eventually_async(lambda: admin.get(f"{DEVICES}/node"))
        await asyncio.sleep(0.5)
        device = msgspec.json.decode(json.dumps(admin.get(f"{DEVICES}/node")), type=Device)

    assert inventory_of(device).gpus == old.gpus
    assert set(state.iterdir()) == before.keys()
    for name in ("health.json", "config.json", "simulated-mig.json"):
        assert json.loads((state / name).read_text()) == before[state / name]


def test_a_container_that_vgpu_manager_may_not_count_is_not_shown_as_enforced():
    watching = Enforcement(memory=Control.WATCHED, compute=Control.WATCHED)
    containers = {("u1", "main"): MeteredContainer(stored(), "main", (Slice("GPU-a", 25, 1),))}

    def shown(mode):
        receipt, envs = (
            {"gpuslice.io/isolation": "vgpu-manager"},
            {"MANAGER_COMPATIBILITY_MODE": mode},
        )
        entry = CheckpointEntry("u1", "main", frozenset(), receipt, "", envs)
        ((_, text),) = outdated_annotations(containers, [entry], {("u1", "main"): True}, watching)
        return json.loads(text)["containers"]["main"]["memory"]

    assert (shown("2"), shown("102")) == ("watched", "enforced")
