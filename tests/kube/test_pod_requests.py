import pytest

from gpuslice.kube.fit.totals import requests_of
from gpuslice.kube.full_pod import LivePod
from gpuslice.kube.pod_requests import pod_requests, thousandths
from gpuslice.kube.pods import demand_of, footprint_on_node
from tests.build import decode
from tests.stack import container, pod_manifest
from tests.support.cluster import PODS

INFEASIBLE = {"conditions": [{"type": "PodResizePending", "reason": "Infeasible"}]}
DEFERRED = {"conditions": [{"type": "PodResizePending", "reason": "Deferred"}]}


def pod(*containers, status=None, **spec):
    return decode(pod_manifest("p", *containers, spec=spec) | {"status": status or {}}, LivePod)


def reported(name, in_force, accepted):
    requests = {"requests": {"cpu": str(in_force)}}
    return {"name": name, "resources": requests, "allocatedResources": {"cpu": str(accepted)}}


@pytest.mark.parametrize(
    ("inits", "cpus"),
    [
        ([], 3),
        ([container("init", cpu=5)], 5),
        ([container("side", sidecar=True, cpu=1)], 4),
        ([container("side", sidecar=True, cpu=1), container("init", cpu=5)], 6),
        ([container("init", cpu=5), container("side", sidecar=True, cpu=1)], 5),
    ],
)
def test_an_init_container_counts_beside_the_sidecars_before_it(inits, cpus):
    apps = container("a", cpu=1), container("b", cpu=2)
    requests = pod_requests(pod(*apps, initContainers=inits, overhead={"cpu": "250m"}))
    assert requests == {"cpu": cpus * 1000 + 250}


def test_a_request_wins_over_its_limit_and_bytes_are_rounded_up_once():
    resources = {"requests": {"cpu": "0", "memory": "300m"}, "limits": {"cpu": "8"}}
    containers = ({"name": name, "resources": resources} for name in "ab")
    assert requests_of(pod(*containers)) == {"memory": 1000, "pods": 1000}


@pytest.mark.parametrize(
    ("asked", "in_force", "accepted", "resize", "cpus"),
    [
        (8, 2, 2, DEFERRED, 8),
        (8, 2, 2, INFEASIBLE, 2),
        (8, 2, 2, {"resize": "Infeasible"}, 2),
        (8, 2, 4, INFEASIBLE, 4),
        (1, 2, 1, {}, 2),
        (1, 2, 4, {}, 4),
    ],
)
@pytest.mark.parametrize("part", ["container", "sidecar", "init container", "pod"])
def test_a_resize_counts_the_larger_size_unless_it_is_infeasible(
    asked, in_force, accepted, resize, cpus, part
):
    resized, status = (
        container("c", part == "sidecar", cpu=asked),
        reported("c", in_force, accepted),
    )
    if part == "pod":
        live = pod(status=resize | status, resources={"requests": {"cpu": str(asked)}})
    elif part == "container":
        live = pod(resized, status=resize | {"containerStatuses": [status]})
    else:
        live = pod(status=resize | {"initContainerStatuses": [status]}, initContainers=[resized])
    assert pod_requests(live) == {"cpu": cpus * 1000}


def test_the_spec_counts_where_the_kubelet_reports_no_size():
    status = INFEASIBLE | {"containerStatuses": [{"name": "main"}]}
    assert pod_requests(pod(container(cpu=2), status=status)) == {"cpu": 2000}


def test_the_pods_own_status_counts_only_for_what_it_asks_as_a_whole():
    totals = {"cpu": "3", "memory": "2Ki"}
    status = {"resources": {"requests": totals}, "allocatedResources": totals}
    live = pod(container(cpu=1, ram="1Ki"), status=status, resources={"requests": {"cpu": "2"}})
    assert pod_requests(live) == {"cpu": 3000, "memory": 1024_000}


def test_the_pods_own_requests_replace_its_containers_in_the_ledger_too():
    shared = {"requests": {"cpu": "8", "memory": "1Ki"}}
    live = pod(container(cpu=2, gpu=30), resources=shared, overhead={"cpu": "1"})
    assert pod_requests(live) == {"cpu": 9000, "memory": 1024_000, "koordinator.sh/gpu": 30_000}
    for amounts in (demand_of(live), footprint_on_node(live)):
        assert (amounts.cpu_millis, amounts.ram_bytes) == (9000, 1024)


@pytest.mark.parametrize(
    ("amounts", "shared"),
    [
        ({}, {"limits": {"cpu": "8", "memory": "1Gi"}}),
        ({"cpu": 2}, {"limits": {"cpu": "8", "memory": "1Gi"}}),
        ({"cpu": 0}, {"limits": {"cpu": "8"}}),
        ({"cpu": 2}, {"requests": {"cpu": "4"}, "limits": {"cpu": "8"}}),
        ({"cpu": 2, "hugepages-2Mi": "2Mi"}, {"limits": {"cpu": "8", "hugepages-2Mi": "8Mi"}}),
    ],
)
def test_a_manifest_asks_for_what_the_api_server_makes_of_it(control_plane, amounts, shared):
    manifest = pod_manifest("p", spec={"resources": shared}, **amounts)
    stored = control_plane.admin.create(f"{PODS}?dryRun=All", manifest)
    defaulted = thousandths(stored["spec"]["resources"]["requests"])
    assert pod_requests(decode(manifest, LivePod)) == defaulted
