"""What each container keeps from other pods, and how much of a GPU that is."""

from gpuslice.domain.allocation import Grant
from gpuslice.domain.demand import Role
from gpuslice.domain.inventory import NOTHING, SLOTS_PER_GPU, Share

# A slice is idle once it has done no compute for this long.
IDLE_SECONDS = 15 * 60
# In metrics, the team of a pod that is in none. Prometheus would drop an empty label.
NO_TEAM = "(no team)"


def held_shares(grants: tuple[Grant, ...]) -> dict[tuple[str, str], Share]:
    """By container and card. They add up to the pod's `peak_shares`.

    An init container ends before the others start, so it holds only what it needs beyond them.
    """
    held: dict[tuple[str, str], Share] = {}
    covered: dict[str, Share] = {}
    running: dict[str, Share] = {}
    for grant in grants:
        for piece in grant.slices if grant.role is not Role.INIT else ():
            covered[piece.uuid] = covered.get(piece.uuid, NOTHING) + piece.share
    for grant in grants:
        for piece in grant.slices:
            total = running.get(piece.uuid, NOTHING) + piece.share
            if grant.role is Role.INIT:
                before = covered.get(piece.uuid, NOTHING)
                covered[piece.uuid] = before.peak(total)
                held[grant.container, piece.uuid] = covered[piece.uuid] - before
            else:
                running[piece.uuid] = total
                held[grant.container, piece.uuid] = piece.share
    return held


def gpus_in(share: Share, card_bytes: int) -> float:
    """The larger of its parts of the card's compute and memory. Slots show a card had alone."""
    if not card_bytes:
        return float(share.slots > 0)
    alone = share.slots > SLOTS_PER_GPU // 2
    return 1.0 if alone else min(1.0, max(share.core / 100, share.memory_bytes / card_bytes))
