"""What `doctor --probe` makes of its pod's result. tests/platforms runs the pod."""

import pytest

from gpuslice.domain.allocation import Slice
from gpuslice.domain.inventory import Enforcement, Inventory
from gpuslice.domain.quantity import GI
from gpuslice.reports.doctor.probe_verdict import Seen, judge
from tests.stack import cards

GRANT = Slice("GPU-n-1", 0, GI)
GOOD = {"nodes": ["/dev/nvidia1"], "cards": ["GPU-n-1"], "allocated_bytes": GI}
GOOD |= {"fraction_bytes": GI - 4096}


@pytest.mark.parametrize(
    ("seen", "provider", "verdict"),
    [
        ({}, "hami-core", ""),
        ({"allocated_bytes": GI + 1}, "none", "warning: its memory limit did not hold"),
        ({"allocated_bytes": GI + 1}, "vgpu-manager", "fault: its memory limit did not hold"),
        ({"allocated_bytes": 0}, "mps", "fault: could allocate no memory"),
        ({"cards": ["GPU-n-0"]}, "none", "fault: saw GPU-n-0"),
        ({"cards": ["GPU-n-0", "GPU-n-1"]}, "none", "fault: saw GPU-n-0 and GPU-n-1"),
        (
            {"nodes": ["/dev/nvidia0", "/dev/nvidia1"]},
            "none",
            "fault: also had access to /dev/nvidia0",
        ),
        ({"error": "libcuda.so.1: no such file"}, "none", "fault: could not use CUDA: libcuda"),
        ({"fraction_bytes": 16 * GI}, "driver", "fault: FRACTION that comes to 16Gi, not to 1Gi"),
        ({"fraction_bytes": GI // 16}, "driver", "fault: FRACTION that comes to 64Mi"),
    ],
)
def test_each_result_has_its_verdict(seen, provider, verdict):
    inventory = Inventory(gpus=cards("n", 16, 16), enforcement=Enforcement(provider=provider))
    findings = list(judge("n", GRANT, inventory, Seen(**GOOD | seen), Seen(**GOOD)))
    severity, _, words = verdict.partition(": ")
    assert [(it.severity, words in it.problem) for it in findings] == [(severity, True)] * bool(
        verdict
    )


def test_a_neighbour_that_fails_is_a_fault():
    neighbour = Seen(**GOOD | {"allocated_bytes": 0, "error": "cuMemAlloc_v2 failed"})
    (finding,) = judge("n", GRANT, Inventory(gpus=cards("n", 16, 16)), Seen(**GOOD), neighbour)
    assert finding.severity == "fault"
    assert finding.problem.endswith("its neighbour on the card failed: cuMemAlloc_v2 failed")


def test_what_cannot_be_probed_is_said(cluster, gpuslice):
    cluster.add_gpu_node("n", 16, by_agent=True)
    cluster.publish("n", cards("n", 16), by_agent=True, driver="simulated")
    cluster.add_gpu_node("full", 16, by_agent=True)
    cluster.place("hog", "full", 0, memory_gi=16)
    assert gpuslice("doctor", "--node=n").code == 2
    assert "no agent publishes a node named 'm'" in gpuslice("doctor", "--probe", "--node=m").err
    assert "pass --probe-image" in gpuslice("doctor", "--probe").err
    said = gpuslice("doctor", "--probe", "--probe-image=python").said
    assert "Not probed: the cards of n are simulated" in said
    assert "Not probed: no card of full has 2Gi free" in said
