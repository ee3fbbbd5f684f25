"""The measurements. Each takes the contenders' arenas, and gives figures by what they measure."""

import random
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from statistics import fmean

from benchmarks.measure import peak_megabytes
from benchmarks.peers.arena import QUIET_SECONDS, Arena
from benchmarks.peers.figures import Figures
from benchmarks.peers.work import Round, named_arrivals, pod_of, rounds
from gpuslice.sim.cluster import ClusterError
from gpuslice.sim.workload.trace import Trace, TracePod

FILLED = "percent allocated when filled"
TURNING = "percent allocated with departures"
RATE = "pods bound a second"
MEMORY = "peak MB"
OVERSOLD = "cards oversold"
MISRECORDED = "pods bound without their cards"
# The rest may be waiting out a back-off.
TIMED_PART = 0.9
BINDS = {"a share": pod_of(percent=30), "a whole card": pod_of()}
CLAIMS = {
    "a pod of 1 card": ([pod_of()], False),
    "a pod of 8 cards": ([pod_of(8)], False),
    "16 pods of 1 card": ([pod_of()] * 16, False),
    "a gang of 4 pods of 8 cards": ([pod_of(8)] * 4, True),
}


def allocation(
    arenas: Sequence[Arena], figures: Figures, trace: Trace, seed: int, turnovers: float
) -> None:
    filling, turning = rounds(trace, seed, turnovers)

    def play(arena: Arena) -> None:
        arena.thaw()
        # The name under which each pod runs, since an evicted one comes back under another.
        current: dict[str, str] = {}
        evictions, percents = 0, []
        for each in (*filling, *turning):
            evictions += _play_round(arena, each, current)
            verdict = arena.verdict()
            percents.append(verdict.allocated_percent)
            figures.add(OVERSOLD, arena.label, verdict.oversold_cards)
            figures.add(MISRECORDED, arena.label, verdict.misrecorded_pods)
        arena.freeze()
        figures.add(FILLED, arena.label, percents[len(filling) - 1])
        if turning:
            figures.add(TURNING, arena.label, fmean(percents[len(filling) + len(turning) // 2 :]))
        figures.add("pods evicted", arena.label, evictions)

    # Nothing is timed here, and most of the time goes to waiting.
    with ThreadPoolExecutor() as pool:
        list(pool.map(play, arenas))


def _play_round(arena: Arena, each: Round, current: dict[str, str]) -> int:
    """Evicted pods are replaced, as by a controller, and counted. Refused ones are withdrawn."""
    if each.leaving:
        arena.remove([current.pop(name) for name in each.leaving])
        time.sleep(0.5)  # For every watch to see them go.
    current |= {name: name for name in each.arriving}
    arena.submit(each.arriving)
    evictions = 0

    def replace_evicted() -> bool:
        nonlocal evictions
        if evicted := arena.take_evicted():
            evictions += len(evicted)
            replacements = arena.named(arena.asked[name] for name in evicted)
            renamed = dict(zip(evicted, replacements, strict=True))
            current.update(
                {first: renamed[now] for first, now in current.items() if now in renamed}
            )
            arena.submit(replacements)
        return bool(evicted)

    if not arena.wait(lambda: not replace_evicted() and arena.is_settled(), 300):
        raise ClusterError(f"{arena.label} has not decided on {len(arena.waiting())} pods")
    arena.remove(arena.waiting())
    return evictions


def speed(
    arenas: Sequence[Arena], figures: Figures, trace: Trace, seed: int, pods: int, turns: int
) -> None:
    stream = named_arrivals(trace, seed)
    for _ in range(turns):
        batch = dict(islice(stream, pods))
        for arena in arenas:
            with arena.turn():
                before = arena.cpu_seconds()
                arena.queue_up(batch)
                started = time.monotonic()
                arena.thaw()
                times, timed = arena.await_bound(batch), round(TIMED_PART * pods)
                figures.add(RATE, arena.label, timed / (times[timed - 1] - started))
                spent = {name: now - before[name] for name, now in arena.cpu_seconds().items()}
            for name, seconds in spent.items():
                figures.add(f"CPU ms a pod, {name}", arena.label, 1e3 * seconds / pods)
    for arena in arenas:
        peaks = {name: peak_megabytes(it.pid) for name, it in arena.contender.processes.items()}
        for name, peak in peaks.items():
            figures.add(f"{MEMORY}, {name}", arena.label, peak)
        figures.add(MEMORY, arena.label, sum(peaks.values()))
        _add_faults(arena, figures)


def latency(arenas: Sequence[Arena], figures: Figures, gang: int, turns: int) -> None:
    for turn in range(turns):
        for arena in arenas:
            rng = random.Random(turn)
            with arena.turn():
                for what, pod in [*BINDS.items()] * 4:
                    time.sleep(0.2 + rng.random())  # To arrive at any point of KAI's cycle.
                    seconds = arena.time_to_bind(arena.named([pod]))
                    figures.add(f"ms to bind {what}", arena.label, 1e3 * seconds)
                members = arena.named([pod_of()] * gang)
                seconds = arena.time_to_bind(members, as_gang=True)
                what = "a gang" if arena.contender.has_gangs else "as many pods, with no gang"
                figures.add(f"seconds to bind {what}", arena.label, seconds)
                _add_faults(arena, figures)
                arena.remove(members)


def reclaim(arenas: Sequence[Arena], figures: Figures, cards: int, turns: int) -> None:
    """One team has every card, and the other asks for a part of its own half."""
    third = cards // 24 * 8
    borrowers = (
        [pod_of(4)] * (third // 4),
        [pod_of()] * (cards - 2 * third),
        [pod_of(percent=50)] * (2 * third),
    )
    for arena in arenas:
        for team in ("owner", "borrower"):
            arena.contender.add_team(team, cards // 2)
        with arena.turn():
            for pods in borrowers:
                _borrow(arena, pods)
    for _ in range(turns):
        for arena in arenas:
            with arena.turn():
                for what, (pods, as_gang) in CLAIMS.items():
                    claim = arena.named(pods)
                    seconds = arena.time_to_bind(claim, "owner", as_gang=as_gang)
                    time.sleep(QUIET_SECONDS)  # A late eviction counts too.
                    victims = [arena.asked[name] for name in arena.take_evicted()]
                    figures.add(f"seconds for {what}", arena.label, seconds)
                    figures.add(f"pods evicted for {what}", arena.label, len(victims))
                    volume = sum(pod.volume for pod in victims) / 100
                    figures.add(f"cards taken for {what}", arena.label, volume)
                    _add_faults(arena, figures)
                    arena.remove(claim)
                    for size in sorted(set(victims), key=lambda pod: -pod.volume):
                        _borrow(arena, [size] * victims.count(size))
                    time.sleep(random.random())


def _borrow(arena: Arena, pods: Sequence[TracePod]) -> None:
    named = arena.named(pods)
    arena.time_to_bind(named, "borrower")
    arena.mark_running(named)


def crash(arenas: Sequence[Arena], figures: Figures, cards: int, seed: int, kills: int) -> None:
    """Shares that ask for 130% of the cards, with the kills spread over the first 80% of them."""
    rng = random.Random(seed)
    pods = [pod_of(percent=rng.choice((20, 30, 50, 70, 80))) for _ in range(round(2.6 * cards))]
    for arena in arenas:
        burst = arena.named(pods)
        arena.queue_up(burst)
        arena.thaw()
        for kill in range(1, kills + 1):
            due = max(1.6 * cards * kill / kills, len(arena.bound(burst)) + 1)
            if not arena.wait(partial(_has_bound, arena, burst, due), 30):
                break
            arena.contender.kill()
            figures.add("pods bound at a kill", arena.label, len(arena.bound(burst)))
            arena.contender.start()
        # Longer than kube-scheduler's longest back-off.
        arena.wait(partial(arena.is_settled, quiet=11), 60)
        arena.freeze()
        undecided = set(arena.waiting()) - arena.watch.refused
        figures.add("pods undecided at the end", arena.label, len(undecided))
        figures.add("percent allocated", arena.label, arena.verdict().allocated_percent)
        _add_faults(arena, figures)


def _has_bound(arena: Arena, names: Iterable[str], least: float) -> bool:
    return len(arena.bound(names)) >= least


def _add_faults(arena: Arena, figures: Figures) -> None:
    verdict = arena.verdict()
    figures.add(OVERSOLD, arena.label, verdict.oversold_cards)
    figures.add(MISRECORDED, arena.label, verdict.misrecorded_pods)
