"""Whether Kueue would ever admit a workload that it counts from its templates, as written."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from gpuslice.domain import names
from gpuslice.domain.quantity import QuantityError, parse_quantity
from gpuslice.domain.text import is_name
from gpuslice.kube.api import Api, Json
from gpuslice.kube.resources import Resource
from gpuslice.reports.base import listed
from gpuslice.reports.explain.manifests import Manifest
from gpuslice.reports.explain.operators import kind_of, name_of
from gpuslice.reports.explain.templates import Template
from gpuslice_extender.webhook.documents import mapping_at, mappings_at, value_at
from gpuslice_extender.webhook.kueue import (
    CLUSTER_QUEUES,
    LOCAL_QUEUES,
    QUEUE,
    as_queued,
    find_queue,
)


class Queues:
    def __init__(self, api: Api, manifest: Manifest, default_namespace: str) -> None:
        self._api = api
        self._manifest = manifest
        self._default_namespace = default_namespace

    async def objection(self, document: Json, templates: Sequence[Template], namespace: str) -> str:
        """A sentence. Empty too where the queue or Kueue's configuration cannot be read."""
        group, kind = kind_of(document)
        if (group, kind) == ("batch", "CronJob"):
            document, kind = mapping_at(document, "spec", "jobTemplate"), "Job"
        name = str(mapping_at(document, "metadata", "labels").get(QUEUE, ""))
        if not is_name(name) or as_queued(kind, {QUEUE: name}):
            return ""
        found = await find_queue(self._api, name, namespace, self._declared(namespace))
        if found is None:
            return ""
        queue, configuration = found
        integration = kind.lower() if group == "apps" else f"{group}/{kind.lower()}"
        is_strict = configuration.resources.quota_check_strategy != "IgnoreUndeclared"
        written = {it for template in templates if template.replicas for it in _asked(template)}
        lacking = sorted(
            {it for name in written for it in configuration.counted_as(name)} - queue.covered
        )
        if not (lacking and is_strict and integration in configuration.integrations.frameworks):
            return ""
        remedy = (
            "Add that to the queue's coveredResources, or map it in resources.transformations of "
            "Kueue's configuration"
        )
        if names.GPU in lacking and names.NVIDIA_GPU in queue.covered:
            entry = f"input: {names.GPU}, strategy: Replace, outputs: {{{names.NVIDIA_GPU}: 10m}}"
            remedy += f", as with {{{entry}}}"
        return f"ClusterQueue {queue.name[:253]} does not cover {listed(lacking, 8)}. {remedy}."

    def _declared(self, namespace: str) -> dict[tuple[Resource, str], Json]:
        manifest = self._manifest
        queues = {(CLUSTER_QUEUES, name_of(it)): it for it in manifest.of_kind("ClusterQueue")}
        for local in manifest.of_kind("LocalQueue"):
            if (value_at(local, "metadata", "namespace") or self._default_namespace) == namespace:
                queues[LOCAL_QUEUES, name_of(local)] = local
        return queues


def _asked(template: Template) -> Iterator[str]:
    for key in ("initContainers", "containers"):
        for container in mappings_at(template.pod, "spec", key):
            own = mapping_at(container, "resources")
            for name, amount in (mapping_at(own, "limits") | mapping_at(own, "requests")).items():
                # The pod itself is refused for an amount that cannot be read.
                with suppress(QuantityError):
                    yield from [str(name)] if parse_quantity(str(amount)) else ()
