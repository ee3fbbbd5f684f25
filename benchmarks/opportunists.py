"""Replay servers' measured compute beside an endless queue of opportunistic jobs.

The scheduler, and the agent's record and throttle, are the real ones. The card is a model: it gives
each process what it asks for, and when they ask for too much, it shares its time evenly.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from itertools import count
from math import ceil
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from benchmarks.measure import Targets, percentile
from gpuslice.domain import names
from gpuslice.domain.allocation import Slice
from gpuslice.domain.inventory import Share
from gpuslice.formats.csv_table import read_rows
from gpuslice_nodeagent.isolation.throttle import limits_for
from gpuslice_nodeagent.metering.reading import CardReading, MeteredContainer, Reading
from gpuslice_nodeagent.metering.use_log import UseLog
from gpuslice_nodeagent.pods.node_pod import NodePod
from gpuslice_nodeagent.settings.metering import MeterSettings
from tests.scheduling.play import Play

SAMPLE_SECONDS = 57
# The seconds of each sample at which the agent reads. Little changes in the later ones.
READINGS = (0, 2, 4, 12, 14, 28, 42)
# A server has what it asks for in a sample if it gets this much of it.
ENOUGH = 0.95
_WAITING_JOBS, _MOST = 2, 1 << 40


def read_servers(path: Path) -> tuple[dict[str, int], dict[str, dict[int, int]]]:
    """By pod: its p95 of memory in MiB, and its compute in each sample. No reading counts as 0."""
    memory, compute = defaultdict[str, list[int]](list), defaultdict[str, dict[int, int]](dict)
    for row in read_rows(path, ["time", "memory_mib"], ["compute_percent"], ["pod"]):
        memory[row.text("pod")].append(row.number("memory_mib", _MOST))
        sample = round(row.number("time", _MOST) / SAMPLE_SECONDS)
        compute[row.text("pod")][sample] = min(ceil(float(row.text("compute_percent") or 0)), 100)
    return {pod: int(percentile(some, 95)) for pod, some in memory.items()}, compute


def time_sliced(asked: Mapping[str, int]) -> dict[str, float]:
    given, left = dict[str, float](), 100.0
    for uid in sorted(asked, key=asked.__getitem__):
        given[uid] = min(asked[uid], left / (len(asked) - len(given)))
        left -= given[uid]
    return given


class Replay:
    """Each node has one card, which has the node's name."""

    def __init__(
        self, requests: Mapping[str, int], gibibytes: int, spread: int, *, throttles: bool
    ) -> None:
        nodes = {f"n{at:02}": [gibibytes] for at in range(spread or len(requests))}
        self.play = play = Play(None, **nodes)
        policy = {names.NODE_POLICY: "spread"} if spread else {}
        for pod in sorted(requests, key=requests.__getitem__, reverse=True):
            play.submit(pod, memory=f"{max(requests[pod], 1)}Mi", annotations=policy)
            play.run(0.2)
        if len(play.nodes) < len(requests):
            raise typer.BadParameter(f"only {len(play.nodes)} of the servers fit")
        self.logs = {it: UseLog(MeterSettings(interval_seconds=5)) for it in play.nodes.values()}
        for node in play.scheduler.view.node_names - self.logs.keys():
            play.scheduler.node_gone(node)
            play.scheduler.device_changed(node, None)
        self._throttles, self._names, self._began = throttles, count(), play.now
        self._limits: dict[str, int] = {}
        self._containers: dict[str, MeteredContainer] = {}

    def step(self, at: float, asked: Mapping[str, int]) -> dict[str, float]:
        """The compute that each pod gets from now until the next step."""
        play, given, by_node = self.play, dict[str, float](), defaultdict[str, list[str]](list)
        play.now = self._began + at
        for _ in range(_WAITING_JOBS - len(play.specs) + len(play.nodes)):
            play.submit(
                f"job-{next(self._names)}", memory="4Gi", labels={names.OPPORTUNISTIC: "true"}
            )
        for uid, node in play.nodes.items():
            by_node[node].append(uid)
        for node, uids in by_node.items():
            here = time_sliced({it: asked.get(it, self._limits.get(it, 100)) for it in uids})
            self._read(node, here)
            given |= here
        play.run(0.2)
        return given

    def _read(self, node: str, given: Mapping[str, float]) -> None:
        containers = {(uid, "main"): self._container(uid, node) for uid in given}
        uses = {(uid, "main"): Share(round(core)) for uid, core in given.items()}
        reading = Reading(self.play.now, containers, {node: CardReading(True, uses)})
        if self._throttles:
            self._limits |= {uid: it for (uid, _), it in limits_for(reading).items()}
        self.logs[node].add(reading)
        if record := self.logs[node].due(self.play.now):
            self.logs[node].written(record)
            self.play.scheduler.use_measured(node, record, self.play.now)

    def _container(self, uid: str, node: str) -> MeteredContainer:
        if uid not in self._containers:
            metadata = {"uid": uid, "labels": self.play.specs[uid].labels}
            pod = msgspec.convert({"metadata": metadata, "status": {"phase": "Running"}}, NodePod)
            self._containers[uid] = MeteredContainer(pod, "main", (Slice(node, 0, 1),))
        return self._containers[uid]


def main(
    trace: Annotated[Path, typer.Argument(help="With pod, time, memory_mib, compute_percent.")],
    gibibytes: Annotated[int, typer.Option(help="The memory of a card.")] = 141,
    throttles: Annotated[bool, typer.Option(help="As under vgpu-manager.")] = False,
    spread: Annotated[int, typer.Option(help="Spread the servers over this many cards.")] = 0,
) -> None:
    requests, compute = read_servers(trace)
    replay = Replay(requests, gibibytes, spread, throttles=throttles)
    sums = defaultdict[str, float](float)
    samples = 1 + max(max(it) for it in compute.values())
    for sample in range(samples):
        asked = {pod: it.get(sample, 0) for pod, it in compute.items()}
        got, alone = defaultdict[str, float](float), dict[str, float]()
        for node in replay.logs:
            alone |= time_sliced(
                {it: n for it, n in asked.items() if replay.play.nodes[it] == node}
            )
        for start, end in zip(READINGS, (*READINGS[1:], SAMPLE_SECONDS), strict=True):
            for uid, core in replay.step(sample * SAMPLE_SECONDS + start, asked).items():
                got[uid] += core * (end - start) / SAMPLE_SECONDS
        sums["used"] += sum(got.values())
        sums["used alone"] += sum(alone.values())
        sums["at work"] += sum(map(bool, asked.values()))
        sums["short"] += sum(got[pod] < ENOUGH * n for pod, n in asked.items())
        sums["short alone"] += sum(alone[pod] < ENOUGH * n for pod, n in asked.items())
    cards, every = len(replay.logs), samples * len(requests)
    evictions = Counter(map(str, replay.play.reasons.values()))
    print(f"{cards} cards of {gibibytes}Gi; evictions: {dict(evictions)}")
    busy = sum(percentile([it.get(n, 0) for n in range(samples)], 95) for it in compute.values())
    print(f"Requests at each server's p95 of compute would need {ceil(busy / 100)} cards or more")
    print(f"With no jobs, {sums['used alone'] / samples / cards:.1f}% of compute is used,", end=" ")
    print(f"and owners are served in {100 - 100 * sums['short alone'] / every:.2f}% of samples")
    print(
        f"Owners are served in {100 - 100 * sums['short'] / sums['at work']:.2f}% of those at work"
    )
    targets = Targets()
    targets.at_least("percent of compute used", sums["used"] / samples / cards, 70)
    targets.at_least("percent of samples with owners served", 100 - 100 * sums["short"] / every, 99)
    targets.finish()


if __name__ == "__main__":
    typer.run(main)
