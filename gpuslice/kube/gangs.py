"""Read a pod's gang, and the PodGroups of other schedulers."""

from collections.abc import Iterator

import msgspec
from msgspec.structs import replace

from gpuslice.domain.gang import (
    KOORDINATOR,
    MAX_GANG_SIZE,
    SCHEDULER_PLUGINS,
    VOLCANO,
    Membership,
    PodGroup,
    parse_joined,
    parse_membership,
)
from gpuslice.domain.request import RequestError
from gpuslice.kube.full_pod import FullPod
from gpuslice.kube.objects import Fields, KubeObject, Metadata
from gpuslice.kube.resources import Resource
from gpuslice.kube.salvage import UNREADABLE, cause_of

POD_GROUPS = {
    SCHEDULER_PLUGINS: Resource(f"/apis/{SCHEDULER_PLUGINS}/v1alpha1", "podgroups"),
    KOORDINATOR: Resource(f"/apis/{KOORDINATOR}/v1alpha1", "podgroups"),
    VOLCANO: Resource(f"/apis/{VOLCANO}/v1beta1", "podgroups"),
}


class _PodGroupStatus(Fields):
    phase: str | None = None


class PodGroupObject(KubeObject):
    # Decoded later, so that one malformed PodGroup cannot spoil a whole list.
    spec: msgspec.Raw = msgspec.Raw(b"{}")
    status: _PodGroupStatus | None = None

    @property
    def is_pending(self) -> bool:
        return not self.status or self.status.phase in (None, "", "Pending")


class _PodGroupSpec(Fields):
    min_member: int = 0


def pod_group_of(group: PodGroupObject) -> PodGroup | str:
    """Text says why it cannot be read."""
    metadata = group.metadata
    try:
        if metadata.unreadable:
            raise RequestError(metadata.unreadable)
        minimum = msgspec.json.decode(group.spec, type=_PodGroupSpec).min_member
        if not 0 <= minimum <= MAX_GANG_SIZE:
            raise RequestError(f"minMember is {minimum}, and must be 0 to {MAX_GANG_SIZE:,}")
        return PodGroup(minimum, parse_joined(metadata.key, metadata.annotations))
    except (*UNREADABLE, RequestError) as error:
        return f"PodGroup {metadata.key} cannot be read: {cause_of(error)}"


def named_membership(metadata: Metadata) -> Membership | None:
    """What a pod's metadata alone says."""
    owner = next((each for each in metadata.owner_references if each.controller), None)
    membership = parse_membership(
        metadata.namespace, metadata.labels, metadata.annotations, owner.name if owner else ""
    )
    return replace(membership, controller=owner.uid) if membership and owner else membership


def membership_of(pod: FullPod) -> Membership | None:
    membership = named_membership(pod.metadata)
    return membership and replace(membership, apart=tuple(sorted(kept_apart(pod))))


def kept_apart(pod: FullPod) -> Iterator[tuple[str, str]]:
    """The rules by which the pod could not be beside a copy of itself."""
    for port in pod.host_ports:
        yield "", f"{port.number}/{port.protocol}"
    for term in pod.pod_anti_affinity.required_terms:
        here = not term.namespaces or pod.metadata.namespace in term.namespaces
        if here and term.label_selector and term.label_selector.matches(pod.metadata.labels):
            yield term.topology_key, msgspec.json.encode(term.label_selector).decode()
