"""The last line of defence: whether this node's cards can honour a pod's allocation."""

from collections.abc import Iterable

from gpuslice.domain.allocation import Allocation, peak_shares
from gpuslice.domain.inventory import NOTHING, Inventory, Share
from gpuslice.domain.quantity import readable_bytes


def objection(
    allocation: Allocation, admitted: Iterable[Allocation], inventory: Inventory
) -> str | None:
    """Why `allocation` cannot join the other pods' `admitted` ones, if it cannot."""
    gpus = {gpu.uuid: gpu for gpu in inventory.gpus}
    others = [peak_shares(other.grants) for other in admitted]
    for uuid, share in peak_shares(allocation.grants).items():
        gpu = gpus.get(uuid)
        if gpu is None:
            return f"this node has no GPU {uuid[:80]}"
        if not gpu.serves_slices:
            return f"{uuid} is out of service ({gpu.note or gpu.mode})"
        free = gpu.capacity - sum((shares.get(uuid, NOTHING) for shares in others), NOTHING)
        # A share of no bytes means the whole of a card of unknown size.
        if gpu.memory_bytes and not share.memory_bytes:
            return f"its allocation gives no memory size for {uuid}"
        if not share.within(free):
            return f"{uuid} would be oversold: {_describe(share)} wanted, {_describe(free)} free"
    return None


def _describe(share: Share) -> str:
    share = share.peak(NOTHING)
    return f"{readable_bytes(share.memory_bytes)}, {share.core}% compute and {share.slots} slot(s)"
