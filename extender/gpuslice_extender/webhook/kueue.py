"""Keep a pod that Kueue queues countable.

Kueue counts most workloads from their templates, as they were written. A plain pod or a
Deployment's it counts as stored, by the names that we have given its resources.
"""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import msgspec

from gpuslice.domain import names
from gpuslice.domain.demand import Demand
from gpuslice.domain.errors import UserError
from gpuslice.domain.request import normal_form
from gpuslice.formats.yaml_reader import load_document
from gpuslice.kube.api import Api, ApiError, Json, KubeError
from gpuslice.kube.objects import Fields, Metadata
from gpuslice.kube.resources import CONFIG_MAPS, Resource
from gpuslice_extender.webhook.documents import mappings_at, value_at
from gpuslice_extender.webhook.spellings import GPU_RESOURCES

_PREFIX = "/apis/kueue.x-k8s.io/v1beta2"
LOCAL_QUEUES, CLUSTER_QUEUES, WORKLOADS = (
    Resource(_PREFIX, plural) for plural in ("localqueues", "clusterqueues", "workloads")
)
QUEUE = "kueue.x-k8s.io/queue-name"
_MANAGED = "kueue.x-k8s.io/managed"
_PARENT = "kueue.x-k8s.io/pod-suspending-parent"
_PREBUILT = "kueue.x-k8s.io/prebuilt-workload-name"
# Each of these turns on Kueue's handling of pods.
_POD_INTEGRATIONS = {"pod", "deployment", "statefulset", "leaderworkerset.x-k8s.io/leaderworkerset"}


class _Transformation(Fields):
    input: str = ""
    strategy: str = "Retain"
    outputs: dict[str, object] | None = None


class _Resources(Fields):
    quota_check_strategy: str = ""
    exclude_resource_prefixes: tuple[str, ...] = ()
    transformations: tuple[_Transformation, ...] = ()


class _Integrations(Fields):
    frameworks: frozenset[str] = frozenset()


class Configuration(Fields):
    resources: _Resources = msgspec.field(default_factory=_Resources)
    integrations: _Integrations = msgspec.field(default_factory=_Integrations)

    def counted_as(self, name: str) -> set[str]:
        if name.startswith(self.resources.exclude_resource_prefixes):
            return set()
        for each in self.resources.transformations:
            if each.input == name:
                return {*(each.outputs or ()), *([] if each.strategy == "Replace" else [name])}
        return {name}


@dataclass(frozen=True)
class ClusterQueue:
    name: str
    covered: frozenset[str]

    def objection(self, demand: Demand, configuration: Configuration) -> str | None:
        """Why it would never admit such a pod, or would let it past its GPU quota."""
        if _POD_INTEGRATIONS.isdisjoint(configuration.integrations.frameworks):
            return None
        written = sorted({name for it in demand.containers for name in normal_form(it.request)})
        counted = {name: configuration.counted_as(name) for name in written}
        lacking = [name for name in written if counted[name] - self.covered]
        if configuration.resources.quota_check_strategy != "IgnoreUndeclared":
            outcome = "would never admit it"
        elif self.covered & GPU_RESOURCES and not self.covered & set().union(*counted.values()):
            outcome = "would not count its GPUs"
        else:
            return None
        if not lacking:
            return None
        return (
            f"Kueue sees this pod's GPU request as {', '.join(written)}, so ClusterQueue "
            f"{self.name} {outcome}; {remedy(lacking, self.covered)}"
        )


def remedy(lacking: Collection[str], covered: Collection[str]) -> str:
    # A card has no fixed size, so bytes are no number of cards.
    if names.NVIDIA_GPU not in covered or names.GPU_MEMORY in lacking:
        return (
            f"add {', '.join(lacking)} to the queue's coveredResources, or give each an entry in "
            "resources.transformations of Kueue's configuration whose outputs the queue covers"
        )
    outputs = {names.GPU_MEMORY_RATIO: f", outputs: {{{names.NVIDIA_GPU}: 10m}}"}
    entries = (f"{{input: {it}, strategy: Replace{outputs.get(it, '')}}}" for it in lacking)
    return f"add to resources.transformations in Kueue's configuration: {', '.join(entries)}"


def as_queued(kind: str, labels: Mapping[str, str]) -> dict[str, str]:
    """The labels that Kueue's webhook gives to the pods of such a workload, if it counts those."""
    is_counted = kind in ("Pod", "Deployment") and QUEUE in labels
    return {QUEUE: labels[QUEUE], _MANAGED: "true"} if is_counted else {}


async def queue_objection(api: Api, pod: Metadata, namespace: str, demand: Demand) -> str | None:
    """None too where the queue or Kueue's configuration cannot be read."""
    keys = pod.labels | pod.annotations
    is_own_workload = keys.get(_PARENT, "deployment") == "deployment" and _PREBUILT not in keys
    if not (demand.containers and pod.labels.get(_MANAGED) == "true" and is_own_workload):
        return None
    found = await find_queue(api, pod.labels.get(QUEUE, ""), namespace)
    return found and found[0].objection(demand, found[1])


async def find_queue(
    api: Api, name: str, namespace: str, declared: Mapping[tuple[Resource, str], Json] = {}
) -> tuple[ClusterQueue, Configuration] | None:
    """That of a LocalQueue. Queues that are `declared`, by name, go before the cluster's."""

    async def read(resource: Resource, name: str, namespace: str = "") -> object:
        return declared.get((resource, name)) or json.loads(
            await api.get(resource, name, namespace)
        )

    try:
        name = str(value_at(await read(LOCAL_QUEUES, name, namespace), "spec", "clusterQueue"))
        queue = _queue_of(name, await read(CLUSTER_QUEUES, name))
        stored = json.loads(await api.get(CONFIG_MAPS, "kueue-manager-config", "kueue-system"))
        text = str(value_at(stored, "data", "controller_manager_config.yaml"))
        configuration = msgspec.convert(load_document(text.encode()), Configuration)
    except KubeError as error:
        if not (isinstance(error, ApiError) and error.status in (403, 404)):
            raise
        return None
    except (UserError, msgspec.ValidationError):
        return None
    return queue, configuration


def _queue_of(name: str, document: object) -> ClusterQueue:
    lists = (it.get("coveredResources") for it in mappings_at(document, "spec", "resourceGroups"))
    covered = (str(it) for some in lists if isinstance(some, list) for it in some)
    return ClusterQueue(name, frozenset(covered))
