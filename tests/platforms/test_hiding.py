"""Under the real kubelet, with NVIDIA's runtime as the default, no request means no card."""

import json

from gpuslice.domain import names
from gpuslice.domain.attachment import Attachment
from gpuslice.sim.installation import is_ready
from gpuslice_extender.webhook.hiding import HIDE_CARDS
from tests.install.chart import call_webhook_on_loopback, render
from tests.platforms.hosts import HostFiles
from tests.stack import cards
from tests.support import kubelet as real
from tests.support.cluster import MUTATING_WEBHOOKS, NAMESPACES, PODS
from tests.support.wait import eventually

LOOK = "ls /dev/nvidia[0-9] 2>/dev/null; echo end"
EVERY_CARD = ["/dev/nvidia0", "/dev/nvidia1"]


def test_a_container_that_asks_for_no_gpu_sees_none(stack, start_node, socket_dir):
    files, admin = HostFiles(socket_dir / "files"), stack.admin
    files.driver()
    node = start_node(real.NodeSetup(nvidia_runtime=files.toolkit(), default_handler="nvidia"))
    for (kind, _), manifest in render().items():
        if kind == "MutatingWebhookConfiguration":
            admin.create(MUTATING_WEBHOOKS, manifest)
    call_webhook_on_loopback(admin, stack.webhook_port)
    webhook = stack.start("webhook", f"--listen=127.0.0.1:{stack.webhook_port}")
    webhook.wait_until(lambda: is_ready(stack.webhook_port, tls=True))
    stack.add_namespace("monitoring", {HIDE_CARDS: "false"})
    for namespace in ("default", "monitoring"):
        cuda = {"metadata": {"name": "cuda"}, "data": {names.VISIBLE_DEVICES_ENV: "all"}}
        admin.create(f"{NAMESPACES}/{namespace}/configmaps", cuda)

    def looker(name, limits=None, then="; exec sleep 3600"):
        """No image here has the variable, so it comes as an image's does: from outside `env`."""
        source = {"envFrom": [{"configMapRef": {"name": "cuda"}}]}
        return real.container(name, limits, LOOK + then) | source

    def run(name, *containers, namespace="default", **spec):
        manifest = real.pod(name, *containers, nodeName=node.name, **spec)
        admin.create(f"{NAMESPACES}/{namespace}/pods", manifest)

    def sees(pod, container="main", namespace="default"):
        def lines():
            return node.output(pod, container, namespace).split()

        eventually(lambda: lines()[-1:] == ["end"], 60)
        return lines()[:-1]

    # The kubelet ignores a resource that its node does not have.
    unoffered = looker("unoffered", {names.NVIDIA_GPU: 1})
    run("cpu", looker("main"), unoffered, initContainers=[looker("init", then="")])
    run("exempt", looker("main"), namespace="monitoring")
    debug = {"spec": {"ephemeralContainers": [looker("debug") | {"resources": {}}]}}
    admin.patch(f"{PODS}/cpu/ephemeralcontainers", debug)
    webhook.kill()
    run("outage", looker("main"))

    assert [sees("cpu", name) for name in ("init", "main", "unoffered", "debug")] == [[]] * 4
    assert sees("exempt", namespace="monitoring") == sees("outage") == EVERY_CARD

    stack.publish(node.name, cards("n", 16), attachment=Attachment(obeys_any_pod=True))
    doctor = stack.start("doctor", "--output=json")
    assert doctor.wait(60) == 1
    (check,) = (it for it in json.loads(doctor.output()) if it["name"] == "hiding")
    new, running = (finding["problem"] for finding in check["findings"])
    assert "not hidden from new pods" in new and "not hidden from default/outage." in running
