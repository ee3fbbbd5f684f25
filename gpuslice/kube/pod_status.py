"""A pod's status with what the kubelet says of each container."""

import msgspec

from gpuslice.domain.quantity import Quantity
from gpuslice.kube.objects import Fields, PodStatus, Resources


class StateDetails(Fields):
    reason: str = ""
    message: str = ""
    exit_code: int = 0


class ContainerState(Fields):
    waiting: StateDetails | None = None
    terminated: StateDetails | None = None


class ContainerStatus(Fields):
    name: str = ""
    state: ContainerState = msgspec.field(default_factory=ContainerState)
    # These differ from the spec while the pod is being resized.
    resources: Resources | None = None
    allocated_resources: dict[str, Quantity] = {}


class FullStatus(PodStatus):
    message: str = ""
    init_container_statuses: list[ContainerStatus] = []
    container_statuses: list[ContainerStatus] = []
    # Until Kubernetes 1.32. A condition took its place.
    resize: str = ""

    @property
    def reported_requests(self) -> dict[str, tuple[dict[str, Quantity], ...]]:
        """By container: the requests that are in force, and those that the kubelet has accepted."""
        return {
            status.name: (status.resources.requests, status.allocated_resources)
            for status in (*self.init_container_statuses, *self.container_statuses)
            if status.resources
        }

    @property
    def resize_is_infeasible(self) -> bool:
        pending = (it.reason for it in self.conditions if it.type == "PodResizePending")
        return next(pending, self.resize) == "Infeasible"
