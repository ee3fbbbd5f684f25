"""A pod's status with what the kubelet says of each container, for reports on one pod."""

import msgspec

from gpuslice.kube.objects import Fields, PodStatus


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


class FullStatus(PodStatus):
    message: str = ""
    init_container_statuses: list[ContainerStatus] = []
    container_statuses: list[ContainerStatus] = []
