"""The waiting pods and gangs, explained in turn, and at once for whoever asks.

Explaining a long line takes minutes in a large cluster. So the names are posted first, and each
keeps its last explanation until its turn comes again.
"""

import asyncio
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from msgspec.structs import replace

from gpuslice.domain.steps import Steps
from gpuslice.kube.api import Api
from gpuslice.kube.objects import Pod
from gpuslice.reports.explain.dry_run import DryRun
from gpuslice.reports.explain.explanation import Explanation
from gpuslice.reports.explain.line import gang_of, in_line, kind_of, waiting_in, waits
from gpuslice.reports.explain.pods import ExplainedPod
from gpuslice.reports.explain.subjects import explain_unbound
from gpuslice.reports.pacing import Allowance, Background
from gpuslice.reports.status.waiting import is_unbound
from gpuslice.ui.views import Waiting, waiter_view

MOST_LISTED = 2_000
# Kinds of pod, and gangs. The rest are explained on demand.
MOST_EXPLAINED = 100
# While no page is open nothing is renewed, and what is older than this is not shown again.
_OLDEST_SECONDS = 120
# Of CPU, for the searches for pods to evict or wait for: when somebody has asked, and otherwise.
ASKED_SECONDS = 1.0
_UNASKED_SECONDS = 10.0


class Explained(NamedTuple):
    # Empty for a single pod.
    gang: str
    pods: Sequence[Pod]
    told: Explanation
    # When the cluster was read for it, in seconds since 1970.
    at: float


class _Row(NamedTuple):
    gang: str
    pods: Sequence[ExplainedPod]
    # Rows of one kind share an explanation.
    kind: Hashable

    @classmethod
    def of(cls, dry_run: DryRun, gang: str, pods: Sequence[ExplainedPod]) -> "_Row":
        versions = frozenset((it.metadata.uid, it.metadata.resource_version) for it in pods)
        return cls(gang, pods, versions if gang else kind_of(dry_run, pods[0]))

    @property
    def key(self) -> str:
        return self.gang or self.pods[0].metadata.uid


@dataclass
class _Reading:
    dry_run: DryRun
    total: int = 0
    rows: list[_Row] = field(default_factory=list)
    # By kind, the rows that are explained unasked.
    urgent: dict[Hashable, list[_Row]] = field(default_factory=dict)
    # By kind.
    told: dict[Hashable, Explanation] = field(default_factory=dict)
    # Those that were cut short for somebody who asked. They are made in full in their turn.
    hurried: dict[Hashable, Explanation] = field(default_factory=dict)
    # A dry run can try one thing at a time.
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)

    @property
    def at(self) -> float:
        return self.dry_run.snapshot.now


class Line:
    def __init__(self, api: Api, post: Callable[[Waiting], None], background: Background) -> None:
        self.problem = ""
        self._api, self._post, self._background = api, post, background
        self._reading: _Reading | None = None
        # By the row's key: its last explanation, and when the cluster was read for that.
        self._last: dict[str, tuple[Explanation, float]] = {}
        # The kinds that have yet to be explained from this reading, the next one last.
        self._due: list[Hashable] = []
        self._unasked: asyncio.Task[Explanation] | None = None

    @property
    def is_read(self) -> bool:
        return self._reading is not None

    async def take(self, dry_run: DryRun | None) -> None:
        """A new reading of the cluster, or None if no pod waits."""
        reading = await self._background.pace(_lining_up(dry_run)) if dry_run else None
        urgent = reading.urgent if reading else {}
        keys = self._last.keys() & (row.key for rows in urgent.values() for row in rows)
        oldest = reading.at - _OLDEST_SECONDS if reading else 0
        self._last = {key: self._last[key] for key in keys if self._last[key][1] > oldest}

        def age(kind: Hashable) -> float:
            return min(self._last.get(row.key, (None, 0.0))[1] for row in urgent[kind])

        self._reading, self._due, self.problem = reading, sorted(urgent, key=age)[::-1], ""
        self.post()

    def post(self) -> None:
        if (reading := self._reading) is None:
            self._post(Waiting(problem=self.problem))
            return
        entries = [
            waiter_view(
                row.gang,
                row.pods,
                *self._last.get(row.key, (None, 0.0)),
                on_demand=row.kind not in reading.urgent,
            )
            for row in reading.rows
        ]
        self._post(
            Waiting(total=reading.total, entries=entries, at=reading.at, problem=self.problem)
        )

    async def explain_next(self) -> bool:
        """Renew the oldest explanation, if any is due. It gives way to whoever asks for another."""
        await self._background.until_resumed()
        reading, due = self._reading, self._due
        if not (reading and due):
            return False
        kind = due.pop()
        job = self._explain(reading, reading.urgent[kind][0], _UNASKED_SECONDS)
        task = self._unasked = asyncio.create_task(job)
        try:
            await asyncio.wait([task])
        finally:
            task.cancel()
        if task.cancelled():
            due.append(kind)
        else:
            task.result()
        return True

    async def explain(self, key: str, pods: Mapping[str, ExplainedPod]) -> Explained | None:
        """`pods` are the cluster's by key, which may have changed since the reading."""
        reading, pod = self._reading, pods.get(key)
        if not (reading and pod and waits(pod)):
            return None
        dry_run, members = reading.dry_run, [pod]
        with self._background.paused():
            if gang := gang_of(dry_run, pod):
                members = [*filter(is_unbound, pods.values())]
                members = [it for it in members if gang_of(dry_run, it) == gang]
            row = _Row.of(dry_run, gang, members)
            if (told := reading.told.get(row.kind) or reading.hurried.get(row.kind)) is None:
                if self._unasked:
                    self._unasked.cancel()
                told = await self._explain(reading, row, ASKED_SECONDS)
        return Explained(gang, members, replace(told, subject=f"pod {key}"), reading.at)

    async def _explain(self, reading: _Reading, row: _Row, seconds: float) -> Explanation:
        async with reading.turn:
            if row.kind not in reading.told:
                reading.dry_run.allowance = allowance = Allowance(seconds)
                told = await _explain_row(self._api, reading.dry_run, row)
                if allowance.ran_out and seconds < _UNASKED_SECONDS:
                    return reading.hurried.setdefault(row.kind, told)
                reading.told[row.kind] = told
        for key in (it.key for it in reading.urgent.get(row.kind, ())):
            if self._last.get(key, (None, 0.0))[1] < reading.at:
                self._last[key] = reading.told[row.kind], reading.at
        return reading.told[row.kind]


async def _explain_row(api: Api, dry_run: DryRun, row: _Row) -> Explanation:
    # Where only some members are gated, the others wait for those.
    pod = min(row.pods, key=lambda it: bool(it.spec.scheduling_gates))
    with dry_run.what_if():
        dry_run.add(row.pods)
        told = await explain_unbound(api, dry_run, pod, for_gang=True)
    if dry_run.allowance.ran_out:
        unknown = (
            "The search for pods to evict or to wait for was cut short, so there may be some. "
            "The command gpuslice explain searches to the end."
        )
        told.advice.insert(0, unknown)
    return told


def _lining_up(dry_run: DryRun) -> Steps[_Reading]:
    waiting = waiting_in(dry_run)
    yield
    reading, line = _Reading(dry_run), in_line(dry_run, waiting)
    for gang, pods in islice(line, MOST_LISTED):
        yield
        reading.rows.append(row := _Row.of(dry_run, gang, pods))
        if row.kind in reading.urgent or len(reading.urgent) < MOST_EXPLAINED:
            reading.urgent.setdefault(row.kind, []).append(row)
    reading.total = len(reading.rows)
    for _ in line:
        yield
        reading.total += 1
    return reading
