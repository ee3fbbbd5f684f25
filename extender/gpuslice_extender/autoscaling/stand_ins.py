"""Keep one stand-in for each pod that needs a new node, and no others.

A stand-in is named after its content. So a new leader adopts those that are still right.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Mapping
from http import HTTPStatus

from cachetools import TTLCache

from gpuslice.domain import names
from gpuslice.domain.node_rules import NodeRules
from gpuslice.kube.api import Api, ApiError, Json, KubeError, unless_gone
from gpuslice.kube.autoscalers import digest, is_stand_in
from gpuslice.kube.claims import rules_of_claim
from gpuslice.kube.events import EventRecorder
from gpuslice.kube.full_pod import FullPod
from gpuslice.kube.lease import read_lease
from gpuslice.kube.objects import Metadata
from gpuslice.kube.resources import LEASES, PODS
from gpuslice.runtime.process import run_together
from gpuslice.runtime.workqueue import WorkQueue
from gpuslice.scheduling.need import Need
from gpuslice_extender import metrics
from gpuslice_extender.autoscaling.stand_in import stand_in

COUNT_SECONDS = 1.0
WORKERS = 8
_CLAIM_SECONDS = 30.0
_DEFAULT_NAMESPACE = "kube-system"
# cluster-autoscaler by default adds no node for a pod below this priority.
_EXPENDABLE_BELOW = -10
# The autoscalers act on this, and no scheduler is there to write it.
_UNSCHEDULABLE = {
    "type": "PodScheduled",
    "status": "False",
    "reason": "Unschedulable",
    "message": "It asks a node autoscaler for a waiting pod's GPU room, and never runs.",
}


class StandIns:
    def __init__(
        self,
        api: Api,
        needs: Callable[[Mapping[str, float], float], list[Need]] | None,
        events: EventRecorder,
        lease: tuple[str, str] | None,
        why_closed: Callable[[], str | None],
    ) -> None:
        """Without `needs` to count, it only removes those that are left over."""
        self._api = api
        self._needs = needs
        self._events = events
        self._lease = lease
        self._namespace = lease[0] if lease else _DEFAULT_NAMESPACE
        self._why_closed = why_closed
        self._queue = WorkQueue(self._reconcile, WORKERS)
        # By UID.
        self._waiting: dict[str, FullPod] = {}
        self._since: dict[str, float] = {}
        # By name: each that should exist with its pod, and whether each that does is unschedulable.
        self._wanted: dict[str, tuple[Json, Metadata]] = {}
        self._existing: dict[str, bool] = {}
        self._claims: TTLCache[str, NodeRules] = TTLCache(4_096, _CLAIM_SECONDS)
        # Whether `_wanted` has been worked out since we took the lead.
        self._counted = False

    def pod_changed(self, pod: FullPod, *, may_get_stand_in: bool) -> None:
        metadata = pod.metadata
        if is_stand_in(pod) and self._is_ours(metadata.namespace, metadata.name):
            self._existing[metadata.name] = bool(pod.unschedulable)
            self._queue.add(metadata.name)
        elif may_get_stand_in and pod.unschedulable and pod.spec.priority >= _EXPENDABLE_BELOW:
            self._waiting[metadata.uid] = pod
            self._since.setdefault(metadata.uid, time.monotonic())
        elif self._waiting.pop(metadata.uid, None):
            del self._since[metadata.uid]

    def pod_gone(self, key: str, uid: str) -> None:
        namespace, _, name = key.partition("/")
        if self._is_ours(namespace, name):
            self._existing.pop(name, None)
            self._queue.add(name)
        elif self._waiting.pop(uid, None):
            del self._since[uid]

    async def run(self) -> None:
        await run_together(self._queue.run(), self._count_for_ever())

    def _is_ours(self, namespace: str, name: str) -> bool:
        return namespace == self._namespace and name.startswith(f"{names.STAND_IN_SCHEDULER}-")

    async def _count_for_ever(self) -> None:
        while True:
            await asyncio.sleep(COUNT_SECONDS)
            if self._why_closed():
                self._wanted, self._counted = {}, False
            else:
                await self._count()
            metrics.STAND_INS.set(len(self._wanted))

    async def _count(self) -> None:
        needs = self._needs(self._since, time.monotonic()) if self._needs else []
        wanted, copies = {}, Counter[str]()
        for index, need in enumerate(needs):
            if (pod := self._waiting.get(need.pod.uid)) and (body := await self._body(need, pod)):
                copies[kind := digest(body)] += 1
                wanted[f"{names.STAND_IN_SCHEDULER}-{kind}-{copies[kind]}"] = body, pod.metadata
            if not index % 50:
                await asyncio.sleep(0)
        before = self._wanted.keys() if self._counted else self._existing.keys() - wanted.keys()
        self._wanted, self._counted = wanted, True
        # The old ones go first, since the autoscaler would add old and new together.
        for name in (*before - wanted.keys(), *wanted.keys() - before):
            self._queue.add(name)

    async def _body(self, need: Need, pod: FullPod) -> Json | None:
        try:
            return stand_in(need, pod, [await self._rules_of(it) for it in pod.volume_claims])
        except KubeError as error:
            self._events.warn("Pod", pod.metadata, "StandInFailed", str(error))
            return None

    async def _rules_of(self, claim: str) -> NodeRules:
        if (rules := self._claims.get(claim)) is None:
            rules = self._claims[claim] = await rules_of_claim(self._api, claim)
        return rules

    async def _reconcile(self, name: str) -> None:
        if self._why_closed() or not self._counted:
            self._counted = False  # The next count looks at all of them again.
            return
        if name not in self._wanted:
            if name in self._existing:
                await unless_gone(self._api.delete(PODS, name, self._namespace))
        elif name not in self._existing:
            await self._create(name, *self._wanted[name])
        elif not self._existing[name]:
            body = {"status": {"conditions": [_UNSCHEDULABLE]}}
            await unless_gone(
                self._api.patch(PODS, name, body, self._namespace, subresource="status")
            )

    async def _create(self, name: str, body: Json, pod: Metadata) -> None:
        metadata = body["metadata"] | {"name": name, "ownerReferences": await self._owned_by()}
        try:
            await self._api.create(PODS, body | {"metadata": metadata}, self._namespace)
        except KubeError as error:
            if not (isinstance(error, ApiError) and error.status == HTTPStatus.CONFLICT):
                message = f"no node can be asked for, as its stand-in was refused: {error}"
                self._events.warn("Pod", pod, "StandInFailed", message)
                raise
        message = f"the stand-in {self._namespace}/{name} asks the autoscaler for a node"
        self._events.note("Pod", pod, "StandInCreated", message)

    async def _owned_by(self) -> list[Json]:
        """The scheduler's Lease, so that stand-ins go when gpuslice is uninstalled."""
        lease = await read_lease(self._api, *self._lease) if self._lease else None
        owner = {"apiVersion": LEASES.api_version, "kind": "Lease"}
        return [owner | {"name": lease.metadata.name, "uid": lease.metadata.uid}] if lease else []
