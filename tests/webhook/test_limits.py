"""Memory limits, in our words and KAI's, and the growth that a ResourceQuota does not see."""

import msgspec
import pytest

from gpuslice.domain import names
from gpuslice.domain.inventory import Inventory, QuotaScope, Resized
from gpuslice.domain.memory_limit import MemoryLimit
from gpuslice.domain.quantity import GI
from gpuslice.domain.request import RequestError
from gpuslice.kube.devices import device_manifest, inventory_of
from gpuslice.kube.objects import Device
from gpuslice.kube.resource_quotas import Quota
from gpuslice_extender.webhook.gpu_nodes import summarise
from gpuslice_extender.webhook.quota import check_growth
from tests.build import decode
from tests.stack import limits
from tests.webhook.test_peers import admit, warning

REQUEST, LIMIT = (f"nvidia.com/container.main.gpu-memory.{it}" for it in ("request", "limit"))
PORTION = "kai.scheduler/container.main.gpu-memory.portion.limit"


@pytest.mark.parametrize(
    ("details", "asked", "limit"),
    [
        ({"annotations": {"gpu-memory": "4096", LIMIT: "8Gi"}}, {"memory": "4Gi"}, (8 * GI, 0)),
        ({"annotations": {REQUEST: "4Gi", LIMIT: "80G"}}, {"memory": "4Gi"}, (80 * 10**9, 0)),
        ({"annotations": {LIMIT: "8Gi"}}, {"memory": "8Gi"}, (8 * GI, 0)),
        ({"annotations": {"gpu-fraction": ".5", PORTION: "0.8"}}, {"ratio": 50}, (0, 80)),
        ({"annotations": {"gpu-fraction": ".5", PORTION: "1"}}, {"ratio": 50}, (0, 100)),
        ({"memory": "4Gi", "annotations": {LIMIT: "8Gi"}}, {"memory": "4Gi"}, (8 * GI, 0)),
        ({"ratio": 9, "annotations": {names.MEMORY_LIMIT: "8Gi"}}, {"ratio": 9}, (8 * GI, 0)),
    ],
)
def test_the_request_is_what_is_counted(details, asked, limit):
    mutation, pod = admit(**details)
    assert pod["spec"]["containers"][0]["resources"]["limits"] == limits(shared=1, **asked)
    assert (mutation.demand.memory_limit, mutation.warnings) == (MemoryLimit(*limit), [])


@pytest.mark.parametrize(
    ("annotations", "cause"),
    [
        ({"gpu-memory": "4096", names.MEMORY_LIMIT: "3Gi"}, "less than the 4Gi"),
        ({"gpu-fraction": "0.5", PORTION: "0.4"}, "less than the 50%"),
        ({"gpu-fraction": "0.5", PORTION: "80"}, "between 0 and 1"),
        ({"gpu-fraction": "0.5", PORTION: "0.8", LIMIT: "8Gi"}, "two limits"),
        ({"gpu-fraction": "0.5", LIMIT.replace("main", "x"): "8Gi"}, "no container 'x'"),
        ({"gpu-memory": "1", REQUEST: "1Gi"}, "different sizes"),
        ({REQUEST: "1Gi", REQUEST.replace("main", "x"): "1Gi"}, "cannot be combined"),
        ({REQUEST: "1Gi", "gpu-fraction-container-name": "x"}, "different containers"),
        ({LIMIT: "8Gi", names.MEMORY_LIMIT: "9Gi"}, "cannot be combined"),
    ],
)
def test_a_limit_that_cannot_hold_is_refused(annotations, cause):
    with pytest.raises(RequestError, match=cause):
        admit(annotations=annotations)


@pytest.mark.parametrize("older", [{"gpu-memory": "4096"}, {"gpu-fraction": "0.5"}])
def test_a_containers_request_counts_beside_kais_older_annotations(older):
    _, pod = admit(annotations=older | {REQUEST: "4Gi"})
    assert pod["spec"]["containers"][0]["resources"]["limits"] == limits(shared=1, memory="4Gi")


def test_a_misplaced_limit_is_named_and_a_new_pod_brings_no_resize():
    assert "annotations" in warning(gpu=30, labels={names.MEMORY_LIMIT: "8Gi"})
    _, pod = admit(gpu=30, annotations={names.RESIZE: "memory=1Gi"})
    assert names.RESIZE not in pod["metadata"]["annotations"]


HIGH = {"scopeName": "PriorityClass", "operator": "In", "values": ["high"]}


@pytest.mark.parametrize(
    ("scopes", "left"),
    [
        ({}, 5),
        ({"scopeSelector": {"matchExpressions": [HIGH]}}, 10),
        ({"scopes": ["NotTerminating"]}, 15),
        ({"scopes": ["Terminating"]}, None),
    ],
)
def test_a_new_pod_must_fit_its_quota_beside_the_growth_of_those_it_covers(scopes, left):
    key, size = f"requests.{names.GPU_MEMORY}", names.GPU_MEMORY
    stored = {"spec": {"hard": {key: "40Gi"}} | scopes, "status": {"used": {key: "20Gi"}}}
    quotas = [msgspec.convert(stored | {"metadata": {"namespace": "ns"}}, Quota)]
    growth = (
        (QuotaScope("ns", "high", True), {size: 5 * GI}),
        (QuotaScope("ns"), {size: GI * 5 // 2}),
    )
    published = device_manifest("n", "uid", Inventory(gpus=(), resized=Resized({}, growth)), "now")
    grown = summarise([inventory_of(decode(published, Device))] * 2, "").grown["ns"]

    def check(gibibytes):
        check_growth(
            admit(memory=f"{gibibytes}Gi")[0].demand, QuotaScope("ns", "high"), quotas, grown
        )

    check(left or 50)
    if left:
        with pytest.raises(RequestError, match=f"has {left}Gi of .* takes {left + 1}Gi more"):
            check(left + 1)
