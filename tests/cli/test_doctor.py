import json

from msgspec.structs import replace

from gpuslice.domain import names
from gpuslice.domain.inventory import Inventory
from gpuslice.kube.devices import device_manifest
from gpuslice.kube.objects import Device, Node
from gpuslice.reports.doctor.node_checks import check_cards
from gpuslice.reports.snapshot import snapshot_of
from tests.build import decode
from tests.stack import cards, limits
from tests.support.cluster import DEVICES, NODES, PODS
from tests.support.wait import eventually

TOTALS = limits(gpu=100, core=100, ratio=100, shared=100, memory="16Gi")


def problems(gpuslice):
    result = gpuslice("doctor", "-o", "json")
    checks = json.loads(result.out)
    assert all(finding["fix"] for check in checks for finding in check["findings"])
    found = {
        c["name"]: " ".join(f["problem"] for f in c["findings"]) for c in checks if c["findings"]
    }
    assert result.code == bool(found)
    return found


def test_a_sound_cluster_passes_and_each_fault_is_found(cluster, gpuslice):
    assert problems(gpuslice).keys() == {"certificate", "webhook", "agents"}
    for name in ("sound", "oversold", "sick", "rival", "away", "stale", "closed", "audited"):
        cluster.add_gpu_node(name, 16, by_agent=True, totals=TOTALS)
    cluster.place("one", "oversold", 0, memory_gi=10)
    webhook = cluster.start_webhook()
    assert problems(gpuslice) == {}
    assert gpuslice("doctor").out.endswith("Found no problem.\n")

    def allocatable(node, **amounts):
        cluster.admin.patch(
            f"{NODES}/{node}/status", {"status": {"allocatable": limits(**amounts)}}
        )

    cluster.submit("two", memory="10Gi")
    one = cluster.pod("one")["metadata"]
    copied = one["annotations"][names.ALLOCATION]
    own = copied.replace(one["uid"], cluster.pod("two")["metadata"]["uid"])
    cluster.submit("stray", gpu=1)
    for pod, node, record in (("two", "oversold", own), ("stray", "closed", copied)):
        metadata = {"name": pod, "annotations": {names.ALLOCATION: record}}
        binding = {"metadata": metadata, "target": {"name": node}}
        cluster.admin.create(f"{PODS}/{pod}/binding", binding)
    cluster.publish("sick", [replace(cards("sick", 16)[0], healthy=False, note="XID 79")], True)
    allocatable("rival", nvidia=1)
    allocatable("away", shared=0)
    allocatable("stale", ratio=0)
    cluster.add_node("bare", labels={"gpuslice.io/enabled": "true"})
    paused = {
        "gpuslice.io/enabled": "true",
        "nvidia.com/gpu.deploy.client": "paused-for-driver-upgrade",
    }
    cluster.add_node("upgrading", labels=paused)
    audited = Inventory(gpus=cards("audited", 16), findings=("pid 7 has no grant; stop it",))
    uid = cluster.node("audited")["metadata"]["uid"]
    cluster.admin.apply(DEVICES, device_manifest("audited", uid, audited, "2026-01-01T00:00:00Z"))
    lease = {"metadata": {"name": "gpuslice-scheduler"}, "spec": {}}
    cluster.admin.create("/apis/coordination.k8s.io/v1/namespaces/default/leases", lease)
    cluster.submit("unlucky", gpu=1)
    cluster.start_scheduler()  # Its extender is not running.
    eventually(lambda: cluster.pod("unlucky")["status"]["conditions"])
    webhook.kill()

    found = problems(gpuslice)
    assert "No GPU pod can be created" in found["webhook"]
    assert "No scheduler has renewed" in found["scheduler"]
    assert "Scheduling default/unlucky failed" in found["scheduler"]
    assert "bare is labelled for the agent" in found["agents"]
    assert "agent stays off upgrading" in found["agents"]
    assert "not registered with the kubelet of away" in found["agents"]
    assert "XID 79" in found["cards"]
    assert "on rival" in found["rivals"]
    assert "stale advertises 0" in found["totals"]
    assert "gpu-0 of oversold is oversold: its pods hold 20Gi" in found["allocations"]
    assert "closed takes no new GPU pods: pod default/stray" in found["allocations"]
    assert "pid 7 has no grant" in found["audit"]
    assert "sound" not in json.dumps(found)


def test_the_peers_marks_on_a_node_are_not_ignored_in_silence():
    metadata = {
        "name": "n",
        "labels": {"node.koordinator.sh/gpu-partition-policy": "Honor"},
        "annotations": {"hami.io/device-cordon": "GPU-gone, GPU-n-1"},
    }
    device = decode(device_manifest("n", "u", Inventory(gpus=cards("n", 16, 16)), ""), Device)
    snapshot = snapshot_of([decode({"metadata": metadata}, Node)], [device], [])
    policy, cordon = check_cards(snapshot)
    assert "gpu-partition-policy has no effect" in policy.problem
    assert cordon.fix == "gpuslice cordon n GPU-n-1"
