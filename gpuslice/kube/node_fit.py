"""Whether a node suits a pod, GPU slices apart: kube-scheduler's checks that need only the two.

Volumes, host ports, pod affinity and spread constraints are not modelled.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping

from gpuslice.domain.demand import Role
from gpuslice.domain.quantity import Quantity, QuantityError, parse_quantity, readable_bytes
from gpuslice.kube.full_pod import FullPod
from gpuslice.kube.nodes import traits_of
from gpuslice.kube.objects import Node, Pod
from gpuslice.kube.pods import containers_of


def node_objection(
    pod: FullPod,
    node: Node,
    neighbours: Iterable[Pod],
    ignoring: Callable[[str], bool] = lambda resource: False,
) -> str | None:
    """What to say after "the node", if it rules the pod out. `neighbours` run on the node."""
    if objection := pod.node_rules.objection(traits_of(node)):
        return objection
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
