"""What would become of a gang: its minimum is planned by the extender's own code."""

from collections import Counter
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

from msgspec.structs import replace

from gpuslice.domain import names
from gpuslice.domain.gang import Holdup, Wait
from gpuslice.domain.quantity import readable_bytes
from gpuslice.kube.api import ApiError
from gpuslice.kube.feed import unbound_pod
from gpuslice.kube.fit.inquiry import Found
from gpuslice.kube.gangs import named_membership
from gpuslice.reports.base import counted, listed
from gpuslice.reports.explain.advice import describe
from gpuslice.reports.explain.dry_run import DryRun
from gpuslice.reports.explain.exclusive import Exclusions, exclusive_key
from gpuslice.reports.explain.explanation import Explanation, Obstacle, Verdict
from gpuslice.reports.explain.newcomer import Newcomer, Placed
from gpuslice.reports.explain.obstacles import obstacles_everywhere, own_reservations, with_reasons
from gpuslice.reports.explain.pods import ExplainedPod
from gpuslice.reports.explain.protections import protection_advice
from gpuslice.reports.explain.teams import as_passing
from gpuslice.scheduling.plan import Remedy
from gpuslice.scheduling.pods import PendingPod, UnboundPod
from gpuslice.scheduling.rehearsal import GangTrial

_MAX_OTHERS = 16
_NUMBERS = ("no", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")


@dataclass
class GangOutcome:
    # By UID. Empty if the gang would wait.
    placed: dict[str, Placed] = field(default_factory=dict)
    # What to say of it then, after the name of a pod or a workload.
    summary: str = ""
    obstacles: list[Obstacle] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)
    # By title, those of the other kinds of member that fit nowhere.
    others: dict[str, list[Obstacle]] = field(default_factory=dict)

    def told(self, told: Explanation) -> Explanation:
        advice = [*self.advice, *told.advice]
        if self.placed:
            return replace(told, advice=advice)
        return replace(
            told,
            verdict=Verdict.DOES_NOT_FIT,
            summary=self.summary,
            obstacles=self.others.get(told.subject, self.obstacles),
            advice=advice,
        )


async def try_gang(dry_run: DryRun, members: dict[str, Newcomer]) -> GangOutcome:
    """`members` are by UID, and gain the cluster's other waiting ones. Those placed stay."""
    scheduler, now = dry_run.snapshot.scheduler, dry_run.snapshot.now
    specs = [replace(unbound_pod(new.pod), uid=uid) for uid, new in members.items()]
    assert specs[0].membership
    asked = {new.title for new in members.values()}
    others = list(_other_members(dry_run, scheduler.view.gang_names(specs[0].membership), members))
    # A gated pod is tried as if its gates were gone, and so are the rest of its gang.
    is_gated = any(new.exists and new.pod.spec.scheduling_gates for new in members.values())
    for pod in filter(is_member if is_gated else counts_as_member, others):
        members[pod.metadata.uid] = Newcomer(f"pod {pod.metadata.key}", pod, exists=True)
        specs.append(unbound_pod(pod))
    for spec in specs:
        scheduler.track(spec, now)
    try:
        left_out = [it for it in others if it.metadata.uid not in members]
        return await _try_tracked(dry_run, members, specs, left_out, asked)
    finally:
        for uid in members:
            scheduler.leave_gang(uid)


async def _try_tracked(
    dry_run: DryRun,
    members: dict[str, Newcomer],
    specs: Sequence[UnboundPod],
    left_out: Sequence[ExplainedPod],
    asked: Container[str],
) -> GangOutcome:
    """`asked` has the titles of those that need an explanation of their own."""
    dry_run.release(members)
    is_clear = partial(_is_clear, dry_run, members, Exclusions(dry_run, members))
    gang = dry_run.snapshot.scheduler.try_gang(specs[0].uid, is_clear)
    waits = f"waits for its gang {gang.name}"
    if gang.holdup:
        outcome = GangOutcome(
            summary=f"{waits}: {gang.holdup}", advice=_about(gang.holdup, dry_run)
        )
    elif gang.absent:
        ready = f"{gang.minimum - gang.absent:,} of {gang.minimum:,} members are ready to start"
        outcome = GangOutcome(summary=f"{waits}: {ready}", advice=list(_absent(left_out)))
    else:
        outcome = await _place(dry_run, gang, members, asked)
        outcome.advice[:0] = [] if outcome.placed else own_reservations(dry_run, members)
        outcome.advice += [f"Note that {gang.unmet_wishes}."] * bool(gang.unmet_wishes)
    groups = {(it.api_group, it.gang) for spec in specs if (it := spec.membership)}
    unheeded = dry_run.snapshot.unheeded
    outcome.advice += [f"{unheeded[it]}." for it in sorted(groups & unheeded.keys())]
    return outcome


def _is_clear(
    dry_run: DryRun,
    members: dict[str, Newcomer],
    exclusions: Exclusions,
    pod: PendingPod,
    node: str,
) -> bool:
    """The books have a better count of slices than the node's totals."""
    seated = (members[uid].pod for uid in members.keys() & dry_run.snapshot.view.promises_on(node))
    is_slice = names.SLICE_RESOURCES.__contains__
    own = members[pod.uid].pod
    return exclusions.allows(own, node) and not dry_run.objection_beside(
        own, node, seated, is_slice
    )


async def _place(
    dry_run: DryRun, gang: GangTrial, members: dict[str, Newcomer], asked: Container[str]
) -> GangOutcome:
    pods = {uid: new.pod for uid, new in members.items()}
    placed = {uid: Placed(uid, node) for uid, node in gang.nodes.items() if gang.fits}
    # The search for victims knows nothing of exclusive placement.
    is_exclusive = not gang.fits and exclusive_key(members[gang.stuck].pod)
    if not (gang.fits or is_exclusive):
        placed, members[gang.stuck].protected = await dry_run.evict_for(gang.lead, pods)
    for uid, each in placed.items():
        dry_run.seat(members[uid], each)
    if placed:
        together = f"Its gang {gang.name} binds {gang.needed:,} members together."
        return GangOutcome(placed, advice=[together] * (gang.needed > 1))
    if gang.at_max:
        holdup = Holdup(Wait.TEAM_MAX, as_passing(gang.at_max.detail))
        return GangOutcome(summary=f"waits for its gang {gang.name}: {holdup}")
    outcome = _blocked(dry_run, gang, members, asked)
    if is_exclusive:
        outcome.advice.append("This answer does not consider evictions for an exclusive placement.")
    else:
        outcome.advice[:0] = await _way_out(dry_run, gang, pods)
    return outcome


async def _way_out(dry_run: DryRun, gang: GangTrial, pods: dict[str, ExplainedPod]) -> list[str]:
    staying: list[str] = []
    if gang.bound:
        release = await dry_run.search(gang.lead, Remedy.RELEASE, pods)
        if isinstance(release, Found):
            return [
                f"Its bound members tie it to one {gang.topology_key}. The extender evicts them, "
                "so that the gang starts afresh on another, where all of it fits."
            ]
        staying += protection_advice(dry_run.snapshot, release.protected, "It cannot give up")
        staying = staying or await _objections_to_release(dry_run, gang)
    if isinstance(found := await dry_run.search(gang.lead, Remedy.RESERVE, pods), Found):
        keys = sorted(dry_run.snapshot.pods[uid].metadata.key for uid in found.plan.awaited)
        return [f"The gang fits once {listed(keys, 5)} {'end' if keys[1:] else 'ends'}."]
    if dry_run.allowance.ran_out:
        return staying
    if gang.bound:
        return [
            "The rest would not fit beside its bound members even if all pods up to its priority "
            "ended.",
            *(staying or ["The extender evicts those members after its --release-after."]),
        ]
    beside = ", beside those that were tried before it" * dry_run.has_placed
    return [f"It would not fit even if all pods up to its priority ended{beside}."]


async def _objections_to_release(dry_run: DryRun, gang: GangTrial) -> list[str]:
    bound, inquiry = (
        [dry_run.pods[it] for it in gang.bound if it in dry_run.pods],
        dry_run.inquiry(),
    )
    try:
        released = await inquiry.within_budgets(bound) and await inquiry.jobs_survive(bound)
    except ApiError as error:
        if error.status != 403:
            raise
        return []
    return [] if released else [f"They keep their cards: {inquiry.objection}."]


def _blocked(
    dry_run: DryRun, gang: GangTrial, members: dict[str, Newcomer], asked: Container[str]
) -> GangOutcome:
    """Why the first member that is left over fits nowhere, with the others in their places."""
    scheduler, lacking = dry_run.snapshot.scheduler, (gang.needed or 1) - len(gang.nodes)
    stuck = members[gang.stuck]
    number = _NUMBERS[lacking] if lacking < len(_NUMBERS) else f"{lacking:,}"
    need = f"needs {_size(stuck)}" if lacking == 1 else f"need {_size(stuck)} each"
    summary = f"{gang.minimum - lacking:,} of {gang.minimum:,} members fit; {number} more {need}"
    if not gang.needed:
        summary = f"it has its minimum; a further member {need}"
    with dry_run.what_if():
        for uid, node in gang.nodes.items():
            scheduler.hold(uid, node)
            dry_run.seat(members[uid], Placed(uid, node))
        nodes = sorted(dry_run.snapshot.nodes)
        fitting = scheduler.view.with_cards_for(stuck.demand, nodes)
        roomy = [node for node in fitting if not dry_run.objection(stuck.pod, node)]
        told = Explanation(subject="", verdict=Verdict.DOES_NOT_FIT, summary="")
        if full := sorted({*nodes} - {*roomy}):
            told = with_reasons(told, dry_run, stuck, full, members=lacking)
        unseated = (new for uid, new in members.items() if uid not in gang.nodes)
        left = {new.title: new for new in unseated if new.title in asked}
        left.pop(stuck.title, None)
        others = {
            title: obstacles
            for title, new in islice(left.items(), _MAX_OTHERS)
            if (obstacles := obstacles_everywhere(dry_run, new, nodes))
        }
    if roomy:
        reason = "has room, but the members must keep apart by their host ports or anti-affinity"
        if gang.topology_key:
            reason = f"has room, but the members must have one value of {gang.topology_key}"
        if key := exclusive_key(stuck.pod):
            reason = f"has room, but each Job or group must have one value of {key[:317]} to itself"
        told.obstacles.append(Obstacle(reason=reason, about_gpus=False, nodes=roomy))
    summary = f"waits for its gang {gang.name}: {summary}"
    return GangOutcome(summary=summary, obstacles=told.obstacles, advice=told.advice, others=others)


def _size(member: Newcomer) -> str:
    demand = member.demand
    if demand.containers:
        return " and ".join(describe(each.request) for each in demand.containers[:3])
    return f"{demand.cpu_millis / 1000:g} CPU and {readable_bytes(demand.ram_bytes)} of RAM"


def _other_members(
    dry_run: DryRun, gangs: frozenset[str], members: dict[str, Newcomer]
) -> Iterator[ExplainedPod]:
    for uid, pod in dry_run.pods.items():
        if not (uid in members or pod.spec.node_name or pod.metadata.deletion_timestamp):
            membership = named_membership(pod.metadata)
            if membership and membership.name in gangs:
                yield pod


def is_member(pod: ExplainedPod) -> bool:
    """Of a gang that is ours to place."""
    if not named_membership(pod.metadata):
        return False
    spec = unbound_pod(pod)
    ours = spec.demand.containers or pod.spec.scheduler_name == names.SCHEDULER_NAME
    return bool(ours and spec.membership)


def counts_as_member(pod: ExplainedPod) -> bool:
    """Towards its gang's minimum."""
    return not pod.spec.scheduling_gates and is_member(pod)


def _absent(uncounted: Sequence[ExplainedPod]) -> Iterator[str]:
    if gated := [pod.metadata.key for pod in uncounted if pod.spec.scheduling_gates]:
        yield f"Scheduling gates hold back {listed(gated, 3)}."
    foreign = Counter(it.spec.scheduler_name for it in uncounted if not it.spec.scheduling_gates)
    foreign.pop(names.SCHEDULER_NAME, None)
    for scheduler, count in foreign.items():
        yield (
            f"The scheduler {scheduler} has yet to bind {counted(count, 'member')}. To send such "
            f'pods to gpuslice, label the namespace {names.GANGS}: "true" and create them again.'
        )
    if not uncounted:
        yield "Create the other members, or lower the gang's minimum."


def _about(holdup: Holdup, dry_run: DryRun) -> list[str]:
    if "podgroups" in dry_run.snapshot.forbidden:
        return ["This answer ignores podgroups, which you may not list."]
    if holdup.wait is Wait.POD_GROUP and holdup.detail.startswith("PodGroup"):
        return [f"Create it, with its CRD, or give each pod the annotation {names.GANG_SIZE}."]
    return []
