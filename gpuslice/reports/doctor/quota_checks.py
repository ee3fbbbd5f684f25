"""`doctor`'s checks of teams' quotas."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from gpuslice.domain.guarantees import Overpromise, overpromises
from gpuslice.domain.inventory import Gpu
from gpuslice.domain.team_quota import Measure, TeamQuota
from gpuslice.domain.team_tree import BOUNDLESS, top_promises
from gpuslice.kube.elastic_quotas import ElasticQuota
from gpuslice.reports.base import listed
from gpuslice.reports.doctor.cluster_checks import check_listed
from gpuslice.reports.doctor.findings import Finding, fault, warning
from gpuslice.reports.snapshot import PAST_USE, Snapshot


def check_quotas(snapshot: Snapshot, *, may_grow: bool) -> Iterator[Finding]:
    """`may_grow` says that an autoscaler adds GPU nodes when pods need them."""
    for each in snapshot.quotas:
        if each.problem:
            yield fault(f"{each.title}: {each.problem}.", "Edit or delete it.")
    yield from _check_unheeded(snapshot.quotas)
    quotas = [each.quota for each in snapshot.quotas if each.quota]
    gpus = [gpu for name in snapshot.devices for gpu in snapshot.state(name).gpus]
    yield from _check_models(quotas, gpus)
    yield from check_mins(quotas, gpus, may_grow=may_grow)
    yield from _check_boundless(quotas)
    if snapshot.past_use_fault:
        yield warning(f"{snapshot.past_use_fault}.", "The leading extender replaces it.")
    for kind in ("elasticquotas", "queues", PAST_USE):
        yield from check_listed(snapshot, kind)


def _check_boundless(quotas: Sequence[TeamQuota]) -> Iterator[Finding]:
    parents = {it.parent for it in quotas}
    leaves = [it for it in quotas if it.name not in parents]
    boundless = sorted(it.name for it in leaves if BOUNDLESS in it.min.values())
    if boundless and any(0 < amount < BOUNDLESS for it in leaves for amount in it.min.values()):
        yield warning(
            f"A quota of -1 is never taken back, so {listed(boundless, 5)} may keep other teams "
            "from their mins.",
            "Write a number of cards, and leave the limit at -1.",
        )


def _check_unheeded(quotas: Sequence[ElasticQuota]) -> Iterator[Finding]:
    """Once for all that have the same, since a whole tree is often written alike."""
    alike = defaultdict[str, list[str]](list)
    for each in quotas:
        if each.quota and each.unheeded:
            alike[each.unheeded_warning].append(each.title)
    for problem, titles in alike.items():
        yield warning(f"{listed(titles, 3)}: {problem}.", "Check that you can do without.")


def _check_models(quotas: Sequence[TeamQuota], gpus: Sequence[Gpu]) -> Iterator[Finding]:
    for quota in quotas if gpus else ():
        units = (it for it in quota.units if it.measure is not Measure.PARTITIONS)
        for model in sorted({it.model for it in units if not any(map(it.counts, gpus))}):
            models = listed(sorted({gpu.model for gpu in gpus}), 8)
            problem = f"Team {quota.name} has a share of {model}, and no card is of that model."
            yield warning(problem, f"The cards are {models}.")


def check_mins(
    quotas: Sequence[TeamQuota], gpus: Sequence[Gpu], *, may_grow: bool
) -> Iterator[Finding]:
    serving = [gpu for gpu in gpus if gpu.in_service or gpu.serves_partitions]
    for each in overpromises(top_promises(quotas), serving):
        if may_grow:
            yield warning(_describe(each), "Check that the autoscaler may add the rest.")
        elif not gpus:
            # The check of the agents has the fault.
            yield warning(_describe(each), "No node reports a GPU yet. Run doctor once one does.")
        else:
            yield fault(_describe(each), "Lower the mins, or bring more cards into service.")


def _describe(each: Overpromise) -> str:
    say = each.unit.describe
    largest = sorted(each.mins.items(), key=lambda it: (-it[1], it[0]))
    teams = listed([f"{team} {say(amount)}" for team, amount in largest], 8)
    return (
        f"The mins of {each.unit} add up to {say(each.total)} ({teams}), "
        f"and the cards in service give {say(each.supply)}."
    )
