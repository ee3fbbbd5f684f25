"""Each of a node's objections to a pod. The scheduler's own check stops at the first."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

from msgspec.structs import replace

from gpuslice.kube.fit.totals import lack_of, node_objection, requests_of, shortfall
from gpuslice.kube.objects import Node, NodeSpec
from gpuslice.kube.pod_requests import thousandths
from gpuslice.reports.explain.pods import ExplainedPod


def rules_broken(pod: ExplainedPod, node: Node) -> Iterator[str]:
    """The cordon, each taint, and the pod's selector and affinity."""
    cordon = NodeSpec(unschedulable=node.spec.unschedulable)
    # Kubernetes also taints a node that is cordoned.
    taints = (it for it in node.spec.taints if it.key != "node.kubernetes.io/unschedulable")
    trials = [(_anywhere(pod), it) for it in (cordon, *(NodeSpec(taints=(it,)) for it in taints))]
    trials.append((replace(pod, spec=replace(pod.spec, affinity=None)), NodeSpec()))
    trials.append((replace(pod, spec=replace(pod.spec, node_selector=None)), NodeSpec()))
    for some, spec in trials:
        if objection := node_objection(some, replace(node, spec=spec), (), lambda _: True):
            yield objection


class Totals:
    """What is left of each node's totals. Adding up its pods for each question takes too long."""

    def __init__(self, nodes: Mapping[str, Node]) -> None:
        self._nodes = nodes
        self._free: dict[str, tuple[Sequence[ExplainedPod], Counter[str]]] = {}
        self._asked: tuple[ExplainedPod, Counter[str]] | None = None

    def free_on(self, node: str, there: Sequence[ExplainedPod]) -> Counter[str]:
        """`there` must be another object once the node's pods have changed."""
        if node not in self._free or self._free[node][0] is not there:
            free = Counter(thousandths(self._nodes[node].status.allocatable))
            for pod in there:
                free.subtract(requests_of(pod))
            self._free[node] = there, free
        return self._free[node][1]

    def lacks(
        self,
        pod: ExplainedPod,
        node: str,
        there: Sequence[ExplainedPod],
        others: Sequence[ExplainedPod],
        among: Callable[[str], bool],
    ) -> Iterator[str]:
        """Each is what to say after "the node", if `others` were on it too."""
        if self._asked is None or self._asked[0] is not pod:
            self._asked = pod, requests_of(pod)
        requests = self._asked[1]
        short = shortfall(requests, self.free_on(node, there), map(requests_of, others))
        return (lack_of(resource, requests[resource]) for resource in filter(among, short))


def _anywhere(pod: ExplainedPod) -> ExplainedPod:
    return replace(pod, spec=replace(pod.spec, node_selector=None, affinity=None))
