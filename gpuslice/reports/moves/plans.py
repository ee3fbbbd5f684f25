"""What `defrag` and `drain` would move, planned by the extender's own code."""

from collections.abc import Callable
from math import inf

from gpuslice.domain import names
from gpuslice.domain.footprint import Footprint
from gpuslice.domain.site import Site, site_of
from gpuslice.kube.api import Api, ApiError
from gpuslice.kube.feed import feed_namespace, unbound_pod
from gpuslice.kube.fit.replacements import unfit_moves
from gpuslice.kube.informer import list_all
from gpuslice.kube.objects import KubeObject
from gpuslice.kube.resources import NAMESPACES
from gpuslice.reports.base import Report, listed
from gpuslice.reports.explain.dry_run import DryRun
from gpuslice.reports.explain.gangs import counts_as_member
from gpuslice.reports.explain.pods import ExplainedPod
from gpuslice.reports.snapshot import Snapshot
from gpuslice.reports.status.reservations import bound_on
from gpuslice.scheduling.room.consolidation import Plan, consolidate, evacuate, tenants_of
from gpuslice.scheduling.room.relocator import replacement_of
from gpuslice.scheduling.room.victims import Budgets, Right
from gpuslice_extender.preemption.clearing import MAX_ROUNDS, read_budgets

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


async def read_for_moves(api: Api) -> DryRun:
    dry_run = await DryRun.read(api)
    await _read_consent(api, dry_run.snapshot)
    return dry_run


async def _read_consent(api: Api, snapshot: Snapshot) -> None:
    for namespace in await list_all(api, NAMESPACES, KubeObject):
        feed_namespace(snapshot.scheduler, namespace)
    snapshot.scheduler.replicas.expire(inf)  # A person may move a pod that has just been moved.


async def move_advice(api: Api, dry_run: DryRun, pod: ExplainedPod) -> list[str]:
    """For a single pod of the cluster that fits nowhere."""
    scheduler, uid = dry_run.snapshot.scheduler, pod.metadata.uid
    if not (scheduler.replicas.bound and scheduler.track(unbound_pod(pod), 0).demand.containers):
        return []
    try:
        await _read_consent(api, dry_run.snapshot)
    except ApiError as error:
        if error.status != 403:
            raise
    found = await dry_run.search(uid, Right.MOVE, dry_run.pods | {uid: pod})
    uids = found.clearance.victims if found else {}
    keys = sorted(dry_run.snapshot.pods[it].metadata.key for it in uids)
    advice = (
        f"Moving {listed(keys, 5)} would make room. The extender does so after its --move-after, "
        "and gpuslice defrag --apply at once."
    )
    return [advice] if keys else []


async def plan_defrag(api: Api, dry_run: DryRun, most: int) -> Defrag:
    """First for the pods that wait, and then for whole nodes and cards."""
    snapshot, scheduler = dry_run.snapshot, dry_run.snapshot.scheduler
    before, movable = _idle(snapshot, {}), sum(map(scheduler.replicas.consents, snapshot.pods))
    plan, starts = await _make_room(dry_run, most)
    budgets = await read_budgets(api)
    spent = [budgets.of.get(uid) for uid in plan]
    left = Budgets(budgets.of, {key: it - spent.count(key) for key, it in budgets.allowed.items()})
    more, _ = await _checked(
        api, dry_run, lambda: consolidate(scheduler.books, most - len(plan), left), whole=True
    )
    plan |= more
    return Defrag(
        moves=[_pod(snapshot, uid, to=kept.footprint) for uid, kept in plan.items()],
        starts=[_pod(snapshot, uid) for uid in starts],
        idle_before=before,
        idle_after=_idle(snapshot, plan),
        movable_pods=movable,
    )


async def plan_drain(api: Api, dry_run: DryRun, site: Site) -> Drain:
    snapshot, scheduler = dry_run.snapshot, dry_run.snapshot.scheduler
    uids = [uid for uid in bound_on(snapshot, site) if uid not in snapshot.ledger.terminating]
    plan, unfit = await _checked(api, dry_run, lambda: evacuate(scheduler.books, site, uids))

    def objection(uid: str) -> str:
        if scheduler.gangs.roster.gang_of(uid):
            return "it is a member of a gang"
        if uid not in scheduler.replicas.bound:
            return "no controller would replace it"
        if uid not in plan:
            return unfit.get(uid, "no other card has room for it")
        return (
            ""
            if scheduler.replicas.consents(uid)
            else f'it lacks the label {names.MOVABLE}: "true"'
        )

    pods = [
        _pod(snapshot, uid, plan[uid].footprint if uid in plan else None, objection(uid))
        for uid in sorted(uids, key=lambda it: snapshot.pods[it].metadata.key)
    ]
    return Drain(cards=_cards(snapshot, site), whole_node=not site.cards, pods=pods)


async def _make_room(dry_run: DryRun, most: int) -> tuple[Plan, list[str]]:
    """The moves, and the UIDs of the waiting pods that they are for."""
    scheduler, plan, starts = dry_run.snapshot.scheduler, Plan(), list[str]()
    waiting = [
        scheduler.track(spec, 0)
        for pod in dry_run.pods.values()
        if not (pod.spec.node_name or pod.metadata.deletion_timestamp or pod.spec.scheduling_gates)
        if ((spec := unbound_pod(pod)).demand.containers and pod.unschedulable)
        or counts_as_member(pod)
    ]
    waiting.sort(key=lambda pod: pod.rank)
    leads = {scheduler.gangs.roster.gang_of(pod.uid) or pod: pod for pod in reversed(waiting)}
    for pod in sorted(leads.values(), key=lambda it: it.rank)[:MAX_WAITING]:
        found = await dry_run.search(pod.uid, Right.MOVE, dry_run.pods)
        moves = found.clearance.replacements if found else {}
        if found and 0 < len(moves) <= most - len(plan) and dry_run.nominate(found):
            plan |= moves
            starts += found.clearance.members
    return plan, starts


async def _checked(
    api: Api, dry_run: DryRun, planner: Callable[[], Plan], *, whole: bool = False
) -> tuple[Plan, dict[str, str]]:
    """Plan again while volumes or affinity rule some move out. Also returns why, by UID."""
    scheduler, reasons, plan = dry_run.snapshot.scheduler, dict[str, str](), Plan()
    for _ in range(MAX_ROUNDS):
        plan = planner()
        nodes = {uid: kept.node for uid, kept in plan.items()}
        if not (unfit := await unfit_moves(api, scheduler, nodes, dry_run.pods)):
            return plan, reasons
        for uid, each in unfit.items():
            scheduler.replicas.bar(uid, each.nodes, 0)
            reasons[uid] = each.reason
            del plan[uid]
    # Part of what would have emptied a card gains nothing.
    return {} if whole else plan, reasons


def _idle(snapshot: Snapshot, plan: Plan) -> Idle:
    with snapshot.ledger.what_if():
        for uid, kept in plan.items():
            snapshot.ledger.drop(uid)
            snapshot.ledger.put(replacement_of(uid), kept)
        tenants = tenants_of(snapshot.scheduler.books, reservations=False).values()
    return Idle(
        cards=sum(not uids for cards in tenants for uids in cards.values()),
        nodes=sum(not any(cards.values()) for cards in tenants),
    )


def _pod(
    snapshot: Snapshot, uid: str, to: Footprint | None = None, objection: str = ""
) -> PodOnCards:
    metadata, promise = snapshot.pods[uid].metadata, snapshot.ledger.get(uid)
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
    gpus = [gpu for card in site.cards if (gpu := snapshot.ledger.gpu(site.node, card))]
    gpus.sort(key=lambda gpu: gpu.minor)
    return Cards(node=site.node, minors=[it.minor for it in gpus], uuids=[it.uuid for it in gpus])
