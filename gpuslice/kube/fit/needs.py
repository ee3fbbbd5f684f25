"""What must change on one node for kube-scheduler to accept a pod there.

Where kube-scheduler has proposed victims and we choose others, we must also know why it chose each
of its own, and what has changed since.
"""

from collections import Counter
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from gpuslice.kube.fit.clashes import (
    Match,
    clash_in_topology,
    clash_on_one_node,
    may_depend_on,
)
from gpuslice.kube.fit.totals import requests_of, shortfall
from gpuslice.kube.full_pod import FullPod
from gpuslice.kube.nodes import traits_of
from gpuslice.kube.objects import Node
from gpuslice.kube.pod_requests import thousandths

MIRROR = "kubernetes.io/config.mirror"


class Unsettled(NamedTuple):
    """A pod that has a place on another node, and that kube-scheduler may not have counted."""

    pod: FullPod
    node_labels: Mapping[str, str]


@dataclass(frozen=True, kw_only=True)
class TargetNode:
    node: Node
    bound: Sequence[FullPod]
    # Being bound here, or nominated and at least as urgent.
    arriving: Sequence[FullPod] = ()
    unsettled: Sequence[Unsettled] = ()
    # The pod's claims that are ReadWriteOncePod.
    exclusive_claims: frozenset[str] = frozenset()
    # The fewest volumes that any of the node's CSI drivers can attach.
    volume_limit: float = inf


class Needs(NamedTuple):
    must_go: set[str]
    must_stay: set[str]


def needs_of(
    pod: FullPod,
    target: TargetNode,
    proposed: Collection[str] = (),
    unlisted: Sequence[Counter[str]] = (),
) -> Needs | None:
    """None unless evictions are sure to do. `unlisted` are the requests of any further pods."""
    if pod.node_rules.objection(traits_of(target.node)) or _clashes_elsewhere(pod, target):
        return None
    clashes = _clashes(pod, target)
    for other in target.arriving:
        # kube-scheduler has counted those that name the node, so its word settles a doubt.
        # From 1.35 a pod that it is binding may name the node too, and be among its victims.
        uid, named = other.metadata.uid, other.status.nominated_node_name
        counted = named == target.node.metadata.name and uid not in proposed
        if clashes[uid] >= (Match.YES if counted else Match.MAYBE):
            return None

    partners = [other for other in target.bound if may_depend_on(pod, other)]
    if partners and all(other.metadata.deletion_timestamp for other in partners):
        return None
    must_stay = {other.metadata.uid for other in target.bound if _stays(other, pod, target)}
    must_go = {
        uid
        for other in target.bound
        if clashes[uid := other.metadata.uid] >= (Match.MAYBE if uid in proposed else Match.YES)
    }
    if must_go & must_stay:
        return None

    wanted = requests_of(pod)
    there = (*target.bound, *target.arriving) if proposed else ()
    requests = {it.metadata.uid: requests_of(it) for it in there}
    kept = sum((it for uid, it in requests.items() if uid not in proposed), Counter[str]())
    for uid in (requests.keys() & proposed) - must_go:
        # kube-scheduler spares whom it can. So if there is room for this one, it has a reason
        # that we do not know, which may hold for others too.
        if not shortfall(
            wanted, thousandths(target.node.status.allocatable), [kept, requests[uid], *unlisted]
        ):
            return None
    return Needs(must_go, must_stay)


def _stays(other: FullPod, pod: FullPod, target: TargetNode) -> bool:
    # Evicting a static pod would remove only its mirror.
    if MIRROR in other.metadata.annotations:
        return True
    needed = any(may_depend_on(newcomer, other) for newcomer in (pod, *target.arriving))
    return needed and not other.metadata.deletion_timestamp


def _clashes_elsewhere(pod: FullPod, target: TargetNode) -> bool:
    here = target.node.metadata.labels.items()
    return any(
        target.exclusive_claims.intersection(other.pod.volume_claims)
        or clash_in_topology(pod, other.pod, dict(here & other.node_labels.items()))
        for other in target.unsettled
    )


def _clashes(pod: FullPod, target: TargetNode) -> dict[str, Match]:
    others, ours = (*target.bound, *target.arriving), _volumes(pod)
    # An upper bound, since we do not read which driver attaches which volume.
    near_limit = bool(ours) and len(ours.union(*map(_volumes, others))) > target.volume_limit

    def clash(other: FullPod) -> Match:
        if clash_on_one_node(pod, other) or target.exclusive_claims.intersection(
            other.volume_claims
        ):
            return Match.YES
        in_topology = clash_in_topology(pod, other, target.node.metadata.labels)
        return max(in_topology, Match.MAYBE if near_limit and _volumes(other) - ours else Match.NO)

    return {other.metadata.uid: clash(other) for other in others}


def _volumes(pod: FullPod) -> set[Hashable]:
    return {*pod.volume_claims, *(disk.identity for disk in pod.disks)}
