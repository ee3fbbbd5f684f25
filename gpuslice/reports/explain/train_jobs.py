"""The JobSet and the PodGroup that Kubeflow Trainer makes of a TrainJob and its runtime."""

import copy
from collections.abc import Sequence
from typing import Any

from gpuslice.domain.gang import SCHEDULER_PLUGINS, VOLCANO
from gpuslice.kube.api import Json
from gpuslice.reports.explain.operators import JOBSET, PodGroup, name_of
from gpuslice.reports.explain.templates import Template, count_of
from gpuslice_extender.webhook.documents import mapping_at, mappings_at
from gpuslice_extender.webhook.trainer import NODE, is_trainer, node_containers

# In a patch, the items of these lists meet by name. Any other list is replaced.
_BY_NAME = ("replicatedJobs", "containers", "initContainers", "volumes", "env")


def job_set_of(train_job: Json, runtime: Json) -> Json:
    """Raises UserError for a count that is no number."""
    spec, policy = mapping_at(train_job, "spec"), mapping_at(runtime, "spec", "mlPolicy")
    trainer, made = mapping_at(spec, "trainer"), mapping_at(runtime, "spec", "template")
    for patch in _patches(spec):
        made = _merged(made, patch)
    made = copy.deepcopy(made)
    launcher_trains = mapping_at(policy, "mpi").get("runLauncherAsNode") is True
    for job in mappings_at(made, "spec", "replicatedJobs"):
        own, is_node = mapping_at(job, "template", "spec"), job.get("name") == NODE
        pods = count_of(own, "parallelism", 1)
        if is_trainer(job):
            job["replicas"], pods = 1, count_of(policy, "numNodes", 1)
        if "numNodes" in trainer and (is_node if "mpi" in policy else is_trainer(job)):
            pods = count_of(trainer, "numNodes", 1)
            pods = max(pods - 1, 1) if launcher_trains else pods
        own |= {"parallelism": pods, "completions": pods}
        if is_trainer(job) or (launcher_trains and is_node):
            for container in node_containers(job):
                written = trainer.get("resourcesPerNode", {})
                container["resources"] = _merged(container.get("resources", {}), written)
    metadata = mapping_at(made, "metadata") | {"name": name_of(train_job)}
    suspend = {"suspend": True} if spec.get("suspend") else {}
    made_spec = mapping_at(made, "spec") | suspend
    return {"apiVersion": JOBSET, "kind": "JobSet", "metadata": metadata, "spec": made_spec}


def pod_group_for(train_job: Json, runtime: Json, templates: Sequence[Template]) -> PodGroup | None:
    policy = mapping_at(runtime, "spec", "podGroupPolicy")
    for key, api_group in (("coscheduling", SCHEDULER_PLUGINS), ("volcano", VOLCANO)):
        if key in policy:
            return PodGroup(api_group, name_of(train_job), sum(it.replicas for it in templates))
    return None


def _patches(spec: Json) -> list[Json]:
    """Of the runtime's template."""
    patches = [
        mapping_at(it, "trainingRuntimeSpec", "template")
        for it in mappings_at(spec, "runtimePatches")
    ]
    # Until Trainer 2.1, which also has the JobSet's annotations in the spec.
    patches.append({"metadata": {"annotations": mapping_at(spec, "annotations")}})
    for override in mappings_at(spec, "podTemplateOverrides"):
        pod = {key: mapping_at(override, key) for key in ("metadata", "spec")}
        jobs = [
            {"name": target.get("name"), "template": {"spec": {"template": pod}}}
            for target in mappings_at(override, "targetJobs")
        ]
        patches.append({"spec": {"replicatedJobs": jobs}})
    return patches


def _merged(base: Any, patch: Any, key: str = "") -> Any:
    if isinstance(base, dict) and isinstance(patch, dict):
        return base | {name: _merged(base.get(name), it, name) for name, it in patch.items()}
    if key in _BY_NAME and isinstance(base, list) and isinstance(patch, list):
        items = {str(mapping_at(it).get("name")): it for it in base}
        for item in patch:
            name = str(mapping_at(item).get("name"))
            items[name] = _merged(items.get(name), item)
        return [*items.values()]
    return patch
