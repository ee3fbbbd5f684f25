"""Replay servers' measured memory, with each request at the p95 and each limit at the peak.

The scheduler, and the agent's limits and evidence, are the real ones. The card is a model: a server
takes what the trace says at once, as far as its limit and the card allow, and lives on if refused.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from itertools import count
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from benchmarks.measure import Targets, percentile
from gpuslice.domain import names
from gpuslice.domain.allocation import Slice
from gpuslice.domain.inventory import Inventory, Share
from gpuslice.domain.quantity import GI, MI
from gpuslice.formats.csv_table import read_rows
from gpuslice_nodeagent.isolation.ceilings import next_round
from gpuslice_nodeagent.metering.excess import DampedExcess, with_excess
from gpuslice_nodeagent.metering.lasting import Burst, LastingExcess
from gpuslice_nodeagent.metering.reading import CardReading, MeteredContainer, Reading
from gpuslice_nodeagent.pods.node_pod import NodePod
from gpuslice_nodeagent.settings.metering import MeterSettings
from tests.scheduling.play import Play

SAMPLE_SECONDS = 57
# The seconds of each sample at which the agent reads. Its limits settle within the first two.
READINGS = (0, 2, 32, 44)
_MOST = 1 << 40
# By server: bytes, or bytes in each sample.
Sizes = Mapping[str, int]
Series = dict[str, dict[int, int]]


def read_memory(path: Path) -> Series:
    memory = defaultdict[str, dict[int, int]](dict)
    for row in read_rows(path, ["time", "memory_mib"], [], ["pod"]):
        sample = round(row.number("time", _MOST) / SAMPLE_SECONDS)
        memory[row.text("pod")][sample] = max(row.number("memory_mib", _MOST), 1) * MI
    return dict(sorted(memory.items()))


def placed(requests: Sizes, limits: Sizes, cards: int, gibibytes: int) -> Play:
    """They arrive in the order of their names. Each node has one card."""
    play = Play(None, **{f"n{at:02}": [gibibytes] for at in range(cards)})
    play.replaces = True
    for pod, size in requests.items():
        limit = {names.MEMORY_LIMIT: str(limits[pod])} if limits[pod] > size else {}
        play.submit(pod, memory=size, annotations=limit, owner=pod)
        play.run(0.2)
    return play


def fewest_cards(requests: Sizes, limits: Sizes, gibibytes: int) -> int:
    enough = count(-(-sum(requests.values()) // (gibibytes * GI)))
    return next(
        n for n in enough if len(placed(requests, limits, n, gibibytes).nodes) == len(limits)
    )


class Node:
    def __init__(self, play: Play, name: str, *, enforces: bool) -> None:
        self._play, self._name, self._enforces = play, name, enforces
        (self._gpu,), settings = play.scheduler.view.node(name).gpus, MeterSettings()
        self._peaks, self._lasting = (
            DampedExcess(settings.grace_seconds, {}),
            LastingExcess(settings),
        )
        self._containers: dict[str, MeteredContainer] = {}
        self._used: dict[str, int] = {}
        self._limits: dict[str, int] = {}

    def allocate(self, asked: Sizes, requests: Sizes) -> dict[str, int]:
        """Memory is freed first. Bursts come next, which is the worst for the guarantee."""
        used = self._used = {uid: min(size, self._used.get(uid, 0)) for uid, size in asked.items()}
        for uid in sorted(asked, key=lambda it: asked[it] <= requests[it]):
            limit = self._limits.get(uid, requests[uid]) if self._enforces else asked[uid]
            free = self._gpu.memory_bytes - sum(used.values())
            used[uid] = max(used[uid], min(asked[uid], limit, used[uid] + free))
        return used

    def read(self, requests: Sizes, peaks: Sizes) -> None:
        card, used = self._gpu.uuid, {(uid, "main"): n for uid, n in self._used.items()}
        containers = {key: self._container(key[0], requests[key[0]]) for key in used}
        shares = {key: Share(0, size) for key, size in used.items()}
        reading = Reading(self._play.now, containers, {card: CardReading(True, shares)})
        ceilings = {(key, card): peaks[key[0]] for key in used if peaks[key[0]] > requests[key[0]]}
        limited = used.keys() if self._enforces else ()
        if self._enforces:
            before = {it: self._limits.get(it[0][0], requests[it[0][0]]) for it in ceilings}
            after = next_round(reading, [self._gpu], ceilings, before).limits
            self._limits = {uid: it.memory_bytes for (uid, _), (it,) in after.items()}
        self._peaks.update(reading)
        lent = {uid for uid, size in self._limits.items() if size > requests[uid]}
        bursts = {it: Burst(n, self._enforces, it[0][0] in lent) for it, n in ceilings.items()}
        self._lasting.update(reading, limited, bursts)
        shown = Inventory(gpus=with_excess([self._gpu], self._peaks.shown), served_by_agent=False)
        self._play.scheduler.device_changed(self._name, self._lasting.added_to(shown))

    def _container(self, uid: str, size: int) -> MeteredContainer:
        if uid not in self._containers:
            stored = {"metadata": {"uid": uid}, "spec": {"containers": [{"name": "main"}]}}
            slices = (Slice(self._gpu.uuid, 0, size),)
            self._containers[uid] = MeteredContainer(
                msgspec.convert(stored, NodePod), "main", slices
            )
        return self._containers[uid]


def overflows(play: Play, memory: Series, card_bytes: int) -> int:
    """How often the servers of a card come to want more than it has, if none is ever moved."""
    spells, latest, full = 0, dict.fromkeys(memory, 0), set[str]()
    for sample in range(1 + max(max(it) for it in memory.values())):
        latest = {pod: memory[pod].get(sample, size) for pod, size in latest.items()}
        wanted = Counter[str]()
        for pod, node in play.nodes.items():
            wanted[node] += latest[pod]
        before, full = full, {node for node, size in wanted.items() if size > card_bytes}
        spells += len(full - before)
    return spells


def replay(
    play: Play, memory: Series, requests: Sizes, peaks: Sizes, *, enforces: bool
) -> Counter[str]:
    nodes = {it: Node(play, it, enforces=enforces) for it in play.scheduler.view.node_names}
    seen, began, latest = Counter[str](), play.now, dict.fromkeys(memory, 0)
    short: set[str] = set()
    for sample in range(1 + max(max(it) for it in memory.values())):
        latest = {pod: memory[pod].get(sample, size) for pod, size in latest.items()}
        refused: dict[str, bool] = {}
        for second in READINGS:
            play.now = max(play.now, began + sample * SAMPLE_SECONDS + second)
            # A replacement has its server's name and some plus signs.
            asked, granted, most = (
                {uid: it[uid.rstrip("+")] for uid in play.nodes} for it in (latest, requests, peaks)
            )
            for name, node in nodes.items():
                here = {uid: asked[uid] for uid, its in play.nodes.items() if its == name}
                for uid, size in node.allocate(here, granted).items():
                    if size < asked[uid]:
                        refused[uid] = refused.get(uid) or size < min(asked[uid], granted[uid])
                node.read(granted, most)
            evicted = len(play.evicted)
            play.run(0.5)
            within = (uid for uid in play.evicted[evicted:] if asked[uid] <= granted[uid])
            seen["evicted within a request"] += sum(1 for _ in within)
        seen["samples"] += len(memory)
        seen["samples not running"] += len(memory) - len(play.nodes)
        seen["samples over a request"] += sum(latest[it] > requests[it] for it in memory)
        seen["samples refused within a request"] += sum(refused.values())
        seen["samples refused beyond it"] += len(refused) - sum(refused.values())
        seen["spells of refusal"] += len(refused.keys() - short)
        short = set(refused)
    seen["evictions"] = len(play.evicted)
    return seen


def main(
    trace: Annotated[Path, typer.Argument(help="With pod, time and memory_mib.")],
    gibibytes: Annotated[int, typer.Option(help="The memory of a card.")] = 141,
    cards: Annotated[int, typer.Option(help="By default, the fewest on which all start.")] = 0,
    enforces: Annotated[bool, typer.Option(help="As by default, or only watched.")] = True,
) -> None:
    memory = read_memory(trace)
    peaks = {pod: min(max(it.values()), gibibytes * GI) for pod, it in memory.items()}
    requests = {
        pod: min(int(percentile([*it.values()], 95)), peaks[pod]) for pod, it in memory.items()
    }
    fewest = fewest_cards(requests, peaks, gibibytes)
    plain, full = (fewest_cards(it, it, gibibytes) for it in (requests, peaks))
    typer.echo(f"fewest cards: {fewest}; {plain} with no limits, {full} with requests at the peaks")
    play = placed(requests, peaks, cards or fewest, gibibytes)
    seen = Counter({"times that a card is too small": overflows(play, memory, gibibytes * GI)})
    seen.update(replay(play, memory, requests, peaks, enforces=enforces))
    typer.echo(f"on {cards or fewest} cards:")
    targets, bounds = Targets(), {it: 0 for it in seen if "within" in it} | {"evictions": 10}
    for what, figure in seen.items():
        if what in bounds:
            targets.at_most(what, figure, bounds[what])
        else:
            typer.echo(f"       {what}: {figure}")
    targets.finish()


if __name__ == "__main__":
    typer.run(main)
