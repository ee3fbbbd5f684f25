"""What a pod asks of a node's totals, by the arithmetic of component-helpers' PodRequests.

A pod from a file has not been through the API server, so its defaults are applied here too.
"""

from collections.abc import Callable, Iterator, Mapping, Set
from functools import lru_cache

from gpuslice.domain.names import SLICE_RESOURCES
from gpuslice.domain.quantity import Quantity, QuantityError, parse_quantity
from gpuslice.kube.objects import Container, Pod
from gpuslice.kube.pod_status import WHOLE_POD, FullStatus

# The API server accepts larger exponents than we do.
_MORE_THAN_ANY_NODE = 1 << 63
_HUGE_PAGES = "hugepages-"
# The totals that the scheduling core follows.
FOLLOWED_RESOURCES = SLICE_RESOURCES | {"cpu", "memory", "pods"}


def pod_requests(pod: Pod) -> dict[str, int]:
    """In thousandths. kube-scheduler rounds every total but that of CPU up to a whole number."""
    requests = _containers_peak(pod)
    if shared := pod.spec.resources:
        # The pod's limit stands in for its request only where no container has one.
        limits = {
            resource: limit
            for resource, limit in shared.limits.items()
            if resource not in requests or resource.startswith(_HUGE_PAGES)
        }
        asked = thousandths(limits | shared.requests)
        held = _holder(pod)(WHOLE_POD, asked)
        for resource, amount in asked.items():
            if resource in ("cpu", "memory") or resource.startswith(_HUGE_PAGES):
                requests[resource] = held.get(resource, amount)
    for resource, amount in thousandths(pod.spec.overhead).items():
        requests[resource] = requests.get(resource, 0) + amount
    return {
        resource: amount if resource == "cpu" else amount + -amount % 1000
        for resource, amount in requests.items()
    }


def followed(
    amounts: Mapping[str, int], resources: Set[str] = FOLLOWED_RESOURCES
) -> tuple[tuple[str, int], ...]:
    """Alike pods and nodes get the same object, since one is kept for each."""
    return _interned(tuple(sorted(it for it in amounts.items() if it[0] in resources)))


@lru_cache(maxsize=1_024)
def _interned(amounts: tuple[tuple[str, int], ...]) -> tuple[tuple[str, int], ...]:
    return amounts


def thousandths(quantities: Mapping[str, Quantity]) -> dict[str, int]:
    amounts = {}
    for resource, quantity in quantities.items():
        try:
            numerator, denominator = parse_quantity(quantity).as_integer_ratio()
            amounts[resource] = max(0, -(-numerator * 1000 // denominator))
        except QuantityError:
            amounts[resource] = _MORE_THAN_ANY_NODE
    return amounts


def _containers_peak(pod: Pod) -> dict[str, int]:
    """Init containers run one at a time, beside the sidecars that were started before them."""
    running: dict[str, int] = {}
    peak: dict[str, int] = {}
    for requests, keeps_running in _containers(pod):
        for resource, amount in requests.items():
            total = running.get(resource, 0) + amount
            peak[resource] = max(total, peak.get(resource, 0))
            if keeps_running:
                running[resource] = total
    return peak


def _containers(pod: Pod) -> Iterator[tuple[dict[str, int], bool]]:
    """Each counts at its largest. 1.37 takes the largest of the sums, which is never more."""
    held = _holder(pod)
    for container in pod.spec.init_containers or ():
        yield held(container.name, _asked(container)), container.restart_policy == "Always"
    for container in pod.spec.containers or ():
        yield held(container.name, _asked(container)), True


def _holder(pod: Pod) -> Callable[[str, dict[str, int]], dict[str, int]]:
    status = pod.status if isinstance(pod.status, FullStatus) else None
    reported = status.reported_requests if status else {}
    infeasible = bool(status and status.resize_is_infeasible)

    def held(name: str, asked: dict[str, int]) -> dict[str, int]:
        """During a resize the larger size counts, unless the kubelet has refused the new one."""
        if name not in reported:
            return asked
        most = {} if infeasible else dict(asked)
        for quantities in reported[name]:
            for resource, amount in thousandths(quantities).items():
                most[resource] = max(amount, most.get(resource, 0))
        return most

    return held


def _asked(container: Container) -> dict[str, int]:
    return thousandths(container.resources.limits | container.resources.requests)
