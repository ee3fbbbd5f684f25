"""The labels, annotations, tolerations and resources that steer an autoscaler."""

import pytest
from msgspec.structs import replace

from gpuslice.domain import names
from gpuslice.domain.inventory import Inventory, Mode
from gpuslice.kube.autoscalers import (
    DO_NOT_DISRUPT,
    KEPT,
    NEVER,
    READY_RESOURCE,
    SCALE_DOWN_DISABLED,
    SCALE_UP_DELAY,
    is_kept_by_others,
    keep_node,
)
from gpuslice.kube.objects import Metadata, Node, NodeStatus
from gpuslice.kube.pods import footprint_on_node
from gpuslice_reconciler.autoscaler_plugin import AutoscalerPlugin, is_on_sale
from gpuslice_reconciler.cleanup import leftovers
from gpuslice_reconciler.framework import Hardware, NodeView, plan
from tests.autoscaler.test_stand_in import stand_ins
from tests.build import decode, scheduler_with
from tests.install.chart import containers_of, render
from tests.stack import cards, pod_manifest
from tests.webhook.test_chart import install  # noqa: F401

GKE = {"cloud.google.com/gke-accelerator": "nvidia-l4"}
TWO = Inventory(gpus=cards("a", 24, 24))


def applied(annotations, *, busy):
    merged = annotations | keep_node(annotations, busy=busy)
    return {key: value for key, value in merged.items() if value is not None}


@pytest.mark.parametrize("theirs", [{}, {SCALE_DOWN_DISABLED: "true"}, {DO_NOT_DISRUPT: "true"}])
def test_only_our_own_annotations_are_taken_back_from_a_node(theirs):
    busy = applied(theirs, busy=True)
    assert busy[SCALE_DOWN_DISABLED] == busy[DO_NOT_DISRUPT] == "true"
    assert is_kept_by_others(busy) == bool(theirs)
    assert keep_node(busy, busy=True) == {}
    assert applied(busy, busy=False) == theirs
    _, patch = leftovers(Node(Metadata(annotations=busy)), "", had_agent=False)
    assert patch["annotations"].keys() == busy.keys() - theirs.keys()


def test_the_record_of_version_1_is_read_and_names_no_other_annotation():
    record = '{"version":1,"annotations":["karpenter.sh/do-not-disrupt","other"]}'
    assert applied({KEPT: record, DO_NOT_DISRUPT: "true", "other": "x"}, busy=False) == {
        "other": "x"
    }
    assert applied({KEPT: "[" * 9_999, DO_NOT_DISRUPT: "true"}, busy=False) == {
        DO_NOT_DISRUPT: "true"
    }


@pytest.mark.parametrize(("owner", "occupied"), [("DaemonSet", False), ("ReplicaSet", True)])
def test_a_daemons_slice_does_not_keep_its_node(owner, occupied):
    record = '{"gpu":[{"minor":0,"resources":{"koordinator.sh/gpu-memory":"1Gi"}}]}'
    manifest = pod_manifest(
        "p", gpu=1, spec={"nodeName": "a"}, annotations={names.KOORDINATOR_ALLOCATION: record}
    )
    manifest["metadata"]["ownerReferences"] = [{"kind": owner}]
    scheduler = scheduler_with(a=TWO.gpus)
    scheduler.pod_bound("p", footprint_on_node(decode(manifest)))
    assert scheduler._ledger.is_occupied("a") == occupied
    scheduler.pod_gone("p", 0)
    assert not scheduler._ledger.is_occupied("a")


def test_a_node_is_on_sale_once_both_the_kubelet_and_the_reconciler_count_a_card():
    totals = {names.GPU_CORE: 200, names.GPU_SHARED: 200}
    assert is_on_sale(NodeView(allocatable=totals), TWO)
    for name in totals:
        assert not is_on_sale(NodeView(allocatable=totals | {name: 0}), TWO)
    for change, allocatable, on_sale in (
        ({"healthy": False}, totals, False),
        ({"mode": Mode.MIG}, {}, False),
        ({"mode": Mode.MIG}, {"nvidia.com/mig-1g.10gb": 7}, True),
    ):
        inventory = Inventory(gpus=tuple(replace(it, **change) for it in TWO.gpus))
        assert is_on_sale(NodeView(allocatable=allocatable), inventory) == on_sale


def test_a_node_with_an_accelerator_label_shows_a_resource_that_no_linux_pod_asks_for():
    def after(node, enabled=True):
        return plan(
            [AutoscalerPlugin(enabled=enabled)], node, Hardware(inventory=TWO), timer_due=False
        )

    update = after(NodeView(labels=GKE))
    assert update.node.allocatable == {READY_RESOURCE: 2}
    assert update.status_reason
    assert after(update.node, enabled=False).node == NodeView(labels=GKE)
    node = Node(
        Metadata(annotations=update.node.annotations), status=NodeStatus({READY_RESOURCE: "2"})
    )
    assert leftovers(node, "", had_agent=True)[0] == [READY_RESOURCE]
    for other in (
        NodeView(),
        NodeView(labels=GKE, allocatable={names.NVIDIA_GPU: 8}),
        NodeView(allocatable={READY_RESOURCE: 1}),
    ):
        assert after(other).node == other


def test_one_chart_value_reaches_all_three_servers_and_agents_tolerate_the_taint():
    for value in (True, False):
        objects = render(f"extender.autoscaler={str(value).lower()}", "mps.enabled=true")
        for name in ("scheduler", "webhook", "reconciler"):
            arguments = containers_of(objects["Deployment", f"gpuslice-{name}"])[0]["args"]
            assert ("--autoscaler" in arguments) == value
        assert ("create" in objects["Role", "gpuslice-scheduler"]["rules"][-1]["verbs"]) == value
        for daemons in (it for (kind, _), it in objects.items() if kind == "DaemonSet"):
            tolerations = daemons["spec"]["template"]["spec"]["tolerations"]
            assert [it["key"] for it in tolerations] == [names.NVIDIA_GPU, names.STARTUP_TAINT]


def test_the_webhook_hides_a_pod_unless_it_must_speak_for_itself(install):  # noqa: F811
    installed = install("extender.autoscaler=true")

    def marks(**details):
        pod, warnings = installed.try_out(pod_manifest("p", **{"gpu": 30} | details))
        assert not warnings
        metadata, tolerated = pod["metadata"], [it["key"] for it in pod["spec"]["tolerations"]]
        assert metadata["labels"][names.HAS_SLICES] == "true"
        return metadata.get("annotations", {}).get(SCALE_UP_DELAY), names.STARTUP_TAINT in tolerated

    def spread(key):
        constraint = {"maxSkew": 1, "topologyKey": key, "whenUnsatisfiable": "DoNotSchedule"}
        return {"topologySpreadConstraints": [constraint | {"labelSelector": {}}]}

    assert marks() == marks(labels={"a": "b"}, annotations={"a": "b"}) == (NEVER, False)
    assert marks(spec=spread("kubernetes.io/hostname")) == (NEVER, False)
    assert marks(spec=spread("zone")) == (None, True)
    assert marks(annotations={SCALE_UP_DELAY: "0s"}) == ("0s", True)

    daemon = pod_manifest("p", gpu=1)
    daemon["metadata"]["ownerReferences"] = [
        {"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "d", "uid": "d"}
    ]
    assert not installed.try_out(daemon)[0]["metadata"].get("labels")

    # Only in our own namespace, where the strictest Pod Security level must do.
    installed.stack.add_namespace("gpuslice", {"pod-security.kubernetes.io/enforce": "restricted"})
    (manifest,) = stand_ins(gpu=30)
    manifest |= {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "s"}}
    stored, _ = installed.try_out(manifest, "gpuslice")
    assert stored["spec"]["schedulerName"] == names.STAND_IN_SCHEDULER
    assert installed.try_out(manifest)[0] is None
