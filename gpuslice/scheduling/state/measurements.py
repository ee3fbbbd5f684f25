"""The use that agents have measured, for as long as it is current, and the compute that is spare.

A fork shares these with the live books. That is safe, as each plan is checked again at its commit.
"""

from collections import Counter
from heapq import heappop, heappush

from gpuslice.domain.measured_use import PodUse, UseRecord
from gpuslice.domain.offers import HEADROOM
from gpuslice.scheduling.promise import Promise
from gpuslice.scheduling.state.ledger import Ledger


class Measurements:
    def __init__(self) -> None:
        # By node: the last record that was seen, and until when it is current if it is.
        self._records: dict[str, UseRecord] = {}
        self._until: dict[str, float] = {}
        self._expiries: list[tuple[float, str]] = []

    def set(self, node: str, record: UseRecord | None, now: float) -> bool:
        """False if that is no news."""
        if record == self._records.get(node):
            return False
        self._records.pop(node, None)
        self._until.pop(node, None)
        if record:
            self._records[node] = record
        if record and now < (until := record.current_until(now)):
            self._until[node] = until
            heappush(self._expiries, (until, node))
        return True

    def expire(self, now: float) -> list[str]:
        """The nodes whose use has become unknown."""
        nodes = []
        while self._expiries and self._expiries[0][0] <= now:
            until, node = heappop(self._expiries)
            if self._until.get(node) == until:
                del self._until[node]
                nodes.append(node)
        return nodes

    def on(self, node: str) -> dict[str, PodUse]:
        """By UID. A Device may name any pod, so look here only for one that is on this node."""
        return self._records[node].pods if node in self._until else {}

    @property
    def any_current(self) -> bool:
        return bool(self._until)

    def any_quiet(self) -> bool:
        return any(it.quiet_seconds for node in self._until for it in self.on(node).values())

    def busy_cards(self, ledger: Ledger, node: str, wanted: int) -> frozenset[str]:
        """Those that have less than this percent of their compute to spare."""
        measured, load, owned = self.on(node), Counter[str](), set[str]()
        for uid, promise in ledger.promises_on(node).items():
            for card, share in promise.footprint.shares:
                if gpu := ledger.gpu(node, card):
                    load[gpu.uuid] += _load_of(promise, share.core, measured.get(uid))
                    if not promise.marks.spare_core:
                        owned.add(gpu.uuid)
        return frozenset(
            card for card, used in load.items() if used + wanted + HEADROOM * (card in owned) > 100
        )


def _load_of(promise: Promise, granted: int, use: PodUse | None) -> int:
    """An owner whose use is unknown may use its grant, or the whole card if it has none."""
    if promise.marks.spare_core:
        return max(promise.marks.spare_core, use.core if use else 0)
    if use is None:
        return granted or 100
    return 100 if use.starved else use.core
