"""What a container is given, which slots it is steered to, and when it is turned away."""

from pathlib import Path

import pytest
from msgspec.structs import replace

from gpuslice.domain.allocation import Allocation, Grant, Slice
from gpuslice.domain.demand import Role
from gpuslice.domain.inventory import Gpu, Inventory
from gpuslice.domain.quantity import GI
from gpuslice_nodeagent.handover.choice import as_asked
from gpuslice_nodeagent.handover.edits import hand_over
from gpuslice_nodeagent.kubelet.plugin import to_protobuf
from gpuslice_nodeagent.rpc import deviceplugin_pb2 as pb
from gpuslice_nodeagent.settings.handover import HandOver, parse_strategies
from gpuslice_nodeagent.slices.admission import objection
from gpuslice_nodeagent.slices.slots import preferred_slots

GPUS = {
    "GPU-a": Gpu(uuid="GPU-a", minor=2, memory_bytes=16 * GI),
    "GPU-b": Gpu(uuid="GPU-b", minor=0, memory_bytes=16 * GI),
}
GRANT = Grant("main", Role.APP, (Slice("GPU-a", 30, 100), Slice("GPU-b", 30, 200)))
LIMITS = {"GPUSLICE_MEMORY_BYTES": "100,200", "GPUSLICE_CORE_PERCENT": "30,30"}
CDI_NAMES = [f"k8s.device-plugin.nvidia.com/gpu={uuid}" for uuid in GPUS]


def reply_with(strategies: str, specs: bool = False) -> pb.ContainerAllocateResponse:
    settings = HandOver(
        strategies=parse_strategies(strategies), pass_device_specs=specs, dev_root=Path("/driver")
    )
    return to_protobuf(hand_over("uid", GRANT, GPUS, as_asked(settings), ["dev/nvidiactl"]))


def test_by_environment() -> None:
    assert reply_with("envvar") == pb.ContainerAllocateResponse(
        envs={"NVIDIA_VISIBLE_DEVICES": "GPU-a,GPU-b", **LIMITS}
    )


def test_by_volume_mounts() -> None:
    root = "/var/run/nvidia-container-devices"
    assert reply_with("volume-mounts") == pb.ContainerAllocateResponse(
        envs={"NVIDIA_VISIBLE_DEVICES": root, **LIMITS},
        mounts=[pb.Mount(container_path=f"{root}/{uuid}", host_path="/dev/null") for uuid in GPUS],
    )


def test_by_cdi_alone_there_is_no_device_list_and_no_spec() -> None:
    reply = reply_with("cdi-cri,cdi-annotations", specs=True)
    ((key, value),) = reply.annotations.items()
    assert key.startswith("cdi.k8s.io/nvidia-device-plugin_")
    assert len(key.partition("/")[2]) <= 63
    assert value.split(",") == [device.name for device in reply.cdi_devices] == CDI_NAMES
    assert (dict(reply.envs), list(reply.devices)) == (LIMITS, [])


def test_device_specs_follow_the_minor() -> None:
    specs = reply_with("envvar", specs=True).devices
    assert [(spec.container_path, spec.host_path, spec.permissions) for spec in specs] == [
        (f"/dev/{name}", f"/driver/dev/{name}", "rw")
        for name in ("nvidiactl", "nvidia2", "nvidia0")
    ]


@pytest.mark.parametrize(
    ("cards", "required", "wanted"),
    [
        (["b"], [], ["b::0"]),
        (["b", "a"], [], ["b::0", "a::0"]),
        (["a", "b"], ["a::1"], ["a::1", "b::0"]),
        (["b"], ["a::1"], ["a::1"]),
        (["full", "b"], [], ["b::0"]),
    ],
)
def test_slots_are_steered_to_the_granted_cards(
    cards: list[str], required: list[str], wanted: list[str]
) -> None:
    available = ["a::0", "a::1", "b::1", "b::0"]
    assert preferred_slots(cards, available, required, len(cards)) == wanted


def taking(*containers: tuple[Role, int, int], uuid: str = "GPU-a") -> Allocation:
    grants = tuple(
        Grant(f"c{n}", role, (Slice(uuid, core, gibibytes * GI),))
        for n, (role, core, gibibytes) in enumerate(containers)
    )
    return Allocation(pod_uid="uid", node="node", grants=grants)


@pytest.mark.parametrize(
    ("allocation", "verdict"),
    [
        (taking((Role.APP, 50, 10)), None),
        (taking((Role.INIT, 50, 10), (Role.APP, 50, 10)), None),
        (taking((Role.APP, 100, 16), uuid="GPU-b"), None),
        (taking((Role.SIDECAR, 0, 1), (Role.APP, 0, 10)), "oversold"),
        (taking((Role.APP, 51, 1)), "oversold"),
        (taking((Role.APP, 0, 0)), "no memory size"),
        (taking((Role.APP, 1, 1), uuid="GPU-z"), "no GPU GPU-z"),
    ],
)
def test_beside_a_pod_with_half_the_compute_and_6gi(
    allocation: Allocation, verdict: str | None
) -> None:
    reason = objection(
        allocation, [taking((Role.APP, 50, 6))], Inventory(gpus=tuple(GPUS.values()))
    )
    assert reason is None if verdict is None else verdict in (reason or "")


def test_a_card_of_unknown_size_takes_one_container_and_a_lost_card_none() -> None:
    whole, card = taking((Role.APP, 0, 0)), replace(GPUS["GPU-a"], memory_bytes=0)
    assert objection(whole, [], Inventory(gpus=(card,))) is None
    assert "oversold" in str(objection(whole, [whole], Inventory(gpus=(card,))))
    lost = Inventory(gpus=(replace(card, healthy=False, note="lost"),))
    assert objection(whole, [], lost) == "GPU-a is out of service (lost)"
