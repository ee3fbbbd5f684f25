"""What differs between the schedulers: their processes, their spelling and their records."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar

from msgspec.structs import replace

from benchmarks import manifests
from gpuslice.domain import names
from gpuslice.kube.api import Json
from gpuslice.sim.cluster import Admin, Child, ControlPlane
from gpuslice.sim.workload.trace import TraceNode, TracePod
from tests.support.cluster import CRDS, NAMESPACES
from tests.support.wait import eventually

# What gpuslice gives its own kube-scheduler.
QPS = 1_000
START_SECONDS = 600


class Contender(ABC):
    label: ClassVar[str]
    has_gangs: ClassVar[bool] = True
    # The processes that prepare a pod before the scheduler looks at it.
    admitters: ClassVar[Sequence[str]] = ()

    def __init__(self, plane: ControlPlane) -> None:
        self.plane = plane
        self.admin = plane.admin
        self.processes: dict[str, Child] = {}

    @abstractmethod
    def install(self, nodes: Sequence[TraceNode]) -> None:
        """Create the nodes, as its node-side parts would leave them, and whatever else it needs."""

    @abstractmethod
    def start(self) -> None:
        """Start `processes`, also after `kill`."""

    @abstractmethod
    def manifest(self, name: str, pod: TracePod, team: str) -> Json:
        """As its webhook leaves it, in the team's namespace."""

    @abstractmethod
    def make_gang(self, name: str, members: Sequence[Json]) -> None:
        """Edit the manifests before they are created."""

    @abstractmethod
    def cards(self, pod: Json) -> list[str]:
        """The cards that a bound pod's own object names."""

    def admit(self, manifest: Json) -> None:  # noqa: B027
        """Do the admitters' work at once, before the pod is created."""

    def has_admitted_all(self) -> bool:
        return True

    def add_team(self, name: str, min_cards: int) -> None:
        raise NotImplementedError(f"{self.label} has no guaranteed share")

    def stand_in(self, event: str, pod: Json) -> None:  # noqa: B027
        """Do the part of a node or controller. A pod is ADDED, BOUND and DELETED once each."""

    def kill(self) -> None:
        while self.processes:
            self.processes.popitem()[1].kill()

    def _run(self, name: str, argv: Sequence[str | Path], **env: str) -> Child:
        log = self.plane.directory / f"{name}.log"
        log.unlink(missing_ok=True)
        child = Child(argv, log, {"KUBECONFIG": str(self.plane.kubeconfig), **env})
        self.processes[name] = child
        return child


def plain_node(node: TraceNode, resources: Mapping[str, int]) -> Json:
    """With another project's resources in place of ours."""
    manifest = manifests.node_manifest(node)
    capacity = manifest["status"]["capacity"]
    del capacity[names.GPU_SHARED]
    capacity |= {name: str(amount) for name, amount in resources.items()}
    manifest["status"]["allocatable"] = capacity
    return manifest


def plain_pod(name: str, pod: TracePod, team: str, scheduler: str, gpu: Mapping[str, int]) -> Json:
    manifest = manifests.pod_manifest(name, replace(pod, gpus=0))
    manifest["metadata"] |= {"namespace": team, "labels": {}, "annotations": {}}
    manifest["spec"]["schedulerName"] = scheduler
    for amounts in manifest["spec"]["containers"][0]["resources"].values():
        amounts |= {name: str(amount) for name, amount in gpu.items()}
    return manifest


def add_namespace(admin: Admin, name: str) -> None:
    admin.create(NAMESPACES, {"metadata": {"name": name}})


def add_crd(admin: Admin, crd: Json) -> None:
    admin.apply(CRDS, crd)
    spec = crd["spec"]
    version = next(it["name"] for it in spec["versions"] if it["served"])
    eventually(lambda: admin.get(f"/apis/{spec['group']}/{version}/{spec['names']['plural']}"))
