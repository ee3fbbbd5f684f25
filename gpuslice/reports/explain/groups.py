"""The pods of each template, and the gangs that they form."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field

import msgspec
from msgspec.structs import replace

from gpuslice.domain.gang import MAX_GANG_SIZE
from gpuslice.kube.feed import unbound_pod
from gpuslice.kube.gangs import named_membership
from gpuslice.kube.objects import OwnerReference
from gpuslice.reports.explain.dry_run import DryRun
from gpuslice.reports.explain.explanation import Explanation, outcome
from gpuslice.reports.explain.gangs import GangOutcome, try_gang
from gpuslice.reports.explain.holdups import cause_first, gang_holdup, of_its_pod, own_holdup
from gpuslice.reports.explain.newcomer import Newcomer, Placed
from gpuslice.reports.explain.operators import STORED_KEYS, Batch
from gpuslice.reports.explain.pods import ExplainedPod


@dataclass(eq=False)
class Group:
    """The pods of one template."""

    # As the first of its batches has it.
    new: Newcomer
    replicas: int
    warnings: list[str]
    notes: list[str]
    batches: Callable[[], Iterator[Batch]]
    # Those of the cluster's pods that stay as they are.
    current: list[ExplainedPod] = field(default_factory=list)
    # Those that would go.
    old: list[ExplainedPod] = field(default_factory=list)

    # Any pod that its workload keeps.
    stored: ExplainedPod | None = None
    # Why Kueue would never admit its workload.
    unadmitted: str = ""

    @property
    def bound(self) -> list[Placed]:
        pods = (pod for pod in self.current if pod.spec.node_name)
        return [Placed(pod.metadata.uid, pod.spec.node_name) for pod in pods]

    @property
    def waits_as_gang(self) -> bool:
        return len(self.bound) < self.replicas and bool(unbound_pod(self.new.pod).membership)


@dataclass
class _Part:
    """What one batch adds to its gang."""

    group: Group
    new: Newcomer
    waiting: list[str]
    missing: int


@dataclass
class _Result:
    placed: list[Placed]
    tried: int
    # Of the first of its gangs that waits, or else of the first.
    gang: GangOutcome | None = None
    refusals: list[str] = field(default_factory=list)


async def try_gangs(dry_run: DryRun, groups: Sequence[Group]) -> dict[Group, Explanation]:
    """A gang may span templates, and a template's pods may form several, as a LeaderWorkerSet's."""
    gangs: dict[Hashable, list[_Part]] = {}
    for group in groups:
        for part in _parts(group):
            if membership := named_membership(part.new.pod.metadata):
                gangs.setdefault(dry_run.snapshot.view.gang_key(membership), []).append(part)
    results = {group: _Result(group.bound, len(group.bound)) for group in groups}
    blocked: set[frozenset[Newcomer]] = set()
    for parts in gangs.values():
        # Another of the same shape would wait too.
        shape = frozenset(part.group.new for part in parts)
        if shape not in blocked and not await _try(dry_run, parts, results):
            blocked.add(shape)
    return {group: _told(dry_run, group, result) for group, result in results.items()}


async def _try(dry_run: DryRun, parts: list[_Part], results: dict[Group, _Result]) -> bool:
    members: dict[str, _Part] = {}
    for part in parts:
        dry_run.remove(*part.group.old)
        part.group.old = []
        members |= dict.fromkeys(part.waiting, part)
        for _ in range(part.missing):
            if reason := dry_run.quota_objection(part.new):
                results[part.group].refusals = [f"Further pods would be refused: {reason}."]
                break
            dry_run.create(part.new)
            members[dry_run.new_uid()] = part
    everyone = {uid: part.new for uid, part in members.items()}
    gang = await try_gang(dry_run, everyone) if members else GangOutcome(summary="has no pod")
    for uid, part in members.items():
        results[part.group].tried += 1
        results[part.group].placed += [gang.placed[uid]] if uid in gang.placed else []
    for result in (results[part.group] for part in parts):
        if result.gang is None or (result.gang.placed and not gang.placed):
            result.gang = gang
    return bool(gang.placed)


def _told(dry_run: DryRun, group: Group, result: _Result) -> Explanation:
    own = outcome(dry_run.snapshot, group.new, result.placed, group.replicas, result.tried)
    gang = result.gang or GangOutcome(summary="has no pod")
    told = gang.told(own)
    if not gang.placed and len(result.placed) > len(group.bound):
        told.summary = f"{own.summary}; the next {told.summary}"
    waiting = [pod for pod in group.current if not pod.spec.node_name]
    held = (of_its_pod(pod, own_holdup(pod)) for pod in waiting)
    holdup = next(filter(None, held), "") or gang_holdup(waiting)
    return cause_first(holdup, replace(told, advice=[*result.refusals, *told.advice]))


def _parts(group: Group) -> Iterator[_Part]:
    """Those that have pods to place."""
    first = next(group.batches())
    unclaimed, missing = group.current, min(group.replicas - len(group.current), MAX_GANG_SIZE)
    for batch in group.batches():
        # Where a template has one batch, all its pods are of that.
        marks = {} if batch.pods >= group.replicas else batch.labels
        own = [pod for pod in unclaimed if _has(pod, marks)][: batch.pods if marks else None]
        taken = {pod.metadata.uid for pod in own}
        unclaimed = [pod for pod in unclaimed if pod.metadata.uid not in taken]
        wanted = min(missing, batch.pods - len(own)) if marks else missing
        missing -= wanted
        waiting = [pod.metadata.uid for pod in own if not pod.spec.node_name]
        if waiting or wanted:
            yield _Part(group, _member(group, first, batch, own), waiting, wanted)
        if not (missing or unclaimed):
            return


def _has(pod: ExplainedPod, labels: dict[str, str]) -> bool:
    """The indexes tell a template's batches apart."""
    indexes = (key for key in labels if key.endswith("-index"))
    return all(pod.metadata.labels.get(key) == labels[key] for key in indexes)


def _member(group: Group, first: Batch, batch: Batch, own: list[ExplainedPod]) -> Newcomer:
    """The admitted pod, with one batch's marks in place of the first's."""
    metadata = group.new.pod.metadata
    stored = (group.stored or group.new.pod).metadata

    def marks(now: dict[str, str], old: dict[str, str], new: dict[str, str]) -> dict[str, str]:
        real = stored.labels | stored.annotations
        kept = {key: value for key, value in now.items() if key not in old}
        return kept | new | {key: real[key] for key in STORED_KEYS if key in new and key in real}

    owners = metadata.owner_references
    if own:  # Its pods know their controller better than the template does.
        owners = own[0].metadata.owner_references
    elif batch.controller:
        owners = [msgspec.convert(batch.controller | {"controller": True}, OwnerReference)]
    metadata = replace(
        metadata,
        labels=marks(metadata.labels, first.labels, batch.labels),
        annotations=marks(metadata.annotations, first.annotations, batch.annotations),
        owner_references=owners,
    )
    new = Newcomer(group.new.title, replace(group.new.pod, metadata=metadata))
    new.siblings, new.placed = group.new.siblings, group.new.placed
    return new
