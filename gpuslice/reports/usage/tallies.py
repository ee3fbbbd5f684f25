"""The agents' tallies, read back from Prometheus.

A tally is known by its labels `slice` and `run`, and only grows. So its largest sample is its
last, whichever job scraped it, and nothing is estimated from rates. Each query spans one day at
most, to stay within Prometheus's limits.
"""

import asyncio
import json
import re
from collections.abc import Coroutine, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from math import isfinite
from typing import Any, TypeVar

import msgspec

from gpuslice.domain.errors import UserError
from gpuslice.kube.prometheus import AT_ONCE, Prometheus, Series
from gpuslice.reports.usage.period import STEP_SECONDS, Period

HELD = "held_seconds_total"
MEASURED = "measured_seconds_total"
IDLE = "idle_seconds_total"
COMPUTE = "compute_gpu_seconds_total"
MEMORY = "memory_gpu_seconds_total"
PEAK_MEMORY = "memory_peak_bytes"
PEAK_UNTRACED = "untraced_peak_bytes"
# The memory that sufficed for this part of its busiest day.
USUAL_MEMORY, USUAL_PART = "memory_bytes", 0.95
PEAK_CORE = "core_peak_percent"
_SUMS = (MEASURED, IDLE, COMPUTE, MEMORY)

T = TypeVar("T")
# A tally's `slice` and `run`.
TallyKey = tuple[str, str]
Amounts = dict[TallyKey, dict[str, float]]


class SliceInfo(msgspec.Struct, frozen=True, kw_only=True):
    """The labels of gpuslice_slice_info."""

    slice: str
    run: str
    node: str
    uuid: str
    namespace: str
    pod: str
    pod_uid: str
    container: str
    workload: str
    role: str
    model: str = ""
    start: float
    gpus: float
    core: int
    bytes: int
    card_bytes: int
    # Empty where the pod's Binding or its agent did not record them.
    charged_team: str = ""
    charged_department: str = ""


@dataclass
class History:
    period: Period
    infos: dict[TallyKey, SliceInfo] = field(default_factory=dict)
    # Each tally at the start of the period, if it was running by then, and at its end.
    before: Amounts = field(default_factory=dict)
    after: Amounts = field(default_factory=dict)
    # By pod UID, the last value of the label that was asked for.
    labels: dict[str, str] = field(default_factory=dict)
    # By node, a byte for each step up to the period's end: 1 if its agent was heard metering.
    heard: dict[str, bytearray] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


def parse_matchers(texts: Iterable[str]) -> list[str]:
    matchers = []
    for text in texts:
        name, equals, value = text.partition("=")
        if not (equals and re.fullmatch("[A-Za-z][A-Za-z0-9_]*", name) and value.isprintable()):
            raise UserError(f"--match: {text[:80]!r} is not LABEL=VALUE")
        matchers.append(_matcher(name, value))
    return matchers


def _matcher(name: str, value: str) -> str:
    return f"{name}={json.dumps(value, ensure_ascii=False)}"


async def read_history(
    prometheus: Prometheus, period: Period, matchers: Sequence[str], label: str | None
) -> History:
    history = History(period)
    reader = _Reader(prometheus, matchers, history)
    if period.from_first_data:
        if (first := await reader.first_sample(period)) is None:
            raise _no_data(prometheus)
        period = history.period = replace(period, start=min(first, period.end - STEP_SECONDS))
    eve = Period(period.start - STEP_SECONDS, period.start)
    history.before = await reader.amounts("max", (HELD, *_SUMS), eve)
    for day in period.days():
        if await reader.read_nodes(day):
            await reader.read_slices(day)
            if label is not None:
                await reader.read_label(day, label)
    if not history.heard:
        raise _no_data(prometheus)
    history.warnings = sorted(prometheus.warnings)
    return history


def _no_data(prometheus: Prometheus) -> UserError:
    return UserError(
        f"{prometheus.name} has nothing from gpuslice's agents in that time; check that it "
        "scrapes them with a token, as the chart's monitoring.serviceMonitor arranges"
    )


@dataclass
class _Reader:
    prometheus: Prometheus
    matchers: Sequence[str]
    history: History

    def _over(self, verb: str, name: str, seconds: int, *more: str, at: int | None = None) -> str:
        selector = ",".join((*self.matchers, *more))
        fixed = "" if at is None else f" @ {at}"
        part = f"{USUAL_PART}, " if verb == "quantile" else ""
        return f"{verb}_over_time({part}gpuslice_{name}{{{selector}}}[{seconds}s]{fixed})"

    async def first_sample(self, period: Period) -> int | None:
        """When an agent was first scraped. The search narrows from days to steps to seconds."""

        def heard(seconds: int) -> str:
            return f"count({self._over('present', 'agent_metering', seconds)})"

        async def first_in(span: Period, step: int) -> int:
            start = span.end - (span.seconds - 1) // step * step
            found = await self.prometheus.query_range(heard(STEP_SECONDS), start, span.end, step)
            return min((int(at) for series in found for at, _ in series.values), default=span.end)

        days = period.days()
        for some in (days[at : at + AT_ONCE] for at in range(0, len(days), AT_ONCE)):
            answers = await _all(self.prometheus.query(heard(it.seconds), it.end) for it in some)
            for day in compress(some, answers):
                end = await first_in(day, STEP_SECONDS)
                return max(period.start, await first_in(Period(end - STEP_SECONDS, end), 1))
        return None

    async def amounts(
        self, verb: str, names: Sequence[str], day: Period, over: str = ""
    ) -> Amounts:
        queries = (
            f"{verb} by (slice, run) ({self._over(over or verb, f'slice_{name}', day.seconds)})"
            for name in names
        )
        answers = await _all(self.prometheus.query(query, day.end) for query in queries)
        amounts: Amounts = {}
        for name, answer in zip(names, answers, strict=True):
            for series in answer:
                if isfinite(value := series.value[1]):
                    key = series.metric.get("slice", ""), series.metric.get("run", "")
                    amounts.setdefault(key, {})[name] = value
        return amounts

    async def read_slices(self, day: Period) -> None:
        history = self.history
        found = await self.prometheus.query(self._over("max", "slice_info", day.seconds), day.end)
        new = {(it.slice, it.run): it for it in map(_info, found)}
        eve = history.period.start - STEP_SECONDS
        # The period began in a gap. What these had counted by their first sample cannot be dated.
        undated = {
            key
            for key in new.keys() - history.infos.keys() - history.before.keys()
            if float(new[key].run) < eve
        }
        if undated:
            first = await self.amounts("min", _SUMS, day)
            history.before |= {key: first[key] for key in undated & first.keys()}
        history.infos |= new
        last = await self.amounts("max", (HELD, *_SUMS, PEAK_MEMORY, PEAK_UNTRACED, PEAK_CORE), day)
        for key, amounts in last.items():
            history.after.setdefault(key, {}).update(amounts)
        for key, amounts in (await self.amounts("max", [USUAL_MEMORY], day, "quantile")).items():
            known = history.after.setdefault(key, {})
            known[USUAL_MEMORY] = max(known.get(USUAL_MEMORY, 0), amounts[USUAL_MEMORY])

    async def read_label(self, day: Period, label: str) -> None:
        since = self._over("max", "pod_label_time_seconds", day.seconds, _matcher("key", label))
        found = await self.prometheus.query(f"max by (pod_uid, value) ({since})", day.end)
        for series in sorted(found, key=lambda it: it.value[1]):
            self.history.labels[series.metric.get("pod_uid", "")] = series.metric.get("value", "")

    async def read_nodes(self, day: Period) -> bool:
        """Whether any agent was scraped that day."""
        # An agent that keeps no tallies yet has only the second.
        names = ("agent_metering", "gpu_memory_bytes")
        scraped = " or ".join(self._over("present", it, day.seconds, at=day.end) for it in names)
        nodes = f"group by (node) ({scraped})"
        if not (found := await self.prometheus.query(nodes, day.end)):
            return False
        period = self.history.period
        count, steps = -(-period.seconds // STEP_SECONDS), -(-day.seconds // STEP_SECONDS)
        first = day.end - (steps - 1) * STEP_SECONDS
        offset = count - 1 - (period.end - first) // STEP_SECONDS
        # Asking only for the steps that are missing keeps the answer small.
        metering = self._over("max", "agent_metering", STEP_SECONDS)
        query = f"{nodes} unless on (node) ({metering} == 1)"
        silent = await self.prometheus.query_range(query, first, day.end, STEP_SECONDS)
        for series in (*found, *silent):
            heard = self.history.heard.setdefault(series.metric.get("node", ""), bytearray(count))
            heard[offset : offset + steps] = b"\1" * steps
            for at, _ in series.values:
                heard[offset + min(max(round((at - first) / STEP_SECONDS), 0), steps - 1)] = 0
        return True


def _info(series: Series) -> SliceInfo:
    # A job without honor_labels puts its target's labels in place of ours, and renames ours.
    moved = {
        name.removeprefix("exported_"): value
        for name, value in series.metric.items()
        if name.startswith("exported_")
    }
    try:
        info = msgspec.convert(series.metric | moved, SliceInfo, strict=False)
        if isfinite(float(info.run) + info.start + info.gpus):
            return info
        raise ValueError("a number is not finite")
    except ValueError as error:
        raise UserError(
            f"gpuslice_slice_info has lost or changed a label, perhaps by relabelling: {error}"
        ) from None


async def _all(queries: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """The first failure ends the others."""
    tasks = [asyncio.create_task(query) for query in queries]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
