"""How soon Chromium paints the page of a large cluster, and how soon its server explains a pod."""

import json
import random
import re
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import httpx
import msgspec
import typer
from playwright.sync_api import Browser

from benchmarks.list_server import serve_lists
from benchmarks.measure import Targets, cpu_seconds, peak_megabytes
from gpuslice.domain.quantity import GI
from gpuslice.kube.api import Json
from gpuslice.kube.elastic_quotas import ELASTIC_QUOTAS, ElasticQuota
from gpuslice.reports.status.cards import Selection, usage_of
from gpuslice.sim.cluster import Child
from gpuslice.ui.board import Board
from tests.stack import container
from tests.support.browser import chromium, serving
from tests.support.explaining import as_lists
from tests.support.fleet import Fleet, busy_fleet
from tests.support.kinds import gang

# Notes the time after the frame that first has cards in it.
_WATCH = """window.painted = new Promise((resolve) => {
  const look = () => document.querySelector("[data-card]")
    ? setTimeout(() => resolve(performance.now())) : requestAnimationFrame(look);
  requestAnimationFrame(look);
})"""
_ASKED = "performance.getEntriesByType('resource').find(it => it.name.includes('news')).startTime"
_FILTER = """async () => {
  const started = performance.now();
  document.querySelector(".filters .chip").click();
  await new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
  return performance.now() - started;
}"""
# By what its explanation takes: a pod's namespace, number of cards and priority.
_KINDS = {
    "a slice, with advice": ("research", 1, 0),
    "eight cards": ("speech", 8, 0),
    "a team at its max": ("capped", 4, 0),
    "a preemption": ("search", 2, 10),
    "a preemption in a team far over its max": ("ads", 2, 10),
    "a team under its min": ("owed", 4, 0),
    "a gang": ("vision", 1, 0),
}
_GANG_SIZE = 8


class _Asked(NamedTuple):
    kind: str
    seconds: float
    # The server's, for whatever it did meanwhile.
    cpu: float
    # Of the reading of the cluster that the answer is from.
    age: float
    summary: str
    is_cut_short: bool


def main(cards: int = 5_000, waiting: int = 1_000, loads: int = 9, picks: int = 5) -> None:
    """`picks` is how many waiting pods of each kind are asked about."""
    fleet, targets = busy_fleet(cards // 8), Targets()
    print(f"{cards:,} cards and {len(fleet.pods):,} slices")
    if loads:
        paints = _time_the_page(fleet, loads)
        targets.at_most("seconds from asking for the data to paint, at worst", max(paints), 2)
    if waiting:
        _fill_up(fleet)
        print(f"{len(fleet.pods):,} slices, and {waiting:,} pods that wait")
        _print_by_kind(asked := _time_the_server(fleet, _queue_up(fleet, waiting), picks))
        targets.at_most("seconds to explain a pod, at worst", max(it.seconds for it in asked), 2)
        targets.at_most("seconds of CPU for that, at worst", max(it.cpu for it in asked), 2)
    targets.finish()


def _time_the_page(fleet: Fleet, loads: int) -> Sequence[float]:
    fleet.post_to(board := Board())
    with chromium() as browser, serving(board) as url:
        paints, whole, filters = zip(*(_load(browser, url) for _ in range(loads)), strict=True)
    for what, seconds in (("data", paints), ("the address", whole), ("a filter", filters)):
        print(f"from {what} to paint: median {statistics.median(seconds):.2f} s")
    return paints


def _load(browser: Browser, url: str) -> tuple[float, float, float]:
    with browser.new_page(viewport={"width": 1440, "height": 900}) as page:
        page.add_init_script(_WATCH)
        page.goto(url)
        painted = page.evaluate("painted")
        return (painted - page.evaluate(_ASKED)) / 1e3, painted / 1e3, page.evaluate(_FILTER) / 1e3


def _fill_up(fleet: Fleet) -> None:
    """At most 1Gi stays free on a card, so that pods have reason to wait."""
    for node in usage_of(fleet.snapshot(), Selection()).nodes:
        for card in node.cards:
            if (gi := card.free_memory_bytes // GI - 1) > 0:
                fleet.place(f"ads/fills-{len(fleet.pods)}", node.name, card.minor, 0, gi)


def _queue_up(fleet: Fleet, waiting: int) -> dict[str, list[str]]:
    """Pods of which no two ask for the same. Returns their keys, by what their answer takes."""
    fleet.add_team("capped", 0, 1)
    fleet.add_team("owed", 64, 64)
    keys = defaultdict[str, list[str]](list)
    kinds = cycle([*_KINDS, *["a gang"] * (_GANG_SIZE - 1)])
    for index, kind in zip(range(waiting), kinds, strict=False):
        namespace, count, priority = _KINDS[kind]
        pod = fleet.submit(key := f"{namespace}/waits-{index}")
        asked = container(shared=count, core=50 * count, memory=f"{count * (20_000 + index)}Mi")
        pod["spec"] |= {"containers": [asked], "priority": priority}
        if kind == "a gang":
            pod["metadata"]["annotations"] |= gang(f"g{len(keys[kind]) // _GANG_SIZE}", _GANG_SIZE)
        keys[kind].append(key)
    return keys


def _time_the_server(fleet: Fleet, waiting: dict[str, list[str]], picks: int) -> list[_Asked]:
    lists = as_lists(fleet)
    lists[ELASTIC_QUOTAS.path()] = [msgspec.Raw(_stored(it)) for it in fleet.quotas]
    with (
        tempfile.TemporaryDirectory() as directory,
        serve_lists(lists, Path(directory), restless="pods") as kubeconfig,
        Child(
            [sys.executable, "-m", "gpuslice", "ui", "--listen=127.0.0.1:0"],
            Path(directory, "ui.log"),
            {"KUBECONFIG": str(kubeconfig)},
        ) as server,
        httpx.Client(timeout=300, trust_env=False) as client,
    ):
        started, chance, asked = time.monotonic(), random.Random(0), list[_Asked]()
        server.wait_until(lambda: "http://" in server.output())
        client.base_url = httpx.URL(re.findall(r"http://\S+", server.output())[0])
        page, reached = _OpenPage(client), set[str]()
        while "the first explanation" not in reached:
            for stage in (it for it in _stages(page.poll()) if it not in reached):
                cpu = f"{cpu_seconds(server.pid):.1f} s of CPU"
                print(f"{stage} after {time.monotonic() - started:.1f} s and {cpu} from the start")
                reached.add(stage)
            time.sleep(0.25)
        for kind, keys in [*waiting.items()] * picks:
            page.poll()
            time.sleep(chance.random())  # To meet the server in any of its own work.
            cpu = cpu_seconds(server.pid)
            answer = client.get("explain", params={"pod": chance.choice(keys)})
            cpu, row = cpu_seconds(server.pid) - cpu, answer.raise_for_status().json()
            seconds = answer.elapsed.total_seconds()
            age, is_cut_short = time.time() - row["at"], "cut short" in answer.text
            asked.append(_Asked(kind, seconds, cpu, age, row["summary"], is_cut_short))
        print(
            f"the server took {peak_megabytes(server.pid):.0f} MB, and was silent for at most "
            f"{max(page.silences):.1f} s"
        )
    return asked


def _stored(quota: ElasticQuota) -> bytes:
    return msgspec.json.encode({"metadata": quota.metadata, "spec": json.loads(quota.record)})


@dataclass
class _OpenPage:
    client: httpx.Client
    versions: dict[str, str] = field(default_factory=dict)
    silences: list[float] = field(default_factory=list)

    def poll(self) -> Json:
        answer = self.client.get("news", params={"known": ",".join(self.versions.values())})
        self.silences.append(answer.elapsed.total_seconds())
        news: Json = answer.json()
        self.versions |= {topic: notice["version"] for topic, notice in news.items()}
        return news


def _stages(news: Json) -> Iterator[str]:
    if "usage" in news:
        yield "the cards"
    if waiting := news.get("waiting", {}).get("value"):
        yield "the waiting pods"
        if any(entry["summary"] for entry in waiting["entries"]):
            yield "the first explanation"


def _print_by_kind(asked: list[_Asked]) -> None:
    for kind in dict.fromkeys(it.kind for it in asked):
        own = [it for it in asked if it.kind == kind]
        print(
            f"{kind}: median {statistics.median(it.seconds for it in own):.2f} s, at worst "
            f"{max(it.seconds for it in own):.2f} s and {max(it.cpu for it in own):.2f} s of CPU; "
            f"{sum(it.is_cut_short for it in own)} cut short; as in: {own[0].summary[:70]}"
        )
    print(f"an answer's reading of the cluster was at most {max(it.age for it in asked):.0f} s old")


if __name__ == "__main__":
    typer.run(main)
