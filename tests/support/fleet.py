"""A made-up cluster of any size, with something of everything that the page shows."""

import random
from dataclasses import dataclass, field

from msgspec.structs import replace

from gpuslice.domain import names
from gpuslice.domain.allocation import Allocation, Grant, Slice, encode_allocation
from gpuslice.domain.demand import Role
from gpuslice.domain.inventory import Inventory
from gpuslice.domain.quantity import GI
from gpuslice.domain.site import Site, encode_site
from gpuslice.kube.api import KubeError
from gpuslice.kube.devices import device_manifest
from gpuslice.kube.elastic_quotas import ELASTIC_QUOTAS
from gpuslice.kube.objects import Device, Node
from gpuslice.reports.snapshot import snapshot_of
from gpuslice.reports.status.cards import Selection, usage_of
from gpuslice.reports.team_facts import TeamFacts
from gpuslice.reports.usage.metering import metering_of
from gpuslice.ui.views import use_view
from tests.build import decode
from tests.stack import cards, limits, pod_manifest
from tests.support.quotas import stored

_MODELS = [("H100", 80), ("H100", 80), ("A100", 40), ("L4", 24)]
_TEAMS = ["research", "search", "speech", "vision", "ads", "notebooks"]
_WORK = ["train", "serve", "embed", "rank", "notebook", "eval"]


@dataclass
class Fleet:
    nodes: list = field(default_factory=list)
    devices: list = field(default_factory=list)
    pods: list = field(default_factory=list)
    quotas: list = field(default_factory=list)
    # By node, the lines of its agent's /metrics.
    metrics: dict = field(default_factory=dict)

    def add_node(self, name, gpus):
        room = limits(cpu=64, ram="512Gi", pods=250, shared=800, gpu=800, core=800, ratio=800)
        room |= limits(memory=sum(gpu.memory_bytes for gpu in gpus))
        ready = [{"type": "Ready", "status": "True"}]
        status = {"allocatable": room, "conditions": ready}
        self.nodes.append({"metadata": {"name": name, "uid": name}, "status": status})
        inventory = Inventory(gpus=tuple(gpus), served_by_agent=False)
        self.devices.append(device_manifest(name, name, inventory, "2026-01-01T00:00:00Z"))

    def submit(self, key, core=0, memory_gi=1, reserves=None):
        namespace, name = key.split("/", 1)
        pod = pod_manifest(name, core=core, memory=f"{memory_gi}Gi")
        pod["metadata"] |= {"namespace": namespace, "uid": key}
        if reserves:
            kept = {
                "type": names.RESERVED,
                "status": "True",
                "message": encode_site(Site(reserves)),
            }
            pod["status"] = {"conditions": [kept]}
        self.pods.append(pod)
        return pod

    def place(self, key, node, minor, core, memory_gi, uses=None, idle_seconds=0):
        """`uses` is percent of the card's compute, and Gi. Without it, use is unknown."""
        pod, uuid = self.submit(key, core, memory_gi), f"GPU-{node}-{minor}"
        grant = Grant("main", Role.APP, (Slice(uuid, core, memory_gi * GI),))
        record = encode_allocation(Allocation(pod_uid=key, node=node, grants=(grant,)))
        pod["metadata"]["annotations"][names.ALLOCATION] = record
        pod["spec"]["nodeName"] = node
        if uses:
            namespace, name = key.split("/", 1)
            labels = f'namespace="{namespace}",pod="{name}",container="main",uuid="{uuid}"'
            self.metrics.setdefault(node, []).extend(
                f"gpuslice_container_{metric}{{{labels}}} {value}"
                for metric, value in (
                    ("core_used_percent", uses[0]),
                    ("memory_used_bytes", int(uses[1] * GI)),
                    ("idle_seconds", idle_seconds),
                )
            )

    def add_team(self, name, least, most, labels=None):
        spec = {"min": {names.NVIDIA_GPU: least}, "max": {names.NVIDIA_GPU: most}}
        self.quotas.append(stored(ELASTIC_QUOTAS, "gpus", spec, name, labels))

    def snapshot(self, namespaces=(), records=(), now=None):
        return snapshot_of(
            [decode(it, Node) for it in self.nodes],
            [decode(it, Device) for it in self.devices],
            [decode(it) for it in self.pods],
            TeamFacts(self.quotas, namespaces, records),
            now=now,
        )

    def post_to(self, board):
        """Through the same reports as on a cluster."""
        snapshot = self.snapshot()
        silent = KubeError("its agent did not answer")
        answers = {it: "\n".join(self.metrics.get(it, ())) or silent for it in snapshot.devices}
        board.post("usage", usage_of(snapshot, Selection()))
        board.post("use", use_view(metering_of(snapshot, answers)))


def busy_fleet(nodes):
    """Nodes of eight cards. The same number gives the same cluster."""
    fleet, chance = Fleet(), random.Random(nodes)
    for index in range(nodes):
        model, size = _MODELS[index % len(_MODELS)]
        node, load = f"{model.lower()}-{index:04}", chance.choice([0.1, 0.7, 0.9, 0.9, 1, 1])
        gpus = [
            replace(gpu, healthy=False, note="XID 79") if chance.random() < 0.003 else gpu
            for gpu in cards(node, *[size] * 8, model=model)
        ]
        fleet.add_node(node, gpus)
        for minor in range(8):
            for eighths in chance.choice([[8], [4, 4], [4, 2, 2], [4, 2, 1, 1], [2, 2, 1, 1, 1]]):
                if chance.random() < load:
                    key = f"{chance.choice(_TEAMS)}/{chance.choice(_WORK)}-{len(fleet.pods)}"
                    core, memory = 100 * eighths // 8, size * eighths // 8
                    idle = chance.randrange(1_000, 200_000) if chance.random() < 0.06 else 0
                    busy = 0 if idle else chance.randint(1, core)
                    uses = busy, memory * chance.uniform(0.1, 0.98)
                    fleet.place(key, node, minor, core, memory, uses, idle)
    for index, team in enumerate(_TEAMS):
        fleet.add_team(team, nodes * (2 + index % 3 * 2) // 5, nodes * 2)
    fleet.submit("research/large-model", 100, 141)
    fleet.submit("vision/train", 100, 80, reserves="h100-0001")
    return fleet
