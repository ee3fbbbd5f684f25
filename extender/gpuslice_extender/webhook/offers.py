"""Check a pod's idle timeout, and have an opportunistic pod reserve no compute.

kube-scheduler and the kubelet would count its compute against a node whose owners have all of it.
So that amount moves from its resources to an annotation.
"""

from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from gpuslice.domain import names
from gpuslice.domain.errors import UserError
from gpuslice.domain.offers import is_opportunistic, parse_idle_timeout, parse_spare_core
from gpuslice.domain.preemptibility import is_protected
from gpuslice.domain.request import GpuRequest, RequestError
from gpuslice.kube.gangs import named_membership
from gpuslice.kube.objects import Metadata


def reserved_part(request: GpuRequest, labels: Mapping[str, str]) -> GpuRequest:
    return replace(request, core=0) if is_opportunistic(labels) else request


def checked_offers(pod: Metadata, unreserved_core: int) -> dict[str, str]:
    """The annotations to add. Raises RequestError to refuse the pod."""
    if (text := pod.annotations.get(names.IDLE_TIMEOUT)) is not None:
        try:
            parse_idle_timeout(text)
        except UserError as error:
            raise RequestError(str(error)) from None
    if not is_opportunistic(pod.labels):
        return {}
    if named_membership(pod):
        raise RequestError(
            f"a member of a gang cannot have the label {names.OPPORTUNISTIC}, as it would yield "
            "alone; give the gang a low priority instead"
        )
    if (text := pod.annotations.get(names.OPPORTUNISTIC_CORE)) is not None:
        parse_spare_core(text)
    return {names.OPPORTUNISTIC_CORE: str(min(unreserved_core, 100))} if unreserved_core else {}


def unheeded_offers(pod: Metadata) -> Iterator[str]:
    value = pod.labels.get(names.OPPORTUNISTIC, "false")
    if value.lower() not in ("true", "false"):
        yield f'label {names.OPPORTUNISTIC}: {value[:63]!r} has no effect; write "true"'
    if not is_opportunistic(pod.labels):
        if names.OPPORTUNISTIC_CORE in pod.annotations:
            yield f"{names.OPPORTUNISTIC_CORE} has no effect without {names.OPPORTUNISTIC}"
    elif is_protected(pod.labels):
        yield "an opportunistic pod is always preemptible; remove one of the two labels"
