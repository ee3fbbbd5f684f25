"""Random teams and workloads, and the objects that the API server would hold of them."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from math import inf

from msgspec.structs import replace

from gpuslice.domain import names
from gpuslice.domain.allocation import Allocation, encode_allocation, peak_shares
from gpuslice.domain.footprint import footprint_of
from gpuslice.domain.gang import ALL, BOUND_UNDER
from gpuslice.domain.marks import SYSTEM_CRITICAL
from gpuslice.domain.quantity import GI
from gpuslice.domain.resize import Resize
from gpuslice.kube.autoscalers import DO_NOT_DISRUPT
from gpuslice.kube.feed import unbound_pod
from gpuslice.kube.full_pod import FullPod
from gpuslice.kube.resizes import condition_of
from gpuslice.scheduling.pods import UnboundPod
from tests.build import decode
from tests.stack import pod_manifest

CARD_BYTES = 80 * GI
TEAMS = ("red", "blue", "green")
# Two have no quota, and one of the others is exempt.
NO_QUOTA, EXEMPT = ("lab", "web"), "ops"
MOVABLE_NAMESPACES = ("web", "blue")


def timestamp(seconds):
    return datetime.fromtimestamp(int(seconds), UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


@dataclass(eq=False)
class Workload:
    """What a controller keeps running."""

    name: str
    namespace: str
    priority: int
    # Of a card, for each pod.
    percent: int
    cpu: int = 0
    replicas: int = 1
    # Of its gang, if it is one.
    minimum: int = 0
    kind: str = "ReplicaSet"
    # Whether its gang's size is `all`, and how often that has changed.
    whole: bool = False
    edits: int = 0
    # Since the last change.
    most_running: int = 0
    own_terms: bool = False
    protected: bool = False
    movable: bool = False
    pinned: bool = False
    node: str = ""
    one_rack: bool = False
    # Whether it takes the one host port that workloads use.
    port: bool = False
    # How many of its pods its disruption budget lets be missing.
    budget: int | None = None
    # The bytes that each pod uses beyond its grant, from its start and for this long.
    excess: int = 0
    excess_seconds: float = 0.0
    opportunistic: bool = False
    idle_timeout: int = 0
    # The percent of compute that each pod uses, if not its request, and for how long.
    core: int = 0
    works_for: float = inf
    # Whether its memory limit allows that.
    bursts: bool = False
    backs_off_until: float = 0.0
    labels: dict[str, str] = field(default_factory=dict)
    pods: dict[str, "Pod"] = field(default_factory=dict)

    def __post_init__(self):
        self.spec = unbound_pod(decode(self.manifest(self.name), FullPod))

    @property
    def running(self):
        return [it for it in self.pods.values() if it.node and it.ends_by is None]

    @property
    def disruptions_allowed(self):
        return max(self.budget - (self.replicas - len(self.running)), 0)

    def manifest(self, name):
        marks = {names.PREEMPTIBLE: "false"} if self.protected else {}
        labels = {"app": self.name} | marks | ({names.MOVABLE: "true"} if self.movable else {})
        labels |= self.labels
        annotations = {DO_NOT_DISRUPT: "true"} if self.pinned else {}
        annotations |= {names.GANG_SIZE: str(self.minimum)} if self.minimum else {}
        annotations |= {names.GANG_SIZE: ALL} if self.whole else {}
        annotations |= {names.GANG_TOPOLOGY: "rack"} if self.one_rack else {}
        annotations |= {names.MEMORY_LIMIT: "100%"} if self.bursts else {}
        spec = {"priority": self.priority, "nodeSelector": {"name": self.node} if self.node else {}}
        amounts = {"gpu": self.percent, "cpu": self.cpu}
        annotations |= {names.IDLE_TIMEOUT: f"{self.idle_timeout}s"} if self.idle_timeout else {}
        if self.opportunistic:
            labels[names.OPPORTUNISTIC], amounts["ratio"] = "true", amounts.pop("gpu")
        pod = pod_manifest(name, spec=spec, labels=labels, annotations=annotations, **amounts)
        if self.port:
            pod["spec"]["containers"][0]["ports"] = [{"containerPort": 80, "hostPort": 80}]
        owner = {"kind": self.kind, "name": self.name, "uid": self.name, "controller": True}
        owner["apiVersion"] = "batch/v1" if self.kind == "Job" else "apps/v1"
        pod["metadata"] |= {"uid": name, "namespace": self.namespace, "ownerReferences": [owner]}
        return pod


@dataclass(eq=False)
class Pod:
    workload: Workload
    spec: UnboundPod
    node: str = ""
    grants: tuple = ()
    started: int = 0
    moved_from: str = ""
    gang_terms: str | None = None
    # Since when filter has refused it for the evictions of those that it replaces.
    backs_off_since: float | None = None
    # Once it terminates: the end of its grace period, and when it is really gone.
    ends_by: float | None = None
    gone_at: float = 0.0
    # When it last did some work after its time.
    worked_at: float = 0.0
    # Once it has been resized: the record, whose grants it has, and those that it was bound with.
    resize: Resize | None = None
    first_grants: tuple = ()

    @property
    def uid(self):
        return self.spec.uid

    @property
    def percent(self):
        if self.resize is None:
            return self.workload.percent
        (share,) = peak_shares(self.grants).values()
        return max(share.core, round(100 * share.memory_bytes / CARD_BYTES))

    def footprint(self):
        footprint = footprint_of(self.node, self.spec.demand, peak_shares(self.grants))
        return replace(footprint, revision=self.resize.revision if self.resize else 0)

    def edit(self, **changes):
        self.spec = replace(self.spec, **changes)

    def manifest(self):
        pod = self.workload.manifest(self.uid)
        metadata = pod["metadata"]
        metadata["creationTimestamp"] = timestamp(self.spec.created)
        if self.spec.marks.replaces_idle:
            metadata["annotations"][names.REPLACES_IDLE] = "true"
        if self.node:
            allocation = Allocation(
                pod_uid=self.uid, node=self.node, grants=self.first_grants or self.grants
            )
            metadata["annotations"][names.ALLOCATION] = encode_allocation(allocation)
            metadata["annotations"][names.PROTECTED] = str(self.spec.marks.admitted).lower()
            metadata["annotations"][BOUND_UNDER] = self.gang_terms or ""
            pod["spec"]["nodeName"] = self.node
            pod["status"] = {"phase": "Running", "startTime": timestamp(self.started)}
            pod["status"]["conditions"] = [condition_of(self.resize)] if self.resize else []
        if self.ends_by is not None:
            metadata["deletionTimestamp"] = timestamp(self.ends_by)
        return pod


def random_workload(rng, name, nodes, *, plain):
    namespace = rng.choice([*TEAMS, *TEAMS, *NO_QUOTA, EXEMPT])
    priorities = [0, 0, 0, 10, 10, 1_000] + [SYSTEM_CRITICAL] * (rng.random() < 0.1)
    is_gang, kind = rng.random() < 0.25, rng.choice(["ReplicaSet", "Job"])
    replicas = rng.randint(2, 5) if is_gang else rng.choice([1, 1, 1, 2, 3])
    port = not is_gang and rng.random() < 0.15
    return Workload(
        name=name,
        namespace=namespace,
        priority=0 if plain else rng.choice(priorities),
        percent=rng.choice([25, 50, 100] if is_gang else [10, 25, 30, 50, 50, 100, 100, 200, 400]),
        cpu=rng.choice([0, 0, 4, 12]),
        replicas=replicas,
        minimum=rng.choice([replicas, rng.randint(1, replicas)]) if is_gang else 0,
        kind=kind,
        own_terms=kind == "Job" and rng.random() < 0.3,
        protected=rng.random() < 0.1,
        movable=plain or rng.random() < 0.4,
        pinned=port or rng.random() < 0.1,
        port=port,
        node=rng.choice(nodes) if rng.random() < 0.15 else "",
        one_rack=is_gang and rng.random() < 0.2,
        budget=rng.choice([0, 1, 2]) if rng.random() < 0.12 else None,
    )
