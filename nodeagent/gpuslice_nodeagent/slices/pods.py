"""This node's pods, each with the allocation that it had when we first saw it.

Anyone who can edit a pod can edit its annotations, so a later version changes nothing.
"""

import math
from dataclasses import dataclass, replace

from cachetools import TTLCache

from gpuslice.domain import names
from gpuslice.domain.allocation import Allocation, RecordError
from gpuslice.domain.quantity import QuantityError, parse_quantity
from gpuslice.kube.api import Api
from gpuslice.kube.informer import Informer, field_equals, list_all
from gpuslice.kube.objects import Container, Pod
from gpuslice.kube.pods import UNFINISHED, allocation_of, containers_of
from gpuslice.kube.resources import PODS
from gpuslice_nodeagent.slices.identify import KnownPod

# Far longer than a kubelet takes to hear of a deletion.
_REMEMBER_SECONDS = 600
_REMEMBER_PODS = 4096


@dataclass(frozen=True, slots=True)
class PodRecord:
    pod: KnownPod
    allocation: Allocation | str
    """Or why the pod has none that can be trusted."""


class NodePods:
    def __init__(self, api: Api, node_name: str) -> None:
        self._api = api
        self._selector = f"{field_equals('spec.nodeName', node_name)},{UNFINISHED}"
        self._live: dict[str, PodRecord] = {}
        self._gone: TTLCache[str, PodRecord] = TTLCache(_REMEMBER_PODS, _REMEMBER_SECONDS)

    async def run(self) -> None:
        """Watch, to see each allocation early and to know the pods that come and go quickly."""
        await Informer(
            self._api,
            PODS,
            Pod,
            self._see,
            lambda key, uid: self._retire(uid),
            field_selector=self._selector,
        ).run()

    async def read(self) -> dict[str, PodRecord]:
        """Every pod by UID, from a consistent list: the watch may be behind the kubelet's."""
        before = set(self._live)
        pods = await list_all(self._api, PODS, Pod, field_selector=self._selector)
        for pod in pods:
            self._see(pod)
        listed = {pod.metadata.uid: self._live[pod.metadata.uid] for pod in pods}
        for uid in before - listed.keys():
            self._retire(uid)
        return {**self._gone, **listed}

    def _see(self, pod: Pod) -> None:
        metadata = pod.metadata
        earlier = self._live.get(metadata.uid) or self._gone.pop(metadata.uid, None)
        known = KnownPod(
            metadata.uid,
            metadata.namespace,
            metadata.name,
            {container.name: _slots(container) for container, _ in containers_of(pod)},
            started=pod.status.start_time is not None,
        )
        allocation = earlier.allocation if earlier else _allocation(pod)
        self._live[metadata.uid] = PodRecord(known, allocation)

    def _retire(self, uid: str) -> None:
        if record := self._live.pop(uid, None):
            self._gone[uid] = replace(record, pod=replace(record.pod, gone=True))


def _allocation(pod: Pod) -> Allocation | str:
    try:
        return allocation_of(pod)
    except RecordError as error:
        return str(error)


def _slots(container: Container) -> int:
    try:
        return math.ceil(parse_quantity(container.resources.limits.get(names.GPU_SHARED, 0)))
    except QuantityError:
        # More than any node has, so the kubelet will never ask for it.
        return 0
