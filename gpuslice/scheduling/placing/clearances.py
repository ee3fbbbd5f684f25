"""For which waiting pods a card may be partitioned: for as many as their teams' limits allow.

kube-scheduler never asks about a pod whose partition does not exist yet, so filter cannot say.
"""

from collections.abc import Hashable, Iterable, Iterator

from gpuslice.domain.footprint import footprint_of
from gpuslice.domain.names import MODEL_LABEL
from gpuslice.domain.sharing.clearance import Clearance
from gpuslice.scheduling.actions import Clear
from gpuslice.scheduling.pods import PendingPod
from gpuslice.scheduling.promise import Promise, State
from gpuslice.scheduling.state.books import Books

LOOK_SECONDS = 1.0
# How long a pod waits for the reconciler's batch, a card's drain and the kubelet before it evicts.
PARTITIONING_SECONDS = 60.0
_TELL_AGAIN_SECONDS = 10.0
# As many as the reconciler plans for at a time.
_MAX_CLEARED = 500


class Clearances:
    def __init__(self, books: Books) -> None:
        self._books = books
        self._look_at = 0.0
        self._pods: dict[str, PendingPod] = {}
        self._told: dict[str, tuple[Clearance, float]] = {}

    def admit(self, pod: PendingPod, now: float) -> None:
        """Of a new pod. Nobody is evicted for what an idle card may be about to give."""
        if pod.spec.routed:
            self._pods[pod.uid] = pod
        if pod.demand.only_partitions and self._sites(pod):
            pod.evicts_after = now + PARTITIONING_SECONDS

    def forget(self, uid: str) -> None:
        self._pods.pop(uid, None)
        self._told.pop(uid, None)

    def tick(self, now: float) -> list[Clear]:
        if now < self._look_at or not self._pods:
            return []
        books, actions, self._look_at = self._books, [], now + LOOK_SECONDS
        waiting = [it for it in self._pods.values() if it.tried and not books.ledger.get(it.uid)]
        with books.ledger.what_if():
            for pod, clearance in self._verdicts(sorted(waiting, key=self._place)):
                told, at = self._told.get(pod.uid, (None, now))
                is_due = told != clearance or now >= at + _TELL_AGAIN_SECONDS
                if is_due and pod.spec.clearance != clearance:
                    self._told[pod.uid] = clearance, now
                    actions.append(Clear(pod.spec, clearance))
        return actions

    def _place(self, pod: PendingPod) -> tuple[float, ...]:
        """As in the reconciler's plans, so that a large pod with no card holds up no small one."""
        return pod.rank[0], self._books.fitter.cards_for(pod), *pod.rank[1:]

    def _verdicts(self, pods: Iterable[PendingPod]) -> Iterator[tuple[PendingPod, Clearance]]:
        """Each pod that is cleared is charged until the trial ends."""
        books, cleared = self._books, 0
        sites, refused = dict[Hashable, dict[str, str]](), dict[Hashable, Clearance]()
        for pod in pods:
            spec = pod.spec
            kind = books.teams.payer_of(spec), spec.marks.protected, pod.demand, spec.rules
            if kind not in sites:
                sites[kind] = self._sites(pod)
            if sites[kind] and (kind in refused or cleared < _MAX_CLEARED):
                clearance = refused.get(kind) or self._try(pod, sites[kind])
                cleared += clearance.granted
                if not clearance.granted:
                    refused[kind] = clearance
                yield pod, clearance

    def _try(self, pod: PendingPod, sites: dict[str, str]) -> Clearance:
        books, spec = self._books, pod.spec
        refusals = {it: books.fitter.objection_on(pod, node) for it, node in sites.items()}
        if not (open_to_it := [sites[it] for it, refusal in refusals.items() if not refusal]):
            return Clearance(False, next(it.detail for it in refusals.values() if it))
        footprints = (footprint_of(node, pod.demand, {}) for node in open_to_it)
        promise = Promise(
            state=State.HELD,
            footprint=max(footprints, key=books.teams.cards_in),
            priority=spec.priority,
            namespace=spec.namespace,
            marks=spec.marks,
        )
        books.ledger.put(pod.uid, promise)
        return Clearance.but_for({model for model, refusal in refusals.items() if refusal})

    def _sites(self, pod: PendingPod) -> dict[str, str]:
        """By model, one of the nodes that could be partitioned for it."""
        nodes, may_be_cut = self._books.nodes, self._books.partitions.may_be_cut
        some = (
            it for it in nodes.suitable(pod.spec.rules) if may_be_cut(it, pod.demand.partitions)
        )
        return {nodes.labels(it).get(MODEL_LABEL, ""): it for it in some}
