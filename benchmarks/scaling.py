"""How long counting for an autoscaler keeps the scheduling core from other pods."""

import random

import typer
from msgspec.structs import replace

from benchmarks.measure import Targets, milliseconds
from benchmarks.room import filled_cluster, filter_call
from gpuslice.domain.gang import Membership
from gpuslice.scheduling.scaling.shortage import WAIT_SECONDS
from gpuslice.scheduling.scheduler import Scheduler
from tests.build import unbound

# By title: the number of single pods, and that of gangs and of their members.
WAITING = {
    "no pod waits": (0, 0, 0),
    "5,000 pods of 40 sizes wait": (5_000, 0, 0),
    "100 gangs of 16 wait": (0, 100, 16),
    "a gang of 1,000 waits": (0, 1, 1_000),
}


def main(nodes: int = 5_000, seed: int = 42) -> None:
    targets, rng = Targets(), random.Random(seed)
    scheduler = filled_cluster(nodes, list(range(30, 71)), 0.01, rng)
    call = filter_call(scheduler)
    print(f"a filter call on all nodes: {call:.1f} ms")
    times = {title: _count(scheduler, *waiting, rng) for title, waiting in WAITING.items()}
    for title, took in times.items():
        print(f"{title}: {took:.0f} ms, or {took / call:.0f} filter calls")
    targets.at_most("longest count in ms", max(times.values()), 250)
    targets.finish()


def _count(scheduler: Scheduler, pods: int, gangs: int, members: int, rng: random.Random) -> float:
    sizes = {percent: unbound("pod", gpu=percent) for percent in range(61, 101)}
    specs = [replace(sizes[rng.randint(61, 100)], uid=f"pod-{at}") for at in range(pods)]
    for gang in range(gangs):
        member = replace(
            unbound("pod", gpu=400), membership=Membership(name=f"default/{gang}", minimum=members)
        )
        specs += [replace(member, uid=f"{gang}-{at}") for at in range(members)]
    shortage, waiting = scheduler.shortage, {it.uid: 0.0 for it in specs}
    shortage.needs({}, 0)
    for spec in specs:
        scheduler.pod_pending(spec, True, 0)
    took = min(milliseconds(lambda: shortage.needs(waiting, WAIT_SECONDS)) for _ in range(3))
    for uid in waiting:
        scheduler.pod_gone(uid, 0)
    return took


if __name__ == "__main__":
    typer.run(main)
