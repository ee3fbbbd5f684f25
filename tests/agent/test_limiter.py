"""A running container's limits under each means of isolation, as bursts and resizes change them."""

import asyncio
import json
import struct
from contextlib import nullcontext
from types import SimpleNamespace

import msgspec
import pytest

from gpuslice.domain import names
from gpuslice.domain.allocation import Allocation, Grant, Slice, encode_allocation
from gpuslice.domain.demand import Role
from gpuslice.domain.inventory import Gpu, Inventory, QuotaScope, Share
from gpuslice.domain.quantity import GI
from gpuslice.domain.resize import Wish, as_bound
from gpuslice.kube.resizes import condition_of
from gpuslice_nodeagent.isolation import limiter as module
from gpuslice_nodeagent.isolation.limiter import Limiter
from gpuslice_nodeagent.kubelet.checkpoint import CheckpointEntry
from gpuslice_nodeagent.kubelet.plugin import Refused
from gpuslice_nodeagent.metering.lasting import Burst
from gpuslice_nodeagent.metering.reading import CardReading, Reading, metered_containers
from gpuslice_nodeagent.pods.node_pod import NodePod
from gpuslice_nodeagent.pods.watch import PodRecord
from gpuslice_nodeagent.settings.agent import AgentSettings
from tests.agent.test_isolation import CURRENT_VGPU, isolation
from tests.agent.test_lasting import MAIN, devices
from tests.stack import pod_manifest

CARD = Gpu(uuid="A", minor=0, memory_bytes=80 * GI)
READY = struct.pack("=3I", 19920718, 1, 2).ljust(4096, b"\0")


class Node:
    """Its own monitor, and its own driver."""

    def __init__(self, state, means):
        self.state, self.means, self.inventory = state, means, Inventory(gpus=(CARD,))
        self.changed, self.cgroups, self.pods, self.entries = {}, {}, {}, []
        library = means if means.startswith("vgpu") else "auto"
        self.isolation = isolation(
            state, library.removesuffix(" 0.4"), CURRENT_VGPU if means == "vgpu-manager" else "old"
        )
        self.restart()

    def restart(self):
        settings = AgentSettings(node_name="n", state_dir=self.state)
        self.limiter = Limiter(settings, self, self.isolation, self)

    def amend(self, source, change):
        self.inventory = change(self.inventory)

    async def held(self, containers):
        self.cgroups |= containers
        return dict.fromkeys(containers, True)

    async def add(self, name, size, limit=""):
        grant = Grant("main", Role.APP, (Slice("A", 10, size * GI),))
        allocation = Allocation(pod_uid=name, node="n", grants=(grant,))
        annotations = {names.ALLOCATION: encode_allocation(allocation), names.MEMORY_LIMIT: limit}
        manifest = pod_manifest(name, core=10, memory=f"{size}Gi", annotations=annotations)
        manifest["metadata"] |= {"uid": name, "namespace": "ns"}
        manifest["spec"]["nodeName"] = "n"
        manifest["status"] = {"containerStatuses": [{"name": "main", "containerID": name}]}
        self.pods[name] = PodRecord(None, allocation, pod := msgspec.convert(manifest, NodePod))
        edits = await self.isolation.container_edits(pod, grant, [CARD])
        if self.means in ("driver", "mps", "none"):
            edits.annotations["gpuslice.io/isolation"] = self.means
        self.entries.append(
            CheckpointEntry(name, "main", frozenset(), edits.annotations, envs=edits.envs)
        )
        if self.means == "hami-core":
            self.file(name, "scratch/gpuslice.cache").write_bytes(READY)
        return grant

    def resize(self, name, **amounts):
        resize = as_bound(self.pods[name].allocation).granting(Wish(**amounts))
        self.pods[name].stored.status.conditions = [SimpleNamespace(**condition_of(resize))]

    async def read(self, times=1, **uses):
        card = CardReading(True, {(it, "main"): Share(0, int(n * GI)) for it, n in uses.items()})
        for _ in range(times):
            now = asyncio.get_running_loop().time()
            reading = Reading(now, metered_containers(self.pods, ()), {"A": card})
            await self.limiter.follow(reading, self.entries)

    def file(self, name, path):
        return self.state / "containers" / f"{name}_main" / path

    def limit(self, name):
        """Where the means itself reads it."""
        if self.means == "driver":
            return self.cgroups[name][0].memory_bytes / GI
        path, at = ("config/vgpu.config", 568)
        if self.means == "hami-core":
            path, at = "scratch/gpuslice.cache", 1600
        return struct.unpack_from("=Q", self.file(name, path).read_bytes(), at)[0] / GI


LIVE = pytest.mark.parametrize("means", ["driver", "hami-core", "vgpu-manager"])


@LIVE
async def test_a_newcomer_starts_once_the_burst_has_left_its_memory(tmp_path, monkeypatch, means):
    monkeypatch.setattr(module, "START_SECONDS", 0)
    node = Node(tmp_path, means)
    await node.add("a", 20, "70Gi")
    await node.read()
    assert node.limit("a") == 70

    async def starts():
        try:
            await node.limiter.admit("new", grant, node.pods)
        except Refused:
            return False
        return True

    grant = await node.add("new", 40)
    assert not await starts()
    node.restart()
    # Taking the limit away must not make the burst safe.
    await node.read(a=60)
    node.pods["a"].stored.metadata.annotations[names.MEMORY_LIMIT] = ""
    await node.read(a=60)
    assert (node.limit("a"), await starts()) == (60, False)
    assert node.limiter.bursts == {(("a", "main"), "A"): Burst(20 * GI, True, lent=True)}
    node.pods["a"].stored.metadata.annotations[names.MEMORY_LIMIT] = "70Gi"
    # A library may let a context past the limit, so that much less is lent.
    limit = 40 if means == "driver" else 39
    await node.read(a=30)
    assert (node.limit("a"), await starts()) == (limit, False)
    await node.read(a=limit)
    assert (node.limit("a"), await starts()) == (limit, True)
    shown = json.loads(node.file("a", "limits/limits.json").read_text())
    assert shown["gpus"][0]["memoryBytes"] == limit * GI


@LIVE
@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("was_lent", [False, True])
async def test_the_smallest_burst_is_one_and_a_context_under_no_loan_is_not(
    tmp_path, monkeypatch, means, restarts, was_lent
):
    monkeypatch.setattr(module, "START_SECONDS", 0)
    node = Node(tmp_path, means)
    await node.add("a", 20, "70Gi")
    if was_lent:
        await node.read()
    grant = await node.add("new", 60)
    await node.read(a=20.5)
    if restarts:
        node.restart()
    await node.read(3, a=20.5)
    assert node.limit("a") == (20.5 if was_lent else 20)
    with pytest.raises(Refused) if was_lent else nullcontext():
        await node.limiter.admit("new", grant, node.pods)
    bursts = {(MAIN, "A"): node.limiter.bursts[("a", "main"), "A"]}
    (excess,) = (
        devices([20 * GI + GI // 2] * 16, limited={MAIN}, bursts=bursts)[-1].gpus[0].over_grant
    )
    assert bool(excess.lasting) == was_lent


@LIVE
async def test_a_shrink_is_confirmed_only_under_the_new_limit(tmp_path, means):
    node = Node(tmp_path, means)
    await node.add("a", 20)
    await node.read(a=15)
    node.resize("a", memory_bytes=8 * GI)
    for used, limit, applied in ((15, 15, 0), (12, 12, 0), (8, 8, 0), (8, 8, 1)):
        await node.read(a=used)
        assert (node.limit("a"), node.inventory.resizes[0].applied) == (limit, applied)
    if means == "hami-core":
        assert "_LIMIT_0=8192m\n" in node.file("a", "files/overrideEnv").read_text()


async def test_growth_waits_for_a_neighbours_burst(tmp_path):
    node = Node(tmp_path, "driver")
    await node.add("a", 20, "100%")
    await node.add("b", 20)
    await node.read()
    node.resize("b", memory_bytes=50 * GI)
    await node.read(3, a=45)
    assert (node.limit("b"), node.inventory.resizes[0].applied) == (20, 0)
    await node.read(2, a=10)
    assert (node.limit("a"), node.limit("b"), node.inventory.resizes[0].applied) == (30, 50, 1)
    node.restart()
    ((scope, grown),) = node.inventory.resized.growth
    assert (scope, grown[names.GPU_MEMORY]) == (QuotaScope("ns", best_effort=True), 30 * GI)


@pytest.mark.parametrize(
    ("means", "memory", "core"),
    [
        ("driver", "", ""),
        ("none", "", ""),
        ("vgpu-manager", "", ""),
        ("vgpu-manager 0.4", "only once", "only once"),
        ("mps", "MPS", "MPS"),
        ("hami-core", "cannot find them", ""),
    ],
)
async def test_the_agent_says_which_limits_cannot_change(tmp_path, means, memory, core):
    node = Node(tmp_path, means)
    await node.add("a", 20, "50Gi")
    other_layout = struct.pack("=3I", 19920718, 2, 0).ljust(4096, b"\0")
    if means == "hami-core":
        node.file("a", "scratch/gpuslice.cache").write_bytes(other_layout)
    node.pods["a"].stored.metadata.annotations[names.RESIZE] = "core=20"
    await node.read()
    (report,) = node.inventory.resizes
    assert memory in report.fixed_memory and bool(memory) == bool(report.fixed_memory)
    assert core in report.fixed_core and bool(core) == bool(report.fixed_core)
    assert [it.enforced for it in node.limiter.bursts.values()] == [not memory and means != "none"]
    if means == "hami-core":
        assert node.file("a", "scratch/gpuslice.cache").read_bytes() == other_layout


@pytest.mark.parametrize("enforced", [True, False])
def test_a_burst_is_offered_up_only_while_it_lasts(enforced):
    bursts = {(MAIN, "A"): Burst(40 * GI, enforced)}
    uses = [30 * GI] * 16 + [20 * GI]
    shown = devices(uses, calm_gi=10, limited={MAIN}, evict=True, bursts=bursts)
    young, lasting, over = (shown[at].gpus[0] for at in (14, 15, 16))
    assert [(it.limit_bytes, it.lasting) for it in lasting.over_grant] == [(40 * GI, None)]
    assert not any(it.limit_bytes for gpu in (young, over) for it in gpu.over_grant)
    assert not any(it.is_a_fault for each in shown for it in each.gpus[0].over_grant)
    assert young.unmanaged_bytes == over.unmanaged_bytes == (0 if enforced else 10 * GI)
