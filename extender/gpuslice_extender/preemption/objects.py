"""The fields of pods and disruption budgets that only preemption reads."""

from collections.abc import Iterable

import msgspec

from gpuslice.domain.selectors import Selector
from gpuslice.kube.objects import (
    Affinity,
    Container,
    Fields,
    KubeObject,
    Metadata,
    Pod,
    PodSpec,
)

_MIRROR = "kubernetes.io/config.mirror"


class _Term(Fields):
    label_selector: Selector | None = None


class _PodAffinity(Fields):
    required_during_scheduling_ignored_during_execution: list[_Term] = []


class _Affinity(Affinity):
    pod_affinity: _PodAffinity = msgspec.field(default_factory=_PodAffinity)
    pod_anti_affinity: _PodAffinity = msgspec.field(default_factory=_PodAffinity)


class _Port(Fields):
    host_port: int = 0


class _Container(Container):
    ports: list[_Port] = []


class _Spread(Fields):
    when_unsatisfiable: str = ""


class _Spec(PodSpec):
    containers: list[_Container] | None = None  # type: ignore[assignment]
    affinity: _Affinity = msgspec.field(default_factory=_Affinity)
    topology_spread_constraints: list[_Spread] = []


class Neighbour(Pod):
    spec: _Spec = msgspec.field(default_factory=_Spec)

    @property
    def is_static(self) -> bool:
        """Evicting a static pod removes only its mirror, and frees nothing."""
        return _MIRROR in self.metadata.annotations

    def needs(self, other: Pod) -> bool:
        return _selects(self.spec.affinity.pod_affinity, other)

    def may_clash_with(self, other: "Neighbour") -> bool:
        """Whether kube-scheduler may want `other` gone for a reason besides its resources."""
        spreads = self.spec.topology_spread_constraints
        return (
            _selects(self.spec.affinity.pod_anti_affinity, other)
            or _selects(other.spec.affinity.pod_anti_affinity, self)
            or bool(self._host_ports() & other._host_ports())
            or any(spread.when_unsatisfiable == "DoNotSchedule" for spread in spreads)
        )

    def _host_ports(self) -> set[int]:
        return {port.host_port for each in self.spec.containers or () for port in each.ports} - {0}


def _selects(affinity: _PodAffinity, pod: Pod) -> bool:
    return any(
        term.label_selector is not None and term.label_selector.matches(pod.metadata.labels)
        for term in affinity.required_during_scheduling_ignored_during_execution
    )


class _BudgetMetadata(Metadata):
    generation: int = 0


class _BudgetSpec(Fields):
    selector: Selector | None = None


class _BudgetStatus(Fields):
    disruptions_allowed: int = 0
    observed_generation: int = 0


class Budget(KubeObject):
    metadata: _BudgetMetadata = msgspec.field(default_factory=_BudgetMetadata)
    spec: _BudgetSpec = msgspec.field(default_factory=_BudgetSpec)
    status: _BudgetStatus = msgspec.field(default_factory=_BudgetStatus)

    @property
    def allowance(self) -> int:
        current = self.status.observed_generation >= self.metadata.generation
        return self.status.disruptions_allowed if current else 0


def budget_of(pod: Pod, budgets: Iterable[Budget]) -> str | None:
    """The key of the budget that covers the pod.

    The Eviction API refuses a pod under several. Their joined keys name no budget, so we do too.
    """
    return (
        " ".join(
            budget.metadata.key
            for budget in budgets
            if budget.metadata.namespace == pod.metadata.namespace
            and budget.spec.selector is not None
            and budget.spec.selector.matches(pod.metadata.labels)
        )
        or None
    )
