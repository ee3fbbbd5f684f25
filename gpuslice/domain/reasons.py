"""Why a pod is evicted. Events and `gpuslice history` use these names."""

from enum import StrEnum


class Reason(StrEnum):
    # For a pod of higher priority.
    PREEMPTED = "Preempted"
    # From borrowed room, for a team that is under its min.
    RECLAIMED = "Reclaimed"
    # From borrowed room, for a team that is under its fair share.
    REBALANCED = "Rebalanced"
    # With a slice elsewhere kept for its replacement.
    MOVED = "Moved"
    # Its gang holds cards below its minimum, and cannot be made whole.
    RELEASED = "GangReleased"
    # By `gpuslice drain --force`, with no slice kept.
    DRAINED = "Drained"
    # For staying over its memory grant.
    OVER_GRANT = "GpuEvicted"
    # Past its idle timeout, for a pod that waits.
    IDLE = "IdleStopped"
    # An opportunistic pod: for a pod that needs its room, or for one that needs its compute.
    DISPLACED = "Displaced"
    YIELDED = "Yielded"
    # From memory beyond its request, which another pod is to be granted.
    BURST = "BurstEnded"

    @property
    def takes_back(self) -> bool:
        """Whether the pod goes for having borrowed."""
        return self in (Reason.RECLAIMED, Reason.REBALANCED)
