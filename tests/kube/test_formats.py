"""What releases store. The literal texts here must stay readable for ever."""

import json

import pytest
from msgspec.structs import replace

from gpuslice.domain import names
from gpuslice.domain.allocation import decode_allocation, encode_allocation
from gpuslice.domain.inventory import Gpu, Inventory, Mode, Share
from gpuslice.domain.koordinator_record import encode_koordinator_record
from gpuslice.domain.quantity import GI
from gpuslice.kube.devices import DeviceError, device_manifest, inventory_of
from gpuslice.kube.objects import Device
from gpuslice.kube.pods import footprint_on_node
from gpuslice.scheduling.promise import Promise, State
from tests.build import decode, ledger_with
from tests.stack import cards, limits, pod_manifest

RECORD_V1 = (
    '{"version":1,"podUid":"uid-1","node":"n","grants":[{"container":"main","role":"app",'
    '"slices":[{"uuid":"GPU-n-0","core":30,"memoryBytes":4294967296}]}]}'
)
DEVICE_V1 = {
    "metadata": {
        "name": "n",
        "labels": {
            "gpuslice.io/agent": "1",
            "node.koordinator.sh/gpu-vendor": "nvidia",
            "node.koordinator.sh/gpu-driver-version": "580.1",
        },
        "annotations": {
            "gpuslice.io/cards": '{"version":1,"cards":{"GPU-a":{"nvlinks":{"GPU-b":4}}}}'
        },
    },
    "spec": {
        "devices": [
            {
                "type": "gpu",
                "id": "GPU-a",
                "minor": 2,
                "health": True,
                "labels": {"gpuslice.io/model": "Tesla-T4", "gpuslice.io/mode": "slices"},
                "resources": limits(core=100, ratio=100, memory="15Gi"),
                "topology": {"socketID": -1, "nodeID": 1, "pcieID": "pci0", "busID": "0000:3b"},
            }
        ]
    },
}
HELD = (("GPU-n-0", Share(30, 4 * GI, 1)),)


def footprint(annotations, **amounts):
    amounts = amounts or {"core": 30, "memory": "4Gi"}
    manifest = pod_manifest("p", annotations=annotations, spec={"nodeName": "n"}, **amounts)
    manifest["metadata"]["uid"] = "uid-1"
    return footprint_on_node(decode(manifest))


def koordinator(**entry):
    entry = {"minor": 0, "resources": limits(core=30, ratio=25, memory="4Gi")} | entry
    return {names.KOORDINATOR_ALLOCATION: json.dumps({"gpu": [entry]})}


def test_allocation_version_1():
    assert footprint({names.ALLOCATION: RECORD_V1}).shares == HELD
    assert encode_allocation(decode_allocation(RECORD_V1)) == RECORD_V1


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ("", "malformed"),
        ("null", "malformed"),
        (RECORD_V1[:-9], "malformed"),
        ('{"x":' + "[" * 100_000, "malformed"),
        (RECORD_V1.replace('"version":1', '"version":2'), "version is 2"),
        (RECORD_V1.replace("uid-1", "uid-2"), "another pod"),
        (RECORD_V1.replace('"node":"n"', '"node":"m"'), "another pod or node"),
        (RECORD_V1.replace("4294967296", "1"), "differs"),
        (RECORD_V1.replace("4294967296", "-4294967296"), "differs"),
        (RECORD_V1.replace('"core":30', '"core":0'), "differs"),
        (RECORD_V1.replace('"app"', '"init"'), "does not list"),
        ('{"version":1,"podUid":"uid-1","node":"n","grants":[]}', "does not list"),
    ],
    ids=lambda value: value[:30],
)
def test_a_corrupt_record_is_a_fault_even_beside_a_good_koordinator_one(record, cause):
    assert cause in footprint({names.ALLOCATION: record, **koordinator(id="GPU-n-0")}).fault


def test_a_record_whose_card_or_size_was_edited_frees_nothing():
    moved = {names.ALLOCATION: RECORD_V1.replace("GPU-n-0", "GPU-x"), **koordinator(id="GPU-n-0")}
    assert HELD[0] in footprint(moved).shares
    shrunk = {names.ALLOCATION: RECORD_V1.replace("4294967296", "1"), **koordinator(id="GPU-n-0")}
    assert footprint(shrunk, core=30, ratio=25).shares == HELD
    absurd = {names.ALLOCATION: RECORD_V1.replace("4294967296", "9" * 30)}
    assert footprint(absurd, core=30, ratio=25).fault


def test_a_gpu_pod_without_a_record_is_a_fault_and_other_pods_hold_nothing():
    assert "missing" in footprint({}).fault
    forged = {names.ALLOCATION: RECORD_V1, **koordinator(id="GPU-n-0")}
    for nothing in (footprint(forged, cpu=1), footprint({}, nvidia=1)):
        assert (nothing.shares, nothing.fault) == ((), "")


def test_pods_that_koordinator_placed_are_counted_by_uuid_or_minor():
    assert footprint(koordinator(id="GPU-n-0"), nvidia=1).shares == HELD
    ledger = ledger_with(n=cards("n", 16, 16))
    ledger.put("uid-1", Promise(state=State.BOUND, footprint=footprint(koordinator(minor=1))))
    assert ledger.placer.node("n").used == (Share(), HELD[0][1])
    assert footprint(koordinator(resources=limits(memory=-1))).fault


def test_koordinators_record_gives_back_the_ratio_asked_for():
    text = encode_koordinator_record(
        {"GPU-n-0": Share(0, 16 * GI * 33 // 100, 1)}, Inventory(gpus=cards("n", 16))
    )
    resources = limits(ratio=33, memory=5669356830)
    assert json.loads(text) == {"gpu": [{"minor": 0, "id": "GPU-n-0", "resources": resources}]}


def test_device_version_1():
    gpu = Gpu(
        uuid="GPU-a",
        minor=2,
        model="Tesla-T4",
        memory_bytes=15 * GI,
        numa_node=1,
        pcie_id="pci0",
        bus_id="0000:3b",
        nvlinks=(("GPU-b", 4),),
    )
    assert inventory_of(decode(DEVICE_V1, Device)) == Inventory(gpus=(gpu,), driver_version="580.1")
    sick = Inventory(gpus=(gpu, replace(gpu, uuid="GPU-b", healthy=False, note="lost")))
    assert inventory_of(decode(device_manifest("n", "uid", sick, "now"), Device)) == sick


def test_a_device_from_koordlet():
    gpu = {"type": "gpu", "id": "GPU-a", "health": True, "resources": limits(memory="16Gi")}
    device = {
        "metadata": {"labels": {names.MODEL_LABEL: "A30"}},
        "spec": {"devices": [gpu, {"type": "rdma", "health": True}]},
    }
    inventory = inventory_of(decode(device, Device))
    assert inventory.gpus == (Gpu(uuid="GPU-a", minor=0, model="A30", memory_bytes=16 * GI),)
    assert not inventory.served_by_agent


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"15Gi"', '"-1"', "gpu-memory of GPU"),
        ('"15Gi"', '"1e99"', "exponent"),
        ('"minor": 2', '"minor": "2"', "malformed"),
        ('"id": "GPU-a"', '"id": ""', "no id"),
        ('agent": "1"', 'agent": "2"', "version"),
    ],
)
def test_a_corrupt_device_names_its_fault(old, new, cause):
    with pytest.raises(DeviceError, match=cause):
        inventory_of(decode(json.loads(json.dumps(DEVICE_V1).replace(old, new)), Device))


def test_a_mode_from_a_later_version_is_not_sold():
    device = json.loads(json.dumps(DEVICE_V1).replace('"slices"', '"future"'))
    (gpu,) = inventory_of(decode(device, Device)).gpus
    assert (gpu.mode, gpu.in_service) == (Mode.UNKNOWN, False)
