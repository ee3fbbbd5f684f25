"""Read from the API server what the books do not know: labels, ports, volumes and the like."""

from collections.abc import Collection, Mapping
from math import inf

import msgspec

from gpuslice.domain.node_rules import NodeRules
from gpuslice.domain.text import is_name
from gpuslice.kube import dra
from gpuslice.kube.api import Api
from gpuslice.kube.claims import rules_of_claim
from gpuslice.kube.fit.budgets import Budget
from gpuslice.kube.fit.device_claims import DeviceClaims
from gpuslice.kube.full_pod import FullPod, LivePod, find_pod
from gpuslice.kube.informer import field_equals, list_all
from gpuslice.kube.objects import Fields, KubeObject, Node
from gpuslice.kube.pods import UNFINISHED
from gpuslice.kube.resources import DISRUPTION_BUDGETS, NODES, PODS, VOLUME_CLAIMS, Resource
from gpuslice.kube.salvage import decode_object
from gpuslice.scheduling.pods import UnboundPod
from gpuslice.scheduling.promise import Promise

CSI_NODES = Resource("/apis/storage.k8s.io/v1", "csinodes")
_NOMINATED = f"spec.nodeName=,status.nominatedNodeName!=,{UNFINISHED}"
# More pods than this are read by listing their namespaces.
_FEW = 8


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


class Reader:
    """It reads each thing once, so make one for each claim."""

    def __init__(self, api: Api) -> None:
        self.api = api
        self._nodes: dict[str, Node | None] = {}
        self._on_node: dict[str, Collection[FullPod]] = {}
        self._in_namespace: dict[str, Collection[FullPod]] = {}
        self._unbound: dict[str, FullPod | None] = {}
        self._nominees: Collection[FullPod] | None = None
        self._budgets: dict[str, list[Budget]] = {}
        self._rules: dict[str, NodeRules] = {}
        self._exclusive: dict[str, bool] = {}
        self._device_claims: DeviceClaims | None = None

    async def node(self, name: str) -> Node | None:
        if name not in self._nodes:
            body = await self.api.find(NODES, name) if is_name(name) else None
            self._nodes[name] = None if body is None else decode_object(body, Node)
        return self._nodes[name]

    async def pods_on(self, node: str) -> Collection[FullPod]:
        if node not in self._on_node:
            selector = f"{field_equals('spec.nodeName', node)},{UNFINISHED}"
            self._on_node[node] = await list_all(self.api, PODS, LivePod, field_selector=selector)
        return self._on_node[node]

    async def pods_in(self, namespace: str) -> Collection[FullPod]:
        if namespace not in self._in_namespace and is_name(namespace):
            pods = await list_all(self.api, PODS, LivePod, namespace, UNFINISHED)
            self._in_namespace[namespace] = pods
        return self._in_namespace.get(namespace, ())

    async def nominees(self) -> Collection[FullPod]:
        """Those with a nominatedNodeName. kube-scheduler counts them even if we keep no room."""
        if self._nominees is None:
            self._nominees = await list_all(self.api, PODS, FullPod, field_selector=_NOMINATED)
        return self._nominees

    async def unbound(self, pods: Collection[UnboundPod]) -> dict[str, FullPod]:
        """By UID, those that exist."""
        unread = [it for it in pods if it.uid not in self._unbound]
        for namespace in sorted({it.namespace for it in unread}) if len(unread) > _FEW else ():
            self._unbound |= {it.metadata.uid: it for it in await self.pods_in(namespace)}
        for pod in unread:
            if pod.uid not in self._unbound and is_name(pod.namespace) and is_name(pod.name):
                self._unbound[pod.uid] = await find_pod(self.api, pod.namespace, pod.name, pod.uid)
        return {it.uid: found for it in pods if (found := self._unbound.get(it.uid))}

    async def bound(self, promises: Mapping[str, Promise]) -> dict[str, FullPod]:
        """By UID, those that are still there."""
        nodes, found = {it.node for it in promises.values()}, list[FullPod]()
        if len(nodes - self._on_node.keys()) > _FEW:
            for namespace in sorted({it.namespace for it in promises.values()}):
                found += await self.pods_in(namespace)
        else:
            for node in sorted(nodes):
                found += await self.pods_on(node)
        return {it.metadata.uid: it for it in found if it.metadata.uid in promises}

    async def budgets(self, namespace: str) -> list[Budget]:
        if namespace not in self._budgets and is_name(namespace):
            budgets = await list_all(self.api, DISRUPTION_BUDGETS, Budget, namespace)
            self._budgets[namespace] = budgets
        return self._budgets.get(namespace, [])

    def allowance(self, budget: Budget) -> int:
        return budget.allowance

    async def rules_of_claim(self, key: str) -> NodeRules:
        if key not in self._rules:
            self._rules[key] = await rules_of_claim(self.api, key)
        return self._rules[key]

    async def device_claims(self) -> DeviceClaims | None:
        """With no templates, since a pod's claims are made from those before it is scheduled."""
        if self._device_claims is None and (prefix := await dra.served_prefix(self.api)):
            self._device_claims = DeviceClaims(
                await list_all(self.api, Resource(prefix, dra.SLICES), dra.ResourceSlice),
                await list_all(self.api, Resource(prefix, dra.CLASSES), dra.DeviceClass),
                await list_all(self.api, Resource(prefix, dra.CLAIMS), dra.ResourceClaim),
                templates=(),
            )
        return self._device_claims

    async def is_exclusive(self, claim: str) -> bool:
        """Whether it is ReadWriteOncePod."""
        if claim not in self._exclusive:
            namespace, _, name = claim.partition("/")
            body = await self.api.find(VOLUME_CLAIMS, name, namespace) if is_name(name) else None
            modes = decode_object(body or b"{}", _Claim).spec.access_modes
            self._exclusive[claim] = "ReadWriteOncePod" in modes
        return self._exclusive[claim]

    async def volume_limit(self, node: str) -> float:
        body = await self.api.find(CSI_NODES, node)
        drivers = decode_object(body, _CsiNode).spec.drivers if body else None
        counts = (driver.allocatable.count for driver in drivers or ())
        return min((count for count in counts if count is not None), default=inf)
