"""On a changed cluster: which waiting pods would run, and which pods would have nowhere to go."""

from collections.abc import Hashable, Iterator, Sequence
from itertools import islice

from msgspec.structs import replace

from gpuslice.domain.request import RequestError
from gpuslice.kube.feed import unbound_pod
from gpuslice.kube.fit.totals import requests_of
from gpuslice.reports.explain.change import Change
from gpuslice.reports.explain.dry_run import DryRun
from gpuslice.reports.explain.explanation import Explanation, Verdict, caveats, outcome, refused
from gpuslice.reports.explain.gangs import counts_as_member, try_gang
from gpuslice.reports.explain.holdups import note_holdups, own_holdup
from gpuslice.reports.explain.line import in_line
from gpuslice.reports.explain.newcomer import Newcomer
from gpuslice.reports.explain.obstacles import with_reasons
from gpuslice.reports.explain.pods import ExplainedPod

MAX_TRIED = 1_000


async def settle(
    dry_run: DryRun, change: Change, pods: Sequence[ExplainedPod]
) -> list[Explanation]:
    """Place the pods in line. Each that fits takes its room from the next."""
    told, stuck = list[Explanation](), dict[Hashable, Explanation]()
    for gang, members in islice(in_line(dry_run, pods), MAX_TRIED):
        dry_run.release(pod.metadata.uid for pod in members)
        if gang and any(map(counts_as_member, members)):  # Gated ones are no help to those.
            told += (_gated(it) for it in members if not counts_as_member(it))
            members = [*filter(counts_as_member, members)]
        some = (
            await _gang(dry_run, members) if gang else [await _single(dry_run, members[0], stuck)]
        )
        told += map(_with_caveats, [change] * len(members), members, some)
    return told


def _gated(pod: ExplainedPod) -> Explanation:
    subject = f"pod {pod.metadata.key}"
    return Explanation(subject=subject, verdict=Verdict.DOES_NOT_FIT, summary=own_holdup(pod))


async def _single(
    dry_run: DryRun, pod: ExplainedPod, stuck: dict[Hashable, Explanation]
) -> Explanation:
    """`stuck` has the kinds of pod that have found no room."""
    subject, spec = f"pod {pod.metadata.key}", unbound_pod(pod)
    kind = (
        spec.namespace,
        spec.priority,
        spec.demand,
        (spec.rules, spec.pod_rules, spec.volume_claims, own_holdup(pod)),
        spec.marks.protected,
        frozenset(requests_of(pod).items()),
        repr(pod.spec.resource_claims),
    )
    try:
        new, nodes = Newcomer(subject, pod, exists=True), list(dry_run.snapshot.nodes)
    except RequestError as error:
        return refused(subject, f"can run nowhere: {error}")
    if kind not in stuck:
        placed = await dry_run.place(new, nodes)
        told = outcome(dry_run.snapshot, new, [placed] if placed else [], 1, 1)
        if placed:
            return told
        await note_holdups(dry_run, new)
        await dry_run.read_limits(pod.metadata.namespace)
        stuck[kind] = with_reasons(told, dry_run, new, nodes)
    return replace(stuck[kind], subject=subject)


async def _gang(dry_run: DryRun, pods: Sequence[ExplainedPod]) -> list[Explanation]:
    members = {it.metadata.uid: Newcomer(f"pod {it.metadata.key}", it, exists=True) for it in pods}
    gang = await try_gang(dry_run, dict(members))
    own = ((new, [gang.placed[uid]] if uid in gang.placed else []) for uid, new in members.items())
    return [gang.told(outcome(dry_run.snapshot, new, placed, 1, 1)) for new, placed in own]


def _with_caveats(change: Change, pod: ExplainedPod, told: Explanation) -> Explanation:
    leaves = change.displaced.get(pod.metadata.uid, "")
    warnings = list(_caveats(pod, bool(leaves))) if told.verdict is Verdict.FITS else []
    return replace(told, leaves=leaves, warnings=warnings)


def _caveats(pod: ExplainedPod, displaced: bool) -> Iterator[str]:
    if displaced and not any(it.controller for it in pod.metadata.owner_references):
        yield "No controller would replace it."
    yield from caveats(pod)
