"""Each slice's time within a period, joined across the restarts of its agent."""

from dataclasses import dataclass

from gpuslice.reports.usage.period import STEP_SECONDS
from gpuslice.reports.usage.tallies import (
    COMPUTE,
    HELD,
    IDLE,
    MEASURED,
    MEMORY,
    PEAK_CORE,
    PEAK_MEMORY,
    PEAK_UNTRACED,
    USUAL_MEMORY,
    History,
    SliceInfo,
    TallyKey,
)


@dataclass(frozen=True, kw_only=True)
class Tenure:
    info: SliceInfo
    # When it was last seen held, since 1970.
    end: float
    # The rest of the times are within the period.
    seconds: float
    measured_seconds: float
    idle_seconds: float
    compute_gpu_seconds: float
    memory_gpu_seconds: float
    peak_core: float
    peak_memory_bytes: int
    # Memory on its card that no process accounted for. None if no agent could tell.
    peak_untraced_bytes: float | None
    # None unless each of its agents told.
    usual_memory_bytes: float | None = None
    # The part of its GPUs that is not billed, because its card had more than one in all.
    discount: float = 0

    @property
    def start(self) -> float:
        return self.end - self.seconds

    @property
    def billed_gpus(self) -> float:
        return self.info.gpus * (1 - self.discount)


def tenures_of(history: History) -> list[Tenure]:
    runs: dict[str, list[TallyKey]] = {}
    for key in sorted(history.infos.keys() & history.after.keys()):
        runs.setdefault(key[0], []).append(key)
    # Also from a run that ended just before the period.
    counted: dict[str, float] = {}
    for (name, _), amounts in history.before.items():
        if HELD in amounts:
            counted[name] = max(counted.get(name, 0), amounts[HELD])
    tenures = (_tenure(history, keys, counted.get(name)) for name, keys in runs.items())
    return [it for it in tenures if it.seconds > 0]


def _tenure(history: History, runs: list[TallyKey], counted: float | None) -> Tenure:
    """`counted` is how much of its time the period before this one had, if that is known."""

    def gained(name: str) -> float:
        return sum(
            max(0, history.after[it].get(name, 0) - history.before.get(it, {}).get(name, 0))
            for it in runs
        )

    start = min(history.infos[it].start for it in runs)
    end = max(history.infos[it].start + history.after[it].get(HELD, 0) for it in runs)
    if counted is not None:
        start += counted
    elif start < history.period.start - STEP_SECONDS:
        start = history.period.start
    measured = min(gained(MEASURED), end - start)
    untraced = (history.after[it].get(PEAK_UNTRACED) for it in runs)
    usual = [history.after[it][USUAL_MEMORY] for it in runs if USUAL_MEMORY in history.after[it]]
    return Tenure(
        usual_memory_bytes=max(usual) if len(usual) == len(runs) else None,
        info=history.infos[runs[-1]],
        end=end,
        seconds=end - start,
        measured_seconds=measured,
        idle_seconds=min(gained(IDLE), measured),
        compute_gpu_seconds=gained(COMPUTE),
        memory_gpu_seconds=gained(MEMORY),
        peak_core=max(history.after[it].get(PEAK_CORE, 0) for it in runs),
        peak_memory_bytes=int(max(history.after[it].get(PEAK_MEMORY, 0) for it in runs)),
        peak_untraced_bytes=max((it for it in untraced if it is not None), default=None),
    )
