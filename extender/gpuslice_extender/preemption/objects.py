"""What only preemption reads of pods and disruption budgets."""

from collections.abc import Iterable

import msgspec

from gpuslice.domain.selectors import Selector
from gpuslice.kube.full_pod import FullPod, PodAffinity
from gpuslice.kube.objects import Fields, KubeObject, Metadata, Pod

_MIRROR = "kubernetes.io/config.mirror"


def must_stay(other: FullPod, pod: FullPod) -> bool:
    """The pod needs it, or it is static, and evicting it would remove only its mirror."""
    return _MIRROR in other.metadata.annotations or _selects(pod.pod_affinity, other)


def may_clash(pod: FullPod, other: FullPod) -> bool:
    """Whether kube-scheduler may want `other` gone for a reason besides its resources."""
    return (
        _selects(pod.pod_anti_affinity, other)
        or _selects(other.pod_anti_affinity, pod)
        or bool(pod.host_ports & other.host_ports)
        or pod.spreads("DoNotSchedule")
    )


def _selects(affinity: PodAffinity, pod: Pod) -> bool:
    return any(selector.matches(pod.metadata.labels) for selector in affinity.required)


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
