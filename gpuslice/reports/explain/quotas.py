"""Whether a namespace's ResourceQuotas admit one more pod, as the API server counts."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from gpuslice.domain.quantity import exact_bytes
from gpuslice.kube.api import Api
from gpuslice.kube.fit.totals import requests_of
from gpuslice.kube.limit_ranges import LimitRange
from gpuslice.kube.objects import Container, Resources
from gpuslice.kube.pods import containers_of
from gpuslice.kube.resource_quotas import Quota, thousandths
from gpuslice.kube.resources import LIMIT_RANGES, RESOURCE_QUOTAS
from gpuslice.reports.explain.pods import ExplainedPod
from gpuslice.reports.snapshot import list_if_allowed

# Only these can be limited by their bare name, or by `limits.`.
_STANDARD = ("cpu", "memory", "ephemeral-storage")


@dataclass(frozen=True)
class QuotaAccount:
    quota: Quota
    # In thousandths.
    used: Counter[str]

    @classmethod
    def of(cls, quota: Quota, pods: Iterable[ExplainedPod]) -> "QuotaAccount":
        """A quota that is new has no status yet, so its pods are counted here."""
        stated = {key: thousandths(amount) for key, amount in quota.status.used.items()}
        used = Counter[str]()
        for pod in filter(quota.covers, pods if quota.spec.hard.keys() - stated.keys() else ()):
            used.update(_usage(pod))
        return cls(quota, Counter({**used, **stated}))

    def charged(self, pod: ExplainedPod, times: int) -> "QuotaAccount":
        if not self.quota.covers(pod):
            return self
        used = self.used.copy()
        used.update({key: times * amount for key, amount in _usage(pod).items()})
        return QuotaAccount(self.quota, used)

    def objection(self, pod: ExplainedPod) -> str | None:
        if not self.quota.covers(pod):
            return None
        usage, name = _usage(pod), self.quota.metadata.name
        for key, ceiling in self.quota.spec.hard.items():
            if lacking := _container_without(pod, key):
                return f"the quota {name} counts {key}, which container {lacking} does not set"
            left = max(0, thousandths(ceiling) - self.used[key])
            if usage[key] > left:
                return (
                    f"the quota {name} has {_spelled(key, left)} of its {ceiling} of {key} left, "
                    f"and a pod takes {_spelled(key, usage[key])}"
                )
        return None


@dataclass(frozen=True)
class NamespaceLimits:
    """All that the API server holds a namespace's new pods to."""

    accounts: Sequence[QuotaAccount] = ()
    ranges: Sequence[LimitRange] = ()
    # The kinds that we may not list.
    unread: Collection[str] = ()

    def charged(self, pod: ExplainedPod, times: int) -> "NamespaceLimits":
        accounts = [it.charged(pod, times) for it in self.accounts]
        return NamespaceLimits(accounts, self.ranges, self.unread)

    def objection(self, pod: ExplainedPod) -> str | None:
        """Of a quota."""
        return next(filter(None, (it.objection(pod) for it in self.accounts)), None)


async def read_limits(api: Api, namespace: str, pods: Collection[ExplainedPod]) -> NamespaceLimits:
    unread = set[str]()
    quotas = await list_if_allowed(api, RESOURCE_QUOTAS, Quota, unread, namespace)
    ranges = await list_if_allowed(api, LIMIT_RANGES, LimitRange, unread, namespace)
    return NamespaceLimits([QuotaAccount.of(it, pods) for it in quotas], ranges, unread)


def _spelled(key: str, amount: int) -> str:
    if amount % 1000:
        return f"{amount}m"
    is_size = key.endswith(("memory", "storage")) or "hugepages-" in key
    return exact_bytes(amount // 1000) if is_size else str(amount // 1000)


def _usage(pod: ExplainedPod) -> Counter[str]:
    usage = Counter({"pods": 1000, "count/pods": 1000})
    for resource, amount in requests_of(pod).items():
        usage[f"requests.{resource}"] = amount
        if resource in _STANDARD or resource.startswith("hugepages-"):
            usage[resource] = amount
    # A pod's limits add up by the same rule as its requests.
    spec = replace(
        pod.spec,
        containers=_limits_only(pod.spec.containers),
        init_containers=_limits_only(pod.spec.init_containers),
        resources=pod.spec.resources and Resources(requests=pod.spec.resources.limits),
    )
    limits = requests_of(replace(pod, spec=spec))
    usage.update({f"limits.{resource}": limits[resource] for resource in _STANDARD})
    return usage


def _limits_only(containers: Iterable[Container] | None) -> list[Container]:
    return [
        replace(each, resources=Resources(limits=each.resources.limits))
        for each in containers or ()
    ]


def _container_without(pod: ExplainedPod, key: str) -> str | None:
    """Under a quota on CPU or RAM, every container must state it, unless the pod does."""
    side, _, resource = key.rpartition(".")
    if resource not in ("cpu", "memory") or side not in ("", "requests", "limits"):
        return None
    if (own := pod.spec.resources) and (own.requests or own.limits):
        return None
    for container, _ in containers_of(pod):
        amounts = container.resources.limits if side == "limits" else container.resources.requests
        if resource not in amounts:
            return container.name
    return None
