"""The device plugin against a real API server, with a kubelet that the test scripts."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import pynvml
import pytest
from grpc.aio import AioRpcError
from prometheus_client import REGISTRY

from gpuslice.domain import names
from gpuslice.domain.allocation import encode_allocation
from gpuslice.domain.quantity import GI, MI
from gpuslice.sim.cluster import ControlPlane
from gpuslice_nodeagent.handover.frameworks import fractions
from gpuslice_nodeagent.hardware.simulated import SimulatedBackend
from gpuslice_nodeagent.hardware.unified_memory import node_ram_bytes
from gpuslice_nodeagent.rpc import deviceplugin_pb2 as pb
from gpuslice_nodeagent.settings.agent import AgentSettings
from gpuslice_nodeagent.settings.isolation import Overcommit
from tests.agent.harness import ScriptedKubelet, running_agent
from tests.agent.standin import StandIn
from tests.support.cluster import PODS
from tests.support.grants import allocation_on, bind, slice_limits
from tests.support.kubelet import container, pod

CARDS = [gpu.uuid for gpu in SimulatedBackend("node", "t4:2").scan().gpus]


class Node:
    def __init__(self, plane: ControlPlane, directory: Path) -> None:
        self.plane, self.admin = plane, plane.admin
        self.kubelet = ScriptedKubelet(directory)
        self.settings = AgentSettings(
            node_name="node", kubelet_dir=directory, simulate="t4:2", identify_seconds=1.5
        )
        self.agent = AsyncExitStack()

    async def restart_agent(self, **changes: Any) -> None:
        await self.kubelet.drop_plugin()
        await self.agent.aclose()
        if "simulate" in changes:
            # Another machine, which does not miss the earlier one's cards.
            changes["state_dir"] = self.kubelet.paths.root / "other"
        self.kubelet.device_lists = asyncio.Queue()
        settings = replace(self.settings, **changes)
        await self.agent.enter_async_context(running_agent(self.plane, settings))
        async with asyncio.timeout(10):
            self.registration = await self.kubelet.registrations.get()
        self.devices = await self.next_devices()

    async def next_devices(self) -> dict[str, str]:
        async with asyncio.timeout(10):
            return await self.kubelet.device_lists.get()

    def place(self, name: str, mebibytes: int, card: str = CARDS[0]) -> dict[str, Any]:
        stored = self.admin.create(PODS, pod(name, container("main", slice_limits(mebibytes))))
        bind(self.admin, stored, "node", [card])
        return stored

    async def preferred(self) -> list[str]:
        ask = {"available_deviceIDs": list(self.devices), "allocation_size": 1}
        request = pb.PreferredAllocationRequest(container_requests=[ask])
        reply = await self.kubelet.call("GetPreferredAllocation", request)
        return list(reply.container_responses[0].deviceIDs)

    def rewrite(self, stored: dict[str, Any], card: str) -> None:
        record = {names.ALLOCATION: encode_allocation(allocation_on(stored, "node", [card]))}
        path = f"{PODS}/{stored['metadata']['name']}"
        self.admin.patch(path, {"metadata": {"annotations": record}})


@pytest.fixture
async def node(control_plane: ControlPlane, socket_dir: Path) -> AsyncIterator[Node]:
    node = Node(control_plane, socket_dir)
    await node.kubelet.start()
    async with node.agent:
        await node.restart_agent()
        yield node
        await node.kubelet.stop()


def environment(mebibytes: int, card: str = CARDS[0], total: int = 15 * GI) -> dict[str, str]:
    return {
        names.VISIBLE_DEVICES_ENV: card,
        names.MEMORY_BYTES_ENV: str(mebibytes * MI),
        names.CORE_PERCENT_ENV: "10",
        **fractions([(mebibytes * MI, total)]),
    }


async def test_it_registers_and_offers_100_slots_a_card(node: Node) -> None:
    request = node.registration
    options = await node.kubelet.call("GetDevicePluginOptions", pb.Empty())
    assert (request.version, request.resource_name) == ("v1beta1", names.GPU_SHARED)
    assert options == request.options
    assert options.pre_start_required and options.get_preferred_allocation_available
    assert node.devices == {f"{card}::{n}": "Healthy" for card in CARDS for n in range(100)}


async def test_the_largest_node_fits_in_one_message(node: Node) -> None:
    await node.restart_agent(simulate="h200:64")
    assert len(node.devices) == 6400


async def test_it_registers_again_when_the_kubelet_drops_it(node: Node) -> None:
    await node.kubelet.drop_plugin()
    assert await node.next_devices() == node.devices


async def test_a_lost_card_turns_its_slots_unhealthy(node: Node, nvml: StandIn) -> None:
    for index in range(2):
        nvml.add(f"GPU-{index}", "Tesla T4", index, index + 1, 15 * GI)
    await node.restart_agent(simulate=None, scan_seconds=0.05)

    nvml.fail("*", pynvml.NVML_ERROR_GPU_IS_LOST, index=1)

    health = {(slot[:5], state) for slot, state in (await node.next_devices()).items()}
    assert health == {("GPU-0", "Healthy"), ("GPU-1", "Unhealthy")}
    served = await node.kubelet.allocate(node.place("a", 100, "GPU-0"), "main", "x")
    assert served == environment(100, "GPU-0")
    with pytest.raises(AioRpcError, match="GPU-1 is out of service"):
        await node.kubelet.allocate(node.place("b", 100, "GPU-1"), "main", "y")


async def test_pods_admitted_out_of_order_get_their_own(node: Node) -> None:
    first, second = node.place("a", 1000), node.place("b", 3000, CARDS[1])
    assert await node.kubelet.allocate(second, "main", "x") == environment(3000, CARDS[1])
    await node.restart_agent()
    node.kubelet.rate_limited_calls = 2
    assert await node.kubelet.allocate(first, "main", "y") == environment(1000)
    await node.kubelet.pre_start("x")
    await node.kubelet.pre_start("y")


async def test_a_preference_names_the_granted_card_and_never_fails(node: Node) -> None:
    assert await node.preferred() == []
    node.kubelet.begin(node.place("a", 100, CARDS[1]))
    assert await node.preferred() == [f"{CARDS[1]}::0"]


async def test_the_search_for_a_preference_serves_the_next_allocate_alone(node: Node) -> None:
    first, second = node.place("a", 100), node.place("b", 200)
    node.kubelet.begin(first)
    ids = await node.preferred()

    node.kubelet.rate_limited_calls = 1
    assert await node.kubelet.allocate(first, "main", *ids) == environment(100)
    assert node.kubelet.rate_limited_calls == 1
    assert await node.kubelet.allocate(second, "main", *ids) == environment(200)


@pytest.mark.parametrize("asks_again", [False, True])
async def test_a_preference_for_an_abandoned_pod_serves_no_other(
    node: Node, asks_again: bool
) -> None:
    abandoned, following = node.place("a", 100), node.place("b", 200)
    node.kubelet.begin(abandoned)
    await node.preferred()
    node.kubelet.active.clear()

    node.kubelet.begin(following)
    ids = await node.preferred() if asks_again else ["other"]
    assert await node.kubelet.allocate(following, "main", *ids) == environment(200)


async def test_it_refuses_rather_than_guess(node: Node) -> None:
    refusals = REGISTRY.get_sample_value("gpuslice_agent_refusals_total")
    node.kubelet.begin(node.place("a", 100))
    with pytest.raises(AioRpcError, match=r"will not guess.*default/a, default/b"):
        await node.kubelet.allocate(node.place("b", 200), "main", "x")
    assert REGISTRY.get_sample_value("gpuslice_agent_refusals_total") == refusals + 1


async def test_it_waits_for_a_stray_pod_to_be_seen_starting(node: Node) -> None:
    node.kubelet.begin(node.place("stray", 100))
    call = asyncio.create_task(node.kubelet.allocate(node.place("b", 200), "main", "x"))
    await asyncio.sleep(0.3)
    node.admin.patch(f"{PODS}/stray/status", {"status": {"startTime": "2026-01-01T00:00:00Z"}})
    assert await call == environment(200)


async def test_a_force_deleted_pod_never_starts_on_its_successors_slice(node: Node) -> None:
    old = node.place("a", 100)
    node.admin.delete(f"{PODS}/a")
    new = node.place("a", 9000, CARDS[1])

    await node.kubelet.allocate(old, "main", "x")
    await node.restart_agent()

    with pytest.raises(AioRpcError, match="not granted to it"):
        await node.kubelet.pre_start("x")
    del node.kubelet.active[old["metadata"]["uid"]]
    assert await node.kubelet.allocate(new, "main", "y") == environment(9000, CARDS[1])
    await node.kubelet.pre_start("y")


async def test_a_pod_deleted_during_admission_is_refused_by_name(node: Node) -> None:
    doomed = node.place("a", 100)
    await node.kubelet.allocate(node.place("b", 100), "main", "x")
    node.admin.delete(f"{PODS}/a")
    with pytest.raises(AioRpcError, match="pod default/a has been deleted"):
        await node.kubelet.allocate(doomed, "main", "y")


async def test_a_pod_with_no_allocation_or_a_copied_one_is_refused(node: Node) -> None:
    node.place("original", 100)
    copied = node.admin.get(f"{PODS}/original")["metadata"]["annotations"]
    for name, annotations, reason in (("bare", {}, "is missing"), ("copy", copied, "another pod")):
        manifest = pod(name, container("main", slice_limits(100)), nodeName="node")
        manifest["metadata"]["annotations"] = annotations
        with pytest.raises(AioRpcError, match=reason):
            await node.kubelet.allocate(node.admin.create(PODS, manifest), "main", "x")
        node.kubelet.active.clear()


async def test_an_edited_annotation_changes_nothing(node: Node) -> None:
    edited = node.place("edited", 10000)
    await node.kubelet.allocate(node.place("other", 100, CARDS[1]), "main", "x")
    node.rewrite(edited, CARDS[1])
    assert await node.kubelet.allocate(edited, "main", "y") == environment(10000)

    await node.restart_agent()

    with pytest.raises(AioRpcError, match=r"would be oversold: 5\.8Gi.* wanted, 5\.2Gi"):
        await node.kubelet.allocate(node.place("late", 6000), "main", "z")


async def test_a_slice_is_held_while_terminating_and_free_once_finished(node: Node) -> None:
    await node.kubelet.allocate(node.place("a", 10000), "main", "x")
    node.admin.delete(f"{PODS}/a", grace_seconds=60)
    waiting = node.place("b", 10000)
    with pytest.raises(AioRpcError, match="oversold"):
        await node.kubelet.allocate(waiting, "main", "y")

    node.admin.patch(f"{PODS}/a/status", {"status": {"phase": "Succeeded"}})

    assert await node.kubelet.allocate(waiting, "main", "y") == environment(10000)


async def test_an_unknown_or_unreadable_owner_does_not_start(node: Node) -> None:
    with pytest.raises(AioRpcError, match="names no owner"):
        await node.kubelet.pre_start("x")
    node.kubelet.paths.checkpoint.write_text("{")
    with pytest.raises(AioRpcError, match="checkpoint is malformed"):
        await node.kubelet.pre_start("x")


async def test_a_fraction_is_of_the_real_card_however_much_of_it_is_sold(node: Node) -> None:
    await node.restart_agent(
        simulate="t4:1,gb10:1", unified_memory_bytes=GI, overcommit=Overcommit(memory=2)
    )
    t4, gb10 = (gpu.uuid for gpu in SimulatedBackend("node", "t4:1,gb10:1").scan().gpus)
    for slot, card, total in (("x", t4, 15 * GI), ("y", gb10, node_ram_bytes())):
        stored = node.place(slot, 768, card)
        assert await node.kubelet.allocate(stored, "main", slot) == environment(768, card, total)
