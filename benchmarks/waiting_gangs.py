"""The longest that gangs and teams keep the scheduling core from other pods, with no cluster."""

import gc
from collections.abc import Iterator

import typer
from msgspec.structs import replace

from benchmarks.measure import Targets, milliseconds
from gpuslice.domain import names
from gpuslice.domain.footprint import Footprint
from gpuslice.domain.gang import Membership
from gpuslice.domain.inventory import Share
from gpuslice.domain.quantity import GI
from gpuslice.domain.quota_entries import parse_quota
from gpuslice.domain.steps import finish
from gpuslice.scheduling.promise import State
from gpuslice.scheduling.scheduler import Scheduler
from tests.build import scheduler_with, unbound
from tests.stack import cards

MEMBERS = 200


def main(nodes: int = 5_000) -> None:
    for title, times in {
        "200 members of a node each, in free room": _plan(nodes, 800),
        "200 members of 10% each, in free room": _plan(nodes, 10),
    }.items():
        calls = list(times)
        print(f"{title}: {sum(calls):.0f} ms in all, and {max(calls):.0f} ms at a time")
    targets = Targets()
    for title, times in {
        "pods end while 500 gangs wait": _churn_beside_gangs(nodes),
        "pods end while 2,000 sizes wait at a max": _churn_at_a_max(nodes),
    }.items():
        targets.at_most(f"slowest call in ms, {title}", max(times), 100)
    targets.finish()


def _cluster(size: int, full: int) -> Scheduler:
    """Team blue has a pod on each card of the `full` first nodes."""
    gc.unfreeze()
    scheduler = scheduler_with(**{f"n{at}": cards(f"n{at}", *[80] * 8) for at in range(size)})
    for at in range(8 * full):
        node, card = f"n{at // 8}", f"GPU-n{at // 8}-{at % 8}"
        footprint = Footprint(node=node, shares=((card, Share(100, 80 * GI, 1)),))
        scheduler.pod_bound(f"blue-{at}", footprint, namespace="blue")
    finish(scheduler.warm_up())
    scheduler.tick(0)
    gc.collect()
    gc.freeze()  # As the extender does once it has listed the cluster.
    return scheduler


def _add_gang(scheduler: Scheduler, name: str, size: int, percent: int) -> None:
    member = unbound(name, gpu=percent)
    membership = Membership(name=f"default/{name}", minimum=size)
    for at in range(size):
        scheduler.pod_pending(replace(member, uid=f"{name}-{at}", membership=membership), True, 0)


def _plan(nodes: int, percent: int) -> Iterator[float]:
    scheduler = _cluster(nodes, nodes // 2)
    _add_gang(scheduler, "job", MEMBERS, percent)
    yield milliseconds(lambda: scheduler.tick(0))
    assert len(scheduler.view.promises(State.HELD)) == MEMBERS


def _churn(scheduler: Scheduler) -> Iterator[float]:
    for at in range(50):
        scheduler.pod_gone(f"blue-{8 * at}", at)
        yield from (milliseconds(lambda at=at: scheduler.tick(at)) for _ in range(3))


def _churn_beside_gangs(nodes: int) -> Iterator[float]:
    scheduler = _cluster(nodes, nodes)
    for at in range(500):
        _add_gang(scheduler, f"job{at}", 2 + at % 16, 800)
    yield from _churn(scheduler)


def _churn_at_a_max(nodes: int) -> Iterator[float]:
    scheduler = _cluster(nodes, nodes // 2)
    scheduler.quotas_changed([parse_quota("blue", ["blue"], {}, {names.NVIDIA_GPU: 4 * nodes})])
    scheduler.tick(0)
    for at in range(2_000):
        pod = unbound(f"waiting-{at}", memory=f"{41 * 1024 + at}Mi")
        scheduler.pod_pending(replace(pod, namespace="blue"), True, 0)
    yield from _churn(scheduler)


if __name__ == "__main__":
    typer.run(main)
