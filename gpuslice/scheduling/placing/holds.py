"""Give a pod that is being scheduled its slices, and keep them until it is bound.

kube-scheduler decides on the next pod before this one is bound. Without a hold it would send both
to the same slice.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import inf

from gpuslice.domain.placement import Placement
from gpuslice.domain.refusal import Refusal
from gpuslice.scheduling.placing.waitlist import Waitlist
from gpuslice.scheduling.pods import PendingPod
from gpuslice.scheduling.promise import State
from gpuslice.scheduling.state.books import Books
from gpuslice.scheduling.state.ledger import Trial

HOLD_SECONDS = 5.0
# kube-scheduler binds a pod's volumes first. It waits 600 s for one to be provisioned.
VOLUME_HOLD_SECONDS = 30.0
PROVISIONING_SECONDS = 630.0
# One call takes less urgent pods' nominations off at most this many nodes.
_MAX_NODES_LIFTED = 32


class Holds:
    def __init__(self, books: Books, waitlist: Waitlist) -> None:
        self._ledger = books.ledger
        self._teams = books.teams
        self._fitter = books.fitter
        self._waitlist = waitlist
        self._pods = books.pods
        self._held = books.ledger.in_state(State.HELD)
        # The node of each volume claim that is being provisioned, and since when.
        self._provisioning: dict[str, tuple[str, float]] = {}

    def hold(self, pod: PendingPod, node: str, now: float) -> None:
        seconds = VOLUME_HOLD_SECONDS if pod.spec.volume_claims else HOLD_SECONDS
        if not self._ledger.may_be_bound(pod.uid):
            self.grant(pod, node, State.HELD, now, now + seconds)

    def release(self, pod: PendingPod) -> None:
        if pod.uid in self._held:
            self._ledger.drop(pod.uid)

    def volume_changed(self, claim: str, provisioning_on: str | None, now: float) -> None:
        if not provisioning_on:
            self._provisioning.pop(claim, None)
        elif self._provisioning.get(claim, (None,))[0] != provisioning_on:
            self._provisioning[claim] = provisioning_on, now

    def is_provisioning(self, pod: PendingPod) -> bool:
        return any(claim in self._provisioning for claim in pod.spec.volume_claims)

    def follow_volumes(self, now: float) -> None:
        """Hold each pod's slice on the node where its volume is being made."""
        for pod in self._pods.values() if self._provisioning else ():
            for claim in filter(self._provisioning.__contains__, pod.spec.volume_claims):
                node, since = self._provisioning[claim]
                overdue = now > max(since, pod.asked_at or since) + PROVISIONING_SECONDS
                if overdue or pod.spec.membership:  # A gang's turn keeps its members' slices.
                    continue
                held = self._held.get(pod.uid)
                if held and held.node == node:
                    self._ledger.amend(pod.uid, deadline=now + VOLUME_HOLD_SECONDS)
                elif held or not (pod in self._waitlist or self._ledger.get(pod.uid)):
                    self.hold(pod, node, now)

    def grant(
        self, pod: PendingPod, node: str, state: State, now: float, deadline: float = inf
    ) -> Placement | Refusal:
        """In place of its hold or nomination, and if need be of less urgent pods' nominations."""
        kept = self._fitter.untouched_grant(pod, node)
        if kept is not None and pod.uid in self._held:
            self._ledger.amend(pod.uid, state=state, deadline=deadline)
            return kept

        def attempt() -> Placement | Refusal:
            return self._fitter.grant(pod, node, state, deadline=deadline)

        with self.own_room_lifted(pod) as trial:
            outcome, displaced = attempt(), []
            if isinstance(outcome, Refusal) and (displaced := self.lift_less_urgent(pod, [node])):
                outcome = attempt()
            if isinstance(outcome, Refusal):
                return outcome
            trial.commit()
        for uid in displaced:
            self._waitlist.withdraw(self._pods[uid], now)
        return outcome

    @contextmanager
    def own_room_lifted(self, pod: PendingPod) -> Iterator[Trial]:
        with self._ledger.what_if() as trial:
            if not self._ledger.may_be_bound(pod.uid):
                self._ledger.drop(pod.uid)
            yield trial

    def lift_less_urgent(self, pod: PendingPod, nodes: Sequence[str]) -> list[str]:
        """Drop the nominations that it outranks. Age does not outrank one that cost victims."""
        by_node: dict[str, list[str]] = {}
        nominations = self._ledger.in_state(State.NOMINATED)
        for uid, it in self._waitlist.outranked_by(pod, nominations).items():
            by_node.setdefault(it.node, []).append(uid)
        some = [node for node in nodes if node in by_node][:_MAX_NODES_LIFTED] if by_node else []
        lifted = [uid for node in some for uid in by_node.pop(node)]
        for uid in lifted:
            self._ledger.drop(uid)
        # Those of its own team take room under the max, on whichever node they are.
        team = self._teams.of(pod.spec)
        mates = [uid for uids in by_node.values() for uid in uids if team and uid in team.charges]
        for uid in sorted(mates, key=lambda it: self._pods[it].rank, reverse=True):
            if not self._fitter.at_limit(pod):
                break
            self._ledger.drop(uid)
            lifted.append(uid)
        return lifted
