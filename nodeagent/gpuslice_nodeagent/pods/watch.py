"""This node's pods, each with the allocation that it had when we first saw it.

Anyone who can edit a pod can edit its annotations, so a later version changes nothing. Only the
extender can write the record of a resize.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from cachetools import TTLCache

from gpuslice.domain import names
from gpuslice.domain.allocation import Allocation, RecordError
from gpuslice.domain.quantity import QuantityError, parse_quantity
from gpuslice.kube.api import Api
from gpuslice.kube.informer import Informer, field_equals, list_all
from gpuslice.kube.objects import Container, Pod
from gpuslice.kube.pods import UNFINISHED, containers_of, first_allocation_of
from gpuslice.kube.resizes import as_resized
from gpuslice.kube.resources import PODS
from gpuslice_nodeagent.node.latest import Latest
from gpuslice_nodeagent.pods.identify import KnownPod
from gpuslice_nodeagent.pods.node_pod import NodePod

# Far longer than a kubelet takes to hear of a deletion.
_REMEMBER_SECONDS = 600
_REMEMBER_PODS = 4096


@dataclass(frozen=True, slots=True)
class PodRecord:
    pod: KnownPod
    allocation: Allocation | str
    """Or why the pod has none that can be trusted."""
    stored: NodePod
    """As last seen."""

    def holding(self, receipt: Allocation | None = None) -> Allocation | str:
        """What was handed out, or else its allocation, after any resize."""
        first = receipt or self.allocation
        try:
            return first if isinstance(first, str) else as_resized(self.stored, first)
        except RecordError as error:
            return str(error)


class NodePods:
    def __init__(self, api: Api, node_name: str) -> None:
        self._api = api
        self._selector = f"{field_equals('spec.nodeName', node_name)},{UNFINISHED}"
        self.live = Latest[Mapping[str, PodRecord]]({})
        """The unfinished pods, by UID."""
        self._gone: TTLCache[str, PodRecord] = TTLCache(_REMEMBER_PODS, _REMEMBER_SECONDS)
        self._informer = Informer(
            api,
            PODS,
            NodePod,
            self._see,
            lambda key, uid: self._retire(uid),
            field_selector=self._selector,
        )
        self.synced = self._informer.synced
        self.why_stale = self._informer.why_stale

    async def run(self) -> None:
        """Watch, to see each allocation early and to know the pods that come and go quickly."""
        await self._informer.run()

    def may_be_live(self, uid: str) -> bool:
        return uid in self.live.value or not self.synced.is_set()

    async def read(self) -> dict[str, PodRecord]:
        """Every pod by UID, from a consistent list: the watch may be behind the kubelet's."""
        before = set(self.live.value)
        pods = await list_all(self._api, PODS, NodePod, field_selector=self._selector)
        for pod in pods:
            self._see(pod)
        listed = {pod.metadata.uid for pod in pods}
        for uid in before - listed:
            self._retire(uid)
        live = {uid: record for uid, record in self.live.value.items() if uid in listed}
        return {**self._gone, **live}

    def _see(self, pod: NodePod) -> None:
        metadata = pod.metadata
        earlier = self.live.value.get(metadata.uid)
        # Either of the watch and a list can be behind the other.
        if metadata.uid in self._gone or (earlier and _version(pod) <= _version(earlier.stored)):
            return
        known = KnownPod(
            metadata.uid,
            metadata.namespace,
            metadata.name,
            {container.name: _slots(container) for container, _ in containers_of(pod)},
            started=pod.status.start_time is not None,
        )
        allocation = earlier.allocation if earlier else _allocation(pod)
        self.live.set({**self.live.value, metadata.uid: PodRecord(known, allocation, pod)})

    def _retire(self, uid: str) -> None:
        live = dict(self.live.value)
        if record := live.pop(uid, None):
            self.live.set(live)
            self._gone[uid] = replace(record, pod=replace(record.pod, gone=True))


def _version(pod: Pod) -> tuple[int, str]:
    """Orders the versions of one object: they are decimal numbers."""
    return len(pod.metadata.resource_version), pod.metadata.resource_version


def _allocation(pod: Pod) -> Allocation | str:
    try:
        return first_allocation_of(pod)
    except RecordError as error:
        return str(error)


def _slots(container: Container) -> int:
    try:
        return math.ceil(parse_quantity(container.resources.limits.get(names.GPU_SHARED, 0)))
    except QuantityError:
        # More than any node has, so the kubelet will never ask for it.
        return 0
