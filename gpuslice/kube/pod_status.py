"""A pod's status with what the kubelet says of each container."""

import msgspec

from gpuslice.domain.quantity import Quantity
from gpuslice.kube.objects import Fields, PodStatus, Resources

# No container can have this name.
WHOLE_POD = "*"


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
    # From Kubernetes 1.36, the same of the pod as a whole.
    resources: Resources | None = None
    allocated_resources: dict[str, Quantity] = {}
    # Until Kubernetes 1.32. A condition took its place.
    resize: str = ""

    @property
    def reported_requests(self) -> dict[str, tuple[dict[str, Quantity], ...]]:
        """The requests that are in force, and those that the kubelet has accepted.

        They are by the name of a container, or by WHOLE_POD.
        """
        statuses = (*self.init_container_statuses, *self.container_statuses)
        named = ((it.name, it.resources, it.allocated_resources) for it in statuses)
        return {
            name: (resources.requests, allocated)
            for name, resources, allocated in (
                *named,
                (WHOLE_POD, self.resources, self.allocated_resources),
            )
            if resources
        }

    @property
    def resize_is_infeasible(self) -> bool:
        pending = (it.reason for it in self.conditions if it.type == "PodResizePending")
        return next(pending, self.resize) == "Infeasible"
