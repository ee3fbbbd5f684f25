"""What `defrag` and `drain` would move, planned by the extender's own code."""

from collections.abc import Iterable, Mapping
from itertools import islice

from msgspec.structs import replace

from gpuslice.domain import names
from gpuslice.domain.footprint import Footprint
from gpuslice.domain.site import Site, site_of
from gpuslice.kube.api import Api
from gpuslice.kube.feed import unbound_pod
from gpuslice.kube.fit.inquiry import MAX_ROUNDS, Found
from gpuslice.kube.fit.replacements import unfit_moves
from gpuslice.kube.moves import is_of_a_job
from gpuslice.reports.base import Report, listed
from gpuslice.reports.explain.dry_run import DryRun
from gpuslice.reports.explain.gangs import counts_as_member
from gpuslice.reports.explain.line import in_line, waiting_in
from gpuslice.reports.explain.pods import ExplainedPod
from gpuslice.reports.explain.protections import protection_advice
from gpuslice.reports.snapshot import Snapshot
from gpuslice.reports.status.reservations import bound_on
from gpuslice.scheduling.plan import Blocked, Remedy
from gpuslice.scheduling.promise import Promise, State

# The waiting pods and gangs for which moves are sought.
MAX_WAITING = 50


class Cards(Report, kw_only=True):
    node: str
    minors: list[int]
    uuids: list[str]

    @property
    def site(self) -> Site:
        return Site(self.node, tuple(self.uuids))


class PodOnCards(Report, kw_only=True):
    namespace: str
    name: str
    uid: str
    cards: Cards
    # Where its replacement would run.
    to: Cards | None = None
    # Why drain would leave it, unless forced.
    objection: str = ""
    # Whether drain leaves it to finish.
    awaited: bool = False


class Idle(Report, kw_only=True):
    cards: int
    nodes: int


class Defrag(Report, kw_only=True):
    moves: list[PodOnCards]
    # The waiting pods that would then run, and where.
    starts: list[PodOnCards]
    idle_before: Idle
    idle_after: Idle
    movable_pods: int


class Drain(Report, kw_only=True):
    cards: Cards
    whole_node: bool
    pods: list[PodOnCards]
    # The members elsewhere that move with their gangs.
    gang_members: list[PodOnCards]


async def read_for_moves(api: Api) -> DryRun:
    dry_run = await DryRun.read(api)
    dry_run.snapshot.scheduler.forget_moves()
    return dry_run


async def move_advice(dry_run: DryRun, pod: ExplainedPod) -> list[str]:
    """For a single pod of the cluster that fits nowhere."""
    snapshot, spec = dry_run.snapshot, unbound_pod(pod)
    scheduler = snapshot.scheduler
    if not (scheduler.any_consent and spec.demand.containers) or scheduler.at_limit(spec):
        return []
    scheduler.forget_moves()
    scheduler.track(spec, snapshot.now)
    found = await dry_run.search(spec.uid, Remedy.MOVE, {spec.uid: pod})
    if isinstance(found, Blocked):
        held = {uid: it for uid, it in found.protected.items() if scheduler.consents(uid)}
        return list(protection_advice(snapshot, held, "It does not move"))
    keys = sorted(snapshot.pods[it].metadata.key for it in found.plan.destinations)
    advice = (
        f"Moving {listed(keys, 5)} would make room. The extender does so after its --move-after, "
        "and gpuslice defrag --apply at once."
    )
    return [advice] if keys else []


async def plan_defrag(dry_run: DryRun, most: int) -> Defrag:
    """First for the pods that wait, and then for whole nodes and cards."""
    snapshot, scheduler, now = dry_run.snapshot, dry_run.snapshot.scheduler, dry_run.snapshot.now
    bound = snapshot.view.promises(State.BOUND)
    scheduler.let_gangs_move()
    movable = sum(
        len(it) for it in _units(dry_run, bound) if not scheduler.why_not_moved(it[0], now)
    )
    before = _idle(snapshot, {})
    moves, starts = await _make_room(dry_run, most)
    inquiry = dry_run.inquiry()
    for _ in range(MAX_ROUNDS):
        more = scheduler.consolidate(most - len(moves), inquiry.budgets, now)
        within = await inquiry.within_budgets([dry_run.pods[uid] for uid in more])
        if within and not await _unfit(dry_run, more):
            moves |= more
            break
    return Defrag(
        moves=[_pod(snapshot, uid, to=kept.footprint) for uid, kept in moves.items()],
        starts=[_pod(snapshot, uid) for uid in starts],
        idle_before=before,
        idle_after=_idle(snapshot, moves),
        movable_pods=movable,
    )


async def plan_drain(dry_run: DryRun, site: Site, *, wait: bool = False) -> Drain:
    """With `wait`, the pods of Jobs and their gangs are left to finish."""
    snapshot, scheduler, now = dry_run.snapshot, dry_run.snapshot.scheduler, dry_run.snapshot.now
    there = {
        it for it in bound_on(snapshot, site) if not snapshot.pods[it].metadata.deletion_timestamp
    }
    units = _units(dry_run, there)
    finishing = (
        it for it in units if wait and any(is_of_a_job(snapshot.pods[uid].metadata) for uid in it)
    )
    awaited = set[str]().union(*finishing)
    moves, reasons = dict[str, Promise](), dict[str, str]()
    for _ in range(MAX_ROUNDS):
        moves = scheduler.evacuate(site, there - awaited, now)
        unfit = await _unfit(dry_run, moves) | await _gangs_over_budget(dry_run, moves)
        if not unfit:
            break
        for unit in _units(dry_run, unfit):
            reasons |= dict.fromkeys(unit, next(unfit[it] for it in unit if it in unfit))
            moves = {uid: it for uid, it in moves.items() if uid not in unit}

    def objection(uid: str) -> str:
        if why := scheduler.why_not_moved(uid, now, asked=True):
            return why
        if uid not in moves:
            whom = "all of its gang" if snapshot.view.is_in_a_gang(uid) else "it"
            return reasons.get(uid, f"no other card has room for {whom}")
        return (
            f'it lacks the label {names.MOVABLE}: "true"'
            if scheduler.why_not_moved(uid, now)
            else ""
        )

    def planned(uid: str) -> PodOnCards:
        if uid in awaited:
            return replace(_pod(snapshot, uid), awaited=True)
        to = moves[uid].footprint if uid in moves else None
        return _pod(snapshot, uid, to, objection(uid) if uid in there else "")

    by_name = sorted(there | moves.keys(), key=lambda it: snapshot.pods[it].metadata.key)
    return Drain(
        cards=_cards(snapshot, site),
        whole_node=not site.cards,
        pods=[planned(uid) for uid in by_name if uid in there],
        gang_members=[planned(uid) for uid in by_name if uid not in there],
    )


def _units(dry_run: DryRun, uids: Iterable[str]) -> list[list[str]]:
    """Each pod alone, or with the rest of its gang."""
    units, seen = list[list[str]](), set[str]()
    for uid in sorted(uids):
        if uid not in seen:
            units.append(dry_run.snapshot.scheduler.movers_with(uid))
            seen.update(units[-1])
    return units


async def _gangs_over_budget(dry_run: DryRun, moves: Mapping[str, Promise]) -> dict[str, str]:
    """As `_unfit`. A single pod waits for its budget, which may never let a whole gang go."""
    snapshot, reasons = dry_run.snapshot, dict[str, str]()
    for unit in (it for it in _units(dry_run, moves) if len(it) > 1):
        inquiry = dry_run.inquiry()
        if not await inquiry.within_budgets([dry_run.pods[uid] for uid in unit]):
            snapshot.scheduler.room.bar(unit[0], snapshot.view.node_names, snapshot.now)
            reasons[unit[0]] = f"its gang moves whole, and {inquiry.objection}"
    return reasons


async def _make_room(dry_run: DryRun, most: int) -> tuple[dict[str, Promise], list[str]]:
    """The moves, and the UIDs of the waiting pods that they are for."""
    snapshot, moves, starts = dry_run.snapshot, dict[str, Promise](), list[str]()
    waiting = [
        pod
        for pod in waiting_in(dry_run)
        if not pod.spec.scheduling_gates
        if (unbound_pod(pod).demand.containers and pod.unschedulable) or counts_as_member(pod)
    ]
    for pod in waiting:
        snapshot.scheduler.track(unbound_pod(pod), snapshot.now)
    for _, (first, *_) in islice(in_line(dry_run, waiting), MAX_WAITING):
        found = await dry_run.search(first.metadata.uid, Remedy.MOVE, {})
        more = found.plan.destinations if isinstance(found, Found) else {}
        if (
            isinstance(found, Found)
            and 0 < len(more) <= most - len(moves)
            and dry_run.commit(found)
        ):
            moves |= more
            starts += found.plan.placements
    return moves, starts


async def _unfit(dry_run: DryRun, moves: Mapping[str, Promise]) -> dict[str, str]:
    """Why volumes or affinity rule some moves out, by UID. The next plan keeps clear of those."""
    snapshot, nodes = dry_run.snapshot, {uid: kept.node for uid, kept in moves.items()}
    unfit = await unfit_moves(dry_run.reader(), snapshot.view, nodes)
    for uid, each in unfit.items():
        snapshot.scheduler.room.bar(uid, each.nodes, snapshot.now)
    return {uid: each.reason for uid, each in unfit.items()}


def _idle(snapshot: Snapshot, moves: Mapping[str, Promise]) -> Idle:
    cards, nodes = snapshot.scheduler.idle_after(moves)
    return Idle(cards=cards, nodes=nodes)


def _pod(
    snapshot: Snapshot, uid: str, to: Footprint | None = None, objection: str = ""
) -> PodOnCards:
    metadata, promise = snapshot.pods[uid].metadata, snapshot.view.promise(uid)
    assert promise
    return PodOnCards(
        namespace=metadata.namespace,
        name=metadata.name,
        uid=uid,
        cards=_cards(snapshot, site_of(promise.footprint)),
        to=_cards(snapshot, site_of(to)) if to else None,
        objection=objection,
    )


def _cards(snapshot: Snapshot, site: Site) -> Cards:
    gpus = [gpu for card in site.cards if (gpu := snapshot.view.gpu(site.node, card))]
    gpus.sort(key=lambda gpu: gpu.minor)
    return Cards(node=site.node, minors=[it.minor for it in gpus], uuids=[it.uuid for it in gpus])
