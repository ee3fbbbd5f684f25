"""KAI: its scheduler, binder and pod grouper, and stand-ins for reservation pods and clean-up."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import yaml

from benchmarks.manifests import in_parallel
from benchmarks.peers.contender import (
    QPS,
    Contender,
    add_crd,
    add_namespace,
    plain_node,
    plain_pod,
)
from gpuslice.domain.quantity import MI
from gpuslice.kube.api import Json
from gpuslice.sim.cluster import ControlPlane
from gpuslice.sim.workload.trace import CARD_BYTES, TraceNode, TracePod
from tests.support.cluster import NAMESPACES, NODES

_API = "scheduling.run.ai"
_GPU = "nvidia.com/gpu"
_RESERVATIONS = "kai-resource-reservation"
_CARD_LABEL = "runai-gpu-group"
_CONFIG_MAP = "runai/shared-gpu-configmap"
_POD_GROUP = "pod-group-name"
_DEPARTMENT = "all"
_UNLIMITED = -1


class KaiFiles(NamedTuple):
    scheduler: Path
    binder: Path
    pod_grouper: Path
    crds: Path


class Kai(Contender):
    label = "KAI"
    admitters = ("pod grouper",)

    def __init__(
        self, plane: ControlPlane, files: KaiFiles, flags: Sequence[str], gogc: int, binders: int
    ) -> None:
        super().__init__(plane)
        self._files, self._flags, self._gogc, self._binders = files, flags, gogc, binders

    def install(self, nodes: Sequence[TraceNode]) -> None:
        for path in sorted(self._files.crds.glob("*.yaml")):
            for crd in filter(None, yaml.safe_load_all(path.read_text())):
                add_crd(self.admin, crd)
        add_namespace(self.admin, _RESERVATIONS)
        preemptible = {"metadata": {"name": "train"}, "value": 50}
        self.admin.create("/apis/scheduling.k8s.io/v1/priorityclasses", preemptible)
        self._add_queue(_DEPARTMENT, _UNLIMITED, parent="")
        self._add_queue("default", 0, parent=_DEPARTMENT)
        in_parallel(lambda node: self.admin.create(NODES, _labelled(node)), nodes)

    def start(self) -> None:
        client = [f"--qps={QPS}", f"--burst={2 * QPS}"]
        no_ports = ["--metrics-bind-address=0", "--health-probe-bind-address=0"]
        controller = [*client, *no_ports, "--zap-log-level=error"]
        for name, binary, workers in (
            ("pod grouper", self._files.pod_grouper, 50),
            ("binder", self._files.binder, self._binders),
        ):
            self._run(name, [binary, *controller, f"--max-concurrent-reconciles={workers}"])
        loopback = ["--listen-address=127.0.0.1:0", "--plugin-server-port=0"]
        flags = [*client, *loopback, "--v=0", *self._flags]
        self._run("scheduler", [self._files.scheduler, *flags], GOGC=str(self._gogc))

    def manifest(self, name: str, pod: TracePod, team: str) -> Json:
        is_share = pod.gpus == 1 and pod.memory < 100
        gpu = {_GPU: pod.gpus} if pod.gpus and not is_share else {}
        manifest = plain_pod(name, pod, team, "kai-scheduler", gpu)
        manifest["metadata"]["labels"]["kai.scheduler/queue"] = team
        if is_share:
            fraction = {"gpu-fraction": str(pod.memory / 100), _CONFIG_MAP: name}
            manifest["metadata"]["annotations"] |= fraction
            _refer_to_config_maps(manifest["spec"], name)
        return manifest

    def make_gang(self, name: str, members: Sequence[Json]) -> None:
        team = members[0]["metadata"]["namespace"]
        group = {
            "apiVersion": f"{_API}/v2alpha2",
            "kind": "PodGroup",
            "metadata": {"name": name},
            "spec": {"minMember": len(members), "queue": team, "priorityClassName": "train"},
        }
        self.admin.create(f"/apis/{_API}/v2alpha2/namespaces/{team}/podgroups", group)
        for member in members:
            member["metadata"]["annotations"][_POD_GROUP] = name

    @staticmethod
    def cards(pod: Json) -> list[str]:
        """The kubelet chooses whole cards, so each of those gets a name of its own."""
        metadata = pod["metadata"]
        if shared := metadata.get("labels", {}).get(_CARD_LABEL):
            return [shared]
        whole = pod["spec"]["containers"][0]["resources"].get("limits", {}).get(_GPU, 0)
        return [f"{metadata['uid']}/{at}" for at in range(int(whole))]

    def admit(self, manifest: Json) -> None:
        """The pod grouper often finds a bare pod in only one of its caches, and then waits 1 s."""
        if _POD_GROUP not in manifest["metadata"]["annotations"]:
            self.make_gang(manifest["metadata"]["name"], [manifest])

    def has_admitted_all(self) -> bool:
        waiting = self.admin.list("/api/v1/pods?fieldSelector=spec.nodeName=")
        return all(_POD_GROUP in pod["metadata"].get("annotations", ()) for pod in waiting)

    def add_team(self, name: str, min_cards: int) -> None:
        add_namespace(self.admin, name)
        self._add_queue(name, min_cards, parent=_DEPARTMENT)

    def stand_in(self, event: str, pod: Json) -> None:
        metadata = pod["metadata"]
        name, namespace = metadata["name"], metadata["namespace"]
        if namespace == _RESERVATIONS and event == "ADDED":
            # A reservation pod says which card the kubelet gave it.
            card = {"run.ai/reserve_for_gpu_index": f"GPU-{metadata['labels'][_CARD_LABEL]}"}
            path = f"{NAMESPACES}/{namespace}/pods/{name}"
            self.admin.patch(path, {"metadata": {"annotations": card}})
        elif namespace != _RESERVATIONS and event == "DELETED":
            # The garbage collector's part. What a pod leaves behind would slow every cycle.
            annotations = metadata.get("annotations", {})
            self.admin.discard(f"/apis/{_API}/v1alpha2/namespaces/{namespace}/bindrequests/{name}")
            if group := annotations.get(_POD_GROUP):
                self.admin.discard(
                    f"/apis/{_API}/v2alpha2/namespaces/{namespace}/podgroups/{group}"
                )
            for suffix in ("0", "0-evar") if _CONFIG_MAP in annotations else ():
                self.admin.discard(f"{NAMESPACES}/{namespace}/configmaps/{name}-{suffix}")

    def _add_queue(self, name: str, cards: int, parent: str) -> None:
        resources = {
            kind: {"quota": quota, "limit": _UNLIMITED, "overQuotaWeight": 1}
            for kind, quota in (("gpu", cards), ("cpu", _UNLIMITED), ("memory", _UNLIMITED))
        }
        queue = {
            "apiVersion": f"{_API}/v2",
            "kind": "Queue",
            "metadata": {"name": name},
            "spec": {"parentQueue": parent, "resources": resources},
        }
        self.admin.create(f"/apis/{_API}/v2/queues", queue)


def _refer_to_config_maps(spec: Json, name: str) -> None:
    """The binder writes the card into these, and takes another path if the pod names none."""
    spec["volumes"] = [{"name": "gpu", "configMap": {"name": f"{name}-0"}}]
    spec["containers"][0] |= {
        "env": [
            {"name": key, "valueFrom": {"configMapKeyRef": {"name": f"{name}-0", "key": key}}}
            for key in ("NVIDIA_VISIBLE_DEVICES", "RUNAI_NUM_OF_GPUS", "GPU_PORTION")
        ],
        "envFrom": [{"configMapRef": {"name": f"{name}-0-evar"}}],
    }


def _labelled(node: TraceNode) -> Json:
    """As NVIDIA's device plugin and GPU feature discovery leave it."""
    manifest = plain_node(node, {_GPU: node.gpus})
    labels = {f"{_GPU}.count": str(node.gpus), f"{_GPU}.memory": str(CARD_BYTES // MI)}
    manifest["metadata"]["labels"] |= labels
    return manifest
