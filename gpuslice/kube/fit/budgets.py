"""Disruption budgets, as the Eviction API applies them."""

from collections.abc import Iterable

import msgspec

from gpuslice.domain.selectors import Selector
from gpuslice.kube.objects import Fields, KubeObject, Metadata, Pod

# The API server refuses more once this many evictions await the disruption controller.
_MAX_UNCONFIRMED = 2001


class _BudgetMetadata(Metadata):
    generation: int = 0


class _BudgetSpec(Fields):
    selector: Selector | None = None
    unhealthy_pod_eviction_policy: str = ""


class _BudgetStatus(Fields):
    disruptions_allowed: int = 0
    observed_generation: int = 0
    current_healthy: int = 0
    desired_healthy: int = 0
    disrupted_pods: dict[str, str | None] = {}


class Budget(KubeObject):
    metadata: _BudgetMetadata = msgspec.field(default_factory=_BudgetMetadata)
    spec: _BudgetSpec = msgspec.field(default_factory=_BudgetSpec)
    status: _BudgetStatus = msgspec.field(default_factory=_BudgetStatus)

    @property
    def allowance(self) -> int:
        status = self.status
        if status.observed_generation < self.metadata.generation:
            return 0
        return min(status.disruptions_allowed, _MAX_UNCONFIRMED - len(status.disrupted_pods))

    @property
    def lets_unready_pods_go(self) -> bool:
        return (
            self.spec.unhealthy_pod_eviction_policy == "AlwaysAllow"
            or 0 < self.status.desired_healthy <= self.status.current_healthy
        )

    def covers(self, pod: Pod) -> bool:
        return (
            self.metadata.namespace == pod.metadata.namespace
            and self.spec.selector is not None
            and self.spec.selector.matches(pod.metadata.labels)
        )


def budget_of(pod: Pod, budgets: Iterable[Budget]) -> str | None:
    """The key of the budget that evicting the pod would draw on.

    The Eviction API refuses a pod under several. Their joined keys name no budget, so we do too.
    """
    # The API lets any Pending pod go. We wait for its kubelet to say so, as it may run by now.
    if pod.status.phase == "Pending" and pod.status.start_time:
        return None
    covering = [budget for budget in budgets if budget.covers(pod)]
    if len(covering) == 1 and covering[0].lets_unready_pods_go and not _is_ready(pod):
        return None
    return " ".join(budget.metadata.key for budget in covering) or None


def _is_ready(pod: Pod) -> bool:
    return any(it.type == "Ready" and it.status == "True" for it in pod.status.conditions)
