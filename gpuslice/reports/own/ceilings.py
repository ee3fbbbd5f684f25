"""What a namespace's ResourceQuotas and LimitRanges leave of the GPU for one more pod."""

from collections.abc import Mapping
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from gpuslice.domain.names import SLICE_RESOURCES
from gpuslice.domain.request import GpuRequest, normal_form
from gpuslice.kube.api import Api
from gpuslice.kube.limit_ranges import LimitRange
from gpuslice.kube.resource_quotas import Quota
from gpuslice.kube.resources import LIMIT_RANGES, RESOURCE_QUOTAS
from gpuslice.reports.explain.limit_ranges import out_of_range
from gpuslice.reports.explain.pods import ExplainedPod
from gpuslice.reports.explain.quotas import QuotaAccount
from gpuslice.reports.snapshot import list_if_allowed

T = TypeVar("T")
# CPU and RAM are left out, as the pod's owner has yet to choose those.
_COUNTED = {*SLICE_RESOURCES, "pods", "count/pods"}


class Ceilings:
    def __init__(self, namespace: str) -> None:
        self._namespace = namespace
        self._accounts = list[QuotaAccount]()
        self._maxes, self._ranges = list[LimitRange](), list[LimitRange]()

    def add_quota(self, quota: Quota) -> None:
        spec = replace(quota.spec, hard=_counted(quota.spec.hard))
        self._accounts.append(QuotaAccount.of(replace(quota, spec=spec), ()))

    def add_range(self, whole: LimitRange) -> None:
        rules = whole.spec.limits or ()
        both = [replace(it, min=_counted(it.min), max=_counted(it.max)) for it in rules]
        maxes = [replace(it, min={}) for it in both]
        self._ranges.append(replace(whole, spec=replace(whole.spec, limits=both)))
        self._maxes.append(replace(whole, spec=replace(whole.spec, limits=maxes)))

    def is_too_large(self, request: GpuRequest) -> bool:
        pod = self._asking(request)
        objects = any(it.objection(pod) for it in self._accounts)
        return objects or any(out_of_range(pod, self._maxes))

    def is_out_of_range(self, request: GpuRequest) -> bool:
        return any(out_of_range(self._asking(request), self._ranges))

    def _asking(self, request: GpuRequest) -> ExplainedPod:
        """With a little CPU, or it would fall under the quotas for BestEffort pods."""
        resources = dict.fromkeys(("requests", "limits"), normal_form(request) | {"cpu": "1m"})
        spec = {"containers": [{"name": "main", "resources": resources}]}
        metadata = {"name": "new", "namespace": self._namespace}
        return msgspec.convert({"metadata": metadata, "spec": spec}, ExplainedPod)


async def read_ceilings(api: Api, namespace: str = "") -> Mapping[str, Ceilings]:
    """Of one namespace, or of all."""
    found = dict[str, Ceilings]()

    def of(name: str) -> Ceilings:
        return found.setdefault(name, Ceilings(name))

    for quota in await list_if_allowed(api, RESOURCE_QUOTAS, Quota, set(), namespace):
        of(quota.metadata.namespace).add_quota(quota)
    for each in await list_if_allowed(api, LIMIT_RANGES, LimitRange, set(), namespace):
        of(each.metadata.namespace).add_range(each)
    return found


def _counted(amounts: Mapping[str, T]) -> dict[str, T]:
    return {key: it for key, it in amounts.items() if key.removeprefix("requests.") in _COUNTED}
