"""One contender on a control plane of its own, and what a benchmark can do to it."""

import os
import signal
import tempfile
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path

from benchmarks.manifests import in_parallel
from benchmarks.measure import cpu_seconds
from benchmarks.peers.contender import START_SECONDS, Contender
from benchmarks.peers.judge import Bound, Verdict, judge
from benchmarks.peers.watch import PodWatch
from benchmarks.peers.work import pod_of
from gpuslice.kube.api import Json
from gpuslice.sim.cluster import ClusterError, ControlPlane
from gpuslice.sim.workload.trace import TraceNode, TracePod
from tests.support.cluster import NAMESPACES

Entrant = Callable[[ControlPlane], Contender]

# Longer than KAI's cycle, and than kube-scheduler's first back-off.
QUIET_SECONDS = 2.5


class Arena:
    def __init__(self, contender: Contender, nodes: Sequence[TraceNode], watch: PodWatch) -> None:
        self.contender, self.label, self.watch = contender, contender.label, watch
        self.asked: dict[str, TracePod] = {}
        self._nodes, self._admin = nodes, contender.admin
        self._teams: dict[str, str] = {}
        self._removed: set[str] = set()
        self._numbers = count()

    def named(self, pods: Iterable[TracePod]) -> dict[str, TracePod]:
        return {f"extra-{next(self._numbers):06}": pod for pod in pods}

    def submit(
        self,
        pods: Mapping[str, TracePod],
        team: str = "default",
        *,
        as_gang: bool = False,
        admitted: bool = True,
    ) -> None:
        def create(manifest: Json) -> None:
            if admitted:
                self.contender.admit(manifest)
            self._admin.create(f"{NAMESPACES}/{team}/pods", manifest)

        manifests = [self.contender.manifest(name, pod, team) for name, pod in pods.items()]
        for manifest in manifests:
            # No kubelet would confirm that it has stopped.
            manifest["spec"]["terminationGracePeriodSeconds"] = 0
        if as_gang:
            self.contender.make_gang(f"gang-{next(self._numbers)}", manifests)
        self.asked |= pods
        self._teams |= dict.fromkeys(pods, team)
        in_parallel(create, manifests)

    def remove(self, names: Collection[str]) -> None:
        self._removed.update(names)
        in_parallel(lambda name: self._admin.discard(self._path(name)), names)

    def mark_running(self, names: Iterable[str]) -> None:
        status = {"status": {"phase": "Running"}}
        in_parallel(lambda name: self._admin.patch(f"{self._path(name)}/status", status), names)

    def take_evicted(self) -> list[str]:
        """The pods that the scheduler has removed since the last call."""
        evicted = sorted(self.watch.gone.copy() & self.asked.keys() - self._removed)
        self._removed.update(evicted)
        return evicted

    def bound(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name in self.watch.bound_at]

    def waiting(self) -> list[str]:
        present = self.asked.keys() - self._removed
        return [name for name in present if name not in self.watch.bound_at]

    def wait(self, done: Callable[[], object], seconds: float, interval: float = 0.05) -> bool:
        deadline = time.monotonic() + seconds
        while not done():
            if self.watch.failure:
                raise self.watch.failure
            for child in self.contender.processes.values():
                if not child.running:
                    raise child._failure(f"of {self.label} has ended")
            if time.monotonic() > deadline:
                return False
            time.sleep(interval)
        return True

    def await_bound(self, names: Collection[str]) -> list[float]:
        """The times of their Bindings, in order."""
        if not self.wait(lambda: len(self.bound(names)) == len(names), START_SECONDS):
            raise ClusterError(f"{self.label} bound {len(self.bound(names))} of {len(names)} pods")
        return sorted(self.watch.bound_at[name] for name in names)

    def is_settled(self, quiet: float = QUIET_SECONDS) -> bool:
        """Whether each pod is bound or refused, and the refused ones have had another try."""
        waiting = self.waiting()
        is_quiet = time.monotonic() > self.watch.changed_at + quiet
        return not waiting or (is_quiet and self.watch.refused.issuperset(waiting))

    def time_to_bind(
        self, pods: Mapping[str, TracePod], team: str = "default", *, as_gang: bool = False
    ) -> float:
        """From before the first pod's creation to the last Binding."""
        started = time.monotonic()
        self.submit(pods, team, as_gang=as_gang)
        return self.await_bound(pods)[-1] - started

    def verdict(self) -> Verdict:
        pods = (
            Bound(asked, node, self.contender.cards(pod))
            for pod in self._admin.list("/api/v1/pods")
            if (node := pod["spec"].get("nodeName"))
            and (asked := self.asked.get(pod["metadata"]["name"]))
        )
        return judge(self._nodes, pods)

    def cpu_seconds(self) -> dict[str, float]:
        children = self.contender.processes | {"API server": self.contender.plane._api_server}
        return {name: cpu_seconds(child.pid) for name, child in children.items()}

    def freeze(self) -> None:
        self._signal(signal.SIGSTOP)

    def queue_up(self, pods: Mapping[str, TracePod]) -> None:
        """Submit the pods to a frozen scheduler, so that their creation is not timed."""
        self.freeze()
        for name in self.contender.admitters:
            os.kill(self.contender.processes[name].pid, signal.SIGCONT)
        self.submit(pods, admitted=False)
        if not self.wait(self.contender.has_admitted_all, START_SECONDS, interval=1):
            raise ClusterError(f"{self.label} has not admitted its pods")

    def thaw(self) -> None:
        self._signal(signal.SIGCONT)

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Between its turns a contender is frozen, since KAI works even when nothing waits."""
        self.thaw()
        time.sleep(QUIET_SECONDS)
        yield
        time.sleep(QUIET_SECONDS)  # For its Events and other late writes.
        self.freeze()

    def _signal(self, number: int) -> None:
        for child in self.contender.processes.values():
            os.kill(child.pid, number)

    def _path(self, name: str) -> str:
        return f"{NAMESPACES}/{self._teams[name]}/pods/{name}"


@contextmanager
def arenas(entrants: Iterable[Entrant], nodes: Sequence[TraceNode]) -> Iterator[list[Arena]]:
    """Each has bound a pod, is empty again, and is frozen."""
    with ExitStack() as stack:
        yield [_open(stack, entrant, nodes) for entrant in entrants]


def _open(stack: ExitStack, entrant: Entrant, nodes: Sequence[TraceNode]) -> Arena:
    directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    contender = entrant(stack.enter_context(ControlPlane(directory)))
    stack.callback(contender.kill)
    contender.install(nodes)
    watch = PodWatch(contender.plane, contender.stand_in)
    stack.callback(watch.close)
    contender.start()
    arena = Arena(contender, nodes, watch)
    warm_up = arena.named([pod_of(), pod_of(percent=50)])
    arena.time_to_bind(warm_up)
    arena.remove(warm_up)
    arena.freeze()
    return arena
