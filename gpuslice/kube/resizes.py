"""The record of a resize, which is a pod's condition: its owner can neither write nor copy that."""

from msgspec.structs import replace

from gpuslice.domain import names
from gpuslice.domain.allocation import Allocation, RecordError
from gpuslice.domain.resize import Resize, as_bound, decode_resize, encode_resize
from gpuslice.kube.api import Json
from gpuslice.kube.objects import Pod


def record_on(pod: Pod) -> str | None:
    return next((it.message for it in pod.status.conditions if it.type == names.RESIZED), None)


def resize_of(pod: Pod, allocation: Allocation) -> Resize:
    """Its revision is 0 for a pod that was never resized. Raises RecordError."""
    if (text := record_on(pod)) is None:
        return as_bound(allocation)
    try:
        return decode_resize(text, allocation)
    except RecordError as error:
        raise RecordError(f"condition {names.RESIZED}: {error}") from None


def as_resized(pod: Pod, allocation: Allocation) -> Allocation:
    """Raises RecordError."""
    resize = resize_of(pod, allocation)
    return replace(allocation, grants=resize.grants) if resize.revision else allocation


def condition_of(resize: Resize) -> Json:
    return {
        "type": names.RESIZED,
        "status": "False" if resize.pending else "True",
        "reason": "InProgress" if resize.pending else "Completed",
        "message": encode_resize(resize),
    }
