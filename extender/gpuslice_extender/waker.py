"""Wake the pods that we refused once there is room for them.

kube-scheduler retries a refused pod when a pod or node changes, or else after five minutes. It
does not watch Devices, knows nothing of holds, and may retry before our own watch has caught up.
Editing the pod makes it try again.
"""

import asyncio
import secrets
from typing import NamedTuple

import structlog
from cachetools import TTLCache
from msgspec.structs import replace

from gpuslice.domain import names
from gpuslice.domain.demand import Demand
from gpuslice.kube.api import Api, ApiError, KubeError
from gpuslice.kube.objects import Metadata
from gpuslice.kube.resources import PODS, is_name
from gpuslice.scheduling.ledger import Ledger

MAX_WAITING = 100_000
# Twice kube-scheduler's own retry period, at which a pod that still waits is remembered anew.
FORGET_SECONDS = 660
WAKES_PER_ROUND = 50

log = structlog.get_logger()


class _Waiting(NamedTuple):
    namespace: str
    name: str
    demand: Demand


async def touch(api: Api, namespace: str, name: str, **preconditions: str) -> None:
    """Change a pod, and so its resource version, in a way that means nothing."""
    metadata = {"annotations": {names.RETRY: secrets.token_hex(6)}, **preconditions}
    await api.patch(PODS, name, {"metadata": metadata}, namespace)


class Waker:
    def __init__(self, api: Api, ledger: Ledger) -> None:
        self._api = api
        self._ledger = ledger
        self._waiting: TTLCache[str, _Waiting] = TTLCache(MAX_WAITING, FORGET_SECONDS)
        self._nodes_to_check: set[str] = set()
        self._urgent: set[str] = set()

    def __len__(self) -> int:
        return len(self._waiting)

    def remember(self, pod: Metadata, demand: Demand) -> None:
        if demand.containers and pod.uid and is_name(pod.name) and is_name(pod.namespace):
            gpu_part = replace(demand, cpu_millis=0, ram_bytes=0)
            self._waiting[pod.uid] = _Waiting(pod.namespace, pod.name, gpu_part)

    def wake_soon(self, uid: str) -> None:
        """Have a remembered pod tried again, whether it seems to fit or not."""
        if uid in self._waiting:
            self._urgent.add(uid)

    def forget(self, uid: str) -> None:
        self._waiting.pop(uid, None)

    async def wake_those_that_fit(self) -> None:
        self._nodes_to_check |= self._ledger.take_roomier_nodes()
        nodes, self._nodes_to_check = list(self._nodes_to_check), set()
        self._urgent = {uid for uid in self._urgent if uid in self._waiting}
        if not self._waiting or not (nodes or self._urgent):
            return
        placer, waiting = self._ledger.placer, dict(self._waiting.items())
        demands = {pod.demand for pod in waiting.values()}
        fitting = {demand for demand in demands if nodes and placer.filter(demand, nodes)[0]}
        due = [uid for uid, pod in waiting.items() if uid in self._urgent or pod.demand in fitting]
        due.sort(key=lambda uid: uid not in self._urgent)
        # The first few may well take the room, and then the rest need not be disturbed.
        first = due[:WAKES_PER_ROUND]
        woken = await asyncio.gather(*(self._wake(uid, waiting[uid]) for uid in first))
        if woken.count(True) < len(due):
            self._nodes_to_check.update(nodes)

    async def _wake(self, uid: str, pod: _Waiting) -> bool:
        self.forget(uid)
        try:
            await touch(self._api, pod.namespace, pod.name, uid=uid)
        except KubeError as error:
            if isinstance(error, ApiError) and error.status in (404, 409, 422):
                return True
            log.warning("pod not woken", pod=f"{pod.namespace}/{pod.name}", error=str(error))
            self._waiting.setdefault(uid, pod)
            return False
        return True
