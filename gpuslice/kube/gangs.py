"""Read a pod's gang, and the PodGroups of other schedulers."""

from collections.abc import Iterator

import msgspec
from msgspec.structs import replace

from gpuslice.domain.gang import (
    KAI,
    KOORDINATOR,
    KUBERNETES,
    MAX_GANG_SIZE,
    SCHEDULER_PLUGINS,
    VOLCANO,
    Membership,
    PodGroup,
    parse_joined,
    parse_membership,
)
from gpuslice.domain.gang_topology import Wishes
from gpuslice.domain.gang_unit import Controller
from gpuslice.domain.request import RequestError
from gpuslice.kube.full_pod import FullPod
from gpuslice.kube.objects import Fields, KubeObject, Metadata, OwnerReference, SchedulingGroup
from gpuslice.kube.resources import Resource
from gpuslice.kube.salvage import UNREADABLE, cause_of

# By API group, with the version after it if there are several.
POD_GROUPS = {
    SCHEDULER_PLUGINS: Resource(f"/apis/{SCHEDULER_PLUGINS}/v1alpha1", "podgroups"),
    KOORDINATOR: Resource(f"/apis/{KOORDINATOR}/v1alpha1", "podgroups"),
    VOLCANO: Resource(f"/apis/{VOLCANO}/v1beta1", "podgroups"),
    KAI: Resource(f"/apis/{KAI}/v2alpha2", "podgroups"),
    **{
        f"{KUBERNETES}/{version}": Resource(f"/apis/{KUBERNETES}/{version}", "podgroups")
        for version in ("v1alpha2", "v1alpha3", "v1beta1")
    },
}
# The fields of a spec that we honour, or that ask for nothing but what we do.
_HEEDED = {
    "minMember",
    "minTaskMember",
    "subGroups.name",
    "subGroups.minMember",
    "topologyConstraint.topology",
    "topologyConstraint.requiredTopologyLevel",
    "topologyConstraint.preferredTopologyLevel",
    "schedulingPolicy.basic",
    "schedulingPolicy.gang.minCount",
    "schedulingConstraints.topology.key",
    "disruptionMode.all",
    # These name the template that the PodGroup was made from.
    "workloadRef",
    "podGroupTemplateRef",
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


class _MemberSpec(Fields):
    scheduling_group: SchedulingGroup | None = None


class FinishedPod(KubeObject):
    """No more of it than tells its gang."""

    spec: _MemberSpec = msgspec.field(default_factory=_MemberSpec)

    @property
    def membership(self) -> Membership | None:
        name = (group := self.spec.scheduling_group) and group.pod_group_name
        return named_membership(replace(self.metadata, pod_group=name or ""))


class _SubGroup(Fields):
    name: str = ""
    min_member: int = 0
    parent: str | None = None


class _Level(Fields):
    required_topology_level: str = ""
    preferred_topology_level: str = ""


class _Gang(Fields):
    min_count: int = 0


class _Policy(Fields):
    gang: _Gang | None = None


class _Key(Fields):
    key: str = ""


class _Constraints(Fields):
    topology: list[_Key] | None = None


class _PodGroupSpec(Fields):
    """The fields of all the kinds. No name has two meanings."""

    min_member: int = 0
    # Volcano's.
    min_task_member: dict[str, int] | None = None
    # KAI's.
    sub_groups: list[_SubGroup] | None = None
    topology_constraint: _Level | None = None
    # Kubernetes' own.
    scheduling_policy: _Policy | None = None
    scheduling_constraints: _Constraints | None = None

    @property
    def minimum(self) -> int:
        gang = self.scheduling_policy and self.scheduling_policy.gang
        return gang.min_count if gang else self.min_member

    @property
    def overrules_tasks(self) -> bool:
        """Volcano drops the tasks' minimums if they add up to more than the gang's."""
        return sum((self.min_task_member or {}).values()) > self.min_member

    @property
    def roles(self) -> dict[str, int]:
        parents = {it.parent for it in self.sub_groups or ()}
        leaves = {it.name: it.min_member for it in self.sub_groups or () if it.name not in parents}
        return leaves or ({} if self.overrules_tasks else self.min_task_member or {})

    @property
    def topology(self) -> Wishes:
        if levels := self.topology_constraint:
            return Wishes(levels.required_topology_level, levels.preferred_topology_level)
        keys = self.scheduling_constraints and self.scheduling_constraints.topology
        return Wishes(keys[0].key if keys else "")


def pod_group_of(group: PodGroupObject) -> PodGroup | str:
    """Text says why it cannot be read."""
    metadata = group.metadata
    try:
        if metadata.unreadable:
            raise RequestError(metadata.unreadable)
        spec = msgspec.json.decode(group.spec, type=_PodGroupSpec)
        field = "minCount" if spec.scheduling_policy else "minMember"
        roles = ((f"the minimum of {role[:63]!r}", it) for role, it in spec.roles.items())
        for what, least in ((field, spec.minimum), *roles):
            if not 0 <= least <= MAX_GANG_SIZE:
                raise RequestError(f"{what} is {least}, and must be 0 to {MAX_GANG_SIZE:,}")
        joined = parse_joined(metadata.key, metadata.annotations)
        minimums = tuple(sorted(spec.roles.items()))
        return PodGroup(spec.minimum, joined, minimums, spec.topology, metadata.generation)
    except (*UNREADABLE, RequestError) as error:
        return f"PodGroup {metadata.key} cannot be read: {cause_of(error)}"


def unheeded_fields(group: PodGroupObject, api_group: str = "") -> str:
    """A sentence that names each field which asks for something that we do not do, if any does."""
    try:
        written = msgspec.json.decode(group.spec, type=dict[str, object])
        overruled = msgspec.json.decode(group.spec, type=_PodGroupSpec).overrules_tasks
    except UNREADABLE:
        return ""
    if written.get("queue") == "default":  # Volcano's CRD fills this in.
        del written["queue"]
    # Kubernetes fills in a mode that lets members go singly, and 1.36 has a word for each mode.
    if written.get("disruptionMode") in ({"single": {}}, "Pod", "PodGroup"):
        del written["disruptionMode"]
    # The webhook writes these on each new member.
    for key in ("queue", "priorityClassName", "preemptibility") if api_group == KAI else ():
        written.pop(key, None)
    paths = {*_unheeded("", written)}
    paths |= {"minTaskMember (it adds up to more than minMember)"} if overruled else set()
    fields = ", ".join(f"spec.{path}" for path in sorted(paths))
    return fields and f"These fields of PodGroup {group.metadata.key} have no effect: {fields}"


def _unheeded(path: str, value: object) -> Iterator[str]:
    if path in _HEEDED or value in (None, "", 0, []):
        return
    if path and not any(it.startswith(f"{path}.") for it in _HEEDED):
        # In Kubernetes' own, an empty object picks one of several modes.
        yield from [path[:100]] if value != {} or path.startswith("disruptionMode.") else ()
        return
    for item in value if isinstance(value, list) else [value]:
        if not isinstance(item, dict):
            yield path
            continue
        for key, inner in item.items():
            yield from _unheeded(f"{path}.{key}" if path else key, inner)


def named_membership(metadata: Metadata) -> Membership | None:
    """What a pod's metadata alone says."""
    owner = next((each for each in metadata.owner_references if each.controller), OwnerReference())
    return parse_membership(
        metadata.namespace,
        metadata.labels,
        metadata.annotations,
        Controller(owner.name, owner.kind, owner.api_version, owner.uid),
        metadata.name,
        metadata.pod_group,
    )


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
