import json

import pytest
import yaml
from msgspec.structs import replace

from gpuslice.domain import names
from tests.stack import cards, pod_manifest
from tests.support.cluster import NODES, PODS


@pytest.fixture
def crowded(cluster):
    cluster.add_gpu_node("node-a", 16, 16)
    cluster.add_node("cpu")
    cluster.place("big", "node-a", 0, memory_gi=12)
    cluster.place("first", "node-a", 1, core=50, memory_gi=5)
    cluster.place("second", "node-a", 1, core=30, memory_gi=4)
    return cluster


def explain(gpuslice, cluster, name, **details):
    cluster.submit(name, **details)
    result = gpuslice("explain", name)
    assert result.code == 0, result.err
    return result.said


def test_a_waiting_pod_is_told_what_would_help(crowded, gpuslice):
    said = explain(gpuslice, crowded, "nine", memory="9Gi")
    assert "needs 9Gi on one card; the largest free share is 7Gi on gpu-1 of node-a" in said
    assert "This would fit now: koordinator.sh/gpu-memory: 7Gi" in said
    assert "It fits on node-a once default/" in said
    assert "Node cpu has no GPU in a Device object" in said
    assert "would go to node-a" in explain(gpuslice, crowded, "seven", memory="7Gi")

    assert "once default/big ends" in explain(gpuslice, crowded, "whole", gpu=100)
    assert "largest card has 16Gi" in explain(gpuslice, crowded, "huge", memory="20Gi")
    assert "at most 2 cards" in explain(gpuslice, crowded, "many", gpu=300)
    picky = {names.INCLUDE_MODELS: "H100"}
    assert "The cards are A100" in explain(gpuslice, crowded, "picky", gpu=1, annotations=picky)
    assert "can run nowhere" in explain(gpuslice, crowded, "invalid", core=10)
    assert "5Gi and 50% of the compute on gpu-1 of node-a" in gpuslice("explain", "pod/first").said
    for unknown in ("nope", "other/first", "../x", "a/b/c", "pod/"):
        result = gpuslice("explain", unknown)
        assert (result.code, result.err.count("\n")) == (1, 1)


def test_causes_other_than_the_gpu_are_named(crowded, gpuslice):
    said = explain(gpuslice, crowded, "cpu", gpu=5, cpu=100)
    assert "the cause is not the GPU" in said
    assert "node-a has GPU room, but has less than 100 of cpu free" in said
    elsewhere = {"nodeSelector": {"zone": "x"}}
    assert "nodeSelector" in explain(gpuslice, crowded, "zone", gpu=5, spec=elsewhere)
    gated = {"schedulingGates": [{"name": "example.com/wait"}]}
    assert "example.com/wait" in explain(gpuslice, crowded, "gated", gpu=5, spec=gated)

    taint = {"key": "team", "value": "a", "effect": "NoSchedule"}
    crowded.admin.patch(f"{NODES}/node-a", {"spec": {"taints": [taint]}})
    assert "has the taint team" in explain(gpuslice, crowded, "tainted", gpu=5)
    tolerant = {"tolerations": [{"key": "team", "operator": "Exists"}]}
    assert "would go to node-a" in explain(gpuslice, crowded, "tolerant", gpu=5, spec=tolerant)

    message = "Allocate failed\x1b[2J"
    crowded.admin.patch(f"{PODS}/big/status", {"status": {"phase": "Failed", "message": message}})
    assert r"The kubelet says: Allocate failed\x1b[2J" in gpuslice("explain", "big").said


def test_faults_of_a_node_are_named(cluster, gpuslice):
    cluster.add_gpu_node("sick", gpus=[replace(cards("sick", 16)[0], healthy=False, note="XID 79")])
    cluster.add_gpu_node("closed", 16)
    cluster.add_gpu_node("unadvertised", 16, totals={})
    cluster.submit("stray", gpu=1, spec={"nodeName": "closed"})
    said = explain(gpuslice, cluster, "p", gpu=5)
    assert "gpu-0 of sick is out of service: XID 79" in said
    assert "Delete the pod that keeps new GPU pods off closed: pod default/stray" in said
    assert "unadvertised has GPU room that its status does not show" in said


def test_a_file_is_judged_as_the_webhook_and_extender_would(crowded, gpuslice, tmp_path):
    def workload(kind, name, counter, count, **amounts):
        spec = {counter: count, "template": pod_manifest(name, **amounts)}
        return {"kind": kind, "metadata": {"name": name}, "spec": spec}

    documents = [
        {"kind": "Service"},
        workload("Job", "small", "parallelism", 2, memory="1Gi"),
        workload("Deployment", "web", "replicas", 5, memory="4Gi"),
        {"kind": "List", "items": [pod_manifest("typo", memory=16384)]},
        pod_manifest("whole", nvidia=1),
    ]
    text = yaml.safe_dump_all(documents)
    file = tmp_path / "pods.yaml"
    answers = []
    for data in (
        text.encode(),
        text.replace("\n", "\r\n").encode("utf-8-sig"),
        text.encode("utf-16"),
    ):
        file.write_bytes(data)
        answers.append(json.loads(gpuslice("explain", "-f", file, "-o", "json").out))
    assert answers[0] == answers[1] == answers[2]
    small, web, typo, whole = answers[0]
    assert (small["verdict"], len(small["placements"])) == ("fits", 2)
    assert web["verdict"] == "does-not-fit"
    assert web["summary"].startswith(f"has room for {len(web['placements'])} of 5 pods")
    assert "did you mean 16384Mi?" in typo["summary"]
    assert whole["asksFor"] == ["1 whole card"]
    assert len(crowded.admin.list(PODS)) == 3


def test_the_answer_is_where_the_scheduler_then_puts_it(crowded, gpuslice, tmp_path):
    crowded.add_gpu_node("node-b", 16)
    manifest = pod_manifest("new", core=10, memory="4Gi")
    (tmp_path / "pod.json").write_text(json.dumps(manifest, indent="\t"))
    (told,) = json.loads(gpuslice("explain", "-f", tmp_path / "pod.json", "-ojson").out)
    crowded.start_scheduling()
    crowded.admin.create(PODS, manifest)
    record = crowded.bound("new")["metadata"]["annotations"][names.ALLOCATION]
    assert told["placements"][0]["uuid"] in record


STRAY = pod_manifest("p", gpu=1) | {"metadata": {"name": "p", "namespace": "../x"}}
MISTYPED = pod_manifest("p", gpu=1, annotations={"a": True})


def test_a_bad_file_is_one_clear_line(cluster, gpuslice, tmp_path):
    for data, cause in (
        (b"", "has no Pod"),
        (b"---\n", "it is empty"),
        (b"kind: deployment\n---\nkind: Service", "only 'Service', 'deployment'"),
        (b"a: b\n c: [", "bad.yaml: line 2"),
        (b"just words", "no kind"),
        (b" " * (17 << 20), "limit of 16MiB"),
        (b"kind: Pod\nmetadata: {name: p}\nspec: {}", "has no containers"),
        (b"kind: Job\nmetadata: {name: j}\nspec: 3", "job j has no spec.template"),
        (b"kind: Pod\nmetadata: {name: p}\nspec: {containers: 3}", "$.spec.containers"),
        (json.dumps(MISTYPED).encode(), "pod p is malformed: Expected `str`, got `bool`"),
        (json.dumps(STRAY).encode(), "is not the name of a Kubernetes object"),
    ):
        (tmp_path / "bad.yaml").write_bytes(data)
        result = gpuslice("explain", "-f", tmp_path / "bad.yaml")
        assert (result.code, result.err.count("\n")) == (1, 1)
        assert cause in result.err


def test_a_directory_is_read_and_what_has_no_pods_is_named(crowded, gpuslice, tmp_path):
    (files := tmp_path / "files").mkdir()
    assert "has no file that ends in" in gpuslice("explain", "-f", files).err
    elsewhere = {"schedulerName": "other"}
    (files / "a.json").write_text(json.dumps(pod_manifest("p", gpu=1, spec=elsewhere)))
    (files / "b.yml").write_text("kind: Service\nmetadata: {name: web}")
    (files / "notes.txt").write_text("[")

    said = gpuslice("explain", "-f", files).said
    assert "pod p would go to node-a" in said
    assert said.endswith("Skipped, for lack of a pod template: service web.")
    assert gpuslice("explain", "-f", files / "a.json", "-f", files / "b.yml").said == said
    data = gpuslice("explain", "-f", files, "-ojson")
    ((warning,),) = (told["warnings"] for told in json.loads(data.out))
    assert "schedulerName" in warning and f"Warning {warning}" in said
    assert "service web" in data.err


def test_a_plain_request_beside_idle_cards_is_told_how_to_opt_in(cluster, gpuslice):
    def doctors_findings():
        checks = json.loads(gpuslice("doctor", "-ojson").out)
        return next(check["findings"] for check in checks if check["name"] == "requests")

    cluster.add_gpu_node("node-a", 16)
    assert doctors_findings() == []
    plain = {"schedulerName": "default-scheduler"}
    said = explain(gpuslice, cluster, "plain", nvidia=1, spec=plain)
    assert "Cards are idle on node-a" in said
    assert f"{names.CONVERT_NVIDIA_GPU}=true" in said and "webhook.convertNvidiaGpu" in said
    assert "not the GPU" not in said
    (finding,) = doctors_findings()
    assert "default/plain waits" in finding["problem"]
    assert names.CONVERT_NVIDIA_GPU in finding["fix"]

    cluster.place("tenant", "node-a", 0)
    assert "Even once they are free" in gpuslice("explain", "plain").said
    assert doctors_findings() == []
    cluster.add_node("unsliced", {names.NVIDIA_GPU: "1"})
    said = gpuslice("explain", "plain").said
    assert "would go to unsliced" in said and "opt in" not in said
