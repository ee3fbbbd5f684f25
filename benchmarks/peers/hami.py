"""HAMi: its extender beside a kube-scheduler, and a stand-in for its device plugin."""

import json
import time
from collections.abc import Sequence
from pathlib import Path

import yaml

from benchmarks.manifests import in_parallel
from benchmarks.peers.contender import QPS, START_SECONDS, Contender, plain_node, plain_pod
from gpuslice.domain.quantity import MI
from gpuslice.kube.api import Json
from gpuslice.sim.cluster import ControlPlane, free_port
from gpuslice.sim.workload.trace import TraceNode, TracePod
from tests.support.cluster import NODES

_SCHEDULER = "hami-scheduler"
_COUNT, _CORES, _MEMORY = "nvidia.com/gpu", "nvidia.com/gpucores", "nvidia.com/gpumem-percentage"
_PODS_PER_CARD = 10
# HAMi binds one pod at a time on a node. A pod with this label waits for the node's lock, where
# any other fails its bind and goes through kube-scheduler's back-off.
_POD_GROUP = "scheduling.x-k8s.io/pod-group"


class Hami(Contender):
    label = "HAMi"
    has_gangs = False

    def __init__(
        self,
        plane: ControlPlane,
        binary: Path,
        flags: Sequence[str],
        *,
        every_node: bool,
        waits_for_lock: bool,
    ) -> None:
        super().__init__(plane)
        self._binary, self._flags = binary, flags
        self._every_node, self._waits_for_lock = every_node, waits_for_lock
        self._devices = plane.directory / "hami-devices.yaml"

    def install(self, nodes: Sequence[TraceNode]) -> None:
        self._nodes = len(nodes)
        resources = {
            "resourceCountName": _COUNT,
            "resourceCoreName": _CORES,
            "resourceMemoryName": "nvidia.com/gpumem",
            "resourceMemoryPercentageName": _MEMORY,
        }
        self._devices.write_text(yaml.safe_dump({"nvidia": resources}))
        in_parallel(lambda node: self.admin.create(NODES, _registered(node)), nodes)

    def start(self) -> None:
        address = f"127.0.0.1:{free_port()}"
        extender = self._run(
            "extender",
            [
                self._binary,
                f"--http_bind={address}",
                "--metrics-bind-address=127.0.0.1:0",
                f"--scheduler-name={_SCHEDULER}",
                f"--device-config-file={self._devices}",
                "--node-scheduler-policy=binpack",
                "--gpu-scheduler-policy=binpack",
                f"--kube-qps={QPS}",
                f"--kube-burst={QPS}",
                *self._flags,
            ],
        )
        # It is ready before it has read the nodes' cards, and would refuse the first pods.
        while extender.output().count("Node device added") < self._nodes:
            extender.wait_until(lambda: "Node device added" in extender.output(), START_SECONDS)
            time.sleep(0.5)
        config = yaml.safe_dump(self._scheduler_config(address))
        self.processes["kube-scheduler"] = self.plane.start_scheduler(config)

    def manifest(self, name: str, pod: TracePod, team: str) -> Json:
        gpu = {_COUNT: pod.gpus, _CORES: pod.core, _MEMORY: pod.memory} if pod.gpus else {}
        manifest = plain_pod(name, pod, team, _SCHEDULER, gpu)
        if self._waits_for_lock:
            self.make_gang(name, [manifest])
        return manifest

    def make_gang(self, name: str, members: Sequence[Json]) -> None:
        for member in members:
            member["metadata"]["labels"][_POD_GROUP] = name

    @staticmethod
    def cards(pod: Json) -> list[str]:
        record = pod["metadata"].get("annotations", {}).get("hami.io/vgpu-devices-allocated", "")
        return [entry.split(",")[0] for entry in record.replace(";", "").split(":") if entry]

    def stand_in(self, event: str, pod: Json) -> None:
        """The device plugin frees the node's lock once the kubelet has asked it for the cards."""
        if event == "BOUND" and self.cards(pod):
            unlocked = {"metadata": {"annotations": {"hami.io/mutex.lock": None}}}
            self.admin.patch(f"{NODES}/{pod['spec']['nodeName']}", unlocked)

    def _scheduler_config(self, address: str) -> Json:
        managed = [{"name": it, "ignoredByScheduler": True} for it in (_COUNT, _CORES, _MEMORY)]
        return {
            "apiVersion": "kubescheduler.config.k8s.io/v1",
            "kind": "KubeSchedulerConfiguration",
            "clientConnection": {"qps": QPS, "burst": QPS},
            # 0 is kube-scheduler's own sample.
            "percentageOfNodesToScore": 100 if self._every_node else 0,
            "profiles": [{"schedulerName": _SCHEDULER}],
            "extenders": [
                {
                    "urlPrefix": f"http://{address}",
                    "filterVerb": "filter",
                    "bindVerb": "bind",
                    "nodeCacheCapable": True,
                    "httpTimeout": "30s",
                    "managedResources": managed,
                }
            ],
        }


def _registered(node: TraceNode) -> Json:
    cards = [
        {
            "id": gpu.uuid,
            "index": gpu.minor,
            "count": _PODS_PER_CARD,
            "devmem": gpu.memory_bytes // MI,
            "devcore": 100,
            "type": f"NVIDIA-{gpu.model}",
            "mode": "hami-core",
            "health": True,
        }
        for gpu in node.inventory.gpus
    ]
    manifest = plain_node(node, {_COUNT: _PODS_PER_CARD * node.gpus})
    # As the extender leaves them, which spares it a write to every node for each vendor.
    handshake = time.strftime("Requesting_%Y-%m-%d %H:%M:%S")
    manifest["metadata"]["annotations"] = {
        "hami.io/node-nvidia-register": json.dumps(cards),
        **{
            f"hami.io/node-handshake{it}": handshake for it in ("", "-biren", "-dcu", "-va", "-xpu")
        },
    }
    return manifest
