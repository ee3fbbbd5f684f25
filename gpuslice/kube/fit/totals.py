"""Whether a node suits a pod, GPU slices apart: kube-scheduler's checks that need only the two.

Volumes, host ports, pod affinity and spread constraints are not modelled.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping

from gpuslice.domain.quantity import readable_bytes
from gpuslice.kube.full_pod import FullPod
from gpuslice.kube.nodes import traits_of
from gpuslice.kube.objects import Node, Pod
from gpuslice.kube.pod_requests import pod_requests, thousandths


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
    for resource in shortfall(
        requests, thousandths(node.status.allocatable), map(requests_of, neighbours)
    ):
        if not ignoring(resource):
            return lack_of(resource, requests[resource])
    return None


def lack_of(resource: str, request: int) -> str:
    if resource == "pods":
        return "runs as many pods as it may"
    is_size = resource.endswith(("memory", "storage")) or resource.startswith("hugepages")
    amount = readable_bytes(request // 1000) if is_size else f"{request / 1000:g}"
    return f"has less than {amount} of {resource} free"


def requests_of(pod: Pod) -> Counter[str]:
    """The pod's request of every resource, in thousandths."""
    return Counter(pod_requests(pod)) + Counter(pods=1000)


def shortfall(
    requests: Counter[str], allocatable: Mapping[str, int], others: Iterable[Mapping[str, int]]
) -> Counter[str]:
    """How much of each requested resource a node lacks, beside the other requests."""
    free = Counter(allocatable)
    for other in others:
        free.subtract(other)
    return +Counter({resource: amount - free[resource] for resource, amount in requests.items()})
