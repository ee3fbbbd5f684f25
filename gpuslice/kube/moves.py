"""What pods and namespaces say about moves and reservations."""

from collections.abc import Mapping

from gpuslice.domain import names
from gpuslice.domain.gang_unit import RAY_HEAD
from gpuslice.domain.site import Site, decode_site, encode_site
from gpuslice.kube.api import Api
from gpuslice.kube.full_pod import FullPod
from gpuslice.kube.jobs import job_owner
from gpuslice.kube.objects import Metadata, OwnerReference, Pod
from gpuslice.kube.resources import PODS

# Any other controller may well take an eviction for the end of its work.
_REPLACING_KINDS = ("ReplicaSet", "StatefulSet", "ReplicationController")
_RAY = "RayCluster"
# By default such a set makes a whole group again when it loses one pod.
_IN_A_GROUP = "leaderworkerset.sigs.k8s.io/name"


def replacing_controller(pod: Metadata) -> OwnerReference | None:
    # A Ray cluster's state is in its head, and a RayJob fails with it.
    is_ray_worker = pod.labels.get("ray.io/group", RAY_HEAD) != RAY_HEAD
    kinds = (*_REPLACING_KINDS, _RAY) if is_ray_worker else _REPLACING_KINDS
    owners = (it for it in pod.owner_references if it.controller and it.kind in kinds)
    return next(owners, None) or job_owner(pod)


def is_of_a_job(pod: Metadata) -> bool:
    """Of a Job, or of an operator's kind that runs to its end too, such as a PyTorchJob."""
    return any(it.controller and it.kind.endswith("Job") for it in pod.owner_references)


def consent_of(metadata: Metadata) -> bool | None:
    """None without the label. Any value but true refuses."""
    value = metadata.labels.get(names.MOVABLE)
    return None if value is None else value.lower() == "true"


def own_consent_of(pod: FullPod) -> bool | None:
    """None leaves it to the namespace, whose consent covers only servers that lose nothing."""
    metadata, owner = pod.metadata, replacing_controller(pod.metadata)
    if (consent := consent_of(metadata)) is not None or owner is None:
        return consent
    has_scratch = any(volume.is_scratch_disk for volume in pod.spec.volumes or ())
    loses_work = owner.kind in ("Job", _RAY) or _IN_A_GROUP in metadata.labels or has_scratch
    return False if loses_work else None


async def show_reservation(api: Api, pod: Metadata, site: Site | None) -> None:
    condition = {"type": names.RESERVED, "$patch": "delete"}
    if site:
        condition = {"type": names.RESERVED, "status": "True", "message": encode_site(site)}
    body = {"metadata": {"uid": pod.uid}, "status": {"conditions": [condition]}}
    await api.patch(PODS, pod.name, body, pod.namespace, subresource="status", kind="strategic")


async def annotate(api: Api, pod: Metadata, annotations: Mapping[str, str | None]) -> None:
    """This very pod, and never a later one of its name."""
    body = {"metadata": {"uid": pod.uid, "annotations": annotations}}
    await api.patch(PODS, pod.name, body, pod.namespace)


def reserved_for(pod: Pod) -> Site | None:
    """A bound pod's condition may not have been removed yet."""
    conditions = () if pod.spec.node_name else pod.status.conditions
    shown = (it.message for it in conditions if it.type == names.RESERVED and it.status == "True")
    return next(map(decode_site, shown), None)
