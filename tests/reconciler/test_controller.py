"""The reconciler against a real API server."""

import json
import time

from msgspec.structs import replace

from gpuslice.domain import names
from gpuslice.domain.inventory import Mode
from gpuslice.sim.cluster import free_port
from gpuslice.sim.installation import is_ready
from gpuslice_reconciler.settings import CONFIG_KEY, NODE_ANNOTATION
from tests.stack import cards, limits
from tests.support.cluster import DEVICES, NODES
from tests.support.wait import eventually

CONFIG_MAPS = "/api/v1/namespaces/kube-system/configmaps"


def offered(stack, node="n"):
    status = stack.node(node)["status"]
    ours = {k: v for k, v in status["capacity"].items() if k.startswith("koordinator.sh/")}
    assert ours.items() <= status["allocatable"].items()
    return ours


def offers_memory(stack, amount, timeout=15):
    eventually(lambda: offered(stack)[names.GPU_MEMORY] == amount, timeout)


def test_a_nodes_life(stack, proxy):
    stack.add_gpu_node("n", 16, 16, totals={})
    stack.add_node("cpu-only")
    stack.start_reconciler(kubeconfig=proxy.kubeconfig)
    expected = limits(gpu=200, core=200, ratio=200, shared=200, memory="32Gi")
    eventually(lambda: stack.node("n")["metadata"]["labels"][names.MODEL_LABEL] == "A100")
    assert offered(stack) == expected

    # A heartbeat changes nothing.
    beat = {"conditions": [{"type": "Ready", "status": "True", "reason": "beat"}]}
    stack.admin.patch(f"{NODES}/n/status", {"status": beat})
    time.sleep(1.5)
    assert proxy.writes("/nodes/") == ["PATCH /api/v1/nodes/n/status", "PATCH /api/v1/nodes/n"]

    # Zeroed by the kubelet, then recreated under the same name.
    zeros = limits(core=0, ratio=0, memory=0)
    stack.admin.patch(f"{NODES}/n/status", {"status": {"capacity": zeros, "allocatable": zeros}})
    eventually(lambda: offered(stack) == expected, 5)
    stack.admin.delete(f"{NODES}/n")
    stack.add_node("n")
    time.sleep(0.5)
    assert offered(stack) == {}
    stack.publish("n", cards("new", 80), driver="590.2")
    offers_memory(stack, "80Gi", 5)
    eventually(lambda: stack.node("n")["metadata"]["labels"][names.DRIVER_LABEL] == "590.2")

    stack.admin.patch(f"{DEVICES}/n", {"spec": {"devices": [{"type": "gpu", "health": True}]}})
    assert "no id" in eventually(lambda: stack.events("UnreadableDevice"))[0]
    assert offered(stack)[names.GPU_MEMORY] == "80Gi"

    stack.admin.delete(f"{DEVICES}/n")
    eventually(lambda: stack.node("n")["metadata"]["labels"] == {"kubernetes.io/hostname": "n"})
    assert offered(stack) == {}


def test_threshold_and_timer_reload_live(stack):
    def configure(text):
        config = {
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": {"name": "gpuslice-reconciler"},
        }
        stack.admin.apply(CONFIG_MAPS, config | {"data": {CONFIG_KEY: text}})

    stack.add_gpu_node("n", 100, totals={})
    stack.start_reconciler()
    offers_memory(stack, "100Gi")
    stack.publish("n", cards("n", 95))
    time.sleep(1)
    assert offered(stack)[names.GPU_MEMORY] == "100Gi"
    configure('{"resourceDiffThreshold": 0.02}')
    offers_memory(stack, "95Gi")

    configure('{"resourceDiffThreshold": -1}')
    assert "last good" in eventually(lambda: stack.events("InvalidSettings", "kube-system"))[0]
    stack.publish("n", cards("n", 91))
    offers_memory(stack, "91Gi")

    own = {NODE_ANNOTATION: json.dumps({"updateTimeThresholdSeconds": 3})}
    stack.admin.patch(f"{NODES}/n", {"metadata": {"annotations": own}})
    stack.publish("n", cards("n", 90))
    offers_memory(stack, "90Gi", 6)


def test_pods_on_a_failed_card_stay_in_the_totals_until_they_end(stack):
    stack.add_gpu_node("n", 16, 16, totals={})
    stack.start_reconciler()
    stack.start_scheduling()
    stack.run("stuck", core=30, ratio=25, annotations={names.INCLUDE_UUIDS: "GPU-n-1"})
    good, bad = cards("n", 16, 16)
    stack.publish("n", [good, replace(bad, healthy=False)])
    offers_memory(stack, "20Gi")
    stack.run("whole", core=100, ratio=100)
    stack.finish("stuck", "Failed")
    offers_memory(stack, "16Gi")


def test_a_settled_node_costs_no_list_of_pods(stack, proxy):
    def lists():
        return sum("/pods?" in line and "spec.nodeName%3Dn" in line for line in proxy.requests)

    def restored_label(value):
        """Proof that the node was reconciled again."""
        stack.admin.patch(f"{NODES}/n", {"metadata": {"labels": {names.MODEL_LABEL: value}}})
        eventually(lambda: stack.node("n")["metadata"]["labels"][names.MODEL_LABEL] == "A100")

    first, second = (replace(gpu, core=150, memory_percent=150) for gpu in cards("n", 16, 16))
    stack.add_gpu_node("n", gpus=[first, second], totals={})
    stack.place("stays", "n", 1, memory_gi=2)
    stack.start_reconciler(kubeconfig=proxy.kubeconfig)
    offers_memory(stack, "48Gi")
    restored_label("other")
    assert lists() == 0

    # A card that is gone still counts for what its pod holds.
    stack.publish("n", [first])
    offers_memory(stack, "26Gi")
    assert lists() > 0
    stack.delete("stays")

    stack.publish("n", [first, replace(second, mode=Mode.MIG)])
    offers_memory(stack, "24Gi")
    time.sleep(0.5)
    settled = lists()
    for beat in "abc":
        stack.admin.patch(f"{NODES}/n", {"metadata": {"annotations": {"beat": beat}}})
    time.sleep(0.5)
    assert lists() == settled


def test_one_replica_leads_and_another_takes_over(stack):
    stack.add_gpu_node("n", 16, totals={})
    first = stack.start_reconciler()
    offers_memory(stack, "16Gi")
    ports = free_port(), free_port()
    standbys = [stack.start("reconciler", f"--listen=127.0.0.1:{port}") for port in ports]
    eventually(lambda: all(map(is_ready, ports)), 60)
    stack.publish("n", cards("n", 32))
    offers_memory(stack, "32Gi")
    assert not any("leading" in standby.output() for standby in standbys)

    assert first.stop() == 0
    stack.publish("n", cards("n", 48))
    offers_memory(stack, "48Gi", 8)
    (second,) = (standby for standby in standbys if "leading" in standby.output())
    second.kill()
    stack.publish("n", cards("n", 64))
    offers_memory(stack, "64Gi", 20)
