"""Read from the API server what the ledger does not know: labels, ports, volumes and the like."""

from dataclasses import dataclass
from math import inf

import msgspec

from gpuslice.domain.text import is_name
from gpuslice.kube.api import Api
from gpuslice.kube.fit.needs import TargetNode, Unsettled
from gpuslice.kube.full_pod import FullPod, LivePod, find_pod
from gpuslice.kube.informer import field_equals, list_all
from gpuslice.kube.objects import Fields, KubeObject, Node
from gpuslice.kube.pods import UNFINISHED
from gpuslice.kube.resources import NODES, PODS, VOLUME_CLAIMS, Resource
from gpuslice.scheduling.pods import PendingPod
from gpuslice.scheduling.scheduler import Scheduler

CSI_NODES = Resource("/apis/storage.k8s.io/v1", "csinodes")
_NOMINATED = f"spec.nodeName=,status.nominatedNodeName!=,{UNFINISHED}"


class _ClaimSpec(Fields):
    access_modes: list[str] = []


class _Claim(KubeObject):
    spec: _ClaimSpec = msgspec.field(default_factory=_ClaimSpec)


class _VolumeCount(Fields):
    count: int | None = None


class _CsiDriver(Fields):
    allocatable: _VolumeCount = msgspec.field(default_factory=_VolumeCount)


class _CsiNodeSpec(Fields):
    drivers: list[_CsiDriver] | None = None


class _CsiNode(KubeObject):
    spec: _CsiNodeSpec = msgspec.field(default_factory=_CsiNodeSpec)


@dataclass(frozen=True)
class Surroundings:
    """What bears on a pod on whichever node."""

    # Those with a nominatedNodeName. kube-scheduler counts them there even if we keep no room.
    nominees: list[FullPod]
    # With the name of each one's node.
    unsettled: list[tuple[Unsettled, str]]
    exclusive_claims: frozenset[str]


class Surveyor:
    def __init__(self, api: Api, scheduler: Scheduler) -> None:
        self._api = api
        self._scheduler = scheduler
        # Else each of many replicas would read all those before it. By UID and node.
        self._unsettled: dict[tuple[str, str], Unsettled | None] = {}

    async def surroundings(self, pending: PendingPod, pod: FullPod) -> Surroundings:
        nominees = [
            other
            for other in await list_all(self._api, PODS, FullPod, field_selector=_NOMINATED)
            if other.spec.priority >= pod.spec.priority and other.metadata.uid != pod.metadata.uid
        ]
        self._unsettled = {
            key: self._unsettled.get(key) or await self._read_unsettled(*key)
            for key in self._scheduler.preemption.unsettled(pending).items()
        }
        unsettled = [(other, node) for (_, node), other in self._unsettled.items() if other]
        claims = await self._exclusive_claims(pod)
        if claims:
            # kube-scheduler takes a victim's claim of the same name, in any namespace, for ours.
            selector = f"spec.nodeName!=,{UNFINISHED}"
            unsettled += [
                (Unsettled(other, {}), other.spec.node_name)
                for other in await list_all(
                    self._api, PODS, FullPod, pod.metadata.namespace, selector
                )
                if claims.intersection(other.volume_claims)
            ]
        return Surroundings(nominees, unsettled, claims)

    async def target(
        self, pending: PendingPod, pod: FullPod, name: str, around: Surroundings
    ) -> TargetNode | None:
        node = await self._node(name)
        if node is None:
            return None
        arriving = {
            other.metadata.uid: other
            for other in around.nominees
            if other.status.nominated_node_name == name
        }
        # Before the list, so that a pod which is bound meanwhile is in at least one of the two.
        for uid in self._scheduler.preemption.ahead_of(pending, name).keys() - arriving:
            if other := await self._unbound(uid):
                arriving[uid] = other
        selector = f"{field_equals('spec.nodeName', name)},{UNFINISHED}"
        bound = await list_all(self._api, PODS, LivePod, field_selector=selector)
        for other in bound:
            arriving.pop(other.metadata.uid, None)
        return TargetNode(
            node=node,
            bound=bound,
            arriving=list(arriving.values()),
            unsettled=[other for other, its_node in around.unsettled if its_node != name],
            exclusive_claims=around.exclusive_claims,
            volume_limit=await self._volume_limit(name) if pod.volume_claims or pod.disks else inf,
        )

    async def _node(self, name: str) -> Node | None:
        body = await self._api.find(NODES, name)
        return None if body is None else msgspec.json.decode(body, type=Node)

    async def _unbound(self, uid: str) -> FullPod | None:
        pod = self._scheduler.pods.get(uid)
        if pod is None or not (is_name(pod.spec.namespace) and is_name(pod.spec.name)):
            return None
        return await find_pod(self._api, pod.spec.namespace, pod.spec.name, uid)

    async def _read_unsettled(self, uid: str, node_name: str) -> Unsettled | None:
        pod, node = await self._unbound(uid), await self._node(node_name)
        return Unsettled(pod, node.metadata.labels) if pod and node else None

    async def _exclusive_claims(self, pod: FullPod) -> frozenset[str]:
        exclusive = set()
        for key in pod.volume_claims:
            namespace, _, name = key.partition("/")
            body = await self._api.find(VOLUME_CLAIMS, name, namespace) if is_name(name) else None
            if (
                body
                and "ReadWriteOncePod" in msgspec.json.decode(body, type=_Claim).spec.access_modes
            ):
                exclusive.add(key)
        return frozenset(exclusive)

    async def _volume_limit(self, node: str) -> float:
        body = await self._api.find(CSI_NODES, node)
        drivers = msgspec.json.decode(body, type=_CsiNode).spec.drivers if body else None
        counts = (driver.allocatable.count for driver in drivers or ())
        return min((count for count in counts if count is not None), default=inf)
