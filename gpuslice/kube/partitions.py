"""What pods and nodes say about replicas, MIG instances and MPS shares."""

from collections.abc import Mapping

from gpuslice.domain import names
from gpuslice.domain.demand import Partitions
from gpuslice.domain.sharing.clearance import Clearance
from gpuslice.domain.sharing.profiles import VENDOR_PREFIX
from gpuslice.kube.api import Api
from gpuslice.kube.objects import Metadata, Pod
from gpuslice.kube.resources import PODS

# HAMi's and vgpu-manager's spellings of a slice. A config may give replicas any other name.
_OF_SLICES = tuple(VENDOR_PREFIX + it for it in ("gpumem", "gpucores", "priority", "vgpu-"))
_ROUTING = (names.GANG_MEMBER, names.GPU_SHARED)


def is_nvidias(resource: str) -> bool:
    return resource.startswith(VENDOR_PREFIX) and not resource.startswith(_OF_SLICES)


def partitions_in(thousandths: Mapping[str, int]) -> Partitions:
    """Of a pod's requests, or of what a node has."""
    return tuple(sorted((it, n // 1000) for it, n in thousandths.items() if n and is_nvidias(it)))


def is_routed(pod: Pod) -> bool:
    """Whether it has a resource for which any kube-scheduler calls the extender."""
    containers = (*(pod.spec.init_containers or ()), *(pod.spec.containers or ()))
    return any(it in container.resources.limits for container in containers for it in _ROUTING)


def clearance_of(pod: Pod) -> Clearance | None:
    shown = (it for it in pod.status.conditions if it.type == names.WITHIN_QUOTA)
    return next((Clearance(it.status == "True", it.message) for it in shown), None)


async def show_clearance(api: Api, pod: Metadata, clearance: Clearance) -> None:
    status, message = str(clearance.granted), clearance.message
    condition = {"type": names.WITHIN_QUOTA, "status": status, "message": message}
    body = {"metadata": {"uid": pod.uid}, "status": {"conditions": [condition]}}
    await api.patch(PODS, pod.name, body, pod.namespace, subresource="status", kind="strategic")
