"""What `status`, `top` and `doctor` call free, idle or sound is so. These need no cluster."""

import pytest
from msgspec.structs import replace

from gpuslice.cli.output import Screen
from gpuslice.cli.text.status import usage_lines
from gpuslice.cli.text.top import top_lines
from gpuslice.domain import names
from gpuslice.domain.inventory import Inventory
from gpuslice.domain.kept_room import Kept, KeptFor, KeptSlice, encode_kept
from gpuslice.domain.quantity import GI
from gpuslice.domain.site import Site, encode_site
from gpuslice.kube.api import KubeError
from gpuslice.kube.devices import device_manifest
from gpuslice.kube.elastic_quotas import ELASTIC_QUOTAS
from gpuslice.reports.doctor.node_checks import check_agents
from gpuslice.reports.own.sight import Sight
from gpuslice.reports.status.cards import Selection, usage_of
from gpuslice.reports.usage.metering import metering_of
from gpuslice.reports.usage.top import top_of
from tests.stack import cards, pod_manifest
from tests.support.fleet import Fleet
from tests.support.quotas import koordinators, stored


@pytest.fixture
def fleet():
    """Node a has 10Gi free, and b an empty card of 80Gi."""
    fleet = Fleet()
    fleet.add_node("a", cards("a", 16))
    fleet.add_node("b", cards("b", 80))
    fleet.place("red/web", "a", 0, 10, 6, uses=(8, 1))
    return fleet


def usage(fleet):
    return usage_of(fleet.snapshot(), Selection())


def said(lines):
    return " ".join(" ".join(lines).split())


def status(fleet):
    return said(
        usage_lines(usage(fleet), Screen(), every_card=True, wanted=Selection(), has_gpus=True)
    )


def tainted(key, effect="NoSchedule"):
    return lambda fleet: fleet.nodes[1].update(spec={"taints": [{"key": key, "effect": effect}]})


def publish(fleet, gpus, *, by_agent):
    inventory = Inventory(gpus=gpus, served_by_agent=by_agent)
    fleet.devices[1] = device_manifest("b", "b", inventory, "2026-01-01T00:00:00Z")


def agent_down(fleet):
    publish(fleet, cards("b", 80), by_agent=True)
    fleet.nodes[1]["status"]["allocatable"][names.GPU_SHARED] = "0"


def reserved(fleet):
    condition = fleet.submit("red/big", 100, 80, reserves="b")["status"]["conditions"][0]
    condition["message"] = encode_site(Site("b", ("GPU-b-0",)))


def kept(gi, **more):
    def keep(fleet):
        fleet.submit("red/big", 0, gi)
        slices = (KeptSlice("GPU-b-0", 0, gi * GI, 1),)
        room = Kept(kept_for=KeptFor.POD, uid="red/big", namespace="red", slices=slices, **more)
        fleet.nodes[1]["metadata"]["annotations"] = {names.KEPT_ROOM: encode_kept([room])}

    return keep


def outsiders(fleet):
    publish(fleet, (replace(cards("b", 80)[0], unmanaged_bytes=80 * GI),), by_agent=True)


@pytest.mark.parametrize(
    ("change", "closed", "is_listed"),
    [
        (tainted("node.kubernetes.io/unreachable", "NoExecute"), "the node is unreachable", True),
        (tainted("node.kubernetes.io/not-ready"), "the node is not ready", True),
        (tainted("ToBeDeletedByClusterAutoscaler"), "the node is being removed", True),
        (lambda it: it.nodes[1].update(spec={"unschedulable": True}), "the node is cordoned", True),
        (agent_down, "its agent is down", True),
        (reserved, "it is reserved for a pod that waits", False),
        (
            lambda it: it.submit("red/big", 100, 80, reserves="b"),
            "it is reserved for a pod that waits",
            False,
        ),
        (kept(1, closes_node=True), "the node is kept for a pod that waits", False),
        (kept(80), "", False),
        (outsiders, "", False),
    ],
)
def test_room_that_cannot_be_had_is_not_free(fleet, change, closed, is_listed):
    change(fleet)
    report = usage(fleet)
    totals, (card,) = report.totals, report.nodes[1].cards
    assert (card.closed, card.free_memory_bytes, card.free_core) == (closed, 0, 0)
    assert report.nodes[1].fault == closed * is_listed
    assert (totals.free_memory_bytes, totals.most_whole_cards_on_a_node) == (10 * GI, 0)
    assert (totals.largest_slice.node, totals.largest_slice.core) == ("a", 90)


def test_a_taint_that_gpu_pods_tolerate_closes_nothing_and_kept_room_only_its_own_part(fleet):
    tainted(names.NVIDIA_GPU)(fleet)
    kept(30)(fleet)
    assert usage(fleet).totals.largest_slice.memory_bytes == 50 * GI
    del fleet.pods[-1]
    assert usage(fleet).totals.largest_slice.memory_bytes == 80 * GI


def test_doctor_names_a_node_that_is_unreachable(fleet):
    assert list(check_agents(fleet.snapshot())) == []
    tainted("node.kubernetes.io/unreachable")(fleet)
    (finding,) = check_agents(fleet.snapshot())
    assert finding.problem == "b is unreachable, so its cards take no new pods."


def test_nodes_are_in_the_order_of_their_numbers(fleet):
    for name in ("n-10", "n-2", "n-1"):
        fleet.add_node(name, cards(name, 16))
    assert [it.name for it in usage(fleet).nodes] == ["a", "b", "n-1", "n-2", "n-10"]


def test_a_pod_waits_for_nvidias_resource_too_but_not_once_it_is_deleted(fleet):
    fleet.pods.append(pod_manifest("plain", **{names.NVIDIA_GPU: 1}))
    fleet.submit("red/gone")
    for pod in (fleet.pods[0], fleet.pods[-1]):
        pod["metadata"]["deletionTimestamp"] = "2026-01-01T00:00:00Z"
    assert usage(fleet).totals.waiting_pods == 1
    assert "red/web 10%, 6Gi, terminating" in status(fleet)


def test_a_team_over_its_max_and_a_malformed_quota_are_marked(fleet):
    fleet.quotas += [
        koordinators("red", 0, "100m", namespace="red"),
        koordinators("blue", 0, "many", namespace="blue"),
        stored(ELASTIC_QUOTAS, "z", {"max": {names.NVIDIA_GPU: 1}}, "green"),
        stored(ELASTIC_QUOTAS, "zz", {"max": {names.NVIDIA_GPU: 1}}, "green"),
    ]
    text = status(fleet)
    assert (text.count("is over its max"), "team red is over its max" in text) == (1, True)
    assert "the quota of team blue has a fault" in text
    assert "ElasticQuota green/zz: namespace green is already under" in text
    seen = (Sight.of(fleet.snapshot(), [it]).usage(usage(fleet)) for it in ("red", "green"))
    assert [len(it.quota_faults) for it in seen] == [0, 1]


def top(fleet):
    silent, snapshot = KubeError("503"), fleet.snapshot()
    answers = {it: "\n".join(fleet.metrics.get(it, ())) or silent for it in snapshot.devices}
    report = top_of(metering_of(snapshot, answers), "pod", 900, None, only_idle=False)
    return said(top_lines(report, Screen()))


def test_what_is_idle_is_unknown_or_a_least_amount_while_an_agent_is_silent(fleet):
    assert "Idle 0.00 GPUs in 0 slices" in top(fleet)
    fleet.place("red/unread", "b", 0, 50, 40)
    assert "Idle unknown" in top(fleet)
    fleet.place("red/idle", "a", 0, 50, 8, uses=(0, 1), idle_seconds=5_000)
    assert "Idle at least 0.50 GPUs in 1 slice" in top(fleet)


def test_compute_beyond_a_grant_is_flagged(fleet):
    fleet.place("red/near", "a", 0, 10, 1, uses=(12, 1))
    fleet.place("red/memory-only", "a", 0, 0, 1, uses=(3, 1))
    assert "Over " not in top(fleet)
    fleet.place("red/greedy", "a", 0, 10, 1, uses=(75, 1))
    assert "Over red/greedy, with more compute in use than a slice was granted" in top(fleet)
