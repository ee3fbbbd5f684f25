"""Memory that no process accounts for, from NVML to the Device."""

import json

import pynvml
import pytest

from gpuslice.domain.inventory import Gpu, Share
from gpuslice.domain.quantity import GI, MI
from gpuslice.kube.devices import DETAILS_ANNOTATION
from gpuslice_nodeagent.hardware.nvml import NvmlBackend
from gpuslice_nodeagent.hardware.processes import NvmlProcesses
from gpuslice_nodeagent.metering.audit import audit_processes
from gpuslice_nodeagent.metering.excess import DampedExcess
from tests.support.cluster import DEVICES, NODES
from tests.support.metered import MeteredNode, bound_pod
from tests.support.wait import eventually

CARD = "GPU-a-0"
SMALL, LARGE = bound_pod("ml/small", "a", 10, 10), bound_pod("lab/large", "a", 50, 40)


@pytest.fixture
def untraced(nvml):
    """Of an 80Gi card with a reserve of 900Mi, and a process that holds 5Gi."""
    nvml.add(CARD, "NVIDIA A100", 0, 1, 80 * GI, 900 * MI)
    nvml.process(0, 41, 5 * GI, 0)
    (backend := NvmlBackend()).open()
    gpus = [Gpu(uuid=CARD, minor=0, memory_bytes=80 * GI)]
    yield lambda: NvmlProcesses().read(gpus)[CARD].untraced_bytes
    backend.close()


def test_the_drivers_reserve_and_overhead_are_not_untraced(nvml, untraced):
    assert untraced() == 0
    nvml.untraced(0, 530 * MI)
    assert untraced() == 0
    nvml.untraced(0, 30 * GI)
    assert untraced() == 30 * GI


def test_a_process_that_ends_between_two_calls_leaves_nothing_untraced(nvml, untraced):
    nvml.end_soon(0)
    assert untraced() == 0


def test_an_old_driver_is_allowed_a_reserve_and_unified_memory_cannot_tell(nvml, untraced):
    nvml.fail("nvmlDeviceGetMemoryInfo_v2", pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
    assert untraced() == 0
    nvml.untraced(0, 30 * GI)
    assert 29 * GI <= untraced() <= 30 * GI
    nvml.fail("nvmlDeviceGetMemoryInfo", pynvml.NVML_ERROR_NOT_SUPPORTED)
    assert untraced() is None


@pytest.mark.parametrize(
    ("uses", "card", "kept"),
    [
        ([], {}, 30),
        ([(LARGE, 0, 1)], {}, 0),
        ([(LARGE, 0, 15)], {}, 5),
        ([(LARGE, 0, 1), (SMALL, 0, 1)], {}, 21),
        ([(LARGE, 0, 1), (SMALL, 0, 0)], {}, 0),
        ([(LARGE, 0, 0)], {}, 30),
        ([(LARGE, 0, 1)], {"host_processes": {7: Share(0, GI)}}, 31),
        ([(LARGE, 0, 1)], {"unseen": {7: Share(0, GI)}}, 30),
    ],
    ids=["leak", "fits", "spills", "either", "one runs", "none runs", "outsider", "unseen"],
)
def test_what_may_lie_outside_every_grant_is_kept_and_nobody_is_blamed(uses, card, kept):
    node = MeteredNode("a")
    node.read(0, *uses, untraced_bytes=30 * GI, **card)
    (excess := DampedExcess(0, {})).update(node.reading)

    assert node.reading.kept_from_new_pods(CARD, 0) == kept * GI
    assert excess.shown == {}
    assert node.values("container_memory_used_bytes") == [use[2] * GI for use in uses]
    findings = "\n".join(audit_processes(node.reading))
    assert (f"no process accounts for is in use on {CARD}" in findings) == bool(kept)


def test_a_later_grant_does_not_cover_a_leak_and_what_is_freed_comes_back():
    node = MeteredNode("a")
    for left in (30, 12, 0):
        node.read(0, (LARGE, 0, 1), untraced_bytes=left * GI)
        assert node.reading.kept_from_new_pods(CARD, 30 * GI) == left * GI
        assert node.values("gpu_memory_used_bytes", uuid=CARD) == [(left + 1) * GI]


def test_a_slice_is_marked_only_by_what_lasts_while_it_has_a_process():
    node = MeteredNode("a")

    def peaks(*seconds, **card):
        for second in seconds:
            node.read(second, (LARGE, 0, 1), (SMALL, 0, 0), **card)
        return node.values("slice_untraced_peak_bytes")

    assert peaks(0, untraced_bytes=None) == []
    assert peaks(2, 4, 6, untraced_bytes=70 * GI) == peaks(8) == [0, 0]
    assert peaks(10, 20, untraced_bytes=30 * GI) == peaks(22) == [30 * GI, 0]


def test_the_device_keeps_it_from_new_pods_while_it_lasts(stack, socket_dir, tmp_path):
    def card():
        annotations = stack.admin.get(f"{DEVICES}/a")["metadata"]["annotations"]
        return next(iter(json.loads(annotations[DETAILS_ANNOTATION]).get("cards", {}).values()), {})

    conditions = tmp_path / "conditions.json"
    conditions.write_text(json.dumps({"version": 1, "cards": [{"minor": 0, "untracedBytes": GI}]}))
    stack.admin.create(NODES, {"metadata": {"name": "a"}})
    (socket_dir / "device-plugins").mkdir()
    agent = stack.start(
        *("agent", "--node-name=a", f"--kubelet-dir={socket_dir}", "--simulate=t4:1"),
        *(f"--simulate-conditions={conditions}", "--meter-seconds=0.1", "--grace-seconds=0"),
    )
    agent.wait_until(lambda: stack.admin.list(DEVICES))
    eventually(lambda: card().get("unmanagedBytes") == GI)
    conditions.write_text('{"version": 1}')
    eventually(lambda: "unmanagedBytes" not in card())
