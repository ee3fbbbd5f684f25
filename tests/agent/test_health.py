"""Faults, recovery, cordons and plugin conflicts."""

import asyncio
import inspect
import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import pytest

from gpuslice.cli.agent import agent
from gpuslice.domain.errors import UserError
from gpuslice.domain.inventory import Inventory
from gpuslice.kube.cordons import cordons_in
from gpuslice.kube.devices import inventory_of
from gpuslice.kube.objects import Device
from gpuslice.sim.cluster import Admin, ControlPlane
from gpuslice_nodeagent.hardware.backend import Scan
from gpuslice_nodeagent.hardware.simulated import SimulatedBackend
from gpuslice_nodeagent.inventory.conflicts import find_conflicts
from gpuslice_nodeagent.inventory.faults import Health, after_clearing, after_scan
from gpuslice_nodeagent.inventory.monitor import Monitor
from gpuslice_nodeagent.settings.agent import AgentSettings
from gpuslice_nodeagent.settings.health import HealthPolicy, parse_xids
from tests.agent.harness import running_agent
from tests.support.cluster import DEVICES, NODES
from tests.support.wait import eventually_async

GPUS = SimulatedBackend("node", "t4:3").scan().gpus
A, B, C = (gpu.uuid for gpu in GPUS)
POLICY = HealthPolicy()


def step(before: Health, now: float, *, gpus=GPUS, boot="one", policy=POLICY, **seen) -> Health:
    return after_scan(before, Scan(gpus, "1", **seen), policy, now, boot)


def well(health: Health) -> list[bool]:
    return [gpu.healthy for gpu in health.gpus]


def test_each_kind_of_xid_ends_in_its_own_way() -> None:
    struck = step(Health(), 0, xids=((A, 31), (B, 94), (C, 79)))
    assert well(struck) == [True, False, False]
    assert [gpu.note[:6] for gpu in struck.gpus] == ["", "XID 94", "XID 79"]
    assert well(step(struck, 299)) == [True, False, False]
    assert well(step(step(struck, 200, xids=((B, 94),)), 400)) == [True, False, False]
    assert well(step(struck, 10**6)) == [True, True, False]
    assert well(step(struck, 1, boot="two")) == [True] * 3

    back = step(step(struck, 1000, gpus=GPUS[:2]), 2000)
    assert well(step(back, 2299)) == [True, True, False]
    assert well(step(back, 2300)) == [True] * 3


@pytest.mark.parametrize("xid", [46, 110, 136, 143, 155, 156, 158])
def test_a_failed_scan_is_no_proof_of_a_reset(xid: int) -> None:
    struck = step(Health(), 0, xids=((A, xid),))
    for gpus in ((), GPUS[1:]):
        failed = step(struck, 1, gpus=gpus, faults=("Unknown Error",))
        assert well(step(step(failed, 2), 10**6)) == [False, True, True]
    # Not even when the first scan after a reboot fails is the old verdict kept.
    rebooted = step(struck, 1, gpus=(), faults=("Unknown Error",), boot="two")
    assert well(step(step(rebooted, 2, boot="two"), 10**6, boot="two")) == [True] * 3


def test_xids_that_ask_for_no_action_cost_no_card() -> None:
    assert well(step(Health(), 0, xids=tuple((A, xid) for xid in (63, 92, 121, 137))))[0]
    default = inspect.signature(agent).parameters["ignore_xids"].default
    assert parse_xids(default) == POLICY.ignored_xids


def test_the_ignored_xids_are_configurable() -> None:
    policy = HealthPolicy(ignored_xids=parse_xids(" 79, 94"))
    assert well(step(Health(), 0, policy=policy, xids=((A, 31), (B, 79)))) == [False, True, True]
    assert parse_xids("") == frozenset()
    with pytest.raises(UserError, match="'x' is not an XID number"):
        parse_xids("13,x")


def test_ecc_errors_last_until_a_reset_or_the_operators_word() -> None:
    broken = step(step(Health(), 0, ecc_errors={A: 1, B: 0}), 10**6, ecc_errors={A: 1, B: 2})
    assert well(broken) == [False, False, True]
    assert well(step(broken, 10**6, ecc_errors={A: 0, B: 2})) == [True, False, True]

    cleared = step(after_clearing(broken, {B: "x"}), 10**6, ecc_errors={A: 1, B: 2})
    assert well(cleared) == [False, True, True]
    again = step(cleared, 10**6, ecc_errors={A: 1, B: 3})
    assert well(after_clearing(again, {B: "x"})) == [False, False, True]


def test_a_removed_card_can_be_forgotten() -> None:
    health = step(step(Health(), 0), 1, gpus=GPUS[1:], boot="two")
    assert well(health) == [False, True, True]
    assert [gpu.uuid for gpu in after_clearing(health, {A: "x"}).gpus] == [B, C]


async def test_verdicts_survive_a_restart_and_a_damaged_file_does_no_harm(
    tmp_path: Path,
) -> None:
    conditions = tmp_path / "conditions.json"
    settings = AgentSettings(node_name="node", state_dir=tmp_path / "state")

    def script(*cards: dict[str, Any]) -> None:
        conditions.write_text(json.dumps({"version": 1, "cards": cards}))

    async def started() -> Monitor:
        monitor = Monitor(SimulatedBackend("node", "t4:3", conditions), settings)
        await monitor.scan()
        return monitor

    script()
    first = await started()
    script({"minor": 0, "xids": [79]})
    await first.scan()
    script({"minor": 1, "lost": True})

    gpus = (await started()).inventory.gpus
    assert [(gpu.uuid, gpu.note[:6]) for gpu in gpus] == [(A, "XID 79"), (B, "lost: "), (C, "")]

    (tmp_path / "state" / "health.json").write_text('{"version": 2')
    inventory = (await started()).inventory
    assert [gpu.uuid for gpu in inventory.gpus] == [A, C]
    assert inventory.findings == ("the GPU at index 1 is lost; reset it or reboot the node",)


@pytest.mark.parametrize(
    ("device", "card"),
    [
        (A, A),
        (f"{B}::3", B),
        (f"{B}-7", B),
        (f"2:{C}:0", C),
        ("nvidia1", B),
        ("nvidia2/vgpu0", C),
        (f"{A}::ours", None),
        (f"MIG-{A}/1/0", None),
        ("0000:01:00.1", None),
        ("1", None),
    ],
)
def test_conflicts_are_judged_by_card(device: str, card: str | None) -> None:
    found = find_conflicts(GPUS, {"nvidia.com/gpu": [device]}, {"nvidia.com/gpu": {f"{A}::ours"}})
    assert found == ({(card, "nvidia.com/gpu")} if card else set())


def test_an_unreadable_annotation_cordons() -> None:
    cordons = cordons_in({f"cordon.gpuslice.io/{A}": "broken fan", "other": "x"})
    assert [(uuid, each.cordoned, each.reason) for uuid, each in cordons.items()] == [
        (A, True, "broken fan")
    ]


def published(admin: Admin) -> Inventory:
    return inventory_of(msgspec.json.decode(json.dumps(admin.get(f"{DEVICES}/node")), type=Device))


async def test_a_cordon_outlasts_the_agent_and_its_device(control_plane: ControlPlane) -> None:
    admin, settings = control_plane.admin, AgentSettings(node_name="node", simulate="t4:3")
    admin.create(NODES, {"metadata": {"name": "node"}})

    async def command(*words: str) -> subprocess.CompletedProcess[str]:
        line = [
            sys.executable,
            "-m",
            "gpuslice",
            *words,
            f"--kubeconfig={control_plane.kubeconfig}",
        ]
        return await asyncio.to_thread(subprocess.run, line, capture_output=True, text=True)

    def notes() -> list[str]:
        return [gpu.note for gpu in published(admin).gpus]

    async with running_agent(control_plane, settings):
        await eventually_async(notes)
        assert f"no card '7'; it has 0 ({A})" in (await command("cordon", "node", "7")).stderr
        done = await command("cordon", "node", "1", "--reason", "fan")
        assert done.stdout == f"{B} on node cordoned\n"
        await eventually_async(lambda: notes() == ["", "cordoned: fan", ""])
    admin.delete(f"{DEVICES}/node")
    async with running_agent(control_plane, settings):
        assert await eventually_async(notes) == ["", "cordoned: fan", ""]
        assert (await command("uncordon", "node", B)).returncode == 0
        await eventually_async(lambda: all(gpu.healthy for gpu in published(admin).gpus))
    assert "annotations" not in admin.get(f"{NODES}/node")["metadata"]


async def test_only_our_own_departed_resources_leave_the_node(
    control_plane: ControlPlane, socket_dir: Path
) -> None:
    admin = control_plane.admin
    amounts = {"nvidia.com/old": "0", "nvidia.com/taken-over": "2", "example.com/other": "0"}
    admin.create(NODES, {"metadata": {"name": "node"}, "status": {"capacity": amounts}})
    served = {"nvidia.com/old": [f"{A}::0"], "nvidia.com/taken-over": []}
    record = socket_dir / "offers.json"
    record.write_text(json.dumps({"version": 1, "node": "node", "state": served}))
    settings = AgentSettings(node_name="node", simulate="t4:3", scan_seconds=0.05, retire_seconds=0)

    async with running_agent(
        control_plane, replace(settings, kubelet_dir=socket_dir, state_dir=socket_dir)
    ):
        await eventually_async(lambda: json.loads(record.read_text())["state"] == {})

    status = admin.get(f"{NODES}/node")["status"]
    del amounts["nvidia.com/old"]
    assert status["capacity"] == status["allocatable"] == amounts
