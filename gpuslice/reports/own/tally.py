"""A namespace's GPU-hours with no Prometheus: each sample of its slices counts until the next."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from gpuslice.domain.duration import DAY, HOUR
from gpuslice.reports.base import Report
from gpuslice.reports.usage.gaps import Gap
from gpuslice.reports.usage.hours import Hours, HoursRow
from gpuslice.reports.usage.metering import SliceUse
from gpuslice.reports.usage.period import Period, timestamp

KEEP_DAYS = 35
GROUPINGS = ("namespace", "model")
# A longer time between two samples is a gap.
_LONGEST_STEP = 600
_MOST_GAPS = 50
_ESTIMATE = (
    "these are estimates from samples, by whole hours; "
    "for bills and smaller requests, add --prometheus"
)


class Hour(Report, kw_only=True, array_like=True):
    """Of one model, in GPU-seconds."""

    start: int
    model: str
    # Those that were first seen in it, and those that ran on into it.
    new_pods: int = 0
    old_pods: int = 0
    granted: float = 0
    used: float = 0
    memory: float = 0
    idle: float = 0
    unmeasured: float = 0


class Tally(Report, kw_only=True):
    # The time up to which it has counted.
    until: float = 0
    hours: list[Hour] = []
    gaps: list[tuple[float, float]] = []

    def add(
        self,
        held: Sequence[SliceUse],
        new: Sequence[SliceUse],
        now: float,
        card_bytes: Mapping[str, int],
    ) -> None:
        """`held` is the last sample, which counts until `now`. `new` is the next."""
        if self.until and now - self.until > _LONGEST_STEP:
            self.gaps = [*self.gaps, (self.until, now)][-_MOST_GAPS:]
            self.until = now
        while self.until and self.until < now:
            start = int(self.until) // HOUR * HOUR
            end = min(now, start + HOUR)
            self._count(start, held, end - self.until, card_bytes)
            self.until = end
        for model, _ in _pods(new) - _pods(held):
            self._hour(int(now) // HOUR * HOUR, model, held).new_pods += 1
        self.until, oldest = max(now, self.until), now - KEEP_DAYS * DAY
        if self.hours and self.hours[0].start < oldest:
            self.hours = [it for it in self.hours if it.start >= oldest]

    def _count(
        self, start: int, held: Sequence[SliceUse], seconds: float, card_bytes: Mapping[str, int]
    ) -> None:
        for it in held:
            hour = self._hour(start, it.model, held)
            hour.granted += seconds * it.granted_gpus
            hour.used += seconds * (it.used_core or 0) / 100
            if it.used_memory_bytes and (size := card_bytes.get(it.uuid)):
                hour.memory += seconds * it.used_memory_bytes / size
            hour.idle += seconds * it.granted_gpus * bool(it.idle)
            hour.unmeasured += seconds * it.granted_gpus * (it.used_core is None)

    def _hour(self, start: int, model: str, held: Sequence[SliceUse]) -> Hour:
        for hour in reversed(self.hours):
            if hour.start < start:
                break
            if (hour.start, hour.model) == (start, model):
                return hour
        old = sum(its == model for its, _ in _pods(held))
        self.hours.append(Hour(start=start, model=model, old_pods=old))
        return self.hours[-1]


def _pods(slices: Sequence[SliceUse]) -> set[tuple[str, str]]:
    return {(it.model, it.pod) for it in slices}


def hours_from(tally: Tally, period: Period, by: str, namespace: str) -> Hours:
    """`by` is one of GROUPINGS."""
    start = period.start // HOUR * HOUR
    hours = [it for it in tally.hours if start <= it.start < period.end]
    end = min(-(-period.end // HOUR) * HOUR, tally.until)
    first = tally.hours[0].start if tally.hours else end
    groups = defaultdict[str, list[Hour]](list)
    for hour in hours:
        groups[hour.model if by == "model" else namespace].append(hour)
    gaps = [
        Gap(node=None, start=timestamp(since), end=timestamp(until), seconds=int(until - since))
        for since, until in tally.gaps
        if until > start and since < end
    ]
    rows = [_row(name, some) for name, some in groups.items()]
    earlier = [f"nothing is on record before {timestamp(first)}"] * (start < first)
    return Hours(
        since=timestamp(min(max(start, first), end)),
        until=timestamp(end),
        since_first_data=False,
        by=by,
        rows=sorted(rows, key=lambda it: (-it.granted_gpu_hours, it.name)),
        total=_row("", hours),
        suggestions=[],
        cards_freed={},
        gaps=sorted(gaps, key=lambda it: -it.seconds),
        warnings=[_ESTIMATE, *earlier * (not period.from_first_data)],
    )


def _row(name: str, hours: Sequence[Hour]) -> HoursRow:
    def total(field: str) -> float:
        return round(sum(float(getattr(it, field)) for it in hours) / HOUR, 4)

    carried_in = {it.model: it.old_pods for it in reversed(hours)}
    return HoursRow(
        name=name,
        pods=sum(carried_in.values()) + sum(it.new_pods for it in hours),
        granted_gpu_hours=total("granted"),
        used_gpu_hours=total("used"),
        memory_gpu_hours=total("memory"),
        idle_gpu_hours=total("idle"),
        unmeasured_gpu_hours=total("unmeasured"),
        cost=None,
        idle_cost=None,
        billed_gpu_hours=total("granted"),
    )
