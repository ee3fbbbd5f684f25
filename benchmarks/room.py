"""How long each search for room takes, and the longest that it keeps a filter call waiting."""

import gc
import random
from collections.abc import Iterator
from functools import partial
from statistics import median
from typing import TypeVar

import typer
from msgspec.structs import replace

from benchmarks.measure import Targets, milliseconds
from gpuslice.domain import names
from gpuslice.domain.footprint import Footprint
from gpuslice.domain.gang import Membership
from gpuslice.domain.inventory import Share
from gpuslice.domain.quantity import GI
from gpuslice.domain.quota_entries import parse_quota
from gpuslice.domain.steps import Steps, finish
from gpuslice.scheduling.plan import Budgets, Plan, Remedy, Stale
from gpuslice.scheduling.pods import Replica
from gpuslice.scheduling.scheduler import Scheduler
from tests.build import demand, scheduler_with, unbound
from tests.stack import cards

T = TypeVar("T")
# By title: the percentages that pods have, and the chance that a card is idle.
CLUSTERS = {"whole cards": ((100,), 0.02), "shares": (range(30, 71), 0.01)}
# By title: the remedy, the percent of a card that each pod asks for, and the pods.
CLAIMS = {
    "preempt for a pod of 8 cards": (Remedy.PREEMPT, 800, 1),
    "preempt for a gang of 200 x 8 cards": (Remedy.PREEMPT, 800, 200),
    "reclaim for a pod of 8 cards": (Remedy.RECLAIM, 800, 1),
    "reclaim for a gang of 200 x 8 cards": (Remedy.RECLAIM, 800, 200),
    "move for a pod of 8 cards": (Remedy.MOVE, 800, 1),
    "move for a gang of 2 x 8 cards": (Remedy.MOVE, 800, 2),
    "reserve for a pod of 8 cards": (Remedy.RESERVE, 800, 1),
}


def main(nodes: int = 5_000, seed: int = 42) -> None:
    targets, longest = Targets(), 0.0
    for cluster, (sizes, idle) in CLUSTERS.items():
        scheduler = filled_cluster(nodes, list(sizes), idle, random.Random(seed))
        share, call = {names.NVIDIA_GPU: 4 * nodes}, filter_call(scheduler)
        scheduler.quotas_changed([parse_quota(it, [it], share, {}) for it in ("red", "blue")])
        _settle(scheduler)
        commits: list[tuple[int, float]] = []
        print(f"{cluster}: a filter call on all nodes takes {call:.1f} ms")
        searches = {title: _claim(scheduler, *it, commits) for title, it in CLAIMS.items()}
        for title, steps in {**searches, "empty a node": _empty(scheduler)}.items():
            times = list(steps)
            print(
                f"  {title}: {sum(times):.0f} ms, and {max(times):.0f} at a time, "
                f"or {max(times) / call:.1f} filter calls"
            )
            longest = max(longest, *times)
        for victims, took in sorted(commits):
            print(f"  commit a plan with {victims} victims: {took:.1f} ms, at once")
    targets.at_most("longest step of a search in ms", longest, 50)
    targets.finish()


def filled_cluster(size: int, sizes: list[int], idle: float, rng: random.Random) -> Scheduler:
    """Each card is filled with random pods of team blue until one does not fit. All are movable."""
    gc.unfreeze()
    scheduler = scheduler_with(**{f"n{at}": cards(f"n{at}", *[80] * 8) for at in range(size)})
    demands = {percent: demand(gpu=percent) for percent in sizes}
    for at in range(8 * size):
        node, left = f"n{at // 8}", 0 if rng.random() < idle else 100
        while (percent := rng.choice(sizes)) <= left:
            uid, left = f"{at}-{left}", left - percent
            share = Share(percent, 80 * GI * percent // 100, 1)
            scheduler.learn(uid, partial(demands.get, percent))
            scheduler.pod_bound(
                uid,
                Footprint(node=node, shares=((f"GPU-{node}-{at % 8}", share),)),
                namespace="blue",
                # None has started lately, or a reclaim would wait for pods to end.
                started=-rng.uniform(18_000, 86_400),
                replica=Replica(controller=uid, demand=demands[percent], movable=True),
            )
    _settle(scheduler)
    return scheduler


def filter_call(scheduler: Scheduler) -> float:
    probes, nodes = [unbound("", gpu=it) for it in range(80, 90)], list(scheduler.view.node_names)
    return median(milliseconds(partial(scheduler.filter, it, nodes, 0, pick=True)) for it in probes)


def timed(steps: Steps[T], result: list[T]) -> Iterator[float]:
    """The extender answers kube-scheduler between any two of these."""

    def run() -> Iterator[None]:
        result.append((yield from steps))

    running = run()
    while not result:
        yield milliseconds(lambda: next(running, None))


def _settle(scheduler: Scheduler) -> None:
    finish(scheduler.warm_up())
    scheduler.tick(0)
    gc.collect()
    gc.freeze()  # As the extender does once it has listed the cluster.


def _claim(
    scheduler: Scheduler, remedy: Remedy, percent: int, pods: int, commits: list[tuple[int, float]]
) -> Iterator[float]:
    team = "red" if remedy is Remedy.RECLAIM else "blue"
    gang = Membership(name=f"{team}/job", minimum=pods) if pods > 1 else None
    pod = unbound("job", gpu=percent, spec={"priority": int(remedy is Remedy.PREEMPT)})
    specs = [replace(pod, uid=f"job-{at}", namespace=team, membership=gang) for at in range(pods)]
    for spec in specs:
        scheduler.track(spec, 0)
    found: list = []
    yield from timed(scheduler.room.find("job-0", remedy, 0), found)
    plan = found[0]
    assert isinstance(plan, Plan), plan
    took = milliseconds(lambda: found.append(scheduler.room.commit(plan, 0)))
    commits.append((len(plan.victims), took))
    assert not isinstance(found[1], Stale)
    scheduler.room.failed(plan)
    for spec in specs:
        scheduler.pod_gone(spec.uid, 0)
    _settle(scheduler)


def _empty(scheduler: Scheduler) -> Iterator[float]:
    yield from timed(scheduler.emptying.take_due(0), [])
    yield from timed(scheduler.emptying.plan("n0", Budgets(), 0), [])


if __name__ == "__main__":
    typer.run(main)
