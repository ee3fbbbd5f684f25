"""What keeps a pod off each node, and what would help."""

from collections.abc import Container, Iterator, Sequence

from msgspec.structs import replace

from gpuslice.domain import names
from gpuslice.domain.node_rules import STILL_STARTING
from gpuslice.domain.placement import SearchBudget
from gpuslice.domain.refusal import Cause, Refusal
from gpuslice.domain.sharing.annotations import PARTITIONING_LABEL
from gpuslice.domain.sharing.planner import Waiting
from gpuslice.kube.autoscalers import NEVER, SCALE_UP_DELAY
from gpuslice.kube.fit.totals import node_objection
from gpuslice.reports.base import listed
from gpuslice.reports.explain.advice import gpu_advice
from gpuslice.reports.explain.dry_run import DryRun, Newcomer
from gpuslice.reports.explain.explanation import NO_ROOM, Explanation, Obstacle, Verdict
from gpuslice.reports.explain.partitions import is_partition
from gpuslice.reports.opt_in import opt_in_advice
from gpuslice.reports.snapshot import Snapshot
from gpuslice.scheduling.pods import PendingPod


def with_reasons(
    told: Explanation,
    dry_run: DryRun,
    new: Newcomer,
    nodes: Sequence[str],
    *,
    in_a_gang: bool = False,
) -> Explanation:
    """Say why the pod was placed on none of `nodes`."""
    if not in_a_gang and (reason := dry_run.quota_objection(new)):
        if told.summary == NO_ROOM:
            return replace(told, verdict=Verdict.REFUSED, summary=f"would be refused: {reason}")
        return replace(told, advice=[*told.advice, f"Further pods would be refused: {reason}."])
    snapshot, demand, nodes = dry_run.snapshot, new.demand, sorted(nodes)
    fitter, pending = snapshot.scheduler.fitter, PendingPod(new.spec(""), (0, 0, 0))
    if at_max := fitter.at_max(pending):
        waits = "waits" if told.summary == NO_ROOM else f"{told.summary}; the rest wait"
        advice = [*told.advice, "It starts when the team's other pods end, or its max is raised."]
        return replace(told, summary=f"{waits}: {at_max.detail}", advice=advice)
    _, by_refusal = fitter.filter(pending, nodes, SearchBudget()) if nodes else ([], {})
    refusals = {node: refusal for refusal, some in by_refusal.items() for node in some}
    groups: dict[tuple[str, bool], list[str]] = {}
    only_cards: dict[Refusal, list[str]] = {}
    otherwise_fine, only_gpus = [], []
    holders = _reserved_room(dry_run, pending, refusals)
    for name in nodes:
        # A full node is also short of GPU totals, but its cards tell the better story.
        other, refusal = _other_objection(dry_run, new, name), refusals.get(name)
        if name in holders and not other:
            key = f"has room, which is reserved for the waiting pod {holders[name]}", True
        elif other == STILL_STARTING:
            key = other, True
        elif refusal and (refusal.cause is Cause.NO_GPUS or not other):
            only_cards.setdefault(refusal, []).append(name)
            key = str(refusal).removeprefix("node(s) "), True
        else:
            reason = other or _gpu_objection(dry_run, new, name)
            key = reason, not other
            if demand.containers and not refusal:
                otherwise_fine.append((name, reason, bool(other) or " of nvidia.com/" in reason))
        if not other:
            only_gpus.append(name)
        groups.setdefault(key, []).append(name)

    obstacles = [
        Obstacle(reason=reason, about_gpus=about_gpus, nodes=some)
        for (reason, about_gpus), some in sorted(groups.items(), key=lambda g: -len(g[1]))
    ]
    advice = [
        *told.advice,
        *(() if in_a_gang else own_reservations(dry_run, {new.pod.metadata.uid, *new.siblings})),
        *opt_in_advice(snapshot, new.pod, only_gpus),
        *gpu_advice(snapshot, demand, only_cards, _siblings(dry_run, new), alone=not in_a_gang),
        *_other_advice(otherwise_fine),
        *_partition_advice(dry_run, new),
        *(() if in_a_gang else _preemption_advice(dry_run, new, nodes)),
        *_team_advice(snapshot, pending),
    ]
    gpu_less = set(by_refusal.get(Refusal(Cause.NO_GPUS), ()))
    causes = [each for each in obstacles if not gpu_less.issuperset(each.nodes)]
    summary = told.summary
    if not causes:
        scales = new.pod.metadata.annotations.get(SCALE_UP_DELAY) == NEVER
        advice.append("No node offers GPUs" + (" yet." if scales else ". Run gpuslice doctor."))
    elif not any(each.about_gpus for each in causes):
        summary += "; the cause is not the GPU"
    return replace(told, summary=summary, obstacles=obstacles, advice=advice)


def own_reservations(dry_run: DryRun, uids: Container[str]) -> list[str]:
    own = [it for uid, it in dry_run.reservations.items() if uid in uids]
    places, pods = (
        sorted({it.place for it in own}),
        sorted({pod for it in own for pod in it.waits_for}),
    )
    waits = f" It waits for {listed(pods, 5)} to end." if pods else ""
    return [f"Reserved for it, and left to drain: {listed(places, 5)}.{waits}"] if own else []


def _reserved_room(dry_run: DryRun, pod: PendingPod, refused: Container[str]) -> dict[str, str]:
    """The nodes that would take the pod but for a reservation, each with whose that is."""
    ledger, fitter = dry_run.snapshot.ledger, dry_run.snapshot.scheduler.fitter
    standing = {
        uid: it
        for uid, it in dry_run.reservations.items()
        if it.node in refused and (promise := ledger.get(uid)) and promise.reserved
    }
    holders = {it.node: it.pod for it in standing.values()}
    with ledger.what_if():
        for uid in standing:
            ledger.drop(uid)
        fitting = fitter.filter(pod, sorted(holders), SearchBudget())[0] if holders else []
    return {node: holders[node] for node in fitting}


def _siblings(dry_run: DryRun, new: Newcomer) -> set[str]:
    owners = {each.uid for each in new.pod.metadata.owner_references}
    return (
        new.placed
        | new.siblings
        | {
            uid
            for uid, pod in dry_run.pods.items()
            if any(each.uid in owners for each in pod.metadata.owner_references)
        }
    )


def _team_advice(snapshot: Snapshot, pod: PendingPod) -> Iterator[str]:
    scheduler = snapshot.scheduler
    if pod.demand.containers and (team := scheduler.teams.of(pod.spec.namespace)):
        name = team.quota.name
        if not scheduler.fitter.guaranteed(pod):
            yield f"Team {name} would be borrowing, so it takes nothing back from other teams."
        elif not pod.spec.may_preempt:
            yield f"Team {name} is under its min, but the pod's preemptionPolicy is Never."
        else:
            yield (
                f"Team {name} is under its min, but no borrowers can go that would make room: "
                "each must leave its own team its min, and its disruption budget must allow it."
            )
    if snapshot.forbidden:
        unread = listed(sorted(snapshot.forbidden), 3)
        yield f"This answer ignores {unread}, which you may not list."


def _other_objection(dry_run: DryRun, new: Newcomer, name: str) -> str | None:
    def is_gpu(resource: str) -> bool:
        return resource in names.SLICE_RESOURCES or resource.startswith("nvidia.com/")

    node, neighbours = dry_run.snapshot.nodes[name], dry_run.neighbours[name]
    return dry_run.objection(new.pod, name) and node_objection(new.pod, node, neighbours, is_gpu)


def _gpu_objection(dry_run: DryRun, new: Newcomer, name: str) -> str:
    node, neighbours = dry_run.snapshot.nodes[name], dry_run.neighbours[name]
    if isinstance(new.partitions, Waiting) and name in dry_run.partitions.sites:
        profiles = listed(new.partitions.need, 5)
        return (
            node_objection(new.pod, node, neighbours, is_partition)
            or f"has no card on which {profiles} is free or can be made"
        )
    return dry_run.objection(new.pod, name) or ""


def _other_advice(nodes: list[tuple[str, str, bool]]) -> Iterator[str]:
    """About nodes whose cards have room: each with its objection, and whether it is not ours."""
    by_reason = {(reason, blameless): name for name, reason, blameless in reversed(nodes)}
    for (reason, blameless), name in list(by_reason.items())[:3]:
        if blameless:
            yield f"Node {name} has GPU room, but {reason}."
        else:
            yield f"Node {name} has GPU room that its status does not show. Run gpuslice doctor."


def _partition_advice(dry_run: DryRun, new: Newcomer) -> Iterator[str]:
    if isinstance(new.partitions, str):
        yield f"No partition is made for it: {new.partitions}."
    elif new.partitions and not dry_run.partitions.sites:
        yield f"No node is partitioned on demand. The node label {PARTITIONING_LABEL} turns it on."


def _preemption_advice(dry_run: DryRun, new: Newcomer, nodes: Sequence[str]) -> Iterator[str]:
    spec = new.pod.spec
    others = (other for name in nodes for other in dry_run.neighbours[name])
    if new.preemption_note:
        yield new.preemption_note
    elif (
        not new.demand.containers
        and spec.preemption_policy != "Never"
        and any(other.spec.priority < spec.priority for other in others)
    ):
        yield "It may evict pods of lower priority, which explain works out only for slices."
