"""Each of a node's objections to a pod. The scheduler's own check stops at the first."""

from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from gpuslice.kube.fit.totals import node_objection, requests_of, shortfall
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


def shortages(
    pod: ExplainedPod, node: Node, beside: Sequence[ExplainedPod], among: Callable[[str], bool]
) -> Iterator[str]:
    short = shortfall(
        requests_of(pod), thousandths(node.status.allocatable), map(requests_of, beside)
    )
    pod, node = _anywhere(pod), replace(node, spec=NodeSpec())
    for resource in filter(among, short):
        yield node_objection(pod, node, beside, resource.__ne__) or ""


def _anywhere(pod: ExplainedPod) -> ExplainedPod:
    return replace(pod, spec=replace(pod.spec, node_selector=None, affinity=None))
