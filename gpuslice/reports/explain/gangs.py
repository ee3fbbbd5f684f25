"""What would become of a gang: its minimum is planned by the extender's own code."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from gpuslice.domain import names
from gpuslice.domain.gang import Holdup, Wait
from gpuslice.domain.placement import SearchBudget
from gpuslice.domain.quantity import readable_bytes
from gpuslice.kube.feed import unbound_pod
from gpuslice.kube.gangs import named_membership
from gpuslice.reports.base import counted, listed
from gpuslice.reports.explain.advice import describe
from gpuslice.reports.explain.dry_run import DryRun, Newcomer, Placed
from gpuslice.reports.explain.explanation import Explanation, Obstacle, Verdict
from gpuslice.reports.explain.obstacles import own_reservations, with_reasons
from gpuslice.reports.explain.pods import ExplainedPod
from gpuslice.scheduling.gangs.planner import Plan, Task
from gpuslice.scheduling.room.search import lead_of
from gpuslice.scheduling.room.victims import Right
from gpuslice.scheduling.state.promise import State
from gpuslice.scheduling.state.roster import Gang, Shortfall

_NUMBERS = ("no", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")


@dataclass
class GangOutcome:
    # By UID. Empty if the gang would wait.
    placed: dict[str, Placed] = field(default_factory=dict)
    # What to say of it then, after the name of a pod or a workload.
    summary: str = ""
    obstacles: list[Obstacle] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)

    def told(self, told: Explanation) -> Explanation:
        advice = [*self.advice, *told.advice]
        if self.placed:
            return replace(told, advice=advice)
        return replace(
            told,
            verdict=Verdict.DOES_NOT_FIT,
            summary=self.summary,
            obstacles=self.obstacles,
            advice=advice,
        )


async def try_gang(dry_run: DryRun, members: dict[str, Newcomer]) -> GangOutcome:
    """`members` are by UID, and gain the cluster's other waiting ones. Those placed stay."""
    scheduler = dry_run.snapshot.scheduler
    for uid, new in members.items():
        scheduler.track(replace(unbound_pod(new.pod), uid=uid), 0)
    gang = scheduler.gangs.roster.gang_of(next(iter(members)))
    assert gang
    others = list(_other_members(dry_run, gang, members))
    for pod in filter(counts_as_member, others):
        members[pod.metadata.uid] = Newcomer(f"pod {pod.metadata.key}", pod, exists=True)
        scheduler.track(unbound_pod(pod), 0)
    dry_run.release(members)
    short, waits = scheduler.gangs.roster.shortfall(gang), f"waits for its gang {gang}"
    if isinstance(short, Holdup):
        outcome = GangOutcome(summary=f"{waits}: {short}", advice=_about(short, dry_run))
    elif short.absent:
        ready = f"{short.minimum - short.absent:,} of {short.minimum:,} members are ready to start"
        outcome = GangOutcome(summary=f"{waits}: {ready}", advice=list(_absent(others)))
    else:
        outcome = await _plan(dry_run, short, members)
        outcome.advice[:0] = [] if outcome.placed else own_reservations(dry_run, members)
    for uid in members:  # So that no later trial gives the gang a turn.
        scheduler.gangs.set_member(uid, None, 0)
    return outcome


async def _plan(dry_run: DryRun, short: Shortfall, members: dict[str, Newcomer]) -> GangOutcome:
    scheduler, gang = dry_run.snapshot.scheduler, short.gang
    task, pods = Task.of(short), {uid: new.pod for uid, new in members.items()}
    plan = scheduler.gangs.planner.plan(task, SearchBudget(), count=True)
    together = [f"Its gang {gang} binds {short.needs.total():,} members together."] * bool(
        short.needs.total() > 1
    )
    if plan.complete:
        placed = {pod.uid: Placed(pod.uid, node) for pod, node in plan.nodes.items()}
        if short.needs:
            placed |= _extras(dry_run, task, plan)
    else:
        placed = await dry_run.clear_for(lead_of(task.pods).uid, pods)
    for uid, each in placed.items():
        dry_run.seat(members[uid], each)
    if placed:
        return GangOutcome(placed, advice=together)
    if plan.at_max:
        summary = f"waits for its gang {gang}: {Holdup(Wait.TEAM_MAX, plan.at_max.detail)}"
        return GangOutcome(summary=summary)
    outcome = _blocked(dry_run, short, task, plan, members)
    if found := await dry_run.search(task.pods[0].uid, Right.RESERVE, pods):
        uids = (*found.clearance.victims, *found.clearance.awaited)
        keys = sorted(dry_run.snapshot.pods[uid].metadata.key for uid in uids)
        ends = "ends" if len(keys) == 1 else "end"
        outcome.advice.insert(0, f"The gang fits once {listed(keys, 5)} {ends}.")
    else:
        outcome.advice.insert(0, "It would not fit even if all pods up to its priority ended.")
    return outcome


def _extras(dry_run: DryRun, task: Task, plan: Plan) -> dict[str, Placed]:
    """Members beyond the minimum, as far as they fit."""
    rest = [pod for pod in task.pods if pod not in plan.nodes]
    seated = [(it.spec.membership, node) for it, node in plan.nodes.items() if it.spec.membership]
    anchors = [*task.anchors, *seated]
    more = Task(pods=rest, most=len(rest), anchors=anchors, topology_key=task.topology_key)
    planner = dry_run.snapshot.scheduler.gangs.planner
    nodes = planner.plan(more, SearchBudget()).nodes if rest else {}
    return {pod.uid: Placed(pod.uid, node) for pod, node in nodes.items()}


def _blocked(
    dry_run: DryRun, short: Shortfall, task: Task, plan: Plan, members: dict[str, Newcomer]
) -> GangOutcome:
    """Why the first member that is left over fits nowhere, with the others in their places."""
    scheduler, lacking = dry_run.snapshot.scheduler, task.least - len(plan.nodes)
    stuck = members[(plan.stuck or task.pods[0]).uid]
    number = _NUMBERS[lacking] if lacking < len(_NUMBERS) else f"{lacking:,}"
    need = f"needs {_size(stuck)}" if lacking == 1 else f"need {_size(stuck)} each"
    summary = f"{short.minimum - lacking:,} of {short.minimum:,} members fit; {number} more {need}"
    if not short.needs:
        summary = f"it has its minimum; a further member {need}"
    with dry_run.what_if():
        for pod, node in plan.nodes.items():
            scheduler.fitter.grant(pod, node, State.HELD)
            dry_run.seat(members[pod.uid], Placed(pod.uid, node))
        nodes = sorted(dry_run.snapshot.nodes)
        fitting, _ = scheduler.ledger.placer.filter(stuck.demand, nodes)
        roomy = [node for node in fitting if not dry_run.objection(stuck.pod, node)]
        told = Explanation(subject="", verdict=Verdict.DOES_NOT_FIT, summary="")
        if full := sorted({*nodes} - {*roomy}):
            told = with_reasons(told, dry_run, stuck, full, in_a_gang=True)
    if roomy:
        reason = "has room, but the members must keep apart by their host ports or anti-affinity"
        if task.topology_key:
            reason = f"has room, but the members must have one value of {task.topology_key}"
        told.obstacles.append(Obstacle(reason=reason, about_gpus=False, nodes=roomy))
    summary = f"waits for its gang {short.gang}: {summary}"
    return GangOutcome(summary=summary, obstacles=told.obstacles, advice=told.advice)


def _size(member: Newcomer) -> str:
    demand = member.demand
    if demand.containers:
        return " and ".join(describe(each.request) for each in demand.containers[:3])
    return f"{demand.cpu_millis / 1000:g} CPU and {readable_bytes(demand.ram_bytes)} of RAM"


def _other_members(
    dry_run: DryRun, gang: Gang, members: dict[str, Newcomer]
) -> Iterator[ExplainedPod]:
    for uid, pod in dry_run.pods.items():
        if not (uid in members or pod.spec.node_name or pod.metadata.deletion_timestamp):
            membership = named_membership(pod.metadata)
            if membership and membership.name in gang.names:
                yield pod


def counts_as_member(pod: ExplainedPod) -> bool:
    spec = unbound_pod(pod)
    ours = spec.demand.containers or pod.spec.scheduler_name == names.SCHEDULER_NAME
    return bool(ours and spec.membership and not pod.spec.scheduling_gates)


def _absent(others: Sequence[ExplainedPod]) -> Iterator[str]:
    uncounted = [pod for pod in others if not counts_as_member(pod)]
    if gated := [pod.metadata.name for pod in uncounted if pod.spec.scheduling_gates]:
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
