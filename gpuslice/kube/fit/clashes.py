"""Why kube-scheduler keeps two pods apart or together, besides their resources."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from enum import IntEnum

from gpuslice.domain.selectors import Selector
from gpuslice.kube.full_pod import ANY_ADDRESS, AffinityTerm, FullPod
from gpuslice.kube.objects import Node, Spread


class Match(IntEnum):
    NO = 0
    # It depends on what we do not read: namespaces' labels, or the pods of other nodes.
    MAYBE = 1
    YES = 2


def clash_on_one_node(pod: FullPod, other: FullPod) -> bool:
    """The checks of the NodePorts plugin, and those of VolumeRestrictions on disks."""
    addresses = defaultdict[tuple[int, str], set[str]](set)
    for port in other.host_ports:
        addresses[port.number, port.protocol].add(port.address)
    for port in pod.host_ports:
        taken = addresses.get((port.number, port.protocol))
        if taken and (port.address == ANY_ADDRESS or taken & {port.address, ANY_ADDRESS}):
            return True
    mounted = {disk.identity for disk in other.disks}
    written = {disk.identity for disk in other.disks if not disk.read_only}
    return any(disk.identity in (written if disk.read_only else mounted) for disk in pod.disks)


def clash_in_topology(pod: FullPod, other: FullPod, shared_labels: Mapping[str, str]) -> Match:
    """The checks of InterPodAffinity and PodTopologySpread, given what their nodes share."""
    repelled = [
        _selects(term, owner, target)
        for owner, target in ((pod, other), (other, pod))
        for term in owner.pod_anti_affinity.required_terms
        if term.topology_key in shared_labels
    ]
    counted = any(
        spread.topology_key in shared_labels and counts_towards(spread, pod, other)
        for spread in pod.spread_constraints("DoNotSchedule")
    )
    return max([*repelled, Match.MAYBE if counted else Match.NO])


def clash_objection(pod: FullPod, node: Node, others: Iterable[FullPod]) -> str | None:
    """What to say after "the node", if one of the pods on it is sure to keep this one off."""
    is_plain = not (pod.host_ports or pod.disks or pod.pod_anti_affinity.required_terms)
    for other in others:
        if is_plain and not other.pod_anti_affinity.required_terms:
            continue
        if clash_on_one_node(pod, other):
            return "runs a pod that has a host port or disk that it needs"
        if clash_in_topology(pod, other, node.metadata.labels) is Match.YES:
            return "runs a pod from which an anti-affinity keeps it apart"
    return None


def may_depend_on(pod: FullPod, other: FullPod) -> bool:
    """Only a pod that matches all the terms of a pod affinity satisfies any of them."""
    terms = pod.pod_affinity.required_terms
    return bool(terms) and all(_selects(term, pod, other) for term in terms)


def _selects(term: AffinityTerm, owner: FullPod, target: FullPod) -> Match:
    if term.label_selector is None or not term.label_selector.matches(target.metadata.labels):
        return Match.NO
    namespace = target.metadata.namespace
    if term.namespace_selector is None:
        listed = term.namespaces or [owner.metadata.namespace]
        return Match.YES if namespace in listed else Match.NO
    if namespace in (term.namespaces or ()) or term.namespace_selector == Selector():
        return Match.YES
    return Match.MAYBE


def counts_towards(spread: Spread, pod: FullPod, other: FullPod) -> bool:
    ours, theirs = pod.metadata.labels, other.metadata.labels
    return (
        pod.metadata.namespace == other.metadata.namespace
        and spread.label_selector is not None
        and spread.label_selector.matches(theirs)
        and all(
            theirs.get(key) == ours[key] for key in spread.match_label_keys or () if key in ours
        )
    )
