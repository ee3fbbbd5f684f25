"""Work out the facts of one node, for the pods of a claim that would go there."""

from collections import Counter
from collections.abc import Collection, Sequence
from math import inf

from gpuslice.kube.fit.needs import TargetNode, Unsettled, needs_of
from gpuslice.kube.fit.reader import Reader
from gpuslice.kube.fit.totals import requests_of
from gpuslice.kube.full_pod import FullPod
from gpuslice.kube.pod_requests import thousandths
from gpuslice.scheduling.plan import NodeFacts
from gpuslice.scheduling.promise import State
from gpuslice.scheduling.view import View


class Surveyor:
    def __init__(self, reader: Reader, view: View) -> None:
        self._reader = reader
        self._view = view
        # By node: the pods that the books had there before it was read.
        self._were_bound: dict[str, set[str]] = {}

    async def facts_of(
        self, name: str, pods: Sequence[FullPod], ignored: Collection[str]
    ) -> NodeFacts | None:
        """None if no eviction is sure to let them in. `ignored` have no claim on the node."""
        reader, before = self._reader, self._view.promises_on(name)
        bound_now = {uid for uid, it in before.items() if it.state is State.BOUND}
        were_bound = self._were_bound.setdefault(name, bound_now)
        priority = min(pod.spec.priority for pod in pods)
        # Before the list, so that a pod which is bound meanwhile is in at least one of the two.
        arriving = await self._arriving(name, priority, ignored)
        node, bound = await reader.node(name), await reader.pods_on(name)
        if node is None:
            return None
        listed = {it.metadata.uid: it for it in bound}
        arriving = {uid: it for uid, it in arriving.items() if uid not in listed}
        requests = {uid: requests_of(it) for uid, it in (listed | arriving).items()}
        promises, gone = self._view.promises_on(name).keys(), were_bound - listed.keys()
        unlisted = [self._requests(uid) for uid in promises - requests.keys() - gone - {*ignored}]
        must_go, must_stay = set[str](), set[str]()
        for pod in pods:
            claims = frozenset([it for it in pod.volume_claims if await reader.is_exclusive(it)])
            target = TargetNode(
                node=node,
                bound=[*bound],
                arriving=[*arriving.values()],
                unsettled=await self._unsettled(pod, name, claims, ignored),
                exclusive_claims=claims,
                volume_limit=await reader.volume_limit(name)
                if pod.volume_claims or pod.disks
                else inf,
            )
            proposed = self._view.vouched(pod.metadata.uid).get(name, ())
            if (needs := needs_of(pod, target, proposed, unlisted)) is None:
                return None
            must_go |= needs.must_go
            must_stay |= needs.must_stay
        promises, allocatable = (
            self._view.promises_on(name).keys(),
            Counter(thousandths(node.status.allocatable)),
        )
        for uid in requests.keys() - promises - were_bound:
            allocatable.subtract(requests[uid])
        if not must_go <= promises | were_bound:
            return None
        return NodeFacts(
            allocatable=allocatable,
            requests={uid: it for uid, it in requests.items() if uid in promises},
            must_go=frozenset(must_go),
            must_stay=frozenset(must_stay),
            gone=frozenset(gone),
        )

    async def _arriving(
        self, name: str, priority: int, ignored: Collection[str]
    ) -> dict[str, FullPod]:
        """Those that are being bound there, or are nominated and at least as urgent."""
        arriving = {
            it.metadata.uid: it
            for it in await self._reader.nominees()
            if it.status.nominated_node_name == name and it.spec.priority >= priority
        }
        promises = self._view.promises_on(name).items()
        specs = (self._view.unbound(uid) for uid, it in promises if not it.reserved)
        arriving |= await self._reader.unbound([it for it in specs if it and it.uid not in ignored])
        return {uid: it for uid, it in arriving.items() if uid not in ignored}

    async def _unsettled(
        self, pod: FullPod, name: str, exclusive: frozenset[str], ignored: Collection[str]
    ) -> list[Unsettled]:
        """The pods of other nodes that could rule the pod out from afar, once they are bound."""
        view, own = self._view, self._view.unbound(pod.metadata.uid)
        has_rules, claims = own and own.pod_rules, set(pod.volume_claims)
        nodes = {
            spec.uid: (spec, promise.node)
            for uid, promise in view.promises(State.NOMINATED).items()
            if promise.priority >= pod.spec.priority and not promise.reserved
            if promise.node != name and uid not in ignored and (spec := view.unbound(uid))
            if has_rules or spec.pod_rules or claims.intersection(spec.volume_claims)
        }
        others = await self._reader.unbound([spec for spec, _ in nodes.values()])
        unsettled = [Unsettled(it, view.labels(nodes[uid][1])) for uid, it in others.items()]
        # kube-scheduler takes a victim's claim of the same name, in any namespace, for ours.
        for other in await self._reader.pods_in(pod.metadata.namespace) if exclusive else ():
            if other.spec.node_name not in ("", name) and exclusive.intersection(
                other.volume_claims
            ):
                unsettled.append(Unsettled(other, {}))
        return unsettled

    def _requests(self, uid: str) -> Counter[str]:
        promise, spec = self._view.promise(uid), self._view.unbound(uid)
        assert promise
        return Counter(promise.footprint.requests) | Counter(spec.requests if spec else ())
