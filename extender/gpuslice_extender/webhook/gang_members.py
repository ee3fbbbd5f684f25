"""Members of a gang that ask for no slice. They bind with their gang only if they come to us."""

from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from gpuslice.domain import names
from gpuslice.domain.request import RequestError
from gpuslice.kube.gangs import named_membership
from gpuslice.kube.objects import Metadata, OwnerReference, Resources
from gpuslice_extender.webhook.new_pod import NewPod, Patch, add


def check_gang(pod: NewPod) -> None:
    """Raises RequestError for a pod that would wait for ever."""
    if (membership := named_membership(pod.metadata)) and membership.error:
        raise RequestError(membership.error)


def unheeded_workload(pod: NewPod) -> Iterator[str]:
    if pod.spec.workload_ref is not None and not named_membership(pod.metadata):
        yield f"spec.workloadRef makes no gang in gpuslice; add the annotation {names.GANG_SIZE}"


def is_ours(pod: NewPod, scheduler_name: str, namespace_labels: Mapping[str, str]) -> bool:
    """Another scheduler may serve the gangs that are spelt its way, so those need a sign."""
    return bool(named_membership(pod.metadata)) and (
        names.GANG_SIZE in pod.metadata.annotations
        or pod.spec.scheduler_name == scheduler_name
        or namespace_labels.get(names.GANGS) == "true"
    )


def is_marked(pod: NewPod) -> bool:
    return names.GANG_MEMBER in pod.resource_names()


def mark(pod: NewPod) -> Patch:
    """A shared kube-scheduler calls us only for a pod that names one of our resources."""
    if is_marked(pod) or not pod.spec.containers:
        return []
    resources = pod.spec.containers[0].resources
    if resources == Resources():
        return add("/spec/containers/0/resources", {"limits": {names.GANG_MEMBER: "0"}})
    return add("/spec/containers/0/resources/limits", resources.limits | {names.GANG_MEMBER: "0"})


def as_made_by(workload: Metadata, pod: NewPod) -> NewPod:
    """A template's pods will have a controller, which names their gang."""
    owner = OwnerReference(name=workload.name or "unnamed", controller=True)
    return replace(pod, metadata=replace(pod.metadata, owner_references=[owner]))
