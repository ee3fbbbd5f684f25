"""Whether a node suits a pod, GPU slices apart: kube-scheduler's checks that need only the two.

Volumes, host ports, pod affinity and spread constraints are not modelled.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping

import msgspec

from gpuslice.domain.demand import Role
from gpuslice.domain.quantity import Quantity, QuantityError, parse_quantity, readable_bytes
from gpuslice.domain.selectors import Requirement
from gpuslice.kube.objects import (
    Node,
    NodeRequirement,
    NodeSelectorTerm,
    Pod,
    PodSpec,
    Taint,
    Toleration,
)
from gpuslice.kube.pods import containers_of

_CORDON = Taint(key="node.kubernetes.io/unschedulable", effect="NoSchedule")


class FullSpec(PodSpec):
    tolerations: list[Toleration] | None = None


class FullPod(Pod):
    spec: FullSpec = msgspec.field(default_factory=FullSpec)


def node_objection(
    pod: FullPod,
    node: Node,
    neighbours: Iterable[Pod],
    ignoring: Callable[[str], bool] = lambda resource: False,
) -> str | None:
    """What to say after "the node", if it rules the pod out. `neighbours` run on the node."""
    tolerations = pod.spec.tolerations or ()
    if node.spec.unschedulable and not any(each.tolerates(_CORDON) for each in tolerations):
        return "is cordoned"
    for taint in node.spec.taints:
        binding = taint.effect in ("NoSchedule", "NoExecute")
        if binding and not any(each.tolerates(taint) for each in tolerations):
            return f"has the taint {taint.key}, which the pod does not tolerate"
    if not (pod.spec.node_selector or {}).items() <= node.metadata.labels.items():
        return "does not match the pod's nodeSelector"
    if not _matches_affinity(pod, node):
        return "does not match the pod's node affinity"
    requests = requests_of(pod)
    for resource in shortfall(requests, node, map(requests_of, neighbours)):
        if not ignoring(resource):
            return _lacks(resource, requests[resource])
    return None


def _lacks(resource: str, thousandths: int) -> str:
    if resource == "pods":
        return "runs as many pods as it may"
    is_size = resource.endswith(("memory", "storage")) or resource.startswith("hugepages")
    amount = readable_bytes(thousandths // 1000) if is_size else f"{thousandths / 1000:g}"
    return f"has less than {amount} of {resource} free"


def _matches_affinity(pod: Pod, node: Node) -> bool:
    affinity = pod.spec.affinity and pod.spec.affinity.node_affinity
    required = affinity and affinity.required_during_scheduling_ignored_during_execution
    return not required or any(_matches(term, node) for term in required.node_selector_terms or ())


def _matches(term: NodeSelectorTerm, node: Node) -> bool:
    def all_hold(rules: list[NodeRequirement] | None, values: Mapping[str, str]) -> bool:
        return all(
            Requirement(rule.key, rule.operator, tuple(rule.values or ())).matches(values)
            for rule in rules or ()
        )

    return (
        bool(term.match_expressions or term.match_fields)
        and all_hold(term.match_expressions, node.metadata.labels)
        and all_hold(term.match_fields, {"metadata.name": node.metadata.name})
    )


def requests_of(pod: Pod) -> Counter[str]:
    """The pod's peak request of every resource, in thousandths."""
    running, peak = Counter[str](), Counter[str]()
    for container, role in containers_of(pod):
        total = running + _thousandths(container.resources.limits | container.resources.requests)
        peak |= total
        if role is not Role.INIT:
            running = total
    return peak + _thousandths(pod.spec.overhead) + Counter(pods=1000)


def shortfall(requests: Counter[str], node: Node, others: Iterable[Counter[str]]) -> Counter[str]:
    """How much of each requested resource the node lacks, beside the other requests."""
    free = _thousandths(node.status.allocatable)
    for other in others:
        free.subtract(other)
    return +Counter({resource: amount - free[resource] for resource, amount in requests.items()})


def _thousandths(quantities: Mapping[str, Quantity]) -> Counter[str]:
    amounts = Counter[str]()
    for resource, quantity in quantities.items():
        try:
            amounts[resource] = math.ceil(parse_quantity(quantity) * 1000)
        except QuantityError:
            amounts[resource] = 1 << 63
    return amounts
