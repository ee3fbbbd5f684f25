"""A pod that a dry run tries, and the place that it gets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from gpuslice.domain.reasons import Reason
from gpuslice.kube.feed import unbound_pod
from gpuslice.kube.pods import demand_of
from gpuslice.reports.explain.partitions import need_of
from gpuslice.reports.explain.pods import ExplainedPod
from gpuslice.reports.explain.ties import Tie
from gpuslice.scheduling.plan import Protection
from gpuslice.scheduling.pods import UnboundPod


class Newcomer:
    """A pod to be placed, as often as it has replicas."""

    def __init__(self, title: str, pod: ExplainedPod, *, exists: bool = False) -> None:
        """Raises RequestError for a pod that could run nowhere."""
        self.title = title
        self.pod = pod
        # One that exists has passed its quota.
        self.exists = exists
        self.demand = demand_of(pod)
        self.partitions = need_of(pod)
        # The copies of one controller keep off each other's cards.
        self.controller = next((it.uid or title for it in pod.metadata.owner_references), "")
        # By UID: the pods that it could have evicted, but for this.
        self.protected: Mapping[str, Protection] = {}
        # The UIDs of its copies that have been placed.
        self.placed: set[str] = set()
        # And those of the cluster's pods that belong to the same workload.
        self.siblings: set[str] = set()
        # These are known only of the cluster's pods: what keeps it off some nodes, and off all.
        self.ties: Sequence[Tie] = ()
        self.holdup = ""

    def spec(self, uid: str) -> UnboundPod:
        """As a pod on its own, with no gang."""
        return replace(unbound_pod(self.pod), uid=uid, membership=None)


@dataclass(frozen=True)
class Placed:
    uid: str
    node: str
    victims: tuple[str, ...] = ()
    # Whether it needs the room of pods that are on their way out.
    waits: bool = False
    # Whether its partitions have yet to be made.
    needs_cut: bool = False
    # Why its victims go.
    reasons: frozenset[Reason] = frozenset()
