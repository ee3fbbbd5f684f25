"""Whether another GPU scheduler is installed, in which case its pods are left to it.

Neither KAI nor Run:ai holds a Lease by default, and their CRDs outlive them. Their own workloads
are the sign. One that is scaled to 0 still counts, since it may be back in a minute.
"""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from http import HTTPStatus

from gpuslice.domain import names
from gpuslice.kube.api import Api, ApiError, KubeError
from gpuslice.kube.informer import field_equals, list_all
from gpuslice.kube.objects import KubeObject
from gpuslice.kube.resources import DAEMON_SETS, DEPLOYMENTS, Resource
from gpuslice_extender.webhook.kai.fractions import AMOUNTS
from gpuslice_extender.webhook.new_pod import NewPod
from gpuslice_extender.webhook.spellings import ALIYUN_RESOURCES

KAI_SCHEDULERS = ("kai-scheduler", "runai-scheduler")
FRESH_SECONDS = 10.0


@dataclass(frozen=True)
class Peer:
    title: str
    resource: Resource
    # Each name with its namespace, or with none for any. The chart's role lists the names.
    workloads: tuple[tuple[str, str], ...]


KAI = Peer(
    "KAI or Run:ai",
    DEPLOYMENTS,
    (
        ("kai-operator", ""),
        ("kai-scheduler-default", ""),
        # Before KAI had an operator.
        ("scheduler", "kai-scheduler"),
        ("runai-operator", ""),
        ("runai-scheduler-default", ""),
    ),
)
ALIYUN = Peer("Alibaba's GPU sharing", DAEMON_SETS, (("gpushare-device-plugin-ds", ""),))


def peer_of(pod: NewPod, scheduler_name: str) -> Peer | None:
    """Who would serve the pod, if installed. Only we can serve one that asks in our words."""
    named, resources = pod.spec.scheduler_name, pod.resource_names()
    if named == scheduler_name or pod.asks_for(names.SLICE_RESOURCES):
        return None
    # Run:ai's own webhook may yet give it that scheduler's name.
    if named in KAI_SCHEDULERS or not pod.metadata.annotations.keys().isdisjoint(AMOUNTS):
        return KAI
    return ALIYUN if resources & ALIYUN_RESOURCES else None


class Peers:
    def __init__(self, api: Api, clock: Callable[[], float] = time.monotonic) -> None:
        self._api = api
        self._clock = clock
        self._known: dict[Peer, tuple[float, str]] = {}
        self._lock = asyncio.Lock()

    async def sign_of(self, peer: Peer) -> str:
        """Why it counts as installed, or empty. Raises KubeError only if that was never known."""
        async with self._lock:
            since, sign = self._known.get(peer, (None, ""))
            if since is None or self._clock() - since >= FRESH_SECONDS:
                try:
                    sign = await self._look(peer)
                except KubeError:
                    if since is None:
                        raise
                self._known[peer] = self._clock(), sign
            return sign

    async def _look(self, peer: Peer) -> str:
        plural = peer.resource.plural
        for name, namespace in peer.workloads:
            selector = field_equals("metadata.name", name)
            try:
                found = await list_all(self._api, peer.resource, KubeObject, namespace, selector)
            except ApiError as error:
                if error.status != HTTPStatus.FORBIDDEN:
                    raise
                return f"{peer.title} may be installed ({plural} may not be listed)"
            if found:
                return f"{peer.title} is installed ({plural[:-1]} {found[0].metadata.key})"
        return ""
