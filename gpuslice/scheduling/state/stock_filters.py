"""What kube-scheduler's own filters would say of a self-contained pod, on a node it did not offer.

A wrong yes has the kubelet fail the pod, so any doubt is a no.
"""

from collections.abc import Iterable, Mapping

from gpuslice.domain.selectors import Selector
from gpuslice.scheduling.pods import PendingPod
from gpuslice.scheduling.state.label_watch import LabelWatch
from gpuslice.scheduling.state.ledger import Ledger
from gpuslice.scheduling.state.nodes import Nodes

# Until a pod that kube-scheduler has placed reaches bind, or its watch shows one that we have.
_NEWS_SECONDS = 5.0


class StockFilters:
    def __init__(
        self, ledger: Ledger, nodes: Nodes, pods: Mapping[str, PendingPod], *, are_all: bool
    ) -> None:
        """`are_all` says that kube-scheduler has no other filter, and asks us about every pod."""
        self.are_all = are_all
        self._ledger = ledger
        self._nodes = nodes
        self._pods = pods
        self._shunned = LabelWatch()
        # By UID: the status.nominatedNodeName of each unbound pod, whatever its scheduler.
        self._nominated: dict[str, str] = {}
        # Until when kube-scheduler may count a pod on a node that it has yet to tell us of.
        self._choosing: dict[str, float] = {}
        # By node: until when kube-scheduler may not know of a pod that we have bound there.
        self._untold: dict[str, float] = {}

    def set_anti_affinity(self, uid: str, required: Iterable[Selector]) -> None:
        self._shunned.set(uid, required)

    def set_nominated(self, uid: str, node: str) -> None:
        self._nominated.pop(uid, None)
        if node:
            self._nominated[uid] = node

    def forget(self, uid: str) -> None:
        self._shunned.set(uid, ())
        self._nominated.pop(uid, None)
        self.chosen(uid)

    def choosing(self, uid: str, now: float) -> None:
        """Several nodes have passed the filter call for this pod."""
        self._choosing[uid] = now + _NEWS_SECONDS

    def chosen(self, uid: str) -> None:
        self._choosing.pop(uid, None)

    def bound_unasked(self, node: str, now: float) -> None:
        self._untold[node] = now + _NEWS_SECONDS

    def speak_for(self, pod: PendingPod, now: float) -> bool:
        """Whether we know all that kube-scheduler would filter and score the pod by."""
        spec, nodes = pod.spec, self._nodes
        if not (self.are_all and spec.self_contained) or spec.membership:
            return False
        # A node that it has declined shows that there is more to this pod.
        is_special = pod.declined or pod.kept or self._shunned.may_select(spec.labels)
        has_wishes = nodes.scored_by_pods(spec) or nodes.has_favourites(spec.rules)
        return not (is_special or has_wishes or any(now < it for it in self._choosing.values()))

    def pass_on(self, pod: PendingPod, node: str) -> bool:
        """Of a pod that we `speak_for`."""
        there = self._ledger.promises_on(node)
        awaited = (uid for uid, it in self._nominated.items() if it == node and uid != pod.uid)
        if not (self._nodes.suits(node, pod.spec.rules) and all(uid in there for uid in awaited)):
            return False
        is_known = not any(it.footprint.fault for it in there.values())
        return is_known and self._has_totals(pod, node, pod.spec.requests)

    def filled_unseen(self, pod: PendingPod, offered: Iterable[str], now: float) -> set[str]:
        """The nodes that kube-scheduler offers only since it has yet to see what we bound."""
        self._untold = untold = {node: it for node, it in self._untold.items() if now < it}
        nodes = (it for it in untold.keys() & offered if it in self._nodes.names) if untold else ()
        return {
            node
            for node in nodes
            if not self._has_totals(pod, node, dict(self._nodes.traits(node).allocatable))
        }

    def _has_totals(self, pod: PendingPod, node: str, resources: Iterable[str]) -> bool:
        sizes, wanted = dict(self._nodes.traits(node).allocatable), pod.spec.requests
        left = {it: sizes.get(it, 0) - wanted[it] for it in resources if wanted.get(it)}
        for uid, promise in self._ledger.promises_on(node).items():
            if uid != pod.uid:
                other = self._pods.get(uid)
                requests = other.spec.requests if other else promise.requests
                left = {it: amount - requests.get(it, 0) for it, amount in left.items()}
        return all(amount >= 0 for amount in left.values())
