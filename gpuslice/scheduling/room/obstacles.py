"""What kube-scheduler would object to on a node, as the books change under a search."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping

from gpuslice.domain.names import SLICE_RESOURCES
from gpuslice.scheduling.plan import Facts, NodeFacts
from gpuslice.scheduling.pods import PendingPod
from gpuslice.scheduling.promise import Promise
from gpuslice.scheduling.state.books import Books

_IN_THE_BOOKS = SLICE_RESOURCES | {"cpu", "memory"}


def obstructs(facts: NodeFacts, pods: Collection[PendingPod]) -> bool:
    """Whether something that the books do not count keeps them off the node, or soon could."""
    # The next pod there might take a host port, or be one that they must keep away from.
    if any(pod.spec.pod_rules for pod in pods):
        return True
    wanted = sum((Counter(pod.spec.requests) for pod in pods), Counter[str]())
    for requests in facts.requests.values():
        wanted.update({it: requests[it] for it in wanted.keys() & requests.keys()})
    lacking = (wanted - Counter(facts.allocatable)).keys()
    return bool(facts.must_go or lacking - _IN_THE_BOOKS)


class Obstacles:
    """A node with no facts has none, but for a lack of partitions."""

    def __init__(self, books: Books, facts: Facts) -> None:
        self._books = books
        self._facts = facts.nodes

    def in_the_way(self, node: str) -> set[str]:
        must_go = self._facts[node].must_go if node in self._facts else ()
        return self._books.ledger.promises_on(node).keys() & must_go

    def lacking(
        self, node: str, pods: Iterable[PendingPod], *, placed: bool = False
    ) -> Mapping[str, int]:
        """Of the resources that these pods ask for, if they came too or are `placed` already."""
        if node not in self._facts:
            return self._books.partitions.lacking(node, (it.demand for it in pods), placed=placed)
        there, wanted = self._books.ledger.promises_on(node), Counter[str]()
        for pod in pods:
            wanted.update({it: 0 if placed else n for it, n in pod.spec.requests.items()})
        for uid, promise in there.items():
            requests = self.requests_of(uid, promise)
            wanted.update({it: requests[it] for it in wanted.keys() & requests.keys()})
        wanted.subtract({it: self._facts[node].allocatable.get(it, 0) for it in wanted})
        return +wanted

    def is_clear(self, pod: PendingPod, node: str, *, placed: bool = False) -> bool:
        return not (self.in_the_way(node) or self.lacking(node, [pod], placed=placed))

    def explains(self, node: str, pods: Iterable[PendingPod]) -> bool:
        """Whether they show why kube-scheduler turned down a node that had room by the books."""
        return bool(self.in_the_way(node) or self.lacking(node, pods).keys() - _IN_THE_BOOKS)

    def requests_of(self, uid: str, promise: Promise) -> Mapping[str, int]:
        """Of a pod that came after its node was read, as much as the books know."""
        if (facts := self._facts.get(promise.node)) is None:
            return {resource: 1000 * count for resource, count in promise.footprint.partitions}
        pod = self._books.pods.get(uid)
        return facts.requests.get(uid) or (pod.spec.requests if pod else promise.footprint.requests)
