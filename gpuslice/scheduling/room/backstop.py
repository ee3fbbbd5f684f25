"""When a node's Device is current enough to evict by.

While an excess lasts, its agent counts up the seconds. Only a count that is seen to change shows
that the agent still measures, so no clock but ours is trusted, and a new leader needs no record.
"""

from collections.abc import Collection

from msgspec.structs import replace

from gpuslice.domain.inventory import LASTING_STEP_SECONDS, Inventory
from gpuslice.scheduling.actions import StopExcess
from gpuslice.scheduling.plan import Plan
from gpuslice.scheduling.room.offenders import find_offender
from gpuslice.scheduling.room.yielding import find_yielder
from gpuslice.scheduling.state.books import Books

CURRENT_SECONDS = 1.5 * LASTING_STEP_SECONDS


class Backstop:
    def __init__(self, books: Books) -> None:
        self._books = books
        # By node: each count in its Device, with its card, pod and container.
        self._counts: dict[str, frozenset[tuple[str, str, str, int]]] = {}
        self._renewed: set[str] = set()
        self._current_until: dict[str, float] = {}
        # The same for the records of use that name a pod which must yield.
        self._contended: set[str] = set()
        self._contended_until: dict[str, float] = {}

    def device_changed(self, node: str, inventory: Inventory | None) -> None:
        before = self._counts.pop(node, None)
        if inventory is None:
            return
        self._counts[node] = frozenset(
            (gpu.uuid, it.pod_uid, it.container, it.lasting.seconds)
            for gpu in inventory.gpus
            for it in gpu.over_grant
            if it.lasting
        )
        if before is not None and self._counts[node] - before:
            self._renewed.add(node)

    def use_changed(self, node: str) -> None:
        if any(it.yields_to for it in self._books.measurements.on(node).values()):
            self._contended.add(node)

    def tick(self, now: float, *, leading: bool) -> list[StopExcess]:
        """What is refused is tried again at the agent's next count."""
        if not (self._renewed or self._contended or self._current_until or self._contended_until):
            return []
        renewed, self._renewed = sorted(self._renewed), set()
        self._current_until = {node: at for node, at in self._current_until.items() if now < at}
        self._current_until |= dict.fromkeys(renewed, now + CURRENT_SECONDS)
        contended, self._contended = self._contended, set()
        self._contended_until = {node: at for node, at in self._contended_until.items() if now < at}
        self._contended_until |= dict.fromkeys(contended, now + CURRENT_SECONDS)
        nodes = sorted(contended.union(renewed)) if leading else ()
        return [StopExcess(node) for node in nodes if self.find(node, now)]

    def find(self, node: str, now: float, staying: Collection[str] = ()) -> Plan | None:
        is_current = now < self._current_until.get(node, now)
        plan = find_offender(self._books, node, staying) if is_current else None
        if plan is None and now < self._contended_until.get(node, now):
            plan = find_yielder(self._books, node, staying)
        return plan and replace(plan, refused=frozenset(staying))

    def still_holds(self, plan: Plan, now: float) -> bool:
        (victim,) = plan.victims
        again = self.find(victim.promise.node, now, plan.refused)
        return again is not None and again.victims[0].uid == victim.uid
