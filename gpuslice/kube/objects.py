"""The few fields that we read of Kubernetes' objects."""

from typing import Self

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from gpuslice.domain.node_rules import NodeSelectorTerm, PreferredTerm, Taint
from gpuslice.domain.quantity import Quantity
from gpuslice.domain.selectors import Selector


class Fields(Struct, rename="camel", kw_only=True, gc=False):
    """Base of every decoded shape. Unknown fields are skipped."""


class OwnerReference(Fields):
    kind: str = ""
    name: str = ""
    uid: str = ""
    controller: bool | None = None
    api_version: str = ""


class Metadata(Fields):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    generation: int = 0
    creation_timestamp: str | None = None
    deletion_timestamp: str | None = None
    deletion_grace_period_seconds: int | None = None
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    owner_references: list[OwnerReference] = []
    # Why part of the object is missing. This is ours: the API server sends no such field.
    unreadable: str = ""
    # Ours too: the PodGroup that a pod's spec names, beside the other spellings of its gang.
    pod_group: str = ""

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}" if self.namespace else self.name

    @property
    def is_daemon(self) -> bool:
        """Of a pod: whether it belongs to its node, as a DaemonSet's or a static one does."""
        return any(it.kind in ("DaemonSet", "Node") for it in self.owner_references)


class KubeObject(Fields):
    metadata: Metadata = msgspec.field(default_factory=Metadata)

    def as_unreadable(self, cause: str) -> Self:
        return replace(self, metadata=replace(self.metadata, unreadable=cause))


class Condition(Fields):
    type: str = ""
    status: str = ""
    reason: str = ""
    message: str = ""
    last_transition_time: str | None = None


class Resources(Fields):
    requests: dict[str, Quantity] = {}
    limits: dict[str, Quantity] = {}


class Container(Fields):
    name: str = ""
    resources: Resources = msgspec.field(default_factory=Resources)
    restart_policy: str = ""


class NodeSelector(Fields):
    node_selector_terms: tuple[NodeSelectorTerm, ...] | None = None


class NodeAffinity(Fields):
    required_during_scheduling_ignored_during_execution: NodeSelector | None = None
    preferred_during_scheduling_ignored_during_execution: tuple[PreferredTerm, ...] | None = None


class Affinity(Fields):
    node_affinity: NodeAffinity | None = None


class Spread(Fields):
    when_unsatisfiable: str = ""
    max_skew: int = 1
    topology_key: str = ""
    label_selector: Selector | None = None
    match_label_keys: list[str] | None = None


class SchedulingGroup(Fields):
    pod_group_name: str | None = None


class PodSpec(Fields):
    node_name: str = ""
    scheduler_name: str = ""
    runtime_class_name: str | None = None
    priority: int = 0
    priority_class_name: str = ""
    preemption_policy: str = ""
    active_deadline_seconds: int | None = None
    init_containers: list[Container] | None = None
    containers: list[Container] | None = None
    resources: Resources | None = None
    overhead: dict[str, Quantity] = {}
    node_selector: dict[str, str] | None = None
    affinity: Affinity | None = None
    topology_spread_constraints: list[Spread] | None = None
    resource_claims: list[Fields] | None = None
    scheduling_group: SchedulingGroup | None = None


class PodStatus(Fields):
    phase: str = ""
    # Set once the kubelet has admitted the pod.
    start_time: str | None = None
    conditions: list[Condition] = []
    nominated_node_name: str = ""


class Pod(KubeObject):
    spec: PodSpec = msgspec.field(default_factory=PodSpec)
    status: PodStatus = msgspec.field(default_factory=PodStatus)

    def __post_init__(self) -> None:
        if group := self.spec.scheduling_group:
            self.metadata.pod_group = group.pod_group_name or ""

    def as_unreadable(self, cause: str) -> Self:
        """Without what its owner wrote, so that nothing keeps it from being counted on its node."""
        pod = type(self)(
            metadata=replace(
                self.metadata, labels={}, annotations={}, pod_group="", unreadable=cause
            )
        )
        pod.spec.node_name, pod.spec.priority = self.spec.node_name, self.spec.priority
        pod.status.phase, pod.status.start_time = self.status.phase, self.status.start_time
        return pod

    @property
    def finished(self) -> bool:
        return self.status.phase in ("Succeeded", "Failed")

    @property
    def unschedulable(self) -> Condition | None:
        for condition in self.status.conditions:
            if condition.type == "PodScheduled" and condition.reason == "Unschedulable":
                return condition
        return None


class NodeStatus(Fields):
    capacity: dict[str, str] = {}
    allocatable: dict[str, str] = {}


class NodeSpec(Fields):
    unschedulable: bool = False
    taints: tuple[Taint, ...] = ()


class Node(KubeObject):
    spec: NodeSpec = msgspec.field(default_factory=NodeSpec)
    status: NodeStatus = msgspec.field(default_factory=NodeStatus)


class Device(KubeObject):
    # Decoded later, so that one malformed Device cannot spoil a whole list.
    spec: msgspec.Raw = msgspec.Raw(b"{}")

    def __post_init__(self) -> None:
        self.spec = self.spec.copy()  # Or it would keep its whole page in memory.


class ConfigMap(KubeObject):
    data: dict[str, str] = {}


class _ClaimSpec(Fields):
    volume_name: str = ""
    storage_class_name: str | None = None


class VolumeClaim(KubeObject):
    spec: _ClaimSpec = msgspec.field(default_factory=_ClaimSpec)

    @property
    def provisioning_on(self) -> str | None:
        selected = self.metadata.annotations.get("volume.kubernetes.io/selected-node")
        return None if self.spec.volume_name else selected
