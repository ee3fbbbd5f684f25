"""Both GPU backends under one contract, and what is particular to each."""

import re
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from uuid import UUID

import msgspec
import pynvml
import pytest

from gpuslice.domain.errors import UserError
from gpuslice.domain.inventory import Inventory, Traits
from gpuslice.domain.quantity import GI, MI
from gpuslice.kube.devices import device_manifest, inventory_of
from gpuslice.kube.objects import Device
from gpuslice_nodeagent.hardware.backend import BackendError, GpuBackend, Scan
from gpuslice_nodeagent.hardware.nvml import NvmlBackend
from gpuslice_nodeagent.hardware.processes import Activity, NvmlProcesses, Process
from gpuslice_nodeagent.hardware.simulated import SimulatedBackend
from gpuslice_nodeagent.inventory.faults import Health, after_scan
from gpuslice_nodeagent.settings.health import HealthPolicy
from tests.agent.standin import DOWN, SWITCH, StandIn

UUIDS = [f"GPU-{UUID(int=number)}" for number in range(3)]
EMPTY = Health()


def updated(before: Health, scan: Scan) -> Health:
    return after_scan(before, scan, HealthPolicy(quiet_seconds=0), now=0, boot_id="")


@pytest.fixture
def machine(nvml: StandIn, tmp_path: Path) -> Iterator[NvmlBackend]:
    """A T4 and two A100s, whose minors are not in index order."""
    nvml.add(UUIDS[0], "Tesla T4", 2, 0x0F, 15360 * MI)
    nvml.add(UUIDS[1], "NVIDIA A100-SXM4-80GB", 0, 0x8A, 80 * GI)
    nvml.add(UUIDS[2], "NVIDIA A100-SXM4-80GB", 1, 0x8B, 80 * GI)
    nvml.link(1, 0x8B, DOWN, 0x8B, SWITCH)
    nvml.link(2, 0x8A, 0x8A)
    places = {
        "pci0000:00/0000:0f:00.0": -1,
        "pci0000:80/0000:80:01.0/0000:81:00.0/0000:8a:00.0": 1,
        "pci0000:80/0000:80:01.0/0000:81:01.0/0000:8b:00.0": 1,
    }
    (tmp_path / "bus/pci/devices").mkdir(parents=True)
    for place, numa_node in places.items():
        (device := tmp_path / "devices" / place).mkdir(parents=True)
        (device / "numa_node").write_text(f"{numa_node}\n")
        (tmp_path / "bus/pci/devices" / device.name).symlink_to(f"../../../devices/{place}")
    with closing(NvmlBackend(tmp_path)) as backend:
        backend.open()
        yield backend


@pytest.fixture(params=["nvml", "simulated"])
def backend(request: pytest.FixtureRequest) -> GpuBackend:
    if request.param == "nvml":
        return request.getfixturevalue("machine")
    return SimulatedBackend("node", "t4:1,a100-80gb:2")


def test_a_backend_reports_each_cards_model_and_size(backend: GpuBackend) -> None:
    scan = backend.scan()
    assert [(gpu.model, gpu.memory_bytes, gpu.healthy) for gpu in scan.gpus] == [
        ("Tesla-T4", 15 * GI, True),
        ("A100-SXM4-80GB", 80 * GI, True),
        ("A100-SXM4-80GB", 80 * GI, True),
    ]
    assert scan.driver_version
    assert scan.faults == ()


def test_a_backend_tells_its_cards_apart_and_keeps_to_it(backend: GpuBackend) -> None:
    gpus = backend.scan().gpus
    for field in ("uuid", "minor", "bus_id"):
        assert len({getattr(gpu, field) for gpu in gpus}) == 3
    assert all(re.fullmatch(r"GPU-[0-9a-f-]{36}", gpu.uuid) for gpu in gpus)
    assert all(re.fullmatch(r"0000:[0-9a-f]{2}:00\.0", gpu.bus_id) for gpu in gpus)
    assert backend.scan().gpus == gpus


def test_a_backends_cards_survive_the_trip_through_a_device(backend: GpuBackend) -> None:
    inventory = Inventory(gpus=updated(EMPTY, backend.scan()).gpus, findings=("mend it",))
    manifest = msgspec.json.encode(device_manifest("node", "uid", inventory, "now"))
    assert inventory_of(msgspec.json.decode(manifest, type=Device)) == inventory


def test_nvml_reads_the_topology(machine: NvmlBackend) -> None:
    found = [
        (gpu.minor, gpu.numa_node, gpu.pcie_id, gpu.nvlinks, gpu.nvswitch_links)
        for gpu in machine.scan().gpus
    ]
    assert found == [
        (2, None, "pci0000:00", (), 0),
        (0, 1, "0000:80:01.0", ((UUIDS[2], 2),), 1),
        (1, 1, "0000:80:01.0", ((UUIDS[1], 2),), 0),
    ]


def test_traits_are_those_that_every_card_has(nvml: StandIn) -> None:
    nvml.add(UUIDS[0], "NVIDIA H100", 0, 0x10, 81559 * MI, reserved=450 * MI)
    with closing(NvmlBackend()) as backend:
        backend.open()
        assert backend.scan().traits == Traits(
            cuda_version=(12, 8), compute_capability=(9, 0), memory_mib=81559
        )
        nvml.add(UUIDS[1], "NVIDIA H200", 1, 0x11, 143771 * MI)
        assert backend.scan().traits == Traits(cuda_version=(12, 8), compute_capability=(9, 0))


def test_the_drivers_reserve_is_not_offered(nvml: StandIn, machine: NvmlBackend) -> None:
    nvml.add("GPU-reserved", "Tesla T4", 3, 0x10, 15360 * MI, reserved=450 * MI)
    assert machine.scan().gpus[-1].memory_bytes == 14910 * MI


@pytest.mark.parametrize(
    "code", [pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND]
)
@pytest.mark.parametrize(
    "function",
    [
        "nvmlSystemGetDriverVersion",
        "nvmlSystemGetCudaDriverVersion",
        "nvmlDeviceGetCudaComputeCapability",
        "nvmlDeviceGetName",
        "nvmlDeviceGetMinorNumber",
        "nvmlDeviceGetMemoryInfo_v2",
        "nvmlDeviceGetPciInfo_v3",
        "nvmlEventSetCreate",
        "nvmlDeviceGetSupportedEventTypes",
        "nvmlDeviceRegisterEvents",
        "nvmlEventSetWait_v2",
        "nvmlDeviceGetTotalEccErrors",
        "nvmlDeviceGetNvLinkState",
        "nvmlDeviceGetNvLinkRemoteDeviceType",
        "nvmlDeviceGetNvLinkRemotePciInfo_v2",
    ],
)
def test_an_unsupported_call_costs_no_card(
    nvml: StandIn, machine: NvmlBackend, function: str, code: int
) -> None:
    nvml.fail(function, code)
    gpus = machine.scan().gpus
    assert [(gpu.uuid, gpu.healthy) for gpu in gpus] == [(uuid, True) for uuid in UUIDS]
    assert [gpu.memory_bytes for gpu in gpus] == [15 * GI, 80 * GI, 80 * GI]


def test_a_card_of_unknown_size_is_offered_whole(nvml: StandIn, machine: NvmlBackend) -> None:
    nvml.fail("nvmlDeviceGetMemoryInfo_v2", pynvml.NVML_ERROR_NOT_SUPPORTED, index=0)
    nvml.fail("nvmlDeviceGetMemoryInfo", pynvml.NVML_ERROR_NOT_SUPPORTED, index=0)
    nvml.add("GPU-zero", "NVIDIA GB10", 3, 0x10, total=0)
    unsupported, *_, zero = machine.scan().gpus
    for gpu in (unsupported, zero):
        assert (gpu.healthy, gpu.capacity.slots) == (True, 1)
        assert "only whole" in gpu.note


def test_a_lost_card_leaves_the_others_and_can_return(nvml: StandIn, machine: NvmlBackend) -> None:
    before = updated(EMPTY, machine.scan())
    nvml.fail("*", pynvml.NVML_ERROR_GPU_IS_LOST, index=0)

    scan = machine.scan()
    during = updated(before, scan)

    assert [gpu.uuid for gpu in scan.gpus] == UUIDS[1:]
    assert [(gpu.minor, gpu.healthy) for gpu in during.gpus] == [(0, True), (1, True), (2, False)]
    assert "GPU is lost" in during.gpus[2].note
    assert updated(during, scan) == during
    nvml.heal()
    assert updated(during, machine.scan()) == before


def test_nvml_reports_xids_once_even_from_a_lost_card(nvml: StandIn, machine: NvmlBackend) -> None:
    machine.scan()
    nvml.xid(1, 31)
    nvml.xid(0, 79)
    nvml.ecc(2, 3)
    nvml.fail("*", pynvml.NVML_ERROR_GPU_IS_LOST, index=0)

    scan = machine.scan()

    assert scan.xids == ((UUIDS[1], 31), (UUIDS[0], 79))
    assert scan.ecc_errors == {UUIDS[1]: 0, UUIDS[2]: 3}
    assert machine.scan().xids == ()


def test_the_xid_that_takes_every_card_away_is_not_lost(
    nvml: StandIn, machine: NvmlBackend
) -> None:
    machine.scan()
    nvml.xid(0, 79)
    for index in range(3):
        nvml.fail("*", pynvml.NVML_ERROR_GPU_IS_LOST, index)
    scan = machine.scan()
    assert (scan.gpus, len(scan.faults), scan.xids) == ((), 3, ((UUIDS[0], 79),))


def test_nvml_lists_processes_where_it_can(nvml: StandIn, machine: NvmlBackend) -> None:
    gpus = machine.scan().gpus
    nvml.process(0, 41, 5 * GI, 35)
    nvml.process(1, 42, GI, 0)
    nvml.fail("nvmlDeviceGetComputeRunningProcesses_v3", pynvml.NVML_ERROR_NOT_SUPPORTED, index=2)
    assert NvmlProcesses().read(gpus) == {
        UUIDS[0]: Activity((Process(41, 5 * GI, 35),)),
        UUIDS[1]: Activity((Process(42, GI, 0),)),
    }
    nvml.fail("nvmlDeviceGetProcessUtilization", pynvml.NVML_ERROR_NOT_SUPPORTED)
    assert NvmlProcesses().read(gpus)[UUIDS[0]] == Activity((Process(41, 5 * GI),), False)


def test_cards_are_followed_by_uuid(nvml: StandIn, machine: NvmlBackend) -> None:
    before = updated(EMPTY, machine.scan())
    nvml.reset()
    nvml.add(UUIDS[2], "NVIDIA A100-SXM4-80GB", 0, 0x8B, 80 * GI)
    nvml.add(UUIDS[0], "Tesla T4", 1, 0x0F, 15360 * MI)

    after = {gpu.uuid: gpu for gpu in updated(before, machine.scan()).gpus}

    assert [after[uuid].healthy for uuid in UUIDS] == [True, False, True]
    assert (after[UUIDS[0]].minor, after[UUIDS[0]].memory_bytes) == (1, 15 * GI)


@pytest.mark.parametrize("function", ["nvmlDeviceGetCount_v2", "nvmlDeviceGetUUID"])
def test_a_broken_nvml_is_never_a_node_without_gpus(
    nvml: StandIn, machine: NvmlBackend, function: str
) -> None:
    before = updated(EMPTY, machine.scan())
    nvml.fail(function, pynvml.NVML_ERROR_UNKNOWN)
    with pytest.raises(BackendError) as failure:
        machine.scan()
    after = updated(before, Scan((), "", (str(failure.value),)))
    assert [gpu.healthy for gpu in after.gpus] == [False] * 3


def test_a_missing_driver_is_an_error_and_not_a_simulation(nvml: StandIn) -> None:
    nvml.fail("nvmlInitWithFlags", pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
    with pytest.raises(BackendError, match=r"Driver Not Loaded.*--simulate"):
        NvmlBackend().open()


def test_closing_releases_nvml(nvml: StandIn) -> None:
    with closing(NvmlBackend()) as backend:
        backend.open()
        assert nvml.users == 1
    assert nvml.users == 0


def test_simulated_uuids_depend_on_the_node_alone() -> None:
    def uuids(node: str) -> set[str]:
        cards = "t4:1,a30:1,a100-40gb:1,A100-80GB:1, h100:2"
        return {gpu.uuid for gpu in SimulatedBackend(node, cards).scan().gpus}

    assert uuids("a") == uuids("a")
    assert len(uuids("a") | uuids("b")) == 12


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is not MODEL:COUNT"),
        ("t4", "is not MODEL:COUNT"),
        ("t4:0", "is not MODEL:COUNT"),
        ("t4:-1", "is not MODEL:COUNT"),
        ("t4:1,", "is not MODEL:COUNT"),
        ("t4:" + "9" * 5000, "is not MODEL:COUNT"),
        ("a100:1", "no model 'a100'; there are .*a100-40gb"),
        ("t4:60,a30:5", "at most 64"),
    ],
    ids=lambda value: value[:16],
)
def test_a_bad_simulation_is_explained(text: str, message: str) -> None:
    with pytest.raises(UserError, match=message):
        SimulatedBackend("node", text)
