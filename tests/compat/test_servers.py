"""This release's servers, on what 0.1.0 left in a cluster and on a node."""

import base64
import json
import os
import shutil
import sys

import httpx
import yaml

from gpuslice.kube.devices import DETAILS_ANNOTATION
from gpuslice.sim.cluster import Child, free_port
from tests.compat.release import AGENT_FLAGS, SAMPLES, lost, metrics_in, sample
from tests.stack import pod_manifest
from tests.support.cluster import DEVICES, PODS
from tests.support.libraries import idle_library
from tests.support.standin_mps import StandInMps
from tests.support.wait import eventually

ALLOCATION = "gpuslice.io/allocation"
ENFORCEMENT = "gpuslice.io/enforcement"
CONTROLS = ["memory", "compute"]
KOORDINATOR = "scheduling.koordinator.sh/device-allocated"


def call(method, url, **request):
    return httpx.request(method, url, verify=False, trust_env=False, timeout=30, **request)


def check_probes_and_metrics(server, url):
    def check():
        assert call("GET", f"{url}/healthz").status_code == 200
        assert call("GET", f"{url}/readyz").status_code == 200
        served = metrics_in(call("GET", f"{url}/metrics").text)
        assert lost(sample("metrics.json")[server], served) == []
        return True

    eventually(check)


def records_of(metadata):
    ours = {k: v for k, v in metadata["annotations"].items() if "gpuslice.io/" in k}
    return {key: json.loads(text) for key, text in ours.items()}


def test_the_old_scheduler_config_binds_pods_with_the_same_records(cluster, old_node):
    text = (SAMPLES.parent / "scheduler-config-0.1.0.yaml").read_text()
    cluster.start_webhook()
    cluster.start_extender()
    cluster.start_scheduler(yaml.safe_load(text.replace(":8888", f":{cluster.extender_port}")))
    chat, pair, _ = sample("cluster.json")["pods"]
    for old, asked in (
        (chat, {"core": 30, "memory": "50Gi", "kuscale.com/token": 160}),
        (pair, {"shared": 2, "gpu": 50}),
    ):
        name, spec = old["metadata"]["name"], {"schedulerName": "default-scheduler"}
        cluster.admin.create(PODS, pod_manifest(name, spec=spec, **asked))
        new = cluster.bound(name)
        assert lost(old["spec"], new["spec"], ["image"]) == []
        for key in (ALLOCATION, KOORDINATOR):
            records = (json.loads(each["metadata"]["annotations"][key]) for each in (old, new))
            assert lost(*records, ["podUid"]) == []

    # With two nodes to choose from, kube-scheduler also calls prioritize.
    for name in ("a", "b"):
        cluster.add_gpu_node(name, 80)
    assert cluster.run("whole", gpu=100)["spec"]["nodeName"] in ("a", "b")


def test_the_control_plane_keeps_its_routes_and_metrics(cluster, old_node, old_pods):
    port = free_port()
    cluster.start_reconciler(f"--listen=127.0.0.1:{port}")
    cluster.start_extender()
    cluster.start_webhook()
    urls = {
        "extender": f"http://127.0.0.1:{cluster.extender_port}",
        "webhook": f"https://127.0.0.1:{cluster.webhook_port}",
        "reconciler": f"http://127.0.0.1:{port}",
    }
    assert cluster.fits(old_node, shared=1, memory="60Gi")
    assert not cluster.fits(old_node, shared=1, memory="61Gi")
    for server, url in urls.items():
        check_probes_and_metrics(server, url)
    verbs = (f"{urls['extender']}/{verb}" for verb in ("filter", "prioritize", "bind", "preempt"))
    for url in (*verbs, f"{urls['webhook']}/mutate"):
        reply = call("POST", url, content=b"{")
        assert (reply.status_code, bool(reply.json()["Error"])) == (400, True)

    old, new = sample("cluster.json")["node"], cluster.node(old_node)
    assert lost(records_of(old["metadata"]), records_of(new["metadata"])) == []
    assert lost(old, new, ["annotations"]) == []


def restore_kubelet_directory(root, uids):
    shutil.copytree(SAMPLES / "kubelet", root, dirs_exist_ok=True)
    checkpoint = root / "device-plugins" / "kubelet_internal_checkpoint"
    content = json.loads(checkpoint.read_text())
    for entry in content["Data"]["PodDeviceEntries"]:
        old = entry["PodUID"]
        reply = base64.b64decode(entry["AllocResp"]).replace(old.encode(), uids[old].encode())
        entry |= {"PodUID": uids[old], "AllocResp": base64.b64encode(reply).decode()}
    checkpoint.write_text(json.dumps(content))
    for folder in list(root.glob("gpuslice/containers/*")):
        folder.rename(folder.with_name(f"{uids[folder.name.removesuffix('_main')]}_main"))


def test_the_agent_takes_up_running_containers(cluster, old_node, old_pods, socket_dir, tmp_path):
    def limits():
        return {path: json.loads(path.read_text()) for path in socket_dir.rglob("limits.json")}

    restore_kubelet_directory(socket_dir, old_pods)
    left, limits_before, port = sample("cluster.json"), limits(), free_port()
    # The agent must make these again, from the kubelet's checkpoint and the Node's cordon.
    cluster.admin.delete(f"{DEVICES}/{old_node}")
    for name in ("chat", "pair"):
        cluster.admin.patch(f"{PODS}/{name}", {"metadata": {"annotations": {ENFORCEMENT: None}}})
    library = idle_library(tmp_path / "library.so")
    (conditions := tmp_path / "conditions.json").write_text('{"version": 1}')
    agent = cluster.start(
        *("agent", f"--node-name={old_node}", f"--kubelet-dir={socket_dir}", *AGENT_FLAGS),
        *(f"--isolation-library={library}", f"--simulate-conditions={conditions}"),
        *("--scan-seconds=0.1", "--meter-seconds=0.1", f"--listen=127.0.0.1:{port}"),
        f"--cgroup-root={tmp_path}",
    )
    agent.wait_until(lambda: cluster.admin.list(DEVICES) and "listening" in agent.output())

    for old in left["pods"][:2]:
        name = old["metadata"]["name"]
        shown = eventually(lambda n=name: records_of(cluster.pod(n)["metadata"])[ENFORCEMENT])
        assert lost(records_of(old["metadata"])[ENFORCEMENT], shown, CONTROLS) == []
        # That release took its flag for proof. Here no process has loaded the library.
        assert {it[key] for it in shown["containers"].values() for key in CONTROLS} == {"watched"}
    device = cluster.admin.get(f"{DEVICES}/{old_node}")
    assert lost(left["device"], device, ["annotations", "lastTransitionTime"]) == []
    old, new = (records_of(it["metadata"]) for it in (left["device"], device))
    for records, control in ((old, "enforced"), (new, "watched")):
        shown = records[DETAILS_ANNOTATION]["enforcement"]
        assert [shown.pop(key) for key in CONTROLS] == [control, control]
    assert lost(old, new) == []
    conditions.write_text('{"version": 1, "cards": [{"minor": 0, "xids": [13]}]}')
    check_probes_and_metrics("agent", f"http://127.0.0.1:{port}")
    # Here no container runs whose CPU could be limited.
    assert lost(limits_before, limits(), ["cpuApplied"]) == []
    assert list(socket_dir.rglob("*.ignored")) == []


def test_the_mps_daemon_takes_up_its_cards_and_gives_them_back(socket_dir, tmp_path, request):
    mps, cards = StandInMps(tmp_path / "bin"), ("GPU-a", "GPU-b")
    request.addfinalizer(mps.kill_daemons)
    for card in cards:
        mps.set_compute_mode(card, "Exclusive_Process")
    files = shutil.copytree(SAMPLES / "mps", socket_dir / "mps" / "both")
    command = [sys.executable, "-m", "gpuslice", "mps-daemon", f"--state-dir={socket_dir}"]
    with Child(command, tmp_path / "log", {"PATH": f"{mps.directory}:{os.environ['PATH']}"}):
        assert eventually(mps.daemons, 30)[0]["cards"] == ",".join(cards)
        (files / "request.json").unlink()
        eventually(lambda: [*map(mps.compute_mode, cards)] == ["Default", "Prohibited"])
