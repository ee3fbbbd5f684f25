"""From processes to containers, findings and the Device."""

from pathlib import Path

import msgspec
import pytest

from gpuslice.domain import names
from gpuslice.domain.allocation import Slice, encode_allocation
from gpuslice.domain.inventory import Share
from gpuslice.domain.quantity import GI, MI
from gpuslice_nodeagent.hardware.processes import Activity, Process
from gpuslice_nodeagent.kubelet.checkpoint import CheckpointEntry
from gpuslice_nodeagent.metering.audit import audit_hand_overs, audit_processes
from gpuslice_nodeagent.metering.cgroups import container_in, find_cpu_group, is_mps_server
from gpuslice_nodeagent.metering.debounce import DebouncedBytes, Debouncer
from gpuslice_nodeagent.metering.overuse import over_grant
from gpuslice_nodeagent.metering.reading import Reading, attribute, metered_containers
from gpuslice_nodeagent.pods.identify import KnownPod
from gpuslice_nodeagent.pods.node_pod import NodePod
from gpuslice_nodeagent.pods.receipts import receipt
from gpuslice_nodeagent.pods.watch import PodRecord
from tests.support.grants import allocation_on, slice_limits
from tests.support.kubelet import container, pod

ID, OTHER = "a" * 64, "b" * 64
SLICE = "kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod1_2.slice"


@pytest.mark.parametrize(
    ("text", "found"),
    [
        (f"0::/{SLICE}/cri-containerd-{ID}.scope", ID),
        (f"0::/../../{SLICE}/crio-{ID}.scope/container", ID),
        (f"0::/kubepods/burstable/pod1-2/crio-{ID}", ID),
        (f"9:name=systemd:/\n4:cpu,cpuacct:/kubepods/pod1-2/{ID}\n0::/", ID),
        (f"3:cpu:/system.slice/containerd.service/kubepods-pod1.slice:cri-containerd:{ID}", ID),
        (f"0::/kubepods/pod1-2/{ID}/docker/{OTHER}", ID),
        (f"0::/{SLICE}/crio-conmon-{ID}.scope", ""),
        ("0::/user.slice/user-1000.slice/session-3.scope", ""),
    ],
)
def test_a_process_is_traced_to_its_container(text: str, found: str) -> None:
    assert container_in(text) == found


def test_a_cgroup_v2_limit_keeps_its_period(tmp_path: Path) -> None:
    (tmp_path / "cgroup.controllers").touch()
    (tmp_path / SLICE / f"crio-conmon-{ID}.scope").mkdir(parents=True)
    (directory := tmp_path / SLICE / f"crio-{ID}.scope").mkdir()
    (directory / "cpu.max").write_text("max 50000\n")
    (directory / "cpu.stat").write_text("usage_usec 2500000\nuser_usec 1\n")

    group = find_cpu_group(tmp_path, ID)
    group.limit(150)

    assert ((directory / "cpu.max").read_text(), group.used_seconds()) == ("75000 50000", 2.5)
    assert find_cpu_group(tmp_path, OTHER) is None


def placed(card: str, handed: str) -> tuple[dict[str, PodRecord], list[CheckpointEntry]]:
    """A pod of a 1Gi slice and a CPU sidecar, annotated with one card and handed another."""
    manifest = pod("p", container("main", slice_limits(1024)), container("side"), nodeName="node")
    manifest["metadata"] |= {"uid": "u", "namespace": "ns"}
    allocation = allocation_on(manifest, "node", [card])
    manifest["metadata"]["annotations"] = {names.ALLOCATION: encode_allocation(allocation)}
    ids = {"main": f"containerd://{ID}", "side": f"cri-o://{OTHER}"}
    statuses = [{"name": name, "containerID": value} for name, value in ids.items()]
    stored = msgspec.convert(manifest | {"status": {"containerStatuses": statuses}}, NodePod)
    known = KnownPod("u", "ns", "p", {"main": 1, "side": 0}, started=True)
    given = receipt(allocation_on(manifest, "node", [handed]), "main")
    return {"u": PodRecord(known, allocation, stored)}, [
        CheckpointEntry("u", "main", frozenset("x"), given)
    ]


def test_use_is_summed_by_container_and_the_rest_is_unmanaged() -> None:
    containers = metered_containers(*placed("A", "A"))
    on_a = (Process(1, 600 * MI, 5), Process(2, 600 * MI, 7), Process(3, GI), Process(4, 2 * GI))
    activity = {"A": Activity(on_a), "B": Activity((Process(1, 3 * GI), Process(5, 9 * GI)))}
    owners = {1: ID, 2: ID, 3: OTHER, 4: "", 5: None}

    reading = Reading(0, containers, attribute(activity, owners, list(containers.values())))

    assert reading.cards["A"].granted == {("u", "main"): Share(12, 1200 * MI)}
    assert [card.unmanaged.memory_bytes for card in reading.cards.values()] == [3 * GI, 3 * GI]
    assert list(over_grant(reading)) == [(("u", "main"), Slice("A", 10, GI))]
    assert [finding.split(";")[0] for finding in audit_processes(reading)] == [
        "container side of pod ns/p uses A, which it was not granted",
        "processes of no pod hold memory on A",
        "container main of pod ns/p uses B, which it was not granted",
        "the agent cannot see the processes on B",
    ]


def test_an_mps_share_is_metered_and_the_server_is_not_reported() -> None:
    pods, _ = placed("A", "A")
    told = {names.CORE_PERCENT_ENV: "12", names.MEMORY_BYTES_ENV: str(10 * GI)}
    share = CheckpointEntry("u", "side", frozenset({"B::0"}), {}, "nvidia.com/gpu-10gb", told)
    containers = metered_containers(pods, [share])
    # Each client keeps to the cap. The second has taken the server's name.
    activity = {"B": Activity((Process(1, 6 * GI), Process(2, 6 * GI), Process(3, 30 * MI)))}

    cards = attribute(activity, {1: OTHER, 2: OTHER, 3: ID}, list(containers.values()), {2, 3})

    reading = Reading(0, containers, cards)
    assert list(over_grant(reading)) == [(("u", "side"), Slice("B", 12, 10 * GI))]
    assert cards["B"].unmanaged.memory_bytes == 30 * MI
    assert list(audit_processes(reading)) == []


def test_an_mps_server_is_known_by_its_name(tmp_path: Path) -> None:
    for pid, name in ((1, "nvidia-cuda-mps"), (2, "python3")):
        (tmp_path / str(pid)).mkdir()
        (tmp_path / str(pid) / "comm").write_text(f"{name}\n")
    assert [is_mps_server(tmp_path, pid) for pid in (1, 2, 3)] == [True, False, False]


def test_the_audit_holds_annotations_to_the_checkpoint() -> None:
    pods, checkpoint = placed("A", "A")
    assert list(audit_hand_overs(pods, checkpoint)) == []
    assert "ns/p started without the agent" in next(audit_hand_overs(pods, []))
    assert "handed pod ns/p another slice" in next(audit_hand_overs(*placed("A", "B")))
    assert metered_containers(*placed("A", "B"))["u", "main"].slices[0].uuid == "B"


def test_only_what_lasts_is_passed_on() -> None:
    lasting = Debouncer[str](30)
    seen = {0: "ab", 20: "a", 25: "ab", 30: "ab", 55: "b"}
    assert [lasting.settled(keys, now) for now, keys in seen.items()] == [set()] * 3 + [
        {"a"},
        {"b"},
    ]


def test_unmanaged_memory_moves_rarely() -> None:
    steady = DebouncedBytes(30, {})

    def after(*mebibytes: int) -> list[int]:
        shown = []
        for amount in mebibytes:
            after.now += 20
            steady.update({"A": amount * MI}, after.now)
            shown.append(steady.shown.get("A", 0) // MI)
        return shown

    after.now = 0
    assert after(5, 200, 200, 9000, 9000, 0) == [0] * 6
    assert after(1030, 1030, 1030) == [0, 0, 1280]
    assert after(1020, 1020, 1020, 1100, 0, 1100) == [1280] * 6
    assert after(500, 500, 500, 10, 10, 10) == [1280, 1280, 512, 512, 512, 0]
