"""Idle timeouts and opportunistic pods, as the API server admits them."""

from gpuslice.domain import names
from tests.stack import pod_manifest
from tests.webhook.test_chart import install  # noqa: F401

GUEST = {names.OPPORTUNISTIC: "true"}


def test_an_opportunistic_pod_reserves_no_compute_and_mistakes_are_named(install):  # noqa: F811
    cluster, manifest = install(), pod_manifest("p", gpu=30, labels=GUEST)
    for _ in range(2):
        pod, said = cluster.kubectl(manifest, "apply")
        limits = pod["spec"]["containers"][0]["resources"]["limits"]
        assert (limits, said) == ({names.GPU_SHARED: "1", names.GPU_MEMORY_RATIO: "30"}, "")
        assert pod["metadata"]["annotations"][names.OPPORTUNISTIC_CORE] == "30"

    for labels, annotations, is_admitted, text in (
        ({}, {names.IDLE_TIMEOUT: "30"}, False, "has no unit"),
        (GUEST, {names.OPPORTUNISTIC_CORE: "0.3"}, False, "is not a percent from 1 to 100"),
        (GUEST, {names.GANG_NAME: "g", names.GANG_SIZE: "2"}, False, "a member of a gang cannot"),
        (GUEST | {names.PREEMPTIBLE: "false"}, {}, True, "is always preemptible"),
        ({names.OPPORTUNISTIC: "yes"}, {}, True, "'yes' has no effect"),
        ({names.IDLE_TIMEOUT: "2h"}, GUEST, True, "move it to the pod's annotations"),
        ({}, {names.OPPORTUNISTIC_CORE: "30"}, True, "has no effect without"),
    ):
        pod, said = cluster.try_out(
            pod_manifest("q", gpu=30, labels=labels, annotations=annotations)
        )
        assert (bool(pod), text in said) == (is_admitted, True), said
