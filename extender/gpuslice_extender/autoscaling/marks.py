"""Annotate pods and nodes, so that an autoscaler acts on stand-ins alone and removes no slice."""

import asyncio
from collections.abc import Callable

from gpuslice.domain import names
from gpuslice.kube.api import Api, ApiError, Json, unless_gone
from gpuslice.kube.autoscalers import KEPT, NEVER, SCALE_UP_DELAY, is_kept_by_others, keep_node
from gpuslice.kube.objects import Metadata, Pod
from gpuslice.kube.resources import NODES, PODS
from gpuslice.runtime.process import run_together
from gpuslice.runtime.workqueue import WorkQueue
from gpuslice.scheduling.view import View

LOOK_SECONDS = 1.0
WORKERS = 4


class PodMarks:
    """The webhook marks new pods. This is for those from before, and for undoing it."""

    def __init__(self, api: Api, why_closed: Callable[[], str | None], *, enabled: bool) -> None:
        self._api = api
        self._why_closed = why_closed
        self._enabled = enabled
        self._queue = WorkQueue(self._write, WORKERS)
        # By the pod's key.
        self._patches: dict[str, Json] = {}

    def pod_changed(self, pod: Pod, *, has_slices: bool, may_get_stand_in: bool) -> None:
        metadata, patch = pod.metadata, Json()
        labelled = metadata.labels.get(names.HAS_SLICES) == "true"
        hidden = metadata.annotations.get(SCALE_UP_DELAY) == NEVER
        # Not while it is being scheduled, since an edit would only slow that down.
        hide = may_get_stand_in and pod.unschedulable
        if (has_slices or hide) and not labelled:
            patch["labels"] = {names.HAS_SLICES: "true"}
        if hide and not hidden:
            patch["annotations"] = {SCALE_UP_DELAY: NEVER}
        elif hidden and labelled and pod.unschedulable and not self._enabled:
            patch["annotations"] = {SCALE_UP_DELAY: None}
        if patch:
            self._patches[metadata.key] = {"metadata": {"uid": metadata.uid, **patch}}
            self._queue.add(metadata.key)
        else:
            self.pod_gone(metadata.key)

    def pod_gone(self, key: str) -> None:
        self._patches.pop(key, None)

    async def run(self) -> None:
        await self._queue.run()

    async def _write(self, key: str) -> None:
        while self._why_closed():  # noqa: ASYNC110
            await asyncio.sleep(LOOK_SECONDS)
        if patch := self._patches.get(key):
            namespace, _, name = key.partition("/")
            await unless_gone(self._api.patch(PODS, name, patch, namespace))


class NodeMarks:
    def __init__(
        self, api: Api, view: View, why_closed: Callable[[], str | None], *, enabled: bool
    ) -> None:
        self._api = api
        self._view = view
        self._why_closed = why_closed
        self._enabled = enabled
        self._queue = WorkQueue(self._write, WORKERS)
        self._nodes: dict[str, Metadata] = {}
        # Whether each node was busy when it was last queued.
        self._busy: dict[str, bool] = {}
        self.kept_by_others: set[str] = set()

    def node_changed(self, node: Metadata) -> None:
        self.node_gone(node.name)
        if self._enabled or KEPT in node.annotations:
            self._nodes[node.name] = node
        if is_kept_by_others(node.annotations):
            self.kept_by_others.add(node.name)

    def node_gone(self, name: str) -> None:
        self._nodes.pop(name, None)
        self._busy.pop(name, None)
        self.kept_by_others.discard(name)

    async def run(self) -> None:
        await run_together(self._queue.run(), self._look_for_ever())

    async def _look_for_ever(self) -> None:
        while True:
            await asyncio.sleep(LOOK_SECONDS)
            for name in () if self._why_closed() else self._nodes:
                if self._busy.get(name) != (busy := self._is_busy(name)):
                    self._busy[name] = busy
                    self._queue.add(name)

    def _is_busy(self, name: str) -> bool:
        return self._enabled and self._view.is_occupied(name)

    async def _write(self, name: str) -> None:
        if self._why_closed() or (node := self._nodes.get(name)) is None:
            self._busy.pop(name, None)
        elif changes := keep_node(node.annotations, busy=self._is_busy(name)):
            # As it was read, so that what someone has just set is not taken for ours.
            metadata = {"resourceVersion": node.resource_version, "annotations": changes}
            try:
                await self._api.patch(NODES, name, {"metadata": metadata})
            except ApiError as error:
                if error.status not in (404, 409):  # The watch will tell of either.
                    raise
