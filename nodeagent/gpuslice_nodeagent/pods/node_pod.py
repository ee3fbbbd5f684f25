"""A pod with the fields that only the agent reads."""

import msgspec

from gpuslice.kube.objects import Container, Fields, Pod, PodSpec, PodStatus
from gpuslice.kube.pod_status import ContainerState


class _Variable(Fields):
    name: str = ""
    value: str = ""


class _Mount(Fields):
    mount_path: str = ""


class NodeContainer(Container):
    env: list[_Variable] = []
    volume_mounts: list[_Mount] = []


class _Spec(PodSpec):
    init_containers: list[NodeContainer] | None = None  # type: ignore[assignment]
    containers: list[NodeContainer] | None = None  # type: ignore[assignment]


class _ContainerStatus(Fields):
    name: str = ""
    state: ContainerState = msgspec.field(default_factory=ContainerState)
    container_id: str = msgspec.field(default="", name="containerID")


class _Status(PodStatus):
    init_container_statuses: list[_ContainerStatus] = []
    container_statuses: list[_ContainerStatus] = []


class NodePod(Pod):
    spec: _Spec = msgspec.field(default_factory=_Spec)
    status: _Status = msgspec.field(default_factory=_Status)

    def container(self, name: str) -> NodeContainer:
        every = (self.spec.init_containers or []) + (self.spec.containers or [])
        return next(container for container in every if container.name == name)

    @property
    def waiting_reason(self) -> str:
        """Why the kubelet has not started a container, if it has said so."""
        waiting = (it.state.waiting for it in self.status.container_statuses)
        return next((it.reason for it in waiting if it), "")

    @property
    def container_ids(self) -> dict[str, str]:
        """The runtime's ID of each container that has been started, by name."""
        statuses = (*self.status.init_container_statuses, *self.status.container_statuses)
        return {s.name: s.container_id.rpartition("/")[2] for s in statuses if s.container_id}
