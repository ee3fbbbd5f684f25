"""What the cluster already has of a Deployment or a Job."""

import json
from contextlib import suppress
from dataclasses import dataclass

from gpuslice.domain.text import is_name
from gpuslice.kube.api import Api, ApiError, Json
from gpuslice.kube.informer import list_all
from gpuslice.kube.objects import KubeObject
from gpuslice.kube.resources import DEPLOYMENTS, JOBS, REPLICA_SETS
from gpuslice.reports.explain.manifests import WorkloadObject
from gpuslice.reports.explain.rollout import is_applied
from gpuslice.reports.explain.templates import count_of
from gpuslice_extender.webhook.documents import mapping_at

_REVISION = "deployment.kubernetes.io/revision"
_LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"


@dataclass(frozen=True, kw_only=True)
class Stored:
    # How many pods it wants, where the cluster knows better than the template.
    replicas: int | None = None
    # The ReplicaSet whose pods stay. Empty if the template is new, and None if that is unknown.
    replica_set: str | None = None
    # How a Job has ended.
    ended: str = ""


async def read_stored(api: Api, workload: WorkloadObject, namespace: str, *, live: bool) -> Stored:
    resource = {"Deployment": DEPLOYMENTS, "Job": JOBS}.get(workload.kind)
    if not (resource and workload.is_built_in and is_name(workload.name)):
        return Stored()
    try:
        stored = (
            workload.document
            if live
            else json.loads(await api.get(resource, workload.name, namespace))
        )
        if resource is JOBS:
            return _job(workload.document, stored)
        return await _deployment(api, workload, stored, live=live)
    except ApiError as error:
        # Its pods still tell most of the story.
        if error.status in (403, 404):
            return Stored()
        raise


def _job(written: Json, stored: Json) -> Stored:
    spec, status = mapping_at(written, "spec"), mapping_at(stored, "status")
    for condition in status.get("conditions", ()):
        if condition["type"] in ("Complete", "Failed") and condition["status"] == "True":
            return Stored(ended=condition["type"])
    if not (succeeded := status.get("succeeded", 0)):
        return Stored()
    # Without `completions`, the first success stops any more pods from being made.
    left = count_of(spec, "completions", succeeded + status.get("active", 0)) - succeeded
    return Stored(replicas=max(0, min(count_of(spec, "parallelism", 1), left)))


async def _deployment(api: Api, workload: WorkloadObject, stored: Json, *, live: bool) -> Stored:
    # A file leaves the count out so that an autoscaler keeps it.
    written = mapping_at(workload.document, "spec")
    replicas = None if "replicas" in written else stored["spec"]["replicas"]
    if not live and _template_changes(written["template"], stored):
        return Stored(replicas=replicas, replica_set="")
    metadata = stored["metadata"]
    sets = await list_all(api, REPLICA_SETS, KubeObject, metadata["namespace"])
    revisions = {
        int(revision): each.metadata.name
        for each in sets
        if (revision := each.metadata.annotations.get(_REVISION, "")).isdecimal()
        and len(revision) < 20
        and any(owner.uid == metadata["uid"] for owner in each.metadata.owner_references)
    }
    return Stored(replicas=replicas, replica_set=revisions[max(revisions)] if revisions else None)


def _template_changes(template: Json, stored: Json) -> bool:
    """Only what was last applied shows that a file has lost a field."""
    with suppress(KeyError, ValueError, RecursionError):
        last = json.loads(mapping_at(stored, "metadata", "annotations")[_LAST_APPLIED])
        if not is_applied(mapping_at(last, "spec", "template"), template):
            return True
    return not is_applied(template, stored["spec"]["template"])
