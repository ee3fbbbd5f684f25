"""One attempt of kube-scheduler's at a pod that is in no gang: its filter and prioritize calls."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

from gpuslice.domain.placement import SearchBudget
from gpuslice.domain.refusal import Cause, Refusal
from gpuslice.scheduling.placer import MAX_SCORE
from gpuslice.scheduling.placing.holds import Holds
from gpuslice.scheduling.placing.waitlist import Waitlist
from gpuslice.scheduling.pods import PendingPod
from gpuslice.scheduling.promise import State
from gpuslice.scheduling.state.books import Books

# The best nodes may lack what the placer does not count, such as a place for one more pod.
_MAX_NODES_CHECKED = 4


class Filtered(NamedTuple):
    nodes: list[str]
    refused: dict[Refusal, list[str]]


class Attempts:
    def __init__(self, books: Books, waitlist: Waitlist, holds: Holds) -> None:
        self._ledger = books.ledger
        self._nodes = books.nodes
        self._pods = books.pods
        self._roster = books.roster
        self._fitter = books.fitter
        self._partitions = books.partitions
        self._stock = books.stock_filters
        self._waitlist = waitlist
        self._holds = holds

    def begin(self, pod: PendingPod, nodes: Sequence[str], now: float) -> None:
        if not pod.learned and pod.demand.containers and self._pods.get(pod.uid) is pod:
            self._ledger.learn(pod.demand)
        pod.learned, pod.tried, pod.asked_at = True, True, now
        if pod.declined:
            pod.declined.difference_update(nodes)

    def filter(
        self,
        pod: PendingPod,
        nodes: Sequence[str],
        now: float,
        budget: SearchBudget,
        *,
        pick: bool,
        sampled: bool,
    ) -> Filtered:
        spec, own = pod.spec, self._ledger.get(pod.uid)
        admitted = own.node if own and not own.reserved else ""
        self._holds.release(pod)
        self._stock.chosen(pod.uid)
        may_look_further = pick and sampled and pod.uid in self._pods and not pod.unoffered
        if may_look_further and self._stock.speak_for(pod, now):
            with self._holds.own_room_lifted(pod):
                node = self.best_of_all(pod, budget)
            if node:
                pod.unoffered = "" if node in nodes else node
                return self._passed(pod, Filtered([node], {}), now)
        if filled := self._stock.filled_unseen(pod, nodes, now):
            nodes = [node for node in nodes if node not in filled]
        with self._holds.own_room_lifted(pod):
            fitting, refused = self._fitting(pod, nodes, admitted, budget)
            if not fitting and self._holds.lift_less_urgent(pod, nodes):
                fitting, refused = self._fitting(pod, nodes, admitted, budget)
            scored = self._nodes.scored_by_pods(spec)
            choosy = self._nodes.has_favourites(spec.rules)
            if pod.kept and pod.kept.node in fitting:
                fitting, refused = [pod.kept.node], {}
            if fitting and pick and not (scored or choosy):
                fitting = self._partitions.least_crowded(fitting, pod.demand.only_partitions)
                fitting, refused = [self._ledger.placer.best(self._fitter.demand(pod), fitting)], {}
        if filled:
            refused.setdefault(Refusal(Cause.HOST_KEPT), []).extend(sorted(filled))
        if pod.uid not in self._pods:
            return Filtered(fitting, refused)
        steers = sampled and (pod.kept or (choosy and not scored))
        if fitting and steers and self._steer(pod, fitting, now, budget):
            fitting, refused = [], refused | {Refusal(Cause.LESS_PREFERRED): fitting}
        if not fitting:
            self._refuse(pod, nodes, refused, sampled, now, budget)
            return Filtered(fitting, refused)
        return self._passed(pod, Filtered(fitting, refused), now)

    def best_of_all(
        self, pod: PendingPod, budget: SearchBudget, *, for_sure: bool = True
    ) -> str | None:
        """Whether kube-scheduler has offered it or not. `for_sure`, its filters must pass it."""
        hosts = self._ledger.placer.hosting(pod.demand, self._nodes.suitable(pod.spec.rules))
        fitting = self._fitting(pod, hosts, "", budget).nodes if hosts else []
        for _ in range(min(_MAX_NODES_CHECKED, len(fitting))):
            node = self._ledger.placer.best(self._fitter.demand(pod), fitting)
            if not for_sure or self._stock.pass_on(pod, node):
                return node
            fitting = [it for it in fitting if it != node]
        return None

    def _passed(self, pod: PendingPod, filtered: Filtered, now: float) -> Filtered:
        self._waitlist.remove(pod)
        pod.directed = False
        if len(filtered.nodes) == 1:  # kube-scheduler will skip prioritize.
            self._holds.hold(pod, filtered.nodes[0], now)
        else:
            self._stock.choosing(pod.uid, now)
        return filtered

    def prioritize(
        self, pod: PendingPod, nodes: Sequence[str], now: float, budget: SearchBudget
    ) -> list[int]:
        self._holds.release(pod)
        with self._holds.own_room_lifted(pod):
            scores = self._ledger.placer.score(self._fitter.demand(pod), nodes, budget)
            if not any(scores) and self._holds.lift_less_urgent(pod, nodes):
                scores = self._ledger.placer.score(self._fitter.demand(pod), nodes, budget)
        if any(scores) and pod.uid in self._pods:
            self._holds.hold(pod, nodes[scores.index(MAX_SCORE)], now)
        return scores

    def _fitting(
        self, pod: PendingPod, nodes: Sequence[str], admitted: str, budget: SearchBudget
    ) -> Filtered:
        """kube-scheduler does not know of all the room that is kept, or held for a gang's turn."""
        fitting, refused = self._fitter.filter(pod, nodes, budget)
        demand, ledger = pod.demand, self._ledger
        if not (fitting and demand.containers):
            return Filtered(fitting, refused)
        held = (it for it in ledger.in_state(State.HELD).items() if self._roster.gang_of(it[0]))
        unknown = chain(ledger.kept(), held) if demand.cpu_millis or demand.ram_bytes else ()
        kept = {promise.node for _, promise in unknown}
        for cause, barred in (
            (Cause.HOST_KEPT, {it for it in kept if not ledger.placer.node(it).hosts(demand)}),
            (Cause.NODE_KEPT, ledger.closed_nodes() - {admitted}),
        ):
            if barred and (lost := [node for node in fitting if node in barred]):
                fitting = [node for node in fitting if node not in barred]
                refused[Refusal(cause)] = lost
        return Filtered(fitting, refused)

    def _steer(self, pod: PendingPod, fitting: list[str], now: float, budget: SearchBudget) -> bool:
        """Whether the pod should wait for a node that it prefers, outside the sample."""
        if nomination := self._waitlist.nomination(pod):
            return pod.steered and nomination.node not in (pod.spec.nominated_node, *fitting)
        free = not (pod.steered or self._ledger.get(pod.uid))
        return free and self._waitlist.steer(pod, fitting, now, budget)

    def _refuse(
        self,
        pod: PendingPod,
        nodes: Sequence[str],
        refused: dict[Refusal, list[str]],
        sampled: bool,
        now: float,
        budget: SearchBudget,
    ) -> None:
        pod.offered = None if sampled else tuple(nodes)
        if not pod.demand.takes_cards:
            return
        unsearched = refused.get(Refusal(Cause.NOT_SEARCHED), [])
        nomination = self._waitlist.nomination(pod)
        if nomination and not nomination.victims and nomination.node in set(nodes) - {*unsearched}:
            self._ledger.drop(pod.uid)  # The room is gone after all.
        self._waitlist.refused(pod, unsearched, now, budget)
