"""Filter reads the ledger, and prioritize holds the slice on the best node.

kube-scheduler decides on the next pod before this one is bound. Without the hold it would send
both to the same slice.
"""

import asyncio
import time
from collections.abc import Callable

from gpuslice.domain.demand import Demand
from gpuslice.domain.request import RequestError
from gpuslice.kube.objects import Pod
from gpuslice.kube.pods import demand_of
from gpuslice.scheduling.ledger import Ledger
from gpuslice.scheduling.placer import MAX_SCORE
from gpuslice_extender.binder import Binder
from gpuslice_extender.preemption.nominations import Nominations
from gpuslice_extender.preemption.preemptor import Preemptor
from gpuslice_extender.waker import Waker
from gpuslice_extender.wire import ExtenderArgs, FilterResult, HostPriority, NodeList

HOLD_SECONDS = 5.0


class Verbs:
    def __init__(
        self,
        ledger: Ledger,
        waker: Waker,
        binder: Binder,
        nominations: Nominations,
        preemptor: Preemptor,
    ) -> None:
        self._nominations = nominations
        self._preemptor = preemptor
        self._ledger = ledger
        self._waker = waker
        self._binder = binder
        self._chore: Callable[[], None] | None = None
        self._last_read: tuple[Pod, Demand] | None = None

    def filter(self, args: ExtenderArgs) -> FilterResult:
        self._do_chore()
        pod, names = args.pod, args.names()
        try:
            demand = self._demand_of(pod)
        except RequestError as error:
            reason = f"node(s) cannot meet an invalid GPU request: {error}"
            result = _passing(args, names, [])
            result.failed_and_unresolvable_nodes = dict.fromkeys(names, reason)
            return result

        self._ledger.learn(pod.metadata.uid, demand)
        self._ledger.release_hold(pod.metadata.uid)
        with self._nominations.lifted_for(pod.metadata.uid, pod.spec.priority):
            fitting, refused = self._ledger.placer.filter(demand, names)
        if len(fitting) == 1:  # kube-scheduler will skip prioritize.
            self._after_reply(lambda: self._hold(pod, demand, fitting[0]))
        elif fitting:
            self._after_reply(lambda: self._ledger.placer.score_ahead(demand, fitting))
        if fitting:
            self._waker.forget(pod.metadata.uid)
            self._binder.expect(pod, demand)
        else:
            self._waker.remember(pod.metadata, demand)
            self._preemptor.consider(pod, refused)

        result = _passing(args, names, fitting)
        for refusal, nodes in refused.items():
            failed = (
                result.failed_nodes
                if refusal.eviction_may_help
                else result.failed_and_unresolvable_nodes
            )
            failed.update(dict.fromkeys(nodes, str(refusal)))
        return result

    def prioritize(self, args: ExtenderArgs) -> list[HostPriority]:
        self._do_chore()
        pod, names = args.pod, args.names()
        try:
            demand = self._demand_of(pod)
        except RequestError:
            return [HostPriority(name, 0) for name in names]
        self._ledger.release_hold(pod.metadata.uid)
        with self._nominations.lifted_for(pod.metadata.uid, pod.spec.priority):
            scores = self._ledger.placer.score(demand, names)
        if MAX_SCORE in scores:
            self._after_reply(lambda: self._hold(pod, demand, names[scores.index(MAX_SCORE)]))
        return list(map(HostPriority, names, scores))

    def _demand_of(self, pod: Pod) -> Demand:
        if self._last_read is None or self._last_read[0] != pod:
            self._last_read = pod, demand_of(pod)
        return self._last_read[1]

    def _after_reply(self, chore: Callable[[], None]) -> None:
        """Do it while kube-scheduler reads the reply, and in any case before the next verb."""
        self._chore = chore
        asyncio.get_running_loop().call_soon(self._do_chore)

    def _do_chore(self) -> None:
        chore, self._chore = self._chore, None
        if chore:
            chore()

    def _hold(self, pod: Pod, demand: Demand, node: str) -> None:
        if pod.metadata.uid:
            with self._nominations.lifted_for(pod.metadata.uid, pod.spec.priority):
                self._ledger.hold(pod.metadata.uid, demand, node, time.monotonic() + HOLD_SECONDS)


def _passing(args: ExtenderArgs, names: list[str], fitting: list[str]) -> FilterResult:
    """Answer in the form in which we were asked."""
    if args.node_names is not None or args.nodes is None:
        return FilterResult(node_names=fitting)
    kept = set(fitting)
    nodes = zip(names, args.nodes.items or (), strict=True)
    return FilterResult(nodes=NodeList([node for name, node in nodes if name in kept]))
