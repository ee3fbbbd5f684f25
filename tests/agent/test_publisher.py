"""The Device that the agent keeps on a real API server."""

import asyncio
import re
from pathlib import Path
from typing import Any

import httpx
import pynvml
from msgspec.structs import replace

from gpuslice.domain import names
from gpuslice.domain.quantity import GI
from gpuslice.kube.devices import differs_only_in_use
from gpuslice.kube.objects import Metadata
from gpuslice.runtime.address import Address
from gpuslice.sim.cluster import Admin, ControlPlane, free_port
from gpuslice_nodeagent.settings.agent import AgentSettings
from gpuslice_nodeagent.settings.health import HealthPolicy
from tests.agent.harness import running_agent
from tests.agent.standin import StandIn
from tests.support.cluster import DEVICES, NODES
from tests.support.wait import eventually_async

DEVICE = f"{DEVICES}/node"
SIMULATED = AgentSettings(node_name="node", simulate="t4:2", scan_seconds=0.05)
REAL = AgentSettings(node_name="node", scan_seconds=0.05, health=HealthPolicy(quiet_seconds=0))


def add_node(admin: Admin) -> str:
    return admin.create(NODES, {"metadata": {"name": "node"}})["metadata"]["uid"]


def cards(admin: Admin) -> list[dict[str, Any]]:
    return admin.get(DEVICE)["spec"]["devices"]


def device_writes(admin: Admin) -> int:
    """Counted by the API server, so a write that changes nothing counts too."""
    line = r'^apiserver_request_total\{.*resource="devices".*verb="(?:POST|PUT|PATCH)".*\} (\d+)$'
    return sum(map(int, re.findall(line, admin.get("/metrics")["message"], re.MULTILINE)))


async def test_the_device_is_owned_by_its_node_even_a_recreated_one(
    control_plane: ControlPlane,
) -> None:
    admin = control_plane.admin

    def owner() -> dict[str, Any]:
        return admin.get(DEVICE)["metadata"]["ownerReferences"][0]

    async with running_agent(control_plane, SIMULATED):
        first = add_node(admin)
        assert (await eventually_async(owner))["uid"] == first
        assert [card["resources"][names.GPU_MEMORY] for card in cards(admin)] == ["15Gi"] * 2
        admin.delete(f"{NODES}/node")
        second = add_node(admin)
        await eventually_async(lambda: owner()["uid"] == second)


async def test_it_writes_once_for_each_change_and_never_otherwise(
    control_plane: ControlPlane, nvml: StandIn
) -> None:
    admin = control_plane.admin
    add_node(admin)
    nvml.add("GPU-0", "Tesla T4", 0, 1, 15 * GI)
    nvml.add("GPU-1", "NVIDIA GB10", 1, 2, total=0)
    before = device_writes(admin)
    async with running_agent(control_plane, REAL):
        await eventually_async(lambda: cards(admin))
        nvml.fail("*", pynvml.NVML_ERROR_GPU_IS_LOST, index=0)
        await eventually_async(lambda: [card["health"] for card in cards(admin)] == [False, True])
        assert "GPU is lost" in cards(admin)[0]["conditions"][0]["message"]
        nvml.heal()
        await eventually_async(lambda: cards(admin)[0]["health"])
        # Past a second, so that the date on a card's condition would differ.
        await asyncio.sleep(1.1)
    async with running_agent(control_plane, REAL):
        await asyncio.sleep(0.7)
    assert device_writes(admin) - before == 3


def test_only_a_new_record_of_use_spares_the_agent_a_look_at_its_device() -> None:
    old = Metadata(resource_version="1", annotations={names.MEASURED_USE: "a"})
    new = Metadata(resource_version="2", annotations={names.MEASURED_USE: "b"})
    assert differs_only_in_use(old, new)
    assert not differs_only_in_use(old, old)
    assert not differs_only_in_use(old, replace(new, generation=2))
    assert not differs_only_in_use(old, replace(new, labels={"edited": "too"}))


async def test_a_unified_memory_part_is_sliced_by_its_configured_size(
    control_plane: ControlPlane,
) -> None:
    add_node(admin := control_plane.admin)
    settings = AgentSettings(node_name="node", simulate="gb10:1,t4:1", unified_memory_bytes=96 * GI)
    async with running_agent(control_plane, settings):
        published = await eventually_async(lambda: cards(admin))
    assert [card["resources"][names.GPU_MEMORY] for card in published] == ["96Gi", "15Gi"]
    assert "conditions" not in published[0]


async def test_an_edited_or_deleted_device_is_repaired(control_plane: ControlPlane) -> None:
    admin = control_plane.admin
    add_node(admin)
    async with running_agent(control_plane, SIMULATED):
        published = await eventually_async(lambda: cards(admin))
        admin.patch(DEVICE, {"metadata": {"labels": {"team": "a"}}, "spec": {"devices": []}})
        await eventually_async(lambda: cards(admin) == published)
        assert admin.get(DEVICE)["metadata"]["labels"]["team"] == "a"
        admin.delete(DEVICE)
        await eventually_async(lambda: cards(admin) == published)


async def test_new_cards_replace_the_old_and_their_label(control_plane: ControlPlane) -> None:
    admin = control_plane.admin
    add_node(admin)
    async with running_agent(control_plane, SIMULATED):
        old = {card["id"] for card in await eventually_async(lambda: cards(admin))}
        assert admin.get(DEVICE)["metadata"]["labels"][names.MODEL_LABEL] == "Tesla-T4"
    async with running_agent(control_plane, AgentSettings(node_name="node", simulate="a30:1,l4:1")):
        await eventually_async(lambda: old.isdisjoint(card["id"] for card in cards(admin)))
    assert names.MODEL_LABEL not in admin.get(DEVICE)["metadata"]["labels"]


async def test_it_is_unready_beside_another_publisher_and_ready_without_a_kubelet(
    control_plane: ControlPlane, socket_dir: Path
) -> None:
    admin, address = control_plane.admin, Address("127.0.0.1", free_port())
    add_node(admin)
    theirs = admin.create(
        DEVICES,
        {
            "apiVersion": "scheduling.koordinator.sh/v1alpha1",
            "kind": "Device",
            "metadata": {"name": "node"},
            "spec": {"devices": [{"type": "gpu", "id": "GPU-theirs", "minor": 0, "health": True}]},
        },
    )

    def readiness() -> int:
        return httpx.get(f"http://{address}/readyz", trust_env=False).status_code

    settings = AgentSettings(
        node_name="node", simulate="t4:1", kubelet_dir=socket_dir / "absent", listen=address
    )
    async with running_agent(control_plane, settings):
        await asyncio.sleep(1)
        assert await asyncio.to_thread(readiness) == 503
        assert admin.get(DEVICE) == theirs
        admin.delete(DEVICE)
        await eventually_async(lambda: readiness() == 200)
    assert not (socket_dir / "absent").exists()
