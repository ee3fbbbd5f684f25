"""Gathers waiting pods into a batch, plans for it, and writes each node's spec."""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import structlog
from prometheus_client import Counter, Gauge

from gpuslice.domain.errors import UserError
from gpuslice.domain.sharing.annotations import AnnotationError, Spec, is_partitioned, spec_patch
from gpuslice.domain.sharing.planner import SitePlan, Waiting, plan_partitions
from gpuslice.domain.sharing.profiles import profile_of
from gpuslice.kube.api import Api, KubeError
from gpuslice.kube.events import EventRecorder
from gpuslice.kube.fit.totals import node_objection
from gpuslice.kube.informer import Store
from gpuslice.kube.objects import Node
from gpuslice.kube.pods import UNFINISHED
from gpuslice.kube.resources import NODES, PODS
from gpuslice_reconciler.partitioning.views import (
    NodeLayout,
    PlannedPod,
    is_cleared,
    layout_of,
    waiting,
)

MAX_BATCH_PODS = 500
# A steady stream of pods closes a batch after this many quiet periods.
_LONGEST_BATCH = 5

_PLANS = Counter("gpuslice_partition_plans", "Partitioning plans written to nodes.")
_UNPLANNED = Gauge("gpuslice_partition_unplanned_pods", "Waiting pods that no plan can serve.")
_STUCK = Gauge("gpuslice_partition_stuck_nodes", "Nodes that have not finished a plan in time.")

log = structlog.get_logger()


@dataclass(frozen=True, kw_only=True)
class PartitionTimes:
    batch_seconds: float = 2
    idle_seconds: float = 300
    stuck_seconds: float = 120

    def __post_init__(self) -> None:
        for name, seconds in vars(self).items():
            if not 0.1 <= seconds <= 1e7:
                flag = f"--partition-{name.replace('_', '-')}"
                raise UserError(f"{flag}: {seconds} is not from 0.1 to 10000000")


class Partitioner:
    def __init__(self, api: Api, events: EventRecorder, times: PartitionTimes) -> None:
        self._api = api
        self._events = events
        self._times = times
        self._pods = Store(api, PODS, PlannedPod, self._pod_changed, field_selector=UNFINISHED)
        self._needed = asyncio.Event()
        self._nodes: dict[str, Node] = {}
        self._layouts: dict[str, NodeLayout] = {}
        self._waiting: dict[str, Waiting] = {}
        self._changed = asyncio.Event()
        self._last_arrival = 0.0
        self._idle_since: dict[tuple[str, int], float] = {}
        self._unfinished_since: dict[tuple[str, str], float] = {}

    def node_changed(self, name: str, node: Node | None) -> None:
        self._nodes.pop(name, None)
        self._layouts.pop(name, None)
        if node is None or not is_partitioned(node.metadata.labels):
            return
        self._needed.set()
        self._changed.set()
        try:
            if layout := layout_of(node):
                self._nodes[name], self._layouts[name] = node, layout
                for key in [key for key in self._idle_since if key[0] == name]:
                    if key[1] not in layout.unused:
                        del self._idle_since[key]
        except AnnotationError as error:
            self._events.warn("Node", node.metadata, "PartitioningFailed", str(error))

    async def watch(self) -> None:
        """Pods are watched only once some node is labelled for partitioning."""
        await self._needed.wait()
        await self._pods.run()

    async def work(self) -> None:
        await self._pods.synced.wait()
        while True:
            await self._gather()
            self._changed.clear()
            await self._plan()
            # Timers, and room freed by other pods, raise no change.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_LONGEST_BATCH * self._times.batch_seconds):
                    await self._changed.wait()

    def _pod_changed(self, key: str) -> None:
        pod, known = self._pods.objects.get(key), self._waiting.pop(key, None)
        found = waiting(pod) if pod else None
        if pod and isinstance(found, str):
            self._events.warn("Pod", pod.metadata, "NotPartitioned", found)
        elif pod and isinstance(found, Waiting) and is_cleared(pod):
            self._waiting[key] = found
            if known is None:
                self._last_arrival = time.monotonic()
                self._changed.set()

    async def _gather(self) -> None:
        quiet = self._times.batch_seconds
        for _ in range(2 * _LONGEST_BATCH):
            await asyncio.sleep(quiet / 2)
            if time.monotonic() - self._last_arrival >= quiet:
                return

    async def _plan(self) -> None:
        now, nodes, layouts = time.monotonic(), dict(self._nodes), dict(self._layouts)
        for name in self._stuck(now):
            del layouts[name]
        plans = await self._choose(nodes, layouts) if self._waiting else {}
        _UNPLANNED.set(max(0, len(self._waiting) - sum(len(plan.pods) for plan in plans.values())))
        self._idle_since = {
            (name, index): self._idle_since.get((name, index), now)
            for name, layout in layouts.items()
            for index in layout.unused - set(plans[name].cards if name in plans else ())
        }
        returned = defaultdict[str, set[int]](set)
        for (name, index), since in self._idle_since.items():
            if now - since >= self._times.idle_seconds:
                returned[name].add(index)
        await asyncio.gather(
            *(
                self._write(nodes[name], layout.next_spec(plans.get(name), returned[name]))
                for name, layout in layouts.items()
            )
        )

    def _stuck(self, now: float) -> list[str]:
        """Nodes to leave out, so that their pods are planned for elsewhere."""
        unfinished = [(name, it.finished) for name, it in self._layouts.items() if not it.settled]
        self._unfinished_since = {key: self._unfinished_since.get(key, now) for key in unfinished}
        limit = self._times.stuck_seconds
        stuck = [name for (name, _), since in self._unfinished_since.items() if now - since > limit]
        for name in stuck:
            message = f"the agent has not finished its plan in {limit:g} s; see the agent's log"
            self._events.warn("Node", self._nodes[name].metadata, "PartitioningStuck", message)
        _STUCK.set(len(stuck))
        return stuck

    async def _choose(
        self, nodes: Mapping[str, Node], layouts: Mapping[str, NodeLayout]
    ) -> dict[str, SitePlan]:
        pods = dict(self._pods.objects)
        running = defaultdict[str, list[PlannedPod]](list)
        for pod in pods.values():
            running[pod.spec.node_name].append(pod)

        def may_run(key: str, node: str, others: Sequence[str]) -> bool:
            neighbours = [*running[node], *(pods[other] for other in others)]
            objection = node_objection(pods[key], nodes[node], neighbours, _is_partition)
            return not objection and is_cleared(pods[key], nodes[node])

        sites = {name: layout.site for name, layout in layouts.items()}
        batch = [self._waiting[key] for key in pods if key in self._waiting]
        # In a thread, so that a long search does not cost us the Lease.
        return await asyncio.to_thread(plan_partitions, sites, batch, may_run, MAX_BATCH_PODS)

    async def _write(self, node: Node, spec: Spec) -> None:
        metadata = node.metadata
        if patch := spec_patch(metadata.annotations, spec, int(time.time())):
            body = {"annotations": patch, "resourceVersion": metadata.resource_version}
            try:
                await self._api.patch(NODES, metadata.name, {"metadata": body})
            except KubeError as error:
                log.info("plan not written yet", node=metadata.name, error=str(error))
                return
            _PLANS.inc()
            log.info("plan written", node=metadata.name, changes=patch)


def _is_partition(resource: str) -> bool:
    return profile_of(resource) is not None
