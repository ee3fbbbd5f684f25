"""The GPU pods that a controller would replace, and which of them consent to be moved."""

from collections.abc import Collection, Mapping
from copy import copy
from functools import lru_cache

from msgspec.structs import replace

from gpuslice.domain.demand import Demand
from gpuslice.domain.node_rules import NodeRules
from gpuslice.scheduling.pods import JobTerms, MoveRequest, Replica, UnboundPod
from gpuslice.scheduling.state.ledger import Ledger

# A pod that has been moved is then left alone for this long.
REST_SECONDS = 1_800.0
# How long we remember that something we do not track, such as a volume, keeps a pod off a node.
UNFIT_SECONDS = 600.0
# With more replicas than this, the loss of one card matters little.
_MAX_KEPT_APART = 256


@lru_cache(maxsize=4_096)
def _shared(demand: Demand, rules: NodeRules) -> tuple[Demand, NodeRules]:
    """So that like pods keep one copy in memory."""
    return demand, rules


class Replicas:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        # By UID.
        self._bound: dict[str, Replica] = {}
        self.requests: dict[str, MoveRequest] = {}
        self._labelled: set[str] = set()
        self._rests_until: dict[str, float] = {}
        self._unfit: dict[str, tuple[frozenset[str], float]] = {}
        self._controller_of: dict[str, str] = {}
        # The pods of each controller, pending ones too.
        self._siblings: dict[str, set[str]] = {}
        self._movable_namespaces: set[str] = set()
        # Only in a plan that a person has asked for.
        self.gangs_may_move = False
        # By UID.
        self.jobs: dict[str, JobTerms] = {}

    def fork(self, ledger: Ledger) -> "Replicas":
        """A search changes none of this, and needs only the pods to hold still."""
        other = copy(self)
        other._ledger, other._bound = ledger, self._bound.copy()
        return other

    @property
    def bound(self) -> Mapping[str, Replica]:
        return self._bound

    @property
    def any_consent(self) -> bool:
        return bool(self._labelled or self._movable_namespaces)

    def set_namespace(self, name: str, *, movable: bool) -> None:
        (self._movable_namespaces.add if movable else self._movable_namespaces.discard)(name)

    def set_job(self, uid: str, terms: JobTerms | None) -> None:
        if terms:
            self.jobs[uid] = terms
        else:
            self.jobs.pop(uid, None)

    def set_controller(self, uid: str, controller: str) -> None:
        if (old := self._controller_of.pop(uid, None)) is not None:
            self._siblings[old].remove(uid)
            if not self._siblings[old]:
                del self._siblings[old]
        if controller:
            self._controller_of[uid] = controller
            self._siblings.setdefault(controller, set()).add(uid)

    def set_bound(self, uid: str, replica: Replica | None, started: float = 0.0) -> None:
        """None for a pod that is gone or going, or that nothing would replace."""
        old = self._bound.pop(uid, None)
        self.set_controller(uid, replica.controller if replica else "")
        self._labelled.discard(uid)
        self.requests.pop(uid, None)
        if replica is None:
            return
        demand, rules = _shared(replica.demand, replica.rules)
        moved_from = replica.moved_from or (old.moved_from if old else "")
        self._bound[uid] = replace(replica, demand=demand, rules=rules, moved_from=moved_from)
        if replica.movable:
            self._labelled.add(uid)
        if replica.request:
            self.requests[uid] = replica.request
        if moved_from and not old:
            self._rests_until[uid] = started + REST_SECONDS

    def consents(self, uid: str) -> bool:
        if (replica := self._bound.get(uid)) is None or not (promise := self._ledger.get(uid)):
            return False
        inherited = promise.namespace in self._movable_namespaces
        return inherited if replica.movable is None else replica.movable

    def rests(self, uid: str) -> bool:
        return uid in self._rests_until

    def bar(self, uid: str, nodes: Collection[str], now: float) -> None:
        self._unfit[uid] = self.unfit_nodes(uid).union(nodes), now + UNFIT_SECONDS

    def unfit_nodes(self, uid: str) -> frozenset[str]:
        return self._unfit[uid][0] if uid in self._unfit else frozenset()

    def expire(self, now: float) -> bool:
        """Whether any pod may be moved again."""
        resting = len(self._rests_until)
        self._rests_until = {uid: at for uid, at in self._rests_until.items() if now < at}
        self._unfit = {uid: it for uid, it in self._unfit.items() if now < it[1]}
        return len(self._rests_until) < resting

    def cards_of_siblings(self, pod: UnboundPod) -> frozenset[tuple[str, str]]:
        """Each with its node."""
        uids = self._siblings.get(pod.controller, ())
        others = [uid for uid in uids if uid != pod.uid] if len(uids) <= _MAX_KEPT_APART else []
        promises = filter(None, map(self._ledger.get, others))
        return frozenset((it.node, card) for it in promises for card, _ in it.footprint.shares)
