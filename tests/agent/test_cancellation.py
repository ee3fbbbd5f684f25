"""A cancellation ends the agent's work, whichever step of a gRPC call it meets."""

import asyncio
import time
from contextlib import suppress
from types import SimpleNamespace

import grpc
import pytest

from gpuslice.domain.names import GPU_SHARED
from gpuslice_nodeagent.kubelet.paths import KubeletPaths
from gpuslice_nodeagent.kubelet.pod_resources import PodResourcesError, list_pods
from gpuslice_nodeagent.kubelet.registration import Registration

TURNS = 40


@pytest.fixture
async def paths(socket_dir):
    """A kubelet that refuses every call, which sends a caller down all of its error path."""
    paths, server = KubeletPaths(socket_dir), grpc.aio.server()
    for socket in (paths.registration, paths.pod_resources):
        socket.parent.mkdir()
        server.add_insecure_port(f"unix:{socket}")
    await server.start()
    yield paths
    await server.stop(None)


async def turns_survived(job):
    """Cancels `job` at each turn of the event loop. Returns those at which it went on."""
    survived = []
    for turn in range(TURNS):
        task = asyncio.create_task(job())
        for _ in range(turn):
            await asyncio.sleep(0)
            # gRPC's threads finish their part meanwhile, so each try takes the same steps.
            time.sleep(0.002)  # noqa: ASYNC251
        task.cancel()
        await asyncio.wait([task], timeout=5)
        if not (task.done() and task.cancelled()):
            survived.append(turn)
            task.cancel()
            await asyncio.wait([task])
    return survived


async def test_a_plugin_stops_while_it_registers_or_its_server_drains(paths):
    registration = Registration(SimpleNamespace(resource=GPU_SHARED), paths, "test.sock", set)
    assert await turns_survived(registration.run) == []


async def test_a_loop_stops_while_a_call_is_answered(paths):
    async def poll():
        while True:
            with suppress(PodResourcesError):
                await list_pods(paths.pod_resources, GPU_SHARED)

    assert await turns_survived(poll) == []
