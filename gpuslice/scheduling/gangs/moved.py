"""The slices that are kept for a gang that is moved whole, and how its new members take them."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping

from gpuslice.domain.allocation import peak_shares
from gpuslice.domain.demand import Demand
from gpuslice.domain.inventory import Share
from gpuslice.domain.placement import SearchBudget
from gpuslice.domain.refusal import Refusal
from gpuslice.domain.site import site_of
from gpuslice.scheduling.gangs.kept import KeptRoom
from gpuslice.scheduling.gangs.planner import GangPlanner, Task
from gpuslice.scheduling.gangs.seating import Seating
from gpuslice.scheduling.pods import PendingPod
from gpuslice.scheduling.promise import Promise, State
from gpuslice.scheduling.state.books import Books
from gpuslice.scheduling.state.fitter import only_on
from gpuslice.scheduling.state.roster import Gang, Shortfall

_PREFIX = "gang "


def heir_of(gang: Gang) -> str:
    """In place of a controller's UID, which changes when an operator restarts the gang."""
    return f"{_PREFIX}{gang}"


def is_a_gang(heir: str) -> bool:
    return heir.startswith(_PREFIX)


def slices_kept_for(books: Books, gang: Gang) -> dict[str, Promise]:
    awaited = books.ledger.in_state(State.AWAITED)
    heir = heir_of(gang) if awaited else ""
    return {key: it for key, it in awaited.items() if it.marks.workload == heir}


def take_up(
    books: Books, short: Shortfall, kept: Mapping[str, Promise], budget: SearchBudget
) -> Seating | None:
    """Hold those very slices, if they do for all that the gang needs. The rest stay kept."""
    ledger = books.ledger
    with ledger.what_if() as trial:
        KeptRoom(books).lift(short.gang)
        for key in kept:
            ledger.drop(key)
        if not (keys := _matched(books, short.waiting, kept)):
            return None
        for pod, key in keys.items():
            pod.kept = site_of(kept[key].footprint)
        only = {pod.uid: [kept[key].node] for pod, key in keys.items()}
        task = Task.of(short, ledger.closed_nodes())
        # Its operator may have made the members with no slice again too.
        pods = [it for it in short.waiting if it in keys or not it.demand.containers]
        plan = GangPlanner(books).plan(dataclasses.replace(task, pods=pods, only=only), budget)
        for pod in keys:
            pod.kept = None
        if not plan.complete:
            return None
        taken = {keys[pod] for pod in plan.nodes if pod in keys}
        for key in (it for it in kept if it not in taken):
            ledger.put(key, kept[key])
        trial.commit()
    return plan


def sizes_of(shares: Iterable[Share]) -> tuple[tuple[int, int], ...]:
    return tuple(sorted((it.core, it.memory_bytes) for it in shares))


def _matched(
    books: Books, pods: Collection[PendingPod], kept: Mapping[str, Promise]
) -> dict[PendingPod, str]:
    """Each pod gets a slice that was kept for its like. An edited template has none."""
    left, keys = dict(kept), dict[PendingPod, str]()
    verdicts: dict[tuple[Demand, str], bool] = {}
    for pod in pods:
        for key, promise in left.items():
            if (pod.demand, key) not in verdicts:
                verdicts[pod.demand, key] = _is_for(books, pod.demand, promise)
            if verdicts[pod.demand, key] and books.nodes.suits(promise.node, pod.spec.rules):
                keys[pod] = key
                del left[key]
                break
    return keys


def _is_for(books: Books, demand: Demand, promise: Promise) -> bool:
    footprint = promise.footprint
    if (demand.cpu_millis, demand.ram_bytes) != (footprint.cpu_millis, footprint.ram_bytes):
        return False
    placement = books.ledger.placer.place(only_on(demand, site_of(footprint).cards), promise.node)
    sizes = sizes_of(share for _, share in footprint.shares)
    return not isinstance(placement, Refusal) and sizes_of(peak_shares(placement).values()) == sizes
