"""A pod with every field that bears on where it may run."""

from typing import NamedTuple

import msgspec

from gpuslice.domain.node_rules import NodeRules, Toleration
from gpuslice.domain.selectors import Selector
from gpuslice.kube.api import Api
from gpuslice.kube.dra import Claimant, PodClaim
from gpuslice.kube.objects import Affinity, Container, Fields, Pod, PodSpec, Spread
from gpuslice.kube.pod_status import FullStatus
from gpuslice.kube.resources import PODS
from gpuslice.kube.salvage import decode_object
from gpuslice.kube.volumes import Disk, Volume

ANY_ADDRESS = "0.0.0.0"


class AffinityTerm(Fields):
    label_selector: Selector | None = None
    topology_key: str = ""
    # With neither of these, the term is about its own pod's namespace.
    namespaces: list[str] | None = None
    namespace_selector: Selector | None = None


class _WeightedTerm(Fields):
    pod_affinity_term: AffinityTerm = msgspec.field(default_factory=AffinityTerm)


class PodAffinity(Fields):
    required_during_scheduling_ignored_during_execution: list[AffinityTerm] | None = None
    preferred_during_scheduling_ignored_during_execution: list[_WeightedTerm] | None = None

    @property
    def required_terms(self) -> list[AffinityTerm]:
        return self.required_during_scheduling_ignored_during_execution or []

    @property
    def required(self) -> list[Selector]:
        return [term.label_selector for term in self.required_terms if term.label_selector]

    @property
    def preferred(self) -> list[Selector]:
        terms = self.preferred_during_scheduling_ignored_during_execution or ()
        return [it for term in terms if (it := term.pod_affinity_term.label_selector)]


_NO_POD_AFFINITY = PodAffinity()


class _Affinity(Affinity):
    pod_affinity: PodAffinity | None = None
    pod_anti_affinity: PodAffinity | None = None


class HostPort(NamedTuple):
    number: int
    protocol: str
    address: str


class _Port(Fields):
    host_port: int = 0
    protocol: str = ""
    host_ip: str = msgspec.field(default="", name="hostIP")


class _Container(Container):
    ports: list[_Port] | None = None
    restart_policy_rules: list[Fields] | None = None


class _SchedulingGate(Fields):
    name: str = ""


class FullSpec(PodSpec):
    init_containers: list[_Container] | None = None  # type: ignore[assignment]
    containers: list[_Container] | None = None  # type: ignore[assignment]
    affinity: _Affinity | None = None
    tolerations: tuple[Toleration, ...] | None = None
    volumes: list[Volume] | None = None
    host_users: bool | None = None
    scheduling_gates: list[_SchedulingGate] | None = None
    resource_claims: list[PodClaim] | None = None  # type: ignore[assignment]


class FullPod(Pod):
    spec: FullSpec = msgspec.field(default_factory=FullSpec)

    @property
    def node_rules(self) -> NodeRules:
        affinity = self.spec.affinity and self.spec.affinity.node_affinity
        required = affinity and affinity.required_during_scheduling_ignored_during_execution
        preferred = affinity and affinity.preferred_during_scheduling_ignored_during_execution
        return NodeRules(
            node_selector=frozenset((self.spec.node_selector or {}).items()),
            required=(required.node_selector_terms or ()) if required else None,
            preferred=preferred or (),
            tolerations=self.spec.tolerations or (),
        )

    @property
    def pod_affinity(self) -> PodAffinity:
        return (self.spec.affinity and self.spec.affinity.pod_affinity) or _NO_POD_AFFINITY

    @property
    def pod_anti_affinity(self) -> PodAffinity:
        return (self.spec.affinity and self.spec.affinity.pod_anti_affinity) or _NO_POD_AFFINITY

    @property
    def host_ports(self) -> set[HostPort]:
        sidecars = [it for it in self.spec.init_containers or () if it.restart_policy == "Always"]
        return {
            HostPort(port.host_port, port.protocol or "TCP", port.host_ip or ANY_ADDRESS)
            for container in (*sidecars, *(self.spec.containers or ()))
            for port in container.ports or ()
            if port.host_port > 0
        }

    @property
    def disks(self) -> list[Disk]:
        return [disk for volume in self.spec.volumes or () for disk in volume.disks]

    @property
    def volume_claims(self) -> tuple[str, ...]:
        """As NAMESPACE/NAME. An ephemeral volume's claim is named after its pod."""
        metadata = self.metadata
        return tuple(
            f"{metadata.namespace}/{claim.claim_name}" if claim else f"{metadata.key}-{volume.name}"
            for volume in self.spec.volumes or ()
            if (claim := volume.persistent_volume_claim) or volume.ephemeral
        )

    @property
    def claimant(self) -> Claimant:
        return Claimant(self.metadata, self.spec.resource_claims or (), bool(self.spec.node_name))

    def spread_constraints(self, when_unsatisfiable: str) -> list[Spread]:
        constraints = self.spec.topology_spread_constraints or ()
        return [each for each in constraints if each.when_unsatisfiable == when_unsatisfiable]

    def spreads(self, when_unsatisfiable: str) -> bool:
        return bool(self.spread_constraints(when_unsatisfiable))


class LivePod(FullPod):
    """With what the kubelet reports, and so with its true size while it is being resized."""

    status: FullStatus = msgspec.field(default_factory=FullStatus)


async def find_pod(api: Api, namespace: str, name: str, uid: str) -> FullPod | None:
    """This very pod, and never a later one of its name."""
    body = await api.find(PODS, name, namespace)
    pod = None if body is None else decode_object(body, FullPod)
    return pod if pod and pod.metadata.uid == uid else None
