import pytest

from gpuslice.domain.demand import ContainerDemand, Role
from gpuslice.domain.refusal import Cause, Refusal
from gpuslice.domain.request import GpuRequest
from gpuslice.kube.feed import lacks_room, unbound_pod
from gpuslice.kube.full_pod import FullPod
from tests.build import decode
from tests.stack import pod_manifest

_ABOUT_A_CONTAINER = range(Cause.TOO_FEW_GPUS.value, Cause.SLOTS.value + 1)


def tried(message, reason="Unschedulable", scheduler="gpuslice"):
    condition = {
        "type": "PodScheduled",
        "reason": reason,
        "message": f"0/9 nodes are available: {message}.",
    }
    manifest = pod_manifest("p", gpu=10, spec={"schedulerName": scheduler})
    return lacks_room(
        decode(manifest | {"status": {"conditions": [condition]}}, FullPod), {"gpuslice"}
    )


@pytest.mark.parametrize("cause", Cause)
def test_each_of_our_refusals_is_known_again_whichever_scheduler_quotes_it(cause):
    container = ContainerDemand("main", Role.APP, GpuRequest(memory_ratio=10))
    refusal = Refusal(cause, container if cause.value in _ABOUT_A_CONTAINER else None)
    assert tried(f"9 {refusal}", scheduler="default-scheduler")


def test_a_pod_lacks_room_only_if_one_of_our_schedulers_said_so():
    assert tried("2 Insufficient koordinator.sh/gpu-core, 7 node(s) were unschedulable")
    assert not tried("9 Insufficient koordinator.sh/gpu-core", scheduler="koord-scheduler")
    assert not tried('persistentvolumeclaim "GPU" not found')
    assert not tried("9 Insufficient rdma/hca")
    assert not tried("the pod no longer fits: node(s) had no GPU", reason="SchedulerError")
    assert lacks_room(decode(pod_manifest("p", gpu=10), FullPod), {"gpuslice"}) is None


@pytest.mark.parametrize(("text", "seconds"), [("1970-01-02T00:00:00Z", 86_400), ("soon", 1 << 62)])
def test_a_pod_of_unknown_age_is_the_youngest(text, seconds):
    manifest = pod_manifest("p", gpu=10)
    manifest["metadata"]["creationTimestamp"] = text
    assert unbound_pod(decode(manifest, FullPod)).created == seconds
