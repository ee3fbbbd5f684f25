"""A note in each Allocate reply of whom it was meant for, and with which allocation.

The kubelet stores the reply in its checkpoint, beside the pod that really got it. So the agent
keeps no file of its own, and after a restart still knows what it has handed out.
"""

from collections.abc import Sequence

from gpuslice.domain import names
from gpuslice.domain.allocation import Allocation, RecordError, decode_allocation, encode_allocation
from gpuslice_nodeagent.kubelet.checkpoint import CheckpointEntry

_CONTAINER = "gpuslice.io/container"


def receipt(allocation: Allocation, container: str) -> dict[str, str]:
    return {names.ALLOCATION: encode_allocation(allocation), _CONTAINER: container}


def handed_out(entry: CheckpointEntry) -> Allocation | None:
    """The allocation in the entry's receipt, if that was meant for this very container."""
    try:
        allocation = decode_allocation(entry.annotations.get(names.ALLOCATION, ""))
    except RecordError:
        return None
    meant_for = (allocation.pod_uid, entry.annotations.get(_CONTAINER))
    return allocation if meant_for == (entry.pod_uid, entry.container) else None


def wrong_owner(holders: Sequence[CheckpointEntry]) -> str | None:
    """Why the containers that hold some IDs must not start, if they must not."""
    if not holders:
        return "the kubelet's checkpoint names no owner of these devices"
    for entry in holders:
        if handed_out(entry) is None:
            return (
                f"container {entry.container} of the pod with UID {entry.pod_uid} holds a slice "
                "that was not granted to it; delete the pod and create it again"
            )
    return None
