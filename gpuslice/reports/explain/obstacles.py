"""What keeps a pod off each node, and what would help."""

from collections.abc import Collection, Container, Iterator, Sequence
from functools import partial

from msgspec.structs import replace

from gpuslice.domain import names
from gpuslice.domain.node_rules import STILL_STARTING
from gpuslice.domain.refusal import Cause, Refusal
from gpuslice.domain.sharing.annotations import PARTITIONING_LABEL
from gpuslice.domain.sharing.planner import Waiting
from gpuslice.kube.autoscalers import NEVER, SCALE_UP_DELAY
from gpuslice.kube.fit.clashes import clash_objection
from gpuslice.kube.marks import marks_of
from gpuslice.reports.base import listed, naturally
from gpuslice.reports.explain.advice import gpu_advice
from gpuslice.reports.explain.dry_run import DryRun
from gpuslice.reports.explain.explanation import NO_ROOM, Explanation, Obstacle, Verdict
from gpuslice.reports.explain.newcomer import Newcomer
from gpuslice.reports.explain.objections import rules_broken
from gpuslice.reports.explain.partitions import is_partition
from gpuslice.reports.explain.protections import protection_advice
from gpuslice.reports.explain.smaller import size_advice
from gpuslice.reports.explain.teams import about_limit, as_passing, limit_advice, team_advice
from gpuslice.reports.opt_in import opt_in_advice
from gpuslice.scheduling.plan import Protection
from gpuslice.scheduling.pods import UnboundPod
from gpuslice.scheduling.promise import State

_KEPT_FOR = {
    State.NOMINATED: "the waiting pod",
    State.AWAITED: "the replacement of a pod that is being moved",
    State.VACATED: "the replacement of a gang's member",
}


def with_reasons(
    told: Explanation,
    dry_run: DryRun,
    new: Newcomer,
    nodes: Sequence[str],
    *,
    members: int = 0,
) -> Explanation:
    """Say why the pod was placed on none of `nodes`. A gang lacks room for `members` like it."""
    snapshot, demand, nodes = dry_run.snapshot, new.demand, sorted(nodes, key=naturally)
    pending = new.spec("")
    quota = None if members else dry_run.quota_objection(new)
    at_max = snapshot.scheduler.at_limit(pending)
    if quota or at_max:
        limit = about_limit(snapshot, pending, at_max) if at_max else ""
        told = _limited(told, quota, limit, obstacles_everywhere(dry_run, new, nodes))
        told.advice += limit_advice(snapshot, pending, at_max) if at_max and not quota else ()
        if not members:
            suitable = [it for it in nodes if not _other_objections(dry_run, new, it)]
            told.advice += size_advice(dry_run, new, suitable)
        return told
    by_refusal = snapshot.scheduler.refusals(pending, nodes)
    refusals = {node: refusal for refusal, some in by_refusal.items() for node in some}
    for name in by_refusal.get(Refusal(Cause.PARTITIONS), ()):
        if _gpu_objection(dry_run, new, name):  # That names the resource.
            del refusals[name]
    groups: dict[tuple[str, bool], list[str]] = {}
    only_cards: dict[Refusal, list[str]] = {}
    otherwise_fine, only_gpus = [], []
    holders = _kept_room(dry_run, pending, refusals)
    for name in nodes:
        # A full node is also short of GPU totals, but its cards tell the better story.
        others, refusal = _other_objections(dry_run, new, name), refusals.get(name)
        keys = [(other, False) for other in others]
        if name in holders:
            keys.append((f"has room, which is {holders[name]}", True))
        elif STILL_STARTING in others:
            keys = [(STILL_STARTING, True)]
        elif refusal:
            has_none = refusal.cause is Cause.NO_GPUS
            if has_none or not others:
                only_cards.setdefault(refusal, []).append(name)
            keys = [*(() if has_none else keys), (_clause(refusal), True)]
        else:
            if lack := _gpu_objection(dry_run, new, name):
                keys.append((lack, True))
            if demand.containers and keys:
                blameless = bool(others) or " of nvidia.com/" in lack
                otherwise_fine.append((name, " and ".join(others[:3]) or lack, blameless))
        if not others:
            only_gpus.append(name)
        for key in keys:
            groups.setdefault(key, []).append(name)

    obstacles = _obstacles(groups)
    sizes = [] if members else [*size_advice(dry_run, new, only_gpus)]
    advice = [
        *told.advice,
        *(() if members else own_reservations(dry_run, {new.pod.metadata.uid, *new.siblings})),
        *opt_in_advice(snapshot, new.pod, only_gpus),
        *gpu_advice(
            snapshot, demand, only_cards, _siblings(dry_run, new), alone=not members, sizes=sizes
        ),
        *_other_advice(otherwise_fine),
        *_partition_advice(dry_run, new),
        *_eviction_advice(dry_run, new, set(nodes)),
    ]
    if not dry_run.allowance.ran_out:  # It tells why no pod can be evicted.
        advice += team_advice(snapshot, pending, members or 1, exists=new.exists)
    gpu_less = set(by_refusal.get(Refusal(Cause.NO_GPUS), ()))
    causes = [each for each in obstacles if not gpu_less.issuperset(each.nodes)]
    summary = told.summary
    if not causes:
        scales = new.pod.metadata.annotations.get(SCALE_UP_DELAY) == NEVER
        advice.append("No node offers GPUs" + (" yet." if scales else ". Run gpuslice doctor."))
    elif not any(each.about_gpus for each in causes):
        summary += "; the cause is not the GPU"
    return replace(told, summary=summary, obstacles=obstacles, advice=advice)


def _limited(
    told: Explanation, quota: str | None, at_max: str, obstacles: list[Obstacle]
) -> Explanation:
    told = replace(told, obstacles=obstacles, advice=[*told.advice])
    if quota and told.summary == NO_ROOM:
        told.verdict, told.summary = Verdict.REFUSED, f"would be refused: {quota}"
    elif quota:
        told.advice.append(f"Further pods would be refused: {quota}.")
    if at_max and quota:
        told.advice.append(f"It would also wait: {at_max}.")
    elif at_max:
        waits = "waits" if told.summary == NO_ROOM else f"{told.summary}; the rest wait"
        told.summary = f"{waits}: {at_max}"
    return told


def obstacles_everywhere(dry_run: DryRun, new: Newcomer, nodes: Sequence[str]) -> list[Obstacle]:
    """Quotas apart. Nothing if any node has room."""
    groups: dict[tuple[str, bool], list[str]] = {}
    for name in nodes:
        keys = [(other, False) for other in _other_objections(dry_run, new, name)]
        cards = dry_run.snapshot.view.place(new.demand, name) if new.demand.containers else None
        if isinstance(cards, Refusal):
            keys = [*(() if cards.cause is Cause.NO_GPUS else keys), (_clause(cards), True)]
        elif not new.partitions and (lack := _gpu_objection(dry_run, new, name)):
            keys.append((lack, True))
        if not keys:
            return []
        for key in keys:
            groups.setdefault(key, []).append(name)
    return _obstacles(groups)


def _obstacles(groups: dict[tuple[str, bool], list[str]]) -> list[Obstacle]:
    return [
        Obstacle(reason=reason, about_gpus=about_gpus, nodes=some)
        for (reason, about_gpus), some in sorted(groups.items(), key=lambda g: -len(g[1]))
    ]


def _clause(refusal: Refusal) -> str:
    return as_passing(str(refusal).removeprefix("node(s) "))


def own_reservations(dry_run: DryRun, uids: Container[str]) -> list[str]:
    own = [it for uid, it in dry_run.reservations.items() if uid in uids]
    places, pods = (
        sorted({it.place for it in own}),
        sorted({pod for it in own for pod in it.waits_for}),
    )
    waits = f" It waits for {listed(pods, 5)} to end." if pods else ""
    return [f"Reserved for it, and left to drain: {listed(places, 5)}.{waits}"] if own else []


def _kept_room(dry_run: DryRun, pod: UnboundPod, refused: Collection[str]) -> dict[str, str]:
    """The nodes that would take the pod but for room that is kept, each with whose that is."""
    scheduler, pods = dry_run.snapshot.scheduler, dry_run.snapshot.pods
    holders, uids = dict[str, str](), list[str]()
    for state, whom in _KEPT_FOR.items():
        for uid, promise in scheduler.view.promises(state).items():
            matters = promise.node in refused or promise.closes_node
            if matters and (state is not State.NOMINATED or uid in dry_run.pods):
                uids.append(uid)
                verb = "reserved" if promise.reserved else "kept"
                name = pods[uid].metadata.key if state is State.NOMINATED else ""
                holders[promise.node] = f"{verb} for {whom} {name}".strip()
    with scheduler.what_if():
        for uid in uids:
            scheduler.remove(uid)
        still = {it for nodes in scheduler.refusals(pod, sorted(holders)).values() for it in nodes}
    return {node: whose for node, whose in holders.items() if node not in still}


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


def _is_gpu(resource: str) -> bool:
    return "gpu" in resource or "cuda" in resource or resource.startswith("nvidia.com/")


def _other_objections(dry_run: DryRun, new: Newcomer, name: str) -> list[str]:
    tied = [tie.objection for tie in new.ties if name in tie.nodes]
    if not dry_run.objection(new.pod, name):
        return list(dict.fromkeys(tied))
    node, beside = dry_run.snapshot.nodes[name], dry_run.neighbours[name]
    clash = clash_objection(new.pod, node, beside)
    objections = (
        *(rules_broken(new.pod, node) if dry_run.rules_objection(new.pod, name) else ()),
        *dry_run.totals.lacks(new.pod, name, beside, (), lambda it: not _is_gpu(it)),
        clash,
        dry_run.claim_objection(new.pod, name, beside),
        *(() if clash else tied),
    )
    return list(dict.fromkeys(filter(None, objections)))


def _gpu_objection(dry_run: DryRun, new: Newcomer, name: str) -> str:
    shortages = partial(dry_run.totals.lacks, new.pod, name, dry_run.neighbours[name], ())
    if isinstance(new.partitions, Waiting) and name in dry_run.partitions.sites:
        lacks = shortages(lambda it: _is_gpu(it) and not is_partition(it))
        # With another obstacle there, the planner has not looked at its cards.
        unplanned = f"has no card on which {listed(new.partitions.need, 5)} is free or can be made"
        return next(lacks, "" if _other_objections(dry_run, new, name) else unplanned)
    return next(shortages(_is_gpu), "")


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


def _eviction_advice(dry_run: DryRun, new: Newcomer, nodes: Collection[str]) -> Iterator[str]:
    snapshot, spec = dry_run.snapshot, new.pod.spec
    overdue = dict.fromkeys(snapshot.view.overdue(snapshot.now), Protection.OVERDUE)
    near = {
        uid: why
        for uid, why in {**new.protected, **overdue}.items()
        if uid in snapshot.pods and snapshot.pods[uid].spec.node_name in nodes
    }
    yield from protection_advice(snapshot, near, "It does not evict")
    if (marks := marks_of(new.pod.metadata)).spare_core:
        yield "As an opportunistic pod it evicts nobody, and gets room after all others."
    elif marks.replaces_idle:
        yield (
            "It replaces a pod that was evicted for being idle, so it waits for free room. To "
            f"restore its priority and its team's min, remove its annotation {names.REPLACES_IDLE}."
        )
    others = (other for name in nodes for other in dry_run.neighbours[name])
    may_preempt = not new.demand.containers and spec.preemption_policy != "Never"
    if may_preempt and any(other.spec.priority < spec.priority for other in others):
        yield "It may evict pods of lower priority, which explain works out only for slices."
