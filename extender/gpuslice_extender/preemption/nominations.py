"""Slices kept for urgent pods while their victims shut down.

A nomination is a claim in the ledger, on top of the victims' own. It is lifted while we decide on
the pod itself, or on a more urgent one.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from gpuslice.domain.footprint import Footprint
from gpuslice.kube.objects import Pod
from gpuslice.scheduling.ledger import Ledger
from gpuslice_extender.waker import Waker

# How long we wait for a victim to start terminating, and then for the pod to take the room.
PATIENCE_SECONDS = 30.0


@dataclass
class Nomination:
    priority: int
    claim: Footprint
    requests: Counter[str]
    # The pods whose room it needs, and that have not gone yet.
    victims: set[str]
    deadline: float


class Nominations:
    def __init__(self, ledger: Ledger, waker: Waker) -> None:
        self._ledger = ledger
        self._waker = waker
        self._by_pod: dict[str, Nomination] = {}
        self._priorities: dict[str, int] = {}
        self._holders_by_priority = Counter[int]()
        self._terminating: set[str] = set()

    def pod_bound(self, pod: Pod, *, holds_gpu: bool) -> None:
        uid = pod.metadata.uid
        self.withdraw(uid)
        if pod.metadata.deletion_timestamp:
            self._terminating.add(uid)
        if holds_gpu and uid not in self._priorities:
            self._priorities[uid] = pod.spec.priority
            self._holders_by_priority[pod.spec.priority] += 1

    def pod_gone(self, uid: str) -> None:
        self.withdraw(uid)
        self._terminating.discard(uid)
        if (priority := self._priorities.pop(uid, None)) is not None:
            self._holders_by_priority -= Counter([priority])
        for nominee, nomination in self._by_pod.items():
            if nomination.victims == {uid}:
                self._waker.wake_soon(nominee)
            nomination.victims.discard(uid)

    def priority_of(self, uid: str) -> int | None:
        """The priority of a bound pod that holds a GPU."""
        return self._priorities.get(uid)

    def any_holder_below(self, priority: int) -> bool:
        return any(other < priority for other in self._holders_by_priority)

    def is_leaving(self, uid: str) -> bool:
        return uid in self._terminating or any(uid in n.victims for n in self._by_pod.values())

    def awaits_victims(self, uid: str) -> bool:
        return uid in self._by_pod and bool(self._by_pod[uid].victims)

    def ahead_of(self, uid: str, priority: int, node: str) -> list[Nomination]:
        return [
            nomination
            for nominee, nomination in self._by_pod.items()
            if nominee != uid and nomination.claim.node == node and nomination.priority >= priority
        ]

    def add(self, uid: str, nomination: Nomination) -> None:
        self.withdraw(uid)
        self._by_pod[uid] = nomination
        self._ledger.observe(_key(uid), nomination.claim)

    def withdraw(self, uid: str) -> None:
        if self._by_pod.pop(uid, None):
            self._ledger.forget(_key(uid))

    def expire(self, now: float) -> None:
        for uid, nomination in list(self._by_pod.items()):
            if nomination.victims and nomination.victims <= self._terminating:
                nomination.deadline = now + PATIENCE_SECONDS
            elif nomination.deadline <= now:
                self.withdraw(uid)
                self._waker.wake_soon(uid)

    @contextmanager
    def lifted_for(self, uid: str, priority: int) -> Iterator[None]:
        """Nothing may be awaited inside."""
        lifted = {
            _key(nominee): nomination.claim
            for nominee, nomination in self._by_pod.items()
            if nominee == uid or nomination.priority < priority
        }
        for key in lifted:
            self._ledger.forget(key)
        try:
            yield
        finally:
            for key, claim in lifted.items():
                self._ledger.observe(key, claim)


def _key(uid: str) -> str:
    return f"nominated/{uid}"
