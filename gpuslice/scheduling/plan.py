"""What a search for room is told, and what it answers."""

from collections.abc import Mapping
from enum import Enum, auto

from msgspec import Struct

from gpuslice.domain.reasons import Reason
from gpuslice.domain.team_quota import Amounts
from gpuslice.scheduling.pods import MoveRequest, UnboundPod
from gpuslice.scheduling.promise import Promise


class Remedy(Enum):
    # Evict opportunistic pods, and those past their idle timeout.
    TAKE_UNUSED = auto()
    # Evict pods from memory beyond their requests.
    END_BURST = auto()
    # Inside its team's min: evict other teams' borrowers, and then its own lower priorities.
    RECLAIM = auto()
    # Evict lower priorities, but none of another team.
    PREEMPT = auto()
    # Evict what teams have borrowed far beyond their fair share.
    REBALANCE = auto()
    # Evict pods that consent, with room kept for their replacements.
    MOVE = auto()
    # Evict the bound members of its own gang, so that it holds nothing or starts afresh.
    RELEASE = auto()
    # Wait for pods to end, and keep others from their place.
    RESERVE = auto()
    # For the bound pods beside it, evict one that is in their memory or must yield their compute.
    BACKSTOP = auto()

    @property
    def preempts(self) -> bool:
        return self in (Remedy.TAKE_UNUSED, Remedy.RECLAIM, Remedy.PREEMPT, Remedy.REBALANCE)


class Protection(Enum):
    """Why a pod is no victim, as the end of a sentence about one."""

    LABEL = "is labelled as not preemptible"
    MIN_RUNTIME = "has not had its minimum run time"
    MIN = "fits inside its team's min"
    WORK = "has run for long, and is spared for a while in case other pods end first"
    CRITICAL = "is system-critical"
    BUDGET = "is under a disruption budget that lets no pod go"
    GANG = "goes only with its whole gang, some of which must stay"
    NEEDED = "is a static pod, or one that a pod affinity needs"
    OVERDUE = "is terminating, and overdue"
    DO_NOT_DISRUPT = "is marked as not to be disrupted"
    NO_CONSENT = "does not consent to be moved"


class Budgets(Struct, frozen=True):
    # The key of the disruption budget that each pod's eviction would draw on, by its UID.
    of: Mapping[str, str] = {}
    allowed: Mapping[str, int] = {}


class NodeFacts(Struct, frozen=True, kw_only=True):
    """What kube-scheduler checks on a node, and the books do not. Amounts are in thousandths."""

    # Its allocatable resources, less the requests of the pods that the books do not have.
    allocatable: Mapping[str, int]
    # By UID.
    requests: Mapping[str, Mapping[str, int]] = {}
    # The pods in the claimant's way, as by a host port, and those that no plan may evict.
    must_go: frozenset[str] = frozenset()
    must_stay: frozenset[str] = frozenset()
    # Those that the watch has yet to show gone.
    gone: frozenset[str] = frozenset()


class Facts(Struct, frozen=True, kw_only=True):
    """What only the API server knows."""

    budgets: Budgets = Budgets()
    barred: frozenset[str] = frozenset()
    nodes: Mapping[str, NodeFacts] = {}
    # Whether to use no node but those.
    known_only: bool = False


NO_FACTS = Facts()


class Victim(Struct, frozen=True):
    uid: str
    promise: Promise
    reason: Reason
    team: str = ""
    # The slice that is kept for its replacement.
    destination: Promise | None = None
    # In place of its plan's.
    detail: str = ""


class Neighbour(Struct, frozen=True):
    """A bound pod whose memory or compute a victim has taken."""

    uid: str
    promise: Promise


class Plan(Struct, frozen=True, kw_only=True):
    remedy: Remedy
    # The pod that it is for, or one member of that gang. None if no pod waits for it.
    claimant: UnboundPod | None = None
    gang: str = ""
    team: str = ""
    # By UID: where each of the claimant's pods goes.
    placements: Mapping[str, Promise] = {}
    victims: tuple[Victim, ...] = ()
    # The other pods that must go first: those that are leaving, and all of a reservation's.
    awaited: Mapping[str, Promise] = {}
    # The pods that lose room which was kept for them.
    displaced: tuple[str, ...] = ()
    # By the UID of a victim: what its team must have left.
    floors: Mapping[str, Amounts] = {}
    # For a plan that no pod waits for: why, and by UID the requests that somebody made.
    detail: str = ""
    requests: Mapping[str, MoveRequest] = {}
    # For the backstop: whom it protects, and the offenders whose eviction has been refused.
    neighbour: Neighbour | None = None
    refused: frozenset[str] = frozenset()

    @property
    def is_needless(self) -> bool:
        """The claimant has room as it is, for all that the search was told."""
        return not (self.victims or self.awaited or (self.displaced and self.remedy.preempts))

    @property
    def destinations(self) -> dict[str, Promise]:
        return {it.uid: it.destination for it in self.victims if it.destination}


class Blocked(Struct, frozen=True):
    """No plan makes room."""

    # By UID: the pods that a rule would have let go, but for this.
    protected: Mapping[str, Protection] = {}


class Stale(Struct, frozen=True):
    """The cluster has changed too much since the plan was made."""
