"""How long the scheduler waits before it steps in."""

from dataclasses import dataclass

# How long a victim may take to start terminating.
EVICTION_SECONDS = 30.0
# A pod that is still there this long after its grace period is overdue, and no plan waits for it.
OVERDUE_SECONDS = 60.0
# Nor does any wait for more of a grace period than this.
LONGEST_GRACE_SECONDS = 900.0
# How long a moved pod's slice is kept once it has gone. A StatefulSet makes the new one only then.
REPLACEMENT_SECONDS = 120.0
# A reservation is given up when nothing has left it for this long. A gang's lasts this long in all.
RESERVATION_SECONDS = 3_600.0
# What has run for longer than this is long work.
YOUNG_SECONDS = 900.0
# Nothing tells us when a disruption budget recovers, so a search that failed is repeated.
RETRY_SECONDS = 15.0


@dataclass(frozen=True)
class Patience:
    """Times are in seconds. Zero turns a thing off."""

    # Until room is left to drain for a pod or a gang.
    reserve_after: float = 900.0
    # Until a gang that is bound in part gives up the cards that it has.
    release_after: float = 120.0
    # Until other pods are moved for a pod or a gang.
    move_after: float = 300.0
    moves_per_hour: int = 120
    # Until a pod that has started may be a victim. A team's quota can say otherwise.
    min_runtime: float = 0.0
    # Until a team that is far over its fair share gives cards back for a pod or a gang.
    rebalance_after: float = 120.0
    # The longest that a pod or a gang waits for others to end, so that long work can be spared.
    spare_work_for: float = 14_400.0
    # Until what a team has borrowed counts half as much against it.
    half_life: float = 86_400.0


DEFAULT_PATIENCE = Patience()
