"""Keep every spelling of a request under its namespace's ResourceQuota.

A quota counts one resource name. Bytes and percent convert only once a card is chosen, which is
after admission, so a request in the unit that the quota does not count is refused.
"""

from collections import Counter
from collections.abc import Iterable, Mapping

from gpuslice.domain import names
from gpuslice.domain.demand import Demand, Role
from gpuslice.domain.inventory import QuotaScope
from gpuslice.domain.quantity import parse_quantity
from gpuslice.domain.request import GpuRequest, RequestError, normal_form
from gpuslice.kube.resize_limits import quota_objections
from gpuslice.kube.resource_quotas import Quota
from gpuslice_extender.webhook.spellings import FOREIGN_RESOURCES


def check_quota(demand: Demand, hard_limits: Iterable[str]) -> None:
    """`hard_limits` are the keys of the namespace's quotas."""
    keys = set(hard_limits)
    limited = {key.removeprefix("requests.") for key in keys if key.startswith("requests.")}
    if not limited & names.NORMAL_RESOURCES:
        # Quotas on these would see nothing, because the normal form does not have them.
        blind = names.SLICE_RESOURCES | FOREIGN_RESOURCES | {names.NVIDIA_GPU}
        for key in sorted(keys):
            if key.removeprefix("requests.").removeprefix("limits.") in blind:
                raise RequestError(
                    f"this namespace's quota on {key} cannot count GPU slices; have its owner "
                    f"set requests.{names.GPU_MEMORY} or requests.{names.GPU_MEMORY_RATIO}"
                )
    for container in demand.containers:
        if fix := _uncharged(container.request, limited):
            raise RequestError(f"container {container.name!r}: this namespace's quota counts {fix}")


def check_growth(
    demand: Demand,
    scope: QuotaScope,
    quotas: Iterable[Quota],
    grown: Mapping[QuotaScope, Mapping[str, int]],
) -> None:
    """The API server does not know how far the namespace's pods have `grown` by resizing."""
    lasting, asked = Counter[str](), Counter[str]()
    for container in demand.containers:
        own = {name: int(parse_quantity(it)) for name, it in normal_form(container.request).items()}
        asked |= (together := lasting + Counter(own))
        lasting = lasting if container.role is Role.INIT else together
    more = {name: asked[name] for amounts in grown.values() for name in amounts}
    for objection in quota_objections(quotas, scope, more, grown.items()):
        raise RequestError(f"with the pods that have been resized, {objection}")


def _uncharged(request: GpuRequest, limited: set[str]) -> str | None:
    in_bytes, in_percent = names.GPU_MEMORY in limited, names.GPU_MEMORY_RATIO in limited
    if in_bytes and not in_percent and not request.memory_bytes:
        core = f", with {names.GPU_CORE}: {request.core * request.count}" if request.core else ""
        return f"bytes, so write {names.GPU_MEMORY} (such as 8Gi){core}, not a percentage or count"
    if in_percent and not in_bytes and not request.memory_ratio:
        return f"percent, so write {names.GPU_MEMORY_RATIO} (such as 25), not {names.GPU_MEMORY}"
    if names.GPU_CORE in limited and not request.core:
        return f"compute, so add {names.GPU_CORE} (percent)"
    return None
