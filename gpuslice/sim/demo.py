"""The demo's cluster and pods. Only the cards are simulated, and no kubelet runs."""

import tempfile
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from gpuslice.domain import names
from gpuslice.domain.inventory import SLOTS_PER_GPU
from gpuslice.domain.measured_use import decode_use
from gpuslice.kube.crd import device_crd
from gpuslice.kube.devices import inventory_of
from gpuslice.kube.objects import Device
from gpuslice.kube.resources import DEVICES
from gpuslice.sim.cluster import Admin, ControlPlane, link_installed
from gpuslice.sim.cluster.admin import Object
from gpuslice.sim.installation import NODES, Installation
from gpuslice.sim.seeming_use import SeemingUse

_CRDS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
_PODS = "/api/v1/namespaces/default/pods"
_DEVICES = DEVICES.path()

CARDS = {"node-a": ("a100-40gb", 2), "node-b": ("t4", 2)}


@dataclass(frozen=True)
class Example:
    name: str
    limits: dict[str, str]
    annotations: dict[str, str] = field(default_factory=dict)
    # What it seems to use of each of its cards: percent of the compute, and GiB.
    use: tuple[int, float] = (0, 0)

    def manifest(self) -> Object:
        container = {"name": "main", "image": "busybox", "resources": {"limits": self.limits}}
        return {
            "metadata": {"name": self.name, "annotations": self.annotations},
            "spec": {"containers": [container]},
        }


_A100, _T4 = {names.INCLUDE_MODELS: "A100"}, {names.INCLUDE_MODELS: "T4"}
# Hours would be usual, but nobody waits that long for a demo.
_SOON_IDLE = {names.IDLE_TIMEOUT: "2s"}
_MAY_BURST = {names.MEMORY_LIMIT: "20Gi"}
EXAMPLES = (
    Example("trainer", {names.GPU: "100"}, _A100, use=(92, 34)),
    Example("chat", {names.GPU_CORE: "50", names.GPU_MEMORY: "20Gi"}, use=(35, 17)),
    Example("notebook", {names.GPU: "30"}, _A100 | _MAY_BURST, use=(8, 15)),
    Example("encoder", {names.GPU_SHARED: "2", names.GPU_MEMORY: "8Gi"}, _T4, use=(20, 3)),
    Example("speech", {names.GPU_CORE: "40", names.GPU_MEMORY: "8Gi"}, use=(15, 6)),
    Example("ranker", {names.GPU: "25"}, _T4 | _SOON_IDLE, use=(0, 3)),
    Example("too-big", {names.GPU_MEMORY: "12Gi"}),
)


@contextmanager
def demo_cluster(say: Callable[[str], None]) -> Iterator[ControlPlane]:
    with (
        tempfile.TemporaryDirectory(prefix="gpuslice-demo-") as directory,
        ControlPlane(Path(directory), binaries=link_installed(Path(directory, "bin"))) as plane,
        Installation(plane, plane.directory) as installation,
    ):
        say(f"etcd and kube-apiserver are up on {plane.url}")
        plane.admin.apply(_CRDS, device_crd())
        for name, (model, count) in CARDS.items():
            # A kubelet would advertise these slots, on the agent's behalf.
            installation.add_node(name, {names.GPU_SHARED: str(count * SLOTS_PER_GPU)})
            cards, use = f"--simulate={model}:{count}", SeemingUse(plane, name).agent_flags()
            installation.start("agent", f"--node-name={name}", cards, *use)
        reconciler = installation.start("reconciler")
        installation.start_extender("--dedicated-scheduler")
        installation.start_webhook()
        installation.start_scheduler()
        reconciler.wait_until(lambda: _advertised(plane.admin))
        say("kube-scheduler, the extender, the webhook, the reconciler and two agents are up")
        yield plane


@contextmanager
def demo_page(plane: ControlPlane) -> Iterator[str]:
    """The URL of `gpuslice ui` on the demo's cluster."""
    with Installation(plane, plane.directory) as installation:
        yield installation.start_page()


def _advertised(admin: Admin) -> bool:
    return all(names.GPU in node["status"]["allocatable"] for node in admin.list(NODES))


def submit(admin: Admin, example: Example) -> None:
    admin.create(_PODS, example.manifest())


def seem_to_run(plane: ControlPlane) -> None:
    """Give each example that is bound its processes."""
    pods = {it["metadata"]["name"]: it for it in plane.admin.list(_PODS)}
    for node in CARDS:
        there = (it for it in EXAMPLES if pods[it.name]["spec"].get("nodeName") == node)
        SeemingUse(plane, node).show([(pods[it.name], *it.use) for it in there])


def end_processes(plane: ControlPlane, remaining_uids: Container[str]) -> None:
    """Otherwise a deleted example would keep its memory, outside any slice."""
    for node in CARDS:
        SeemingUse(plane, node).end_all_but(remaining_uids)


def is_measured(admin: Admin) -> bool:
    """Whether the agents have reported each example that is bound, the idle one and the burst."""
    devices = admin.list(_DEVICES)
    stored = (it["metadata"]["annotations"].get(names.MEASURED_USE) for it in devices)
    uses = [use for it in map(decode_use, stored) if it for use in it.pods.values()]
    bound = sum(bool(it["spec"].get("nodeName")) for it in admin.list(_PODS))
    typed = msgspec.json.decode(msgspec.json.encode(devices), type=list[Device])
    bursts = any(inventory_of(it).bursting_pods for it in typed)
    return len(uses) == bound and bursts and any(it.quiet_seconds for it in uses)


def outcome(admin: Admin, example: Example) -> tuple[str, str] | None:
    """The pod's node, or else kube-scheduler's reason for it to wait. None while undecided."""
    return _outcome_of(admin.get(f"{_PODS}/{example.name}"))


def decided_gpu_pods(admin: Admin) -> set[tuple[str, str, str, str]]:
    """Each one's namespace, name, UID and node, which is empty while it waits."""
    return {
        (metadata["namespace"], metadata["name"], metadata["uid"], decision[0])
        for pod in admin.list(
            f"/api/v1/pods?fieldSelector=spec.schedulerName={names.SCHEDULER_NAME}"
        )
        if (metadata := pod["metadata"]) and (decision := _outcome_of(pod))
    }


def _outcome_of(pod: Object) -> tuple[str, str] | None:
    if node := pod["spec"].get("nodeName"):
        return node, ""
    for condition in pod["status"].get("conditions", ()):
        if condition.get("reason") == "Unschedulable":
            return "", condition["message"]
    return None
