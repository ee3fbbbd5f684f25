"""How long a plan of moves or a reservation takes, and how long it keeps filter calls waiting."""

import gc
import random
from collections.abc import Iterator

import typer
from msgspec.structs import replace

from benchmarks.measure import Targets, milliseconds
from gpuslice.domain.footprint import Footprint
from gpuslice.domain.gang import Membership
from gpuslice.domain.inventory import Share
from gpuslice.domain.quantity import GI
from gpuslice.scheduling.plan import Budgets, Right
from gpuslice.scheduling.pods import Replica
from gpuslice.scheduling.scheduler import Scheduler
from tests.build import demand, scheduler_with, unbound
from tests.stack import cards

# By title: the percentages that pods have, and the chance that a card is idle.
CLUSTERS = {
    "whole cards": ((100,), 0.1),
    "shares": (range(10, 71), 0.02),
    "shares, no idle card": (range(30, 71), 0.0),
}
# By title: the right, the percent of a card that each pod asks for, and the pods.
WAITING = {
    "moves for a pod of 8 cards": (Right.MOVE, 800, 1),
    "moves for a pod of one card": (Right.MOVE, 100, 1),
    "moves for a gang of 4 x 8 cards": (Right.MOVE, 800, 4),
    "a reservation of 8 cards": (Right.RESERVE, 800, 1),
}


def main(nodes: int = 1_000, seed: int = 42) -> None:
    targets, slowest, longest = Targets(), 0.0, 0.0
    for cluster, (sizes, idle) in CLUSTERS.items():
        for title, (right, percent, pods) in WAITING.items():
            if idle and percent == 100:
                continue  # It would not wait.
            scheduler, found = filled_cluster(nodes, list(sizes), idle, random.Random(seed)), []
            times = list(_plan(scheduler, right, percent, pods, found))
            outcome = f"{len(found[0].victims)} pods" if found[0] else "none found"
            print(f"{cluster}, {title}: {outcome}, {sum(times):.0f} ms, {max(times):.0f} at a time")
            slowest, longest = max(slowest, sum(times)), max(longest, *times)
    targets.at_most("slowest plan in ms", slowest, 1_000)
    targets.at_most("longest step in ms", longest, 100)
    targets.finish()


def filled_cluster(size: int, sizes: list[int], idle: float, rng: random.Random) -> Scheduler:
    """Each card is filled with random pods until one does not fit. All are movable."""
    gc.unfreeze()
    scheduler = scheduler_with(**{f"n{at}": cards(f"n{at}", *[80] * 8) for at in range(size)})
    demands = {percent: demand(gpu=percent) for percent in sizes}
    for at in range(8 * size):
        node, left = f"n{at // 8}", 0 if rng.random() < idle else 100
        while (percent := rng.choice(sizes)) <= left:
            uid, left = f"{at}-{left}", left - percent
            share = Share(percent, 80 * GI * percent // 100, 1)
            scheduler.pod_bound(
                uid,
                Footprint(node=node, shares=((f"GPU-{node}-{at % 8}", share),)),
                replica=Replica(controller=uid, demand=demands[percent], movable=True),
            )
            scheduler._ledger.learn(demands[percent])
    scheduler._ledger.placer.warm_up()
    scheduler.tick(0)
    gc.collect()
    gc.freeze()  # As the extender does once it has listed the cluster.
    return scheduler


def _plan(
    scheduler: Scheduler, right: Right, percent: int, pods: int, found: list
) -> Iterator[float]:
    """The extender answers kube-scheduler between any two of these steps."""
    gang = Membership(name="default/job", minimum=pods) if pods > 1 else None
    for at in range(pods):
        scheduler.pod_pending(replace(unbound(f"job-{at}", gpu=percent), membership=gang), True, 0)
    scheduler.tick(0)
    search = scheduler.room._agenda.search("job-0", right, Budgets())

    def run() -> Iterator[None]:
        found.append((yield from search.run()))

    steps = run()
    while not found:
        yield milliseconds(lambda: next(steps, None))
    if found[0]:
        yield milliseconds(
            lambda: found.append(scheduler.room._agenda.nominate(search, found[0], 0))
        )
        assert found[1]


if __name__ == "__main__":
    typer.run(main)
