"""What the scheduler knows of a pod."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from math import inf
from operator import attrgetter

from msgspec import Struct

from gpuslice.domain.demand import Demand
from gpuslice.domain.gang import Membership
from gpuslice.domain.marks import NO_MARKS, Marks
from gpuslice.domain.node_rules import NO_RULES, NodeRules
from gpuslice.domain.selectors import Selector
from gpuslice.domain.sharing.clearance import Clearance
from gpuslice.domain.site import Site

# The smallest goes first: the negated priority, the time of creation, and the order of arrival.
Rank = tuple[int, int, int]
BY_RANK = attrgetter("rank")


class UnboundPod(Struct, frozen=True, kw_only=True, gc=False):
    """As Kubernetes shows it."""

    uid: str
    demand: Demand
    # Why its GPU request could be met nowhere. The demand is then empty.
    request_error: str = ""
    namespace: str = ""
    name: str = ""
    resource_version: str = ""
    labels: Mapping[str, str] = {}
    priority: int = 0
    # In seconds since 1970.
    created: int = 0
    may_preempt: bool = False
    rules: NodeRules = NO_RULES
    # Whether it would like to be near other pods, or away from them.
    prefers_pods: bool = False
    # Equal for pods that have the same hard rules about other pods, and None without any.
    pod_rules: Hashable = None
    # The pods that its required anti-affinity selects.
    shuns: tuple[Selector, ...] = ()
    # Whether kube-scheduler judges it by a node's labels, taints and the totals that we follow.
    self_contained: bool = False
    volume_claims: tuple[str, ...] = ()
    # Of every resource, in thousandths.
    requests: Mapping[str, int] = {}
    # Its status.nominatedNodeName, which kube-scheduler tries before any other node.
    nominated_node: str = ""
    membership: Membership | None = None
    # The pods that its required affinity selects, each term with its topology key.
    follows: tuple[tuple[Selector, str], ...] = ()
    # The UID of the controller that would replace it, and whether it consents to be moved.
    # None leaves that to its namespace.
    controller: str = ""
    movable: bool | None = None
    marks: Marks = NO_MARKS
    # Since when its status has said that it could not be scheduled.
    unschedulable_since: float | None = None
    # The reservation that its status shows.
    reserved: Site | None = None
    # Of a pod with partitions: whether the reconciler waits for our word, and the word so far.
    routed: bool = False
    clearance: Clearance | None = None

    @property
    def asks_for_gpu(self) -> bool:
        return bool(self.demand.containers or self.request_error)


@dataclass(slots=True, eq=False)
class PendingPod:
    """The one record of a pod, from when it is first seen until it is bound or gone."""

    spec: UnboundPod
    rank: Rank
    # Unlike `short_since`, this never begins anew.
    waits_since: float = inf
    # Equal for pods that ask for the same.
    likeness: int = 0
    # Whether the packing policy has learned from it.
    learned: bool = False
    # Whether kube-scheduler has had a go at it, even one that did not get as far as us.
    tried: bool = False
    # When kube-scheduler last asked about it.
    asked_at: float | None = None
    # The nodes that we refused it then. None if they were a sample, so that any node may suit it.
    offered: tuple[str, ...] | None = ()
    # The nodes on which kube-scheduler would take it, each with the victims that it asks for there.
    vouched: Mapping[str, frozenset[str]] = field(default_factory=dict)
    awaits_proposals_until: float = 0.0
    # Whether kube-scheduler has asked for victims again, on the node where room was made for it.
    reopened: bool = False
    # In a search: whether it has to stay inside its team's min.
    confined: bool = False
    # The nodes that were kept for it and that kube-scheduler then did not offer.
    declined: set[str] = field(default_factory=set)
    declined_until: float = 0.0
    # Whether we have set its status.nominatedNodeName, and so must clear it.
    directed: bool = False
    # Whether it has been sent to a node that it prefers. That is tried once.
    steered: bool = False
    # The node that we chose for it beyond kube-scheduler's sample. That is tried once too.
    unoffered: str = ""
    # Whether we have found no room for it before kube-scheduler's first attempt.
    lacked_room: bool = False
    # Whether it has been searched for since its team fell below its max.
    relieved: bool = False
    # How many of kube-scheduler's samples had no victim for it.
    samples_without_victims: int = 0
    # Whether other pods kept it from running at kube-scheduler's last attempt, and since when.
    crowded: bool = False
    short_since: float | None = None
    # Until when no more pods are moved for it.
    moves_after: float = 0.0
    # Until when no scan looks for teams that could give cards back for it.
    givers_after: float = 0.0
    # How often pods with no slice have gone for it, and until when no more do.
    unguarded_plans: int = 0
    evicts_after: float = 0.0
    # If it replaces a pod that was moved: the node which that left, and the slice kept for it.
    moved_from: str = ""
    kept: Site | None = None
    # The terms under which its gang's turn was planned. They may change before it is bound.
    gang_terms: str | None = None
    uid: str = field(init=False)

    def __post_init__(self) -> None:
        self.uid = self.spec.uid

    @property
    def demand(self) -> Demand:
        return self.spec.demand

    @property
    def serial(self) -> int:
        return serial_of(*self.rank[1:])

    def known_likeness(self) -> int:
        self.likeness = self.likeness or likeness_of(self.spec)
        return self.likeness


class MoveRequest(Struct, frozen=True):
    pod_name: str
    # None if the request cannot be read.
    to: Site | None


class Replica(Struct, frozen=True, kw_only=True, gc=False):
    """A bound pod, as far as its replacement will be the same."""

    controller: str
    demand: Demand
    rules: NodeRules = NO_RULES
    volume_claims: tuple[str, ...] = ()
    # None leaves it to the namespace.
    movable: bool | None = None
    moved_from: str = ""
    request: MoveRequest | None = None


class JobTerms(Struct, frozen=True):
    """Of a Job that has not finished."""

    # Whether it has its own limit or failure policy, against which an eviction may count.
    own: bool


def rank_of(pod: UnboundPod, arrival: int) -> Rank:
    """At any priority, the replacements of idle pods and then opportunistic ones go last."""
    tier = 2 if pod.marks.spare_core else pod.marks.replaces_idle
    return (tier << 40) - pod.priority, pod.created, arrival


def likeness_of(pod: UnboundPod) -> int:
    rules = pod.rules, pod.pod_rules, pod.volume_claims, pod.marks.protected, pod.marks.goes_last
    return hash((pod.namespace, pod.marks.team, pod.priority, pod.demand, rules))


def replica_of(pod: UnboundPod) -> Replica | None:
    if not (pod.controller and pod.demand.containers):
        return None
    return Replica(
        controller=pod.controller,
        demand=pod.demand,
        rules=pod.rules,
        volume_claims=pod.volume_claims,
        movable=pod.movable,
    )


def serial_of(created: int, arrival: int) -> int:
    """Kubernetes gives a pod's age in whole seconds, so the order of arrival breaks ties."""
    return min(max(created, 0), 1 << 32) << 28 | arrival % (1 << 28)


def created_of(serial: int) -> int:
    return serial >> 28
