"""Why one pod goes, and the sentence in which Events, `history` and `explain` say so."""

from collections.abc import Container
from typing import Self

from msgspec import Struct
from msgspec.structs import replace

from gpuslice.domain.reasons import Reason


class Cause(Struct, frozen=True, kw_only=True):
    reason: Reason
    # The victim's.
    team: str = ""
    # NAMESPACE/NAME of the pod that it makes room for, or whose memory it has taken.
    for_pod: str = ""
    for_gang: str = ""
    for_team: str = ""
    # That pod's, in place of its name and its gang's, for a reader who may not see it.
    for_namespace: str = ""
    # Where a slice is kept for its replacement.
    to_node: str = ""
    # Such as "on request", or "so that node n can be removed".
    detail: str = ""

    def as_seen_from(self, namespaces: Container[str]) -> Self:
        """A gang's name may list gangs of several namespaces."""
        theirs, words = self.for_pod.partition("/")[0], self.for_gang.split()
        if theirs and theirs not in namespaces:
            return replace(self, for_pod="", for_gang="", for_namespace=theirs)
        is_own = all(it.partition("/")[0] in namespaces for it in words if "/" in it)
        return self if is_own else replace(self, for_gang="")


def sentence_of(cause: Cause) -> str:
    """It reads on from "the pod was"."""
    kept = f"; a slice on node {cause.to_node} is kept for its replacement" if cause.to_node else ""
    return " ".join(filter(None, ("evicted", _why(cause), cause.detail))) + kept


def _why(cause: Cause) -> str:
    parts = {"pod": cause.for_pod, "gang": cause.for_gang, "team": cause.for_team}
    unnamed = [f"a pod in namespace {cause.for_namespace}"] * bool(cause.for_namespace)
    claimant = " of ".join(unnamed + [f"{noun} {name}" for noun, name in parts.items() if name])
    match cause.reason:
        case Reason.PREEMPTED:
            return f"to make room for {claimant or 'a pod'}, which has higher priority"
        case Reason.RECLAIMED | Reason.REBALANCED:
            due = "min" if cause.reason is Reason.RECLAIMED else "fair share"
            return f"from borrowed GPU room, for {claimant or 'a team'}, which is under its {due}"
        case Reason.MOVED:
            return claimant and f"to make room for {claimant}"
        case Reason.RELEASED:
            gang = f"gang {cause.for_gang}" if cause.for_gang else "gang"
            team = f" of team {cause.for_team}" if cause.for_team else ""
            stuck = f"because its {gang}{team} has been below its minimum for too long"
            return f"{stuck}: pod {cause.for_pod} has no room" if cause.for_pod else stuck
        case Reason.IDLE:
            return f"for being idle, to make room for {claimant or 'a pod'}"
        case Reason.DISPLACED:
            return f"as an opportunistic pod, to make room for {claimant or 'a pod'}"
        case Reason.YIELDED:
            return f"as an opportunistic pod, because {claimant or 'a pod'} needs its compute"
        case Reason.BURST:
            return f"from GPU memory beyond its request, which {claimant or 'a pod'} needs"
        case Reason.DRAINED:
            return "by gpuslice drain --force"
        case Reason.OVER_GRANT:
            taken = claimant and f", in memory that {claimant} was granted"
            return f"for staying over its GPU memory grant{taken}"
