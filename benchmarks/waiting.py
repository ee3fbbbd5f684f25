"""What waiting pods and hard pods cost the scheduling core, with no cluster around it."""

import gc
import random
from collections.abc import Sequence
from statistics import median

import typer

from benchmarks.measure import Targets, milliseconds
from benchmarks.room import timed
from gpuslice.domain.footprint import Footprint
from gpuslice.domain.inventory import Share
from gpuslice.domain.quantity import GI, MI
from gpuslice.scheduling.plan import Remedy
from gpuslice.scheduling.scheduler import Scheduler
from tests.build import scheduler_with, unbound
from tests.stack import cards, container

# In Gi for each container. Sums rule out the first, and only a search rules out the others.
HARD_PODS = {
    "eight 16Gi and one 8Gi": [*[16] * 8, 8],
    "twelve of 9 to 13Gi": [*[13] * 5, *[11] * 4, 10, 10, 10],
    "100 of different sizes": [1.1 + at / 128 for at in range(100)],
}


def main(rounds: int = 200) -> None:
    targets = Targets()
    targets.at_most("a pod's end with 2,000 sizes waiting, over none", _pod_end_ratio(rounds), 1.5)
    for size in (100, 5_000):
        scheduler, nodes = _cluster(size)
        for title, sizes in HARD_PODS.items():
            slowest = _slowest_call(scheduler, nodes, sizes)
            targets.at_most(f"slowest call in ms, {size} nodes, {title}", slowest, 100)
    targets.finish()


def _cluster(size: int) -> tuple[Scheduler, list[str]]:
    """Eight cards on each node, with 18 to 22Gi free."""
    rng, nodes = random.Random(size), [f"n{at}" for at in range(size)]
    scheduler = scheduler_with(**{node: cards(node, *[40] * 8) for node in nodes})
    for node in nodes:
        for card in range(8):
            used = f"GPU-{node}-{card}", Share(0, 18 * GI + rng.randint(0, 4_096) * MI, 1)
            scheduler.pod_bound(f"{node}-{card}", Footprint(node=node, shares=(used,)))
    scheduler._ledger.placer.warm_up()
    scheduler.tick(0)
    gc.freeze()  # As the extender does once it has listed the cluster.
    return scheduler, nodes


def _pod_end_ratio(rounds: int) -> float:
    """A small pod ends, a tick passes, and the next is scheduled. No waiting pod fits."""
    (quiet, nodes), (busy, _) = _cluster(1_000), _cluster(1_000)
    for at in range(2_000):
        busy.pod_pending(unbound(f"waiting-{at}", memory=f"{23 * 1024 + at}Mi"), True, 0)
    for _ in range(2_000):
        busy.tick(0)
    pod = unbound("small", memory="1Gi")

    def turn_over(scheduler: Scheduler) -> None:
        scheduler.pod_gone(pod.uid, 0)
        scheduler.tick(0)
        (node,) = scheduler.filter(pod, nodes, 0, pick=True).nodes
        scheduler.bind(pod, node, 0)
        scheduler.pod_bound(pod.uid, scheduler._ledger.promises_on(node)[pod.uid].footprint)

    times = [
        [milliseconds(lambda it=it: turn_over(it)) for it in (quiet, busy)] for _ in range(rounds)
    ]
    without, beside = map(median, zip(*times, strict=True))
    print(f"a pod's end and the next: {without:.2f} ms alone, {beside:.2f} ms with 2,000 waiting")
    return beside / without


def _slowest_call(scheduler: Scheduler, nodes: Sequence[str], sizes: Sequence[float]) -> float:
    """Over filters of all nodes, the ticks after them, and steps of its search for victims."""
    containers = [container(f"c{at}", memory=int(size * GI)) for at, size in enumerate(sizes)]
    pod, times = unbound("hard", *containers, spec={"priority": 1}), []
    for _ in range(5):
        times.append(milliseconds(lambda: scheduler.filter(pod, nodes, 0, pick=True)))
        times += [milliseconds(lambda: scheduler.tick(0)) for _ in range(5)]
    times += timed(scheduler.room.find(pod.uid, Remedy.PREEMPT, 0), [])
    scheduler.pod_gone(pod.uid, 0)
    return max(times)


if __name__ == "__main__":
    typer.run(main)
