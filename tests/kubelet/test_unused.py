"""Idle slices and opportunistic pods under a real kubelet, with real PIDs on a simulated card."""

import json
import struct
from pathlib import Path

import httpx
import pytest

from gpuslice.domain import names
from gpuslice.domain.quantity import GI
from gpuslice.kube.notebooks import STOPPED
from gpuslice.kube.resources import STATEFUL_SETS
from gpuslice.sim.cluster import free_port
from tests.cli.conftest import gpuslice
from tests.evictions.scene import recorded
from tests.proxy import Proxy
from tests.stack import Stack, limits
from tests.support import kinds
from tests.support.cluster import NAMESPACES, PODS
from tests.support.kubelet import NodeSetup, container, pod
from tests.support.libraries import idle_library
from tests.support.wait import eventually
from tests.usage.test_top import LABELS

__all__ = ["gpuslice"]

KUBEFLOW = "kubeflow.org/v1"


class Scene:
    def __init__(self, kubelet, stack, directory):
        self.kubelet, self.stack, self.admin, self.port = kubelet, stack, stack.admin, free_port()
        self._conditions = directory / "conditions.json"
        self.use()

    def start(self, *flags):
        """Only the pace differs from the defaults."""
        stack, kubelet = self.stack, self.kubelet
        stack.start("reconciler")
        kubelet.start_agent(
            *("--simulate=t4:1", f"--simulate-conditions={self._conditions}", *flags),
            *("--meter-seconds=0.2", "--report-seconds=2", f"--listen=127.0.0.1:{self.port}"),
        )
        stack.start_webhook()
        stack.start_scheduling()
        eventually(lambda: stack.node(kubelet.name)["status"]["allocatable"][names.GPU] == "100")

    def submit(self, name, percent, **metadata):
        manifest = pod(name, container("main", percent and limits(gpu=percent)))
        manifest["metadata"] |= metadata
        if not percent:
            manifest["spec"]["nodeName"] = self.kubelet.name
        return self.admin.create(PODS, manifest)

    def runs(self, name):
        eventually(lambda: self.stack.pod(name)["status"]["phase"] == "Running", 60)

    def use(self, **percents):
        processes = [
            {"pid": self.kubelet.pid(it), "memoryBytes": GI, "corePercent": percent}
            for it, percent in percents.items()
        ]
        cards = [{"minor": 0, "processes": processes}]
        self._conditions.write_text(json.dumps({"version": 1, "cards": cards}))


class ToTheAgent(Proxy):
    """kube-apiserver does not proxy to loopback, so this makes that one hop."""

    port = 0

    def _forward(self, request, body):
        if request.path.endswith("/proxy/metrics"):
            return self._session.get(f"http://127.0.0.1:{self.port}/metrics")
        return super()._forward(request, body)


@pytest.fixture
def scene(start_node, tmp_path: Path):
    kubelet = start_node(NodeSetup())
    with Stack(kubelet.plane, tmp_path) as stack:
        yield Scene(kubelet, stack, tmp_path)


def owned_by(owner):
    reference = {key: owner[key] for key in ("apiVersion", "kind")} | {"controller": True}
    return [reference | {key: owner["metadata"][key] for key in ("name", "uid")}]


def notebook_pods(admin):
    """The metadata that Kubeflow's controller and a StatefulSet's give a Notebook's pod."""
    kinds.install(admin, KUBEFLOW, "Notebook")
    notebook = {"apiVersion": KUBEFLOW, "kind": "Notebook", "metadata": {"name": "lab"}, "spec": {}}
    notebook = admin.create(kinds.path_of(KUBEFLOW, "Notebook"), notebook)
    labels = {"statefulset": "lab", "notebook-name": "lab"}
    template = {"metadata": {"labels": labels}, "spec": pod("", container("main"))["spec"]}
    template["spec"]["restartPolicy"] = "Always"
    stateful_set = {
        "metadata": {"name": "lab", "ownerReferences": owned_by(notebook)},
        "spec": {"selector": {"matchLabels": labels}, "template": template},
    }
    stateful_set = admin.create(STATEFUL_SETS.path(namespace="default"), stateful_set)
    return {"labels": labels, "ownerReferences": owned_by(stateful_set)}


def test_an_idle_notebook_is_shown_warned_and_stopped_for_a_pod_that_waits(
    scene, gpuslice, tmp_path
):
    stack, admin = scene.stack, scene.admin
    scene.start()
    admin.patch(f"{NAMESPACES}/default", {"metadata": {"annotations": {names.IDLE_TIMEOUT: "3s"}}})
    owners = notebook_pods(admin)
    scene.submit("lab-0", 60, **owners)
    scene.submit("chat", 30, annotations={names.IDLE_TIMEOUT: "2h"})
    scene.submit("agent", None, labels=LABELS)
    for name in ("lab-0", "chat", "agent"):
        scene.runs(name)
    scene.use(**{"lab-0": 0, "chat": 20})

    def in_top(kubeconfig):
        top = json.loads(gpuslice("top", "--output=json", f"--kubeconfig={kubeconfig}").out)
        uses = {it["pod"]: (it["usedCore"], it["idle"]) for it in top["slices"]}
        return uses, len(top["recordedNodes"])

    uses = {"chat": (20, False), "lab-0": (0, True)}
    with ToTheAgent(stack.plane, tmp_path) as proxy, Stack(stack.plane, tmp_path) as page:
        proxy.port, url = scene.port, page.start_page(proxy.kubeconfig)
        eventually(lambda: in_top(proxy.kubeconfig) == (uses, 0), 30)
        eventually(lambda: on_the_page(url) == uses, 30)
    # With no agent to ask, its record serves.
    admin.delete(f"{PODS}/agent")
    eventually(lambda: in_top(stack.plane.kubeconfig) == (uses, 1))
    config = f"--kubeconfig={stack.plane.kubeconfig}"
    assert "default/lab-0  60%, 9Gi, past its idle timeout" in gpuslice("status", config).out
    eventually(lambda: [it for it in stack.events("GpuIdle") if "idle-timeout is 3s" in it])
    assert recorded(admin) == []

    (tmp_path / "job.json").write_text(json.dumps(pod("job", container("main", limits(gpu=50)))))
    told = " ".join(gpuslice("explain", "-f", str(tmp_path / "job.json"), config).out.split())
    assert "by evicting 1 pod past the idle timeout" in told
    scene.submit("job", 50)
    scene.runs("job")
    scene.use(chat=20, job=50)
    history = " ".join(gpuslice("history", config).out.split())
    assert "for being idle, to make room for pod default/job (it did no GPU compute for" in history
    assert recorded(admin) == ["lab-0"]
    notebook = f"{kinds.path_of(KUBEFLOW, 'Notebook')}/lab"
    eventually(lambda: admin.get(notebook)["metadata"]["annotations"][STOPPED])

    # As if the StatefulSet had been quicker than Kubeflow's controller.
    scene.submit("lab-0", 60, **owners)
    eventually(lambda: stack.pod("lab-0")["metadata"]["annotations"][names.REPLACES_IDLE])
    assert "evicted for being idle" in " ".join(gpuslice("explain", "lab-0", config).out.split())


def on_the_page(url):
    use = httpx.get(f"{url}news", trust_env=False).json()["use"]["value"] or {"slices": []}
    return {it["pod"].partition("/")[2]: (it["core"], it["idle"]) for it in use["slices"]}


def test_an_opportunistic_pod_runs_on_unused_compute_is_throttled_and_yields(
    scene, gpuslice, tmp_path
):
    stack, library = scene.stack, idle_library(tmp_path / "vgpu.so", "config header mismatch")
    config = f"--kubeconfig={stack.plane.kubeconfig}"
    scene.start("--isolation=vgpu-manager", f"--isolation-library={library}")
    scene.admin.create(PODS, pod("owner", container("main", limits(core=100, memory="4Gi"))))
    scene.runs("owner")
    scene.use(owner=10)
    scene.submit("guest", 50, labels={names.OPPORTUNISTIC: "true"})
    scene.runs("guest")
    assert "default/guest  7.5Gi, opportunistic" in gpuslice("status", config).out
    mapped = Path(f"/proc/{scene.kubelet.pid('guest')}/root/etc/vgpu-manager/config/vgpu.config")

    def limit():
        """Of its first card, and whether the library is to apply it."""
        return struct.unpack_from("=i4xi", mapped.read_bytes(), 512 + 72)

    eventually(lambda: limit() == (80, 1))
    scene.use(owner=70, guest=20)
    eventually(lambda: limit() == (20, 1))
    assert recorded(scene.admin) == []

    # A program that gets round the library.
    scene.use(owner=40, guest=60)
    (message,) = eventually(lambda: stack.events("Yielded"), 30)
    assert message == "evicted as an opportunistic pod, because pod default/owner needs its compute"
    assert recorded(scene.admin) == ["guest"]
    scene.submit("next", 10, labels={names.OPPORTUNISTIC: "true"})
    assert "too little compute known to be unused" in stack.why_waiting("next")
    told = " ".join(gpuslice("explain", "next", config).out.split())
    assert "10% of compute that others leave unused" in told and "measured to use less" in told
