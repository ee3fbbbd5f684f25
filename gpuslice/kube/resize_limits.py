"""Hold a resized pod to its namespace's ResourceQuotas and LimitRanges.

The API server cannot: a pod's extended resources never change, so it counts only what was asked
for at first. What has been given back therefore still counts.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

from gpuslice.domain import names
from gpuslice.domain.allocation import Grant, RecordError
from gpuslice.domain.inventory import QuotaScope
from gpuslice.domain.quantity import readable_bytes
from gpuslice.domain.resize import amounts_of
from gpuslice.kube.limit_ranges import LimitRange
from gpuslice.kube.objects import Pod
from gpuslice.kube.pods import allocation_of, first_allocation_of
from gpuslice.kube.resource_quotas import Quota, thousandths


def growth_of(pod: Pod, sizes: Mapping[str, int], grants: Iterable[Grant] = ()) -> Counter[str]:
    """Beyond what the API server counts: with these grants, or else with those that it holds."""
    with suppress(RecordError):
        held = amounts_of(grants or allocation_of(pod).grants, sizes)
        return held - amounts_of(first_allocation_of(pod).grants, sizes)
    return Counter()


def quota_objections(
    quotas: Iterable[Quota],
    pod: QuotaScope,
    more: Mapping[str, int],
    grown: Iterable[tuple[QuotaScope, Mapping[str, int]]],
) -> Iterator[str]:
    """To the pod's taking `more`. `grown` has the growth of the namespace's pods so far."""
    grown = list(grown)
    for quota in (it for it in quotas if it.covers_scope(pod)):
        covered = (Counter(it) for other, it in grown if quota.covers_scope(other))
        yield from _beyond(quota, more, sum(covered, Counter[str]()))


def _beyond(quota: Quota, more: Mapping[str, int], grown: Mapping[str, int]) -> Iterator[str]:
    for resource, amount in more.items():
        if amount > 0 and (hard := quota.spec.hard.get(key := f"requests.{resource}")) is not None:
            used = thousandths(quota.status.used.get(key, 0)) // 1000 + grown.get(resource, 0)
            if amount > (left := max(thousandths(hard) // 1000 - used, 0)):
                yield (
                    f"the ResourceQuota {quota.metadata.name} has {_readable(resource, left)} "
                    f"of {resource} left, and this takes {_readable(resource, amount)} more"
                )


def range_objections(
    ranges: Iterable[LimitRange], kind: str, before: Mapping[str, int], after: Mapping[str, int]
) -> Iterator[str]:
    """`kind` is Container or Pod. A size that is out of bounds already may move towards them."""
    for each in ranges:
        for item in (it for it in each.spec.limits or () if it.type == kind):
            who = f"the LimitRange {each.metadata.name}"
            for resource, amount in after.items():
                most, least, was = item.max.get(resource), item.min.get(resource), before[resource]
                if most is not None and amount > max(thousandths(most) // 1000, was):
                    yield f"{who} allows a {kind.lower()} at most {resource}: {most}"
                if least is not None and amount < min(thousandths(least) // 1000, was):
                    yield f"{who} wants a {kind.lower()} to have at least {resource}: {least}"


def _readable(resource: str, amount: int) -> str:
    return readable_bytes(amount) if resource == names.GPU_MEMORY else str(amount)
