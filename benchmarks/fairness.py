"""How near teams come to their weights in a week, and what a large tree costs a decision."""

import gc
import random
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from fractions import Fraction
from itertools import count, product
from typing import Annotated, NamedTuple

import typer
from msgspec.structs import replace

from benchmarks.measure import Targets
from gpuslice.domain.footprint import Footprint
from gpuslice.domain.inventory import Share
from gpuslice.domain.names import NVIDIA_GPU
from gpuslice.domain.quantity import GI
from gpuslice.domain.quota_entries import parse_quota
from gpuslice.domain.team_quota import CARDS, TeamQuota
from gpuslice.scheduling.actions import MakeRoom, Wake
from gpuslice.scheduling.placer import Placer
from gpuslice.scheduling.pods import UnboundPod
from gpuslice.sim.timed.clock import Clock
from gpuslice.sim.timed.replay import replay
from gpuslice.sim.timed.scenario import Scenario
from gpuslice.sim.workload.jobs import TimedPod, Workload
from gpuslice.sim.workload.trace import TraceNode, TracePod
from tests.build import scheduler_with, unbound
from tests.stack import cards

HOUR, WEEK, NODES, CARDS_EACH = 3_600, 7 * 86_400, 8, 8
# Between events. The simulator's own clock is finer, and would take several times as long.
TICK_SECONDS = 150


class Team(NamedTuple):
    weight: int
    # In cards.
    least: int = 4
    sizes: Sequence[int] = (1,)
    # The mean run time of its jobs.
    hours: float = 6
    parent: str = ""


MIXES = {
    "alike jobs": {"a": Team(1), "b": Team(2), "c": Team(5)},
    "unlike sizes": {"a": Team(1), "b": Team(1, sizes=(2, 4)), "c": Team(2, sizes=(8,))},
    "unlike run times": {"a": Team(1, hours=48), "b": Team(1, hours=2), "c": Team(2, hours=12)},
    "gangs": {"a": Team(1), "b": Team(1, sizes=(16,)), "c": Team(1, sizes=(1, 8))},
    "pods that never end": {"a": Team(1, 4, hours=1e4), "b": Team(3, 12, hours=1e4)},
    "departments": {
        "a": Team(1, parent="one"),
        "b": Team(3, parent="one"),
        "c": Team(1, sizes=(1, 2), parent="two"),
    },
    "each job takes every card": {it: Team(1, 0, (64,), hours=8) for it in "ab"},
}


def main(
    seeds: int = 1,
    decisions: Annotated[int, typer.Option(help="For each tree.")] = 2_000,
    weeks: bool = True,
) -> None:
    targets = Targets()
    for name, teams in MIXES.items() if weeks else ():
        worst = max(_worst_miss(teams, seed) for seed in range(seeds))
        targets.at_most(f"{name}: percent by which a share is off its weight", worst, 5)
    if decisions:
        targets.at_most("a decision with 1,000 teams, over ten", _decision_ratio(decisions), 2)
    targets.finish()


def _quota(name: str, least: int, weight: int, parent: str = "") -> TeamQuota:
    quota = parse_quota(name, [name], {NVIDIA_GPU: least}, {})
    return replace(quota, parent=parent, weight={CARDS: Fraction(100 * weight)})


# A week in which every team always wants more.


class _WeekIsOverError(Exception):
    pass


def _worst_miss(teams: Mapping[str, Team], seed: int) -> float:
    """As a part of what was due. The first team comes a minute early, and takes every card."""
    parents = sorted({it.parent for it in teams.values()} - {""})
    quotas = [replace(_quota(it, 0, 1), namespaces=()) for it in parents]
    quotas += [_quota(name, it.least, it.weight, it.parent) for name, it in teams.items()]
    rng, borrowed = random.Random(seed), Counter[str]()
    pods = [
        pod
        for at, (name, team) in enumerate(teams.items())
        for pod in _jobs(rng, name, team, 60 * bool(at), _due(teams, name))
    ]

    class Meter(Clock):
        since, rates = 0.0, dict[str, float]()

        def next_tick(self, now: float) -> float:
            for name, rate in self.rates.items():
                borrowed[name] += round(rate * (min(now, WEEK) - self.since))
            if now >= WEEK:
                raise _WeekIsOverError
            used = {
                it.quota.name: it.used.get(CARDS, 0) for it in self._world.scheduler.view.teams()
            }
            self.since = now
            self.rates = {name: float(used[name]) - 100 * it.least for name, it in teams.items()}
            return min(now + TICK_SECONDS, WEEK)

    nodes = [TraceNode(name=f"n{at}", gpus=CARDS_EACH) for at in range(NODES)]
    with suppress(_WeekIsOverError):
        replay(Workload(nodes, pods, quotas), Placer(), Scenario(), seed, clock_for=Meter)
    shares = {name: borrowed[name] / borrowed.total() for name in teams}
    print("       ", ", ".join(f"{it} {shares[it]:.1%} of {_due(teams, it):.1%}" for it in teams))
    return max(100 * abs(shares[it] / _due(teams, it) - 1) for it in teams)


def _due(teams: Mapping[str, Team], name: str) -> float:
    """Departments have equal weights."""
    siblings = [it.weight for it in teams.values() if it.parent == teams[name].parent]
    return teams[name].weight / sum(siblings) / len({it.parent for it in teams.values()})


def _jobs(rng: random.Random, name: str, team: Team, start: int, due: float) -> Iterator[TimedPod]:
    """A backlog at once, and then somewhat more than it can get through."""
    capacity, work, asked = NODES * CARDS_EACH, 0.0, 0
    for number in count():
        size, seconds = rng.choice(team.sizes), rng.expovariate(1 / (team.hours * HOUR))
        work += size * seconds * ((asked := asked + size) > capacity + 8 * max(team.sizes))
        if (created := start + work / (1.1 * (team.least + due * capacity))) > WEEK:
            return
        for _ in range(-(-size // CARDS_EACH)):
            yield TimedPod(
                request=TracePod(gpus=min(size, CARDS_EACH), core=100, memory=100),
                created=int(created),
                run_time=int(seconds) + 1,
                team=name,
                gang=str(number) * (size > CARDS_EACH),
            )


# The cost of a decision.


class _Busy:
    """500 full nodes, with 2,000 pods waiting. Every level has a min, a max and a weight."""

    def __init__(self, fanouts: Sequence[int]) -> None:
        self._nodes = [f"n{at}" for at in range(500)]
        self._scheduler = scheduler_with(**{it: cards(it, *[80] * 8) for it in self._nodes})
        self._rng, self._uids, self._now = random.Random(0), count(), 0.0
        self._bound: list[UnboundPod] = []
        quotas = []
        for depth in range(1, len(fanouts) + 1):
            paths = ["-".join(map(str, it)) for it in product(*map(range, fanouts[:depth]))]
            least = 2_000 // len(paths)
            for name in paths:
                quota = _quota(name, least, self._rng.randint(1, 4), name.rpartition("-")[0])
                most = {CARDS: Fraction(100 * 8 * least)}
                quotas.append(
                    replace(quota, max=most, namespaces=(name,) * (depth == len(fanouts)))
                )
        self._scheduler.quotas_changed(quotas)
        self._pod = unbound("pod", gpu=100)
        for at in range(4_000):
            node = self._nodes[at // 8]
            shares = ((f"GPU-{node}-{at % 8}", Share(100, 80 * GI, 1)),)
            self._show(self._new(paths[at % len(paths)]), Footprint(node=node, shares=shares))
        for at in range(2_000):
            self._scheduler.pod_pending(self._new(paths[at % len(paths)]), True, 0)
        for _ in range(200):  # Until each has been searched for, and may have cards given back.
            self._tick(1.0)

    def decide(self) -> None:
        """A pod ends, the next in line is woken, filtered and bound, and another comes to wait."""
        old = self._bound.pop(self._rng.randrange(len(self._bound)))
        self._scheduler.pod_gone(old.uid, self._now)
        self._scheduler.pod_pending(self._new(old.namespace), True, self._now)
        for pod in self._tick(0.01):
            (node,) = self._scheduler.filter(pod, self._nodes, self._now, pick=True).nodes
            self._bind(pod, node)

    def _tick(self, seconds: float) -> list[UnboundPod]:
        """Scans for whom to make room count. The searches themselves are `benchmarks.room`'s."""
        self._now += seconds
        actions = self._scheduler.tick(self._now)
        for action in actions:
            if isinstance(action, MakeRoom):
                self._scheduler.room.done(action.pod.uid, self._now, helped=False)
        woken = (it.pod for it in actions if isinstance(it, Wake))
        return [it for it in woken if self._scheduler.view.has_room(it.uid)]

    def _new(self, team: str) -> UnboundPod:
        return replace(self._pod, uid=str(next(self._uids)), namespace=team)

    def _bind(self, pod: UnboundPod, node: str) -> None:
        self._scheduler.bind(pod, node, self._now)
        promise = self._scheduler.view.promise(pod.uid)
        assert promise
        self._show(pod, promise.footprint)

    def _show(self, pod: UnboundPod, footprint: Footprint) -> None:
        self._scheduler.pod_bound(pod.uid, footprint, namespace=pod.namespace, now=self._now)
        self._bound.append(pod)


def _decision_ratio(decisions: int) -> float:
    clusters, seconds = (_Busy([10]), _Busy([5, 5, 5, 8])), [0.0, 0.0]
    gc.freeze()  # As the extender does once it has listed the cluster.
    for _, (at, cluster) in product(range(decisions), enumerate(clusters)):
        start = time.process_time()
        cluster.decide()
        seconds[at] += time.process_time() - start
    few, many = (1e3 * it / decisions for it in seconds)
    print(f"        {few:.2f} ms with ten teams, {many:.2f} ms with 1,000 in four levels")
    return many / few


if __name__ == "__main__":
    typer.run(main)
