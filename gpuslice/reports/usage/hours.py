"""GPU-hours granted and used over a period, and what they cost."""

from collections.abc import Callable, Mapping, Sequence

from gpuslice.domain.demand import names_model
from gpuslice.domain.duration import HOUR
from gpuslice.domain.errors import UserError
from gpuslice.domain.pod_labels import LABEL_KEY
from gpuslice.domain.prices import price_of
from gpuslice.reports.base import Report, counted, listed
from gpuslice.reports.usage.bill import (
    NOT_RECORDED,
    department_of,
    rounded_to_add_up,
    team_of,
    with_discounts,
)
from gpuslice.reports.usage.gaps import Gap, gaps_of
from gpuslice.reports.usage.period import STEP_SECONDS, timestamp
from gpuslice.reports.usage.rightsizing import Suggestion, cards_freed, suggestions_of
from gpuslice.reports.usage.tallies import History, SliceInfo
from gpuslice.reports.usage.tenures import Tenure, tenures_of

_NAMES: dict[str, Callable[[SliceInfo], str]] = {
    "namespace": lambda it: it.namespace,
    "team": team_of,
    "department": department_of,
    "workload": lambda it: f"{it.namespace}/{it.workload}",
    "model": lambda it: it.model,
}


class HoursRow(Report, kw_only=True):
    # Empty for pods without the label.
    name: str
    pods: int
    granted_gpu_hours: float
    # Of whole cards' compute, and of whole cards' memory.
    used_gpu_hours: float
    memory_gpu_hours: float
    # Two parts of what was granted. They never overlap.
    idle_gpu_hours: float
    unmeasured_gpu_hours: float
    # Of what is billed, and of its idle part. None without prices.
    cost: float | None
    idle_cost: float | None
    # What was granted, but with no card counted as more than one.
    billed_gpu_hours: float


class Hours(Report, kw_only=True):
    since: str
    until: str
    # Whether no start was given, so that `since` is the time of the first data.
    since_first_data: bool
    by: str
    rows: list[HoursRow]
    total: HoursRow
    suggestions: list[Suggestion]
    # By model, if the pods that ran at the period's end took the suggestions.
    cards_freed: dict[str, int]
    gaps: list[Gap]
    warnings: list[str]


def label_in(by: str) -> str | None:
    """The pod label that `by` names, if any."""
    if by.startswith("label:") and LABEL_KEY.fullmatch(key := by.removeprefix("label:")):
        return key
    if by not in _NAMES:
        raise UserError(f"--by: {by[:80]!r} is not {', '.join(_NAMES)} or label:KEY")
    return None


def hours_of(
    history: History, by: str, namespace: str | None, stated: Mapping[str, float]
) -> Hours:
    every = with_discounts(tenures_of(history))
    tenures = [it for it in every if namespace in (None, it.info.namespace)]
    models = sorted({it.info.model for it in tenures})
    prices = {model: price_of(model, stated) for model in models if stated}
    name_of = _NAMES.get(by, lambda it: history.labels.get(it.pod_uid, ""))
    groups: dict[str, list[Tenure]] = {}
    for it in tenures:
        groups.setdefault(name_of(it.info), []).append(it)
    rows = _rows(dict(sorted(groups.items())), prices)
    running_after = history.period.end - STEP_SECONDS
    suggestions, doubted = suggestions_of(tenures, running_after, prices)
    running = (it.info for it in tenures if it.end >= running_after)
    unused = (it for it in stated if it and not any(names_model([it], each) for each in models))
    warnings = [f"Prometheus warns: {it}" for it in history.warnings]
    warnings += [f"the price for {it} fits no card that was granted" for it in unused]
    if (label := label_in(by)) and tenures and not history.labels:
        warnings.append(
            f"no pod is known to have the label {label}; "
            "agents export only the keys in the chart's monitoring.podLabels"
        )
    unrecorded = {it.info.pod_uid for it in tenures if not it.info.charged_team}
    if unrecorded and by in ("team", "department"):
        warnings.append(
            f"no team was recorded for {counted(len(unrecorded), 'pod')}, as before gpuslice 0.3.0 "
            f"or under another scheduler; each is billed to its namespace, marked {NOT_RECORDED}"
        )
    if doubted:
        warnings.append(
            f"no smaller request is suggested for {listed(doubted, 5)}, since memory that no "
            "process accounts for, such as managed memory, was seen or could not be ruled out"
        )
    return Hours(
        since=timestamp(history.period.start),
        until=timestamp(history.period.end),
        since_first_data=history.period.from_first_data,
        by=by,
        rows=sorted(rows, key=lambda it: (-it.granted_gpu_hours, it.name)),
        total=_rows({"": tenures}, prices)[0],
        suggestions=suggestions,
        cards_freed=cards_freed(running, suggestions),
        gaps=gaps_of(history, every),
        warnings=warnings,
    )


def _rows(groups: Mapping[str, Sequence[Tenure]], prices: Mapping[str, float]) -> list[HoursRow]:
    """Each column adds up to the one row that all these tenures would make."""

    def column(seconds: Callable[[Tenure], float], digits: int = 4) -> list[float]:
        return rounded_to_add_up([sum(map(seconds, it)) / HOUR for it in groups.values()], digits)

    def cost(seconds: Callable[[Tenure], float]) -> Sequence[float | None]:
        if not prices:
            return [None] * len(groups)
        return column(lambda it: seconds(it) * it.billed_gpus * prices[it.info.model], 2)

    granted = column(lambda it: it.info.gpus * it.seconds)
    used = column(lambda it: it.compute_gpu_seconds)
    memory = column(lambda it: it.memory_gpu_seconds)
    idle = column(lambda it: it.info.gpus * it.idle_seconds)
    unmeasured = column(lambda it: it.info.gpus * (it.seconds - it.measured_seconds))
    billed = column(lambda it: it.billed_gpus * it.seconds)
    costs, idle_costs = cost(lambda it: it.seconds), cost(lambda it: it.idle_seconds)
    return [
        HoursRow(
            name=name,
            pods=len({it.info.pod_uid for it in tenures}),
            granted_gpu_hours=granted[at],
            used_gpu_hours=used[at],
            memory_gpu_hours=memory[at],
            idle_gpu_hours=idle[at],
            unmeasured_gpu_hours=unmeasured[at],
            cost=costs[at],
            idle_cost=idle_costs[at],
            billed_gpu_hours=billed[at],
        )
        for at, (name, tenures) in enumerate(groups.items())
    ]
