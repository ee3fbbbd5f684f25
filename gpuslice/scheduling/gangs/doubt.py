"""How likely a gang's turn is to succeed, and what it could take from another gang's turn."""

from enum import IntEnum
from itertools import islice

from gpuslice.domain.names import GANG_MEMBER, SLICE_RESOURCES
from gpuslice.scheduling.state.roster import Gang

# Each failed turn counts against a gang for this long, so one mishap does not cost it its place.
DOUBT_SECONDS = 300.0
_MEMBERS_LOOKED_AT = 64
_IN_THE_LEDGER = SLICE_RESOURCES | {"cpu", "memory", "pods", GANG_MEMBER}


class Doubt(IntEnum):
    NONE = 0
    FAILED_LATELY = 1
    # kube-scheduler refuses a member for something that no room mends, such as a missing volume.
    REFUSED = 2


def doubt_of(gang: Gang, now: float) -> Doubt:
    unoffered = (
        it for it in islice(gang.unbound.values(), _MEMBERS_LOOKED_AT) if it.asked_at is None
    )
    # One that follows a sibling is refused until that has been placed.
    if any(pod.tried and not (pod.crowded or pod.spec.follows) for pod in unoffered):
        return Doubt.REFUSED
    return Doubt.FAILED_LATELY if has_failed_lately(gang, now) else Doubt.NONE


def has_failed_lately(gang: Gang, now: float) -> bool:
    return bool(gang.failed_turns) and now < gang.rests_until + DOUBT_SECONDS * gang.failed_turns


def uncounted_wants(gang: Gang) -> set[str]:
    """What it may need that the ledger does not count. Two gangs could each hold half of that."""
    wants = {"whatever made it fail"} if gang.failed_turns else set()
    for pod in gang.unbound.values():
        wants.update(pod.spec.requests.keys() - _IN_THE_LEDGER)
        wants.update(["a place among other pods"] if pod.spec.pod_rules else ())
        wants.update(["a volume"] if pod.spec.volume_claims else ())
    return wants
