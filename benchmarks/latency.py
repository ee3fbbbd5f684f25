"""Filter plus prioritize over HTTP, from 500 to 5,000 nodes, against the do-nothing extender.

Each node has 8 GPUs and 20 pods. Both extenders get each pod in turn, so that they share any
noise. Every pod is new to ours, which learns from it, rebuilds its tables and holds a slice.
"""

import http.client
import random
import sys
import tempfile
import time
import uuid
from collections import deque
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from statistics import median
from typing import NamedTuple

import msgspec
import typer

from benchmarks.list_server import serve_lists
from benchmarks.manifests import device_of, node_manifest, pod_manifest
from benchmarks.measure import Targets, peak_megabytes, percentile
from benchmarks.null_extender import start_null_extender
from gpuslice.domain import names
from gpuslice.domain.allocation import Allocation, Grant, Slice, encode_allocation, peak_shares
from gpuslice.domain.demand import Role
from gpuslice.domain.koordinator_record import encode_koordinator_record
from gpuslice.domain.quantity import GI
from gpuslice.kube.api import Json
from gpuslice.sim.cluster import Child, free_port
from gpuslice.sim.installation import is_ready
from gpuslice.sim.workload.synthetic import synthetic_trace
from gpuslice.sim.workload.trace import CARD_BYTES, TraceNode, TracePod

SIZES = (500, 1_500, 5_000)
PODS_PER_NODE = 20
# Of the pods on one card, one in this many has two GPU containers.
TWO_CONTAINERS_EVERY = 20
HOLDS_KEPT = 20
# One pod in this many has no soft preference, so that the filter call alone decides.
PICK_EVERY = 10
# One decision in this many has to wait for a scrape of the metrics.
SCRAPE_EVERY = 500


class Figures(NamedTuple):
    median_ms: float
    p99_ms: float
    slowest_ms: float
    null_median_ms: float
    picked_median_ms: float
    megabytes: float


def main(decisions: int = 3_000) -> None:
    figures = {size: _measure(size, decisions) for size in SIZES}
    small, large, growth = figures[SIZES[0]], figures[SIZES[-1]], SIZES[-1] / SIZES[0]
    targets = Targets()
    targets.at_most("median over the do-nothing median", large.median_ms / large.null_median_ms, 3)
    picked = large.picked_median_ms / large.null_median_ms
    targets.at_most("the same for a pod with no soft preference", picked, 3)
    targets.at_most("p99 over the do-nothing median", large.p99_ms / large.null_median_ms, 10)
    targets.at_most("slowest decision in ms", large.slowest_ms, 100)
    targets.at_most("peak resident MB", large.megabytes, 300)
    targets.at_most("growth of the median", large.median_ms / small.median_ms, growth)
    targets.at_most("growth of memory", large.megabytes / small.megabytes, growth)
    targets.finish()


def _measure(size: int, decisions: int) -> Figures:
    rng, workload = random.Random(size), synthetic_trace().pods
    models = ("A100", "H100", "L4", "T4")
    nodes = [
        TraceNode(
            name=f"node-{at:05}",
            gpus=8,
            model=models[at % 4],
            cpu_millis=192_000,
            ram_bytes=1536 * GI,
        )
        for at in range(size)
    ]
    objects = {
        "nodes": [_raw(node_manifest(node)) for node in nodes],
        "devices": [_raw(device_of(node, node.name)) for node in nodes],
        "pods": [_raw(pod) for node in nodes for pod in _pods_on(node, workload, rng)],
    }
    node_names = [node.name for node in nodes]
    ours: list[float] = []
    theirs: list[float] = []
    picks: list[float] = []
    holding: deque[Json] = deque()
    with (
        tempfile.TemporaryDirectory() as directory,
        serve_lists(objects, Path(directory)) as kubeconfig,
        start_null_extender(null_port := free_port(), Path(directory)),
        _extender(port := free_port(), kubeconfig) as extender,
        closing(http.client.HTTPConnection("127.0.0.1", port)) as to_ours,
        closing(http.client.HTTPConnection("127.0.0.1", null_port)) as to_null,
    ):
        started = time.monotonic()
        extender.wait_until(lambda: is_ready(port), timeout=300)
        ready_after = time.monotonic() - started
        for at in range(decisions):
            rng.shuffle(node_names)  # kube-scheduler's order varies too.
            shape = rng.choice(workload)
            containers = 2 if at % TWO_CONTAINERS_EVERY == 0 and shape.gpus == 1 else 1
            pod = _with_uid(pod_manifest(f"new-{at}", shape, containers), rng)
            scrape = _scrape(to_ours) if at % SCRAPE_EVERY == 0 else 0.0
            if at % PICK_EVERY == 1:
                args = {"Pod": pod, "NodeNames": node_names}
                picks.append(1e3 * _post(to_ours, "/filter?pick=best", args)[0])
            else:
                ours.append(scrape + _decide(to_ours, pod, node_names))
            theirs.append(_decide(to_null, pod, node_names))
            holding.append(pod)
            if len(holding) > HOLDS_KEPT:
                # Scoring no nodes releases the hold, which keeps the cluster as full as it began.
                _post(to_ours, "/prioritize", {"Pod": holding.popleft(), "NodeNames": []})
        megabytes = peak_megabytes(extender.pid)
    slow = percentile(ours, 99), max(ours)
    figures = Figures(median(ours), *slow, median(theirs), median(picks), megabytes)
    print(
        f"{size} nodes: median {figures.median_ms:.2f} ms, p99 {figures.p99_ms:.2f} ms, "
        f"slowest {max(ours):.0f} ms; with one call {figures.picked_median_ms:.2f} ms; "
        f"do-nothing median {figures.null_median_ms:.2f} ms, "
        f"p99 {percentile(theirs, 99):.2f} ms; {megabytes:.0f} MB; ready after {ready_after:.1f} s",
        flush=True,
    )
    return figures


def _extender(port: int, kubeconfig: Path) -> Child:
    flags = [f"--listen=127.0.0.1:{port}", f"--kubeconfig={kubeconfig}"]
    return Child(
        [sys.executable, "-m", "gpuslice", "extender", *flags], kubeconfig.with_name("extender.log")
    )


def _pods_on(node: TraceNode, workload: Sequence[TracePod], rng: random.Random) -> list[Json]:
    """Shares on some or all of the node's cards, and pods without a GPU for the rest."""
    inventory, manifests = node.inventory, []
    room = {gpu.uuid: (100, 100) for gpu in inventory.gpus[: rng.choice((0, 4, 6, 7, 8, 8))]}
    for at in range(PODS_PER_NODE):
        pod = rng.choice(workload)
        fitting = [
            card
            for card, left in room.items()
            if min(left[0] - pod.core, left[1] - pod.memory) >= 0
        ]
        if pod.gpus != 1 or not fitting:
            pod = TracePod(cpu_millis=1_000, ram_bytes=4 * GI)
        manifest = _with_uid(pod_manifest(f"{node.name}-{at}", pod), rng)
        manifest["spec"]["nodeName"] = node.name
        if pod.gpus:
            card = fitting[0]
            room[card] = room[card][0] - pod.core, room[card][1] - pod.memory
            grants = (
                Grant("c0", Role.APP, (Slice(card, pod.core, pod.memory * CARD_BYTES // 100),)),
            )
            record = Allocation(pod_uid=manifest["metadata"]["uid"], node=node.name, grants=grants)
            manifest["metadata"]["annotations"] = {
                names.ALLOCATION: encode_allocation(record),
                names.KOORDINATOR_ALLOCATION: encode_koordinator_record(
                    peak_shares(grants), inventory
                ),
            }
        manifests.append(manifest)
    return manifests


def _with_uid(manifest: Json, rng: random.Random) -> Json:
    manifest["metadata"] |= {
        "uid": str(uuid.UUID(int=rng.getrandbits(128))),
        "resourceVersion": "1",
    }
    return manifest


def _raw(manifest: Json) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(manifest))


def _decide(connection: http.client.HTTPConnection, pod: Json, node_names: list[str]) -> float:
    """Milliseconds from each request to the end of its reply."""
    filtering, reply = _post(connection, "/filter", {"Pod": pod, "NodeNames": node_names})
    passed = msgspec.json.decode(reply)["NodeNames"]
    if not passed:
        raise RuntimeError(f"no node passed, so nothing would be scored: {reply[:300]!r}")
    scoring, _ = _post(connection, "/prioritize", {"Pod": pod, "NodeNames": passed})
    return 1e3 * (filtering + scoring)


def _scrape(connection: http.client.HTTPConnection) -> float:
    start = time.perf_counter()
    connection.request("GET", "/metrics")
    connection.getresponse().read()
    return 1e3 * (time.perf_counter() - start)


def _post(connection: http.client.HTTPConnection, path: str, args: Json) -> tuple[float, bytes]:
    body = msgspec.json.encode(args)
    start = time.perf_counter()
    connection.request("POST", path, body, {"Content-Type": "application/json"})
    response = connection.getresponse()
    reply = response.read()
    seconds = time.perf_counter() - start
    if response.status != 200:
        raise RuntimeError(f"{path} answered {response.status}: {reply[:300]!r}")
    return seconds, reply


if __name__ == "__main__":
    typer.run(main)
