"""`doctor` finds an autoscaler, and says what its set-up lacks."""

import json

import pytest
import yaml

from gpuslice.cli.text.node_template import karpenter
from gpuslice.domain import names
from gpuslice.kube.autoscalers import READY_RESOURCE, STARTED
from gpuslice.kube.objects import Node
from gpuslice.reports.autoscaling.node_template import template_of_type
from gpuslice.reports.doctor.autoscaler_checks import check_starting_nodes
from gpuslice.reports.doctor.karpenter_checks import NodeOverlay, NodePool, check_karpenter
from gpuslice.reports.doctor.node_checks import check_agents
from gpuslice.reports.snapshot import snapshot_of
from tests.autoscaler.test_node_template import pool_part
from tests.autoscaler.test_scaling import TAINT, start_node
from tests.build import decode
from tests.install.chart import render
from tests.stack import pod_manifest
from tests.support import kinds
from tests.support.cluster import MUTATING_WEBHOOKS, NAMESPACES, NODES

SYSTEM = f"{NAMESPACES}/kube-system"


def found(gpuslice):
    checks = {it["name"]: it for it in json.loads(gpuslice("doctor", "-o", "json").out)}
    problems = {name: " ".join(f["problem"] for f in it["findings"]) for name, it in checks.items()}
    return problems | {"subject": checks["autoscaler"]["subject"]}


def turn_on(admin):
    manifest = render("extender.autoscaler=true")["MutatingWebhookConfiguration", "gpuslice"]
    admin.create(MUTATING_WEBHOOKS, manifest | {"webhooks": []})


def test_cluster_autoscaler_is_found_and_each_gap_is_named(cluster, gpuslice):
    admin = cluster.admin
    assert (
        found(gpuslice).items()
        >= {"autoscaler": "", "subject": "No node autoscaler was found."}.items()
    )
    admin.create(
        f"{NAMESPACES}/default/configmaps", {"metadata": {"name": "cluster-autoscaler-status"}}
    )
    assert "has cluster-autoscaler, which sees totals" in found(gpuslice)["autoscaler"]

    # A pool of no nodes, or of starting ones, is not broken.
    turn_on(admin)
    start_node(cluster, "new")
    assert found(gpuslice).items() >= {"autoscaler": "", "agents": ""}.items()

    cluster.add_gpu_node("a", 80, labels={"k8s.amazonaws.com/accelerator": "nvidia-a100"})
    inert = {"schedulerName": names.STAND_IN_SCHEDULER}
    uid = admin.create(f"{SYSTEM}/pods", pod_manifest("s", gpu=100, spec=inert))["metadata"]["uid"]
    about = {"kind": "Pod", "namespace": "kube-system", "name": "s", "uid": uid}
    event = {"involvedObject": about, "reason": "NotTriggerScaleUp", "message": "1 Insufficient x"}
    admin.create(f"{SYSTEM}/events", event | {"metadata": {"name": "e"}})
    problems = found(gpuslice)["autoscaler"]
    assert "takes a for unready" in problems
    assert "No GPU node has started with the startup taint" in problems
    assert "no node for the stand-in kube-system/s: 1 Insufficient x" in problems

    admin.delete(f"{SYSTEM}/pods")
    admin.patch(f"{NODES}/a", {"metadata": {"annotations": {STARTED: "true"}}})
    admin.patch(f"{NODES}/a/status", {"status": {"allocatable": {READY_RESOURCE: "1"}}})
    assert found(gpuslice)["autoscaler"] == ""
    kinds.install(admin, "karpenter.sh/v1", "NodePool")
    result = found(gpuslice)
    assert "cluster-autoscaler and Karpenter" in result["subject"]
    assert "No NodePool gives its nodes the label" in result["autoscaler"]


def test_a_node_that_never_gets_cards_stops_counting_as_starting():
    metadata = {
        "name": "a",
        "labels": {names.AGENT_NODE_LABEL: "true"},
        "creationTimestamp": "2020-01-01T00:00:00Z",
    }
    snapshot = snapshot_of(
        [decode({"metadata": metadata, "spec": {"taints": [TAINT]}}, Node)], [], []
    )
    assert "No card has come on sale on a" in next(check_starting_nodes(snapshot)).problem
    assert "has no Device" in next(check_agents(snapshot, may_be_empty=True)).problem


def in_startup_taints(template, overlay):
    template["spec"]["startupTaints"] = template["spec"].pop("taints")


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda template, overlay: None, ""),
        (in_startup_taints, "Move it there from startupTaints"),
        (lambda template, overlay: template["spec"].pop("taints"), "lacks the taint"),
        (lambda template, overlay: template["spec"].pop("expireAfter"), "has expireAfter 720h"),
        (lambda template, overlay: template["spec"].update(expireAfter="48h"), "to Never"),
        (
            lambda template, overlay: template["metadata"]["labels"].pop(names.CARD_MEMORY_LABEL),
            "lacks the labels nvidia.com/gpu.memory",
        ),
        (
            lambda template, overlay: template["metadata"]["labels"].update(
                {names.CARD_COUNT_LABEL: "4"}
            ),
            "No NodeOverlay gives NodePool gpu",
        ),
        (
            lambda template, overlay: overlay["spec"]["capacity"].pop(names.GPU_SHARED),
            f"NodePool gpu {names.GPU_SHARED},",
        ),
        (lambda template, overlay: overlay.pop("status"), "feature gate NodeOverlay"),
        (
            lambda template, overlay: overlay["status"]["conditions"][0].update(
                status="False", message="conflict"
            ),
            ": conflict",
        ),
    ],
)
def test_karpenters_set_up_passes_as_printed_and_each_gap_is_named(spoil, said):
    text = karpenter(template_of_type("h100:8"))
    template, ready = pool_part(text), {"conditions": [{"type": "Ready", "status": "True"}]}
    overlay = yaml.safe_load(text) | {"status": ready}
    spoil(template, overlay)
    pool = decode({"metadata": {"name": "gpu"}, "spec": {"template": template}}, NodePool)
    findings = list(
        check_karpenter(snapshot_of([], [], []), [pool], [decode(overlay, NodeOverlay)])
    )
    assert len(findings) == bool(said)
    assert all(said in f"{it.problem} {it.fix}" for it in findings)
