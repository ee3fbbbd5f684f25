"""Mode changes in a whole agent, on the stand-in NVML library and with plans written by hand."""

import asyncio
import json
from contextlib import closing
from pathlib import Path
from typing import Any

import grpc
import httpx
import pynvml
import pytest
from msgspec.structs import replace

from gpuslice.domain.card_models import MODELS
from gpuslice.domain.quantity import GI
from gpuslice.domain.sharing import annotations as nos
from gpuslice.domain.sharing.geometry import Piece, Profile
from gpuslice.formats.sharing_config import CONFIG_LABEL
from gpuslice.kube.api import connect
from gpuslice.kube.devices import inventory_of
from gpuslice.kube.objects import Device
from gpuslice.reports.doctor.findings import Severity
from gpuslice.reports.doctor.node_checks import check_audits
from gpuslice.reports.snapshot import read_snapshot
from gpuslice.runtime.address import Address
from gpuslice.sim.cluster import ControlPlane, free_port
from gpuslice_nodeagent.hardware.mig import MigError
from gpuslice_nodeagent.hardware.nvml import NvmlBackend
from gpuslice_nodeagent.hardware.simulated import SimulatedBackend
from gpuslice_nodeagent.settings.agent import AgentSettings
from gpuslice_nodeagent.settings.health import HealthPolicy
from gpuslice_nodeagent.settings.isolation import IsolationSettings
from gpuslice_nodeagent.settings.metering import MeterSettings
from tests.agent.harness import ScriptedKubelet, running_agent
from tests.agent.standin import HANG, StandIn
from tests.build import decode
from tests.support.cluster import DEVICES, EVENTS, NAMESPACES, NODES, PODS
from tests.support.grants import bind, slice_limits
from tests.support.kubelet import container, pod
from tests.support.wait import eventually_async as until

CARDS = [f"GPU-{digit * 8}-0000-0000-0000-000000000000" for digit in "ab"]
A100 = MODELS["a100-80gb"].mig
MAPS = f"{NAMESPACES}/kube-system/configmaps"
UNKNOWN_ERROR = 999


def opened() -> NvmlBackend:
    (backend := NvmlBackend()).open()
    return backend


def shared(replicas: object, devices: str = "[0]", name: str = "gpu") -> str:
    entry = f"- name: {name}\n      devices: {devices}\n      replicas: {replicas}"
    return f"sharing:\n  timeSlicing:\n    resources:\n    {entry}\n"


@pytest.fixture
def cards(nvml: StandIn) -> StandIn:
    for index, uuid in enumerate(CARDS):
        # Minors in the other order than indexes.
        nvml.add(uuid, "NVIDIA H100 80GB HBM3", 1 - index, 7 + index, 80 * GI)
        spelled = [replace(it, name=f"MIG {it.name.replace('.me', '+me')}") for it in A100]
        nvml.support_mig(index, spelled)
    return nvml


class Site:
    def __init__(self, plane: ControlPlane, directory: Path) -> None:
        self.plane, self.admin, self.directory = plane, plane.admin, directory
        labels = {nos.PARTITIONING_LABEL: "mig"}
        self.admin.create(NODES, {"metadata": {"name": "node", "labels": labels}})
        (directory / "device-plugins").mkdir()
        self._plans = 0

    def agent(self, **settings: Any) -> Any:
        quick = {"scan_seconds": 0.05, "drain_seconds": 0.1} | settings
        return running_agent(
            self.plane, AgentSettings(node_name="node", kubelet_dir=self.directory, **quick)
        )

    def annotations(self) -> dict[str, str]:
        return self.admin.get(f"{NODES}/node")["metadata"]["annotations"]

    def modes(self) -> list[str]:
        found = {card["id"]: card for card in self.admin.get(f"{DEVICES}/node")["spec"]["devices"]}
        return [found[uuid]["labels"]["gpuslice.io/mode"] for uuid in CARDS]

    def parts(self) -> list[tuple[str, int]]:
        inventory = inventory_of(decode(self.admin.get(f"{DEVICES}/node"), Device))
        return sorted((it.profile, it.replicas) for it in inventory.parts)

    def status(self) -> dict[str, str]:
        prefix = "nos.nebuly.com/status-gpu-"
        return {k.removeprefix(prefix): v for k, v in self.annotations().items() if prefix in k}

    def report(self, index: int = 0) -> nos.CardReport:
        report = nos.read_report(self.annotations())
        assert report
        return report.cards[index]

    def offered(self) -> dict[str, int]:
        state = json.loads((self.directory / "gpuslice" / "sharing.json").read_text())["state"]
        units = [it["resource"] for card in state["cards"].values() for it in card.get("units", ())]
        return {resource: units.count(resource) for resource in units}

    def events(self, reason: str) -> list[str]:
        return [event["message"] for event in self.admin.list(EVENTS) if event["reason"] == reason]

    def plan(self, **spec: dict[str, int]) -> str:
        self._plans += 1
        cards = {int(key[-1]): value for key, value in spec.items()}
        current = self.admin.get(f"{NODES}/node")["metadata"].get("annotations", {})
        patch = nos.spec_patch(current, cards, 0) | {nos.SPEC_PLAN: str(self._plans)}
        self.admin.patch(f"{NODES}/node", {"metadata": {"annotations": patch}})
        return str(self._plans)

    async def finished(self, plan: str) -> None:
        await until(lambda: self.annotations()[nos.STATUS_PLAN] == plan)

    def hold(self, resource: str, device: str) -> None:
        """As an init container does, which only the checkpoint shows."""
        holder = self.admin.create(PODS, pod("holder", container("main"), nodeName="node"))
        entry = {
            "PodUID": holder["metadata"]["uid"],
            "ContainerName": "init",
            "ResourceName": resource,
            "DeviceIDs": {"-1": [device]},
        }
        checkpoint = self.directory / "device-plugins" / "kubelet_internal_checkpoint"
        checkpoint.write_text(json.dumps({"Data": {"PodDeviceEntries": [entry]}}))

    def bind_slice(self, name: str, card: str) -> dict[str, Any]:
        stored = self.admin.create(PODS, pod(name, container("main", slice_limits(100))))
        bind(self.admin, stored, "node", [card])
        return stored


@pytest.fixture
def site(control_plane: ControlPlane, socket_dir: Path, cards: StandIn) -> Site:
    return Site(control_plane, socket_dir)


def instances(card: str = CARDS[0]) -> dict[Piece, str]:
    backend = opened()
    try:
        return {it.piece: it.uuid for it in backend.mig.read(card).instances}
    finally:
        backend.close()


@pytest.mark.parametrize("simulated", [False, True])
def test_both_backends_enforce_the_placement_rules(cards: StandIn, simulated: bool) -> None:
    backend = SimulatedBackend("node", "a100-80gb:1") if simulated else opened()
    mig, card = backend.mig, backend.scan().gpus[0].uuid
    assert mig.read(card).profiles == A100
    with pytest.raises(MigError):
        mig.create(card, Piece("1g.10gb", 0))
    mig.set_enabled(card, True)
    made = {Piece("3g.40gb", 4), Piece("1g.10gb.me", 0)}
    for piece in made:
        mig.create(card, piece)

    for profile, start in (("2g.20gb", 1), ("2g.20gb", 4), ("1g.10gb.me", 1), ("9g.1gb", 2)):
        with pytest.raises(MigError):
            mig.create(card, Piece(profile, start))
    with pytest.raises(MigError):
        mig.set_enabled(card, False)

    assert {it.piece for it in mig.read(card).instances} == made
    assert len({it.uuid for it in mig.read(card).instances if it.uuid.startswith("MIG-")}) == 2
    backend.close()


def test_an_unknown_model_brings_its_own_profiles(nvml: StandIn) -> None:
    nvml.add(CARDS[0], "NVIDIA Z9", 0, 7, 96 * GI)
    spelled = ("MIG 1g.24gb", "MIG 1g.24gb+me.all", "MIG 1g.24gb-me", "MIG 1g.24gb+gfx")
    nvml.support_mig(0, [Profile(name, 1, 2, (0, 3), 2) for name in spelled])
    backend = opened()

    assert backend.mig.read(CARDS[0]).profiles == tuple(
        Profile(f"1g.24gb{suffix}", 1, 2, (0, 3), 2) for suffix in ("", ".me.all", "-me", ".gfx")
    )
    backend.close()


async def test_a_used_instance_survives_plans_and_a_reboot_rebuilds_the_layout(
    site: Site, cards: StandIn
) -> None:
    async with site.agent():
        await site.finished(site.plan(gpu0={"4g.40gb": 1, "2g.20gb": 1}))
        busy = instances()[Piece("4g.40gb", 0)]
        site.hold("nvidia.com/mig-4g.40gb", busy)

        await site.finished(site.plan(gpu0={"1g.10gb": 2}))
        assert site.status() == {"0-4g.40gb-used": "1", "0-1g.10gb-free": "2"}
        await site.finished(site.plan(gpu0={"7g.80gb": 1}))
        assert "beside the partitions in use" in site.report().error
        assert instances()[Piece("4g.40gb", 0)] == busy
        await until(lambda: site.events("PartitioningFailed"))
        await site.finished(site.plan(gpu0={"4g.40gb": 1, "1g.10gb": 2}))
    layout = instances().keys()

    cards.reboot()
    async with site.agent():
        await until(lambda: len(instances()) == 3)
        assert instances().keys() == layout
        site.admin.delete(PODS)
        site.plan()
        await until(lambda: site.modes() == ["slices", "slices"])
    assert not cards.mig_pending(0)


async def test_a_plan_that_the_driver_fails_is_undone_and_one_cut_short_is_finished(
    site: Site, cards: StandIn
) -> None:
    cards.needs_reset(1)
    async with site.agent():
        await site.finished(site.plan(gpu0={"3g.40gb": 2}, gpu1={"7g.80gb": 1}))
        assert "reset the card" in site.report(1).error
        await until(lambda: site.modes() == ["mig", "slices"] and site.report(1).locked)
        assert not cards.mig_pending(1)

        cards.busy(0, 0)
        await site.finished(site.plan(gpu0={"7g.80gb": 1}))
        assert "cannot destroy 3g.40gb" in site.report().error
        await until(lambda: site.offered() == {"nvidia.com/mig-3g.40gb": 2})
        cards.busy(0, 0, False)

    # What a crash between the two calls that make an instance leaves behind.
    backend = opened()
    for piece in instances():
        backend.mig.destroy(CARDS[0], piece)
    for call in ("nvmlGpuInstanceCreateComputeInstance", "nvmlGpuInstanceDestroy"):
        cards.fail(call, UNKNOWN_ERROR)
    with pytest.raises(MigError):
        backend.mig.create(CARDS[0], Piece("7g.80gb", 0))
    cards.heal()
    backend.close()
    assert instances() == {Piece("7g.80gb", 0): ""}

    async with site.agent():
        await until(lambda: site.offered() == {"nvidia.com/mig-7g.80gb": 1})
        assert instances()[Piece("7g.80gb", 0)].startswith("MIG-")


async def test_a_bind_in_flight_keeps_its_card_and_one_too_late_is_refused(site: Site) -> None:
    kubelet = ScriptedKubelet(site.directory)
    await kubelet.start()
    async with site.agent(drain_seconds=1.5):
        await kubelet.registrations.get()
        plan = site.plan(gpu0={"7g.80gb": 1}, gpu1={"7g.80gb": 1})
        await until(lambda: site.modes() == ["draining", "draining"])
        in_flight = site.bind_slice("in-flight", CARDS[0])
        given = await kubelet.allocate(in_flight, "main", f"{CARDS[1]}::0")
        assert given["NVIDIA_VISIBLE_DEVICES"] == CARDS[0]

        await site.finished(plan)
        await until(lambda: site.modes() == ["slices", "mig"])
        assert (site.report().locked, "is in use" in site.report().error) == ("in use", True)
        with pytest.raises(grpc.aio.AioRpcError, match=r"out of service \(mig\)"):
            await kubelet.allocate(site.bind_slice("late", CARDS[1]), "main", f"{CARDS[0]}::1")
    await kubelet.stop()


async def test_the_label_picks_a_config_and_the_last_good_one_stays(site: Site) -> None:
    def store(**data: str) -> None:
        manifest = {"apiVersion": "v1", "kind": "ConfigMap", "data": data}
        site.admin.apply(MAPS, manifest | {"metadata": {"name": "gpuslice-sharing"}})

    store(default="version: v1", wide=shared(4))
    labels = {"nvidia.com/device-plugin.config": "wide"}
    site.admin.patch(f"{NODES}/node", {"metadata": {"labels": labels}})
    site.bind_slice("slice", CARDS[0])
    await (kubelet := ScriptedKubelet(site.directory)).start()
    async with site.agent():
        await until(lambda: site.modes() == ["draining", "slices"])
        await asyncio.sleep(0.5)
        assert site.modes() == ["draining", "slices"]
        site.admin.delete(PODS)
        replicas = {f"{CARDS[0]}::{number}": "Healthy" for number in range(4)}
        async with asyncio.timeout(15):
            while await kubelet.device_lists.get() != replicas:
                pass

        store(wide=shared("many"))
        (message,) = await until(lambda: site.events("InvalidConfig"))
        assert "key wide: line 6: sharing.timeSlicing.resources[0].replicas must be" in message

    site.hold("nvidia.com/gpu", f"{CARDS[0]}::3")
    async with site.agent(retire_seconds=0.1):
        await site.finished(site.plan(gpu1={"3g.40gb": 2}))
        assert site.offered() == {"nvidia.com/gpu": 4, "nvidia.com/mig-3g.40gb": 2}

        store(wide=shared(5, "[1:0]", "mig-3g.40gb"))
        await until(lambda: site.offered() == {"nvidia.com/gpu": 1, "nvidia.com/mig-3g.40gb": 6})
        assert site.modes() == ["time-slicing", "mig"]
        sizes = [("", 4), ("3g.40gb", 1), ("3g.40gb", 5)]
        await until(lambda: site.parts() == sizes)
        # As the kubelet leaves a resource whose plugin has gone.
        site.admin.patch(f"{NODES}/node/status", {"status": {"capacity": {"nvidia.com/gpu": "0"}}})
        site.admin.delete(PODS)
        await until(lambda: site.modes() == ["slices", "mig"])
        await until(lambda: not site.admin.get(f"{NODES}/node")["status"].get("capacity"))
    await kubelet.stop()


async def test_instances_made_by_others_are_offered_and_left_alone(
    site: Site, cards: StandIn
) -> None:
    backend = opened()
    backend.mig.set_enabled(CARDS[1], True)
    backend.mig.create(CARDS[1], Piece("2g.20gb", 2))
    backend.close()
    before = instances(CARDS[1])
    async with site.agent():
        assert await until(site.modes) == ["slices", "mig"]
        await site.finished(site.plan())
        await until(lambda: site.offered() == {"nvidia.com/mig-2g.20gb": 1})

        site.hold("nvidia.com/mig-2g.20gb", before[Piece("2g.20gb", 2)])
        cards.fail("nvmlDeviceGetName", UNKNOWN_ERROR, 1)
        assert CARDS[1] in (await until(lambda: site.events("GpuUnhealthy")))[0]
        await until(lambda: site.report(1).locked == "unhealthy")
    assert instances(CARDS[1]) == before


async def test_nvidias_plugin_is_restarted_on_this_node_and_waited_for(site: Site) -> None:
    def plugin_pod(name: str, node: str) -> None:
        manifest = pod(name, container("main"), nodeName=node)
        manifest["metadata"]["labels"] = {"app": "plugin"}
        site.admin.create(PODS, manifest)
        ready = {"status": {"conditions": [{"type": "Ready", "status": "True"}]}}
        site.admin.patch(f"{PODS}/{name}/status", ready)

    def pods() -> set[str]:
        return {each["metadata"]["name"] for each in site.admin.list(PODS)}

    plugin_pod("old", "node")
    plugin_pod("elsewhere", "other")
    async with site.agent(nvidia_plugin_label="app=plugin", nvidia_plugin_seconds=2):
        plan = site.plan(gpu0={"3g.40gb": 2})
        await until(lambda: pods() == {"elsewhere"})
        assert nos.STATUS_PLAN not in site.annotations()
        plugin_pod("new", "node")
        await site.finished(plan)
        assert (site.status(), site.offered()) == ({"0-3g.40gb-free": "2"}, {})
        assert not site.events("PartitioningFailed")

        await site.finished(site.plan(gpu0={"7g.80gb": 1}))
        assert "within 2 s" in (await until(lambda: site.events("PartitioningFailed")))[0]


async def warnings(site: Site) -> list[str]:
    async with connect(site.plane.kubeconfig) as api:
        found = check_audits(await read_snapshot(api))
    return [f"{it.problem}; {it.fix}" for it in found if it.severity is Severity.WARNING]


async def test_with_no_key_chosen_the_node_says_so_until_a_default_is_named(site: Site) -> None:
    def store(**data: str) -> None:
        manifest = {"apiVersion": "v1", "kind": "ConfigMap", "data": data}
        site.admin.apply(MAPS, manifest | {"metadata": {"name": "gpuslice-sharing"}})

    store(any=shared(5) + '"\\e[2J": 1', t4=shared(2), off="")
    async with site.agent():
        (message,) = await until(lambda: site.events("ConfigIgnored"))
        assert "none of its keys (any, off, t4) is chosen" in message
        await until(lambda: "is chosen" in findings(site))
        assert await warnings(site) == [f"On node: {message}"]

    site.admin.delete(EVENTS)
    # As GPU feature discovery leaves it when it has another config.
    site.admin.patch(f"{NODES}/node", {"metadata": {"labels": {"nvidia.com/gpu.replicas": "1"}}})
    async with site.agent(default_config="any"):
        await until(lambda: '"replicas":5' in findings(site))
        await until(lambda: site.offered() == {"nvidia.com/gpu": 5})
        (message,) = await until(lambda: site.events("ConfigIgnored"))
        assert r"key any: line 7: \x1b[2J is ignored" in message
        ignored, mislabelled = await warnings(site)
        assert message in ignored
        assert "nvidia.com/gpu.replicas is 1, but the agent offers 5" in mislabelled

        site.admin.patch(f"{NODES}/node", {"metadata": {"labels": {CONFIG_LABEL: "off"}}})
        await until(lambda: site.modes() == ["slices", "slices"] and "line" not in findings(site))
        assert (await warnings(site), site.events("InvalidConfig")) == ([], [])


async def test_under_single_an_administrators_instances_are_gpus(site: Site) -> None:
    with closing(opened()) as backend:
        backend.mig.set_enabled(CARDS[1], True)
        for start in range(7):
            backend.mig.create(CARDS[1], Piece("1g.10gb", start))
    config = site.directory / "config.yaml"
    config.write_text("flags: {migStrategy: single}\n" + shared(3, "all"))
    async with site.agent(config=config):
        await until(lambda: site.modes() == ["slices", "mig"] and "offers" in findings(site))
        await until(lambda: site.offered() == {"nvidia.com/gpu": 21})
        assert json.loads(findings(site))["offers"] == [
            {"count": 7, "replicas": 3, "profile": "1g.10gb", "memoryMib": 9984, "single": True}
        ]
        # Or the planner would count on them for pods that ask for the profile.
        await until(lambda: site.report(1).locked == "shared by config")
        assert site.report(1).free == ()


def findings(site: Site) -> str:
    return site.admin.get(f"{DEVICES}/node")["metadata"]["annotations"]["gpuslice.io/cards"]


@pytest.mark.parametrize(
    ("call", "code", "said"),
    [
        ("nvmlDeviceGetGpuInstances", pynvml.NVML_ERROR_NO_PERMISSION, "run the agent privileged"),
        ("nvmlDeviceGetGpuInstanceProfileInfoV", pynvml.NVML_ERROR_FUNCTION_NOT_FOUND, "upgrade"),
    ],
    ids=["unprivileged", "driver 470"],
)
async def test_a_mig_card_is_never_sold_as_an_ordinary_one(
    site: Site, cards: StandIn, call: str, code: int, said: str
) -> None:
    with closing(opened()) as backend:
        backend.mig.set_enabled(CARDS[1], True)
    cards.fail(call, code)
    async with site.agent():
        assert await until(site.modes) == ["slices", "mig"]
        await until(lambda: said in findings(site))


async def test_mig_that_is_turned_on_under_isolation_by_mps_is_noticed(site: Site) -> None:
    async with site.agent(isolation=IsolationSettings(provider="mps")):
        await until(site.modes)
        with closing(opened()) as backend:
            backend.mig.set_enabled(CARDS[1], True)
        await until(lambda: site.modes() == ["slices", "mig"])


async def test_before_hopper_mig_mode_is_the_administrators(site: Site, cards: StandIn) -> None:
    with closing(opened()) as backend:
        backend.mig.set_enabled(CARDS[1], True)
        for index in (0, 1):
            cards.architecture(index, pynvml.NVML_DEVICE_ARCH_AMPERE)
        with pytest.raises(MigError, match="before Hopper"):
            backend.mig.set_enabled(CARDS[0], True)
    async with site.agent():
        await site.finished(site.plan(gpu0={"7g.80gb": 1}, gpu1={"3g.40gb": 2}))
        assert (site.status(), cards.mig_pending(0)) == ({"1-3g.40gb-free": "2"}, False)
        shapes = nos.read_report(site.annotations()).shapes
        assert [(it.gibibytes, bool(it.profiles)) for it in shapes] == [(80, False), (0, True)]
        await until(lambda: f"nvidia-smi -i {CARDS[0]} -mig 1" in findings(site))

        await site.finished(site.plan())
        await asyncio.sleep(0.5)
        assert (site.modes(), len(instances(CARDS[1]))) == (["slices", "mig"], 2)


@pytest.mark.parametrize(
    "call",
    ["nvmlDeviceGetCount_v2", "nvmlDeviceGetMigMode", "nvmlDeviceGetComputeRunningProcesses_v3"],
    ids=["scan", "sharing", "meter"],
)
async def test_a_hang_in_any_nvml_call_takes_the_cards_off_sale(
    site: Site, cards: StandIn, call: str
) -> None:
    address = Address("127.0.0.1", free_port())
    (config := site.directory / "config.yaml").write_text(shared(2))
    await (kubelet := ScriptedKubelet(site.directory)).start()

    def state() -> tuple[list[bool], int]:
        devices = site.admin.get(f"{DEVICES}/node")["spec"]["devices"]
        live = httpx.get(f"http://{address}/healthz", trust_env=False).status_code
        return [card["health"] for card in devices], live

    async def replicas_become(health: str) -> None:
        async with asyncio.timeout(15):
            while await kubelet.device_lists.get() != {f"{CARDS[0]}::{n}": health for n in (0, 1)}:
                pass

    quick = {
        "health": HealthPolicy(quiet_seconds=0),
        "metering": MeterSettings(interval_seconds=0.1),
    }
    async with site.agent(config=config, listen=address, hang_seconds=1, **quick):
        await replicas_become("Healthy")
        try:
            cards.fail(call, HANG)
            await replicas_become("Unhealthy")
            await until(lambda: state() == ([False, False], 503))
        finally:
            cards.heal()
        await until(lambda: state() == ([True, True], 200))
    await kubelet.stop()
