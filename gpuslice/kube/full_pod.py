"""A pod with every field that bears on where it may run."""

import msgspec

from gpuslice.domain.node_rules import NodeRules, Toleration
from gpuslice.domain.selectors import Selector
from gpuslice.kube.api import Api
from gpuslice.kube.objects import Affinity, Container, Fields, Pod, PodSpec
from gpuslice.kube.resources import PODS


class _Term(Fields):
    label_selector: Selector | None = None


class _WeightedTerm(Fields):
    pod_affinity_term: _Term = msgspec.field(default_factory=_Term)


class PodAffinity(Fields):
    required_during_scheduling_ignored_during_execution: list[_Term] | None = None
    preferred_during_scheduling_ignored_during_execution: list[_WeightedTerm] | None = None

    @property
    def required(self) -> list[Selector]:
        terms = self.required_during_scheduling_ignored_during_execution or ()
        return [term.label_selector for term in terms if term.label_selector]

    @property
    def preferred(self) -> list[Selector]:
        terms = self.preferred_during_scheduling_ignored_during_execution or ()
        return [it for term in terms if (it := term.pod_affinity_term.label_selector)]


_NO_POD_AFFINITY = PodAffinity()


class _Affinity(Affinity):
    pod_affinity: PodAffinity | None = None
    pod_anti_affinity: PodAffinity | None = None


class _Port(Fields):
    host_port: int = 0


class _Container(Container):
    ports: list[_Port] | None = None


class _Spread(Fields):
    when_unsatisfiable: str = ""


class _ClaimReference(Fields):
    claim_name: str = ""


class _Volume(Fields):
    name: str = ""
    persistent_volume_claim: _ClaimReference | None = None
    ephemeral: Fields | None = None


class _SchedulingGate(Fields):
    name: str = ""


class FullSpec(PodSpec):
    containers: list[_Container] | None = None  # type: ignore[assignment]
    affinity: _Affinity | None = None
    tolerations: tuple[Toleration, ...] | None = None
    topology_spread_constraints: list[_Spread] | None = None
    volumes: list[_Volume] | None = None
    scheduling_gates: list[_SchedulingGate] | None = None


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
    def host_ports(self) -> set[int]:
        containers = self.spec.containers or ()
        return {port.host_port for each in containers for port in each.ports or ()} - {0}

    @property
    def volume_claims(self) -> tuple[str, ...]:
        """As NAMESPACE/NAME. An ephemeral volume's claim is named after its pod."""
        metadata = self.metadata
        return tuple(
            f"{metadata.namespace}/{claim.claim_name}" if claim else f"{metadata.key}-{volume.name}"
            for volume in self.spec.volumes or ()
            if (claim := volume.persistent_volume_claim) or volume.ephemeral
        )

    def spreads(self, when_unsatisfiable: str) -> bool:
        constraints = self.spec.topology_spread_constraints or ()
        return any(each.when_unsatisfiable == when_unsatisfiable for each in constraints)


async def find_pod(api: Api, namespace: str, name: str, uid: str) -> FullPod | None:
    """This very pod, and never a later one of its name."""
    body = await api.find(PODS, name, namespace)
    pod = None if body is None else msgspec.json.decode(body, type=FullPod)
    return pod if pod and pod.metadata.uid == uid else None
