"""Tell Kubeflow Trainer how many cards a node has.

It takes any one resource with "gpu" in its name for that number, so 30% is 30 cards to it.
"""

import json
from collections.abc import Container

from gpuslice.domain import names
from gpuslice.domain.quantity import parse_quantity
from gpuslice.domain.request import GpuRequest, RequestError
from gpuslice.domain.text import is_name
from gpuslice.kube.api import Api, Json
from gpuslice.kube.resources import Resource
from gpuslice_extender.webhook.documents import mapping_at, mappings_at, slice_in, value_at
from gpuslice_extender.webhook.new_pod import Patch, add
from gpuslice_extender.webhook.spellings import GPU_RESOURCES

GROUP = "trainer.kubeflow.org"
# The name of the job that trains, and of its container.
NODE = "node"
_STEP = f"{GROUP}/trainjob-ancestor-step"
_CLUSTER_RUNTIME = "ClusterTrainingRuntime"
# With these policies, nothing in a TrainJob overrides the count.
_UNCORRECTABLE = {"xgboost": "XGBoost workers", "flux": "GPUs for Flux"}


def runtime_of(spec: object) -> tuple[str, str]:
    """The kind and name that a TrainJob refers to."""
    reference = mapping_at(spec, "runtimeRef")
    return str(reference.get("kind", _CLUSTER_RUNTIME)), str(reference.get("name", ""))


async def find_runtime(api: Api, spec: object, namespace: str) -> Json | None:
    kind, name = runtime_of(spec)
    if kind not in (_CLUSTER_RUNTIME, "TrainingRuntime") or not is_name(name):
        return None
    resource = Resource(f"/apis/{GROUP}/v1alpha1", f"{kind.lower()}s")
    body = await api.find(resource, name, "" if kind == _CLUSTER_RUNTIME else namespace)
    return None if body is None else mapping_at(json.loads(body))


def is_trainer(replicated_job: Json) -> bool:
    return mapping_at(replicated_job, "template", "metadata", "labels").get(_STEP) == "trainer"


def node_containers(replicated_job: Json) -> list[Json]:
    containers = mappings_at(_pod_spec(replicated_job), "containers")
    return [it for it in containers if it.get("name") == NODE]


def count_processes(spec: object, runtime: Json, leave_schedulers: Container[str] = ()) -> Patch:
    """For a new TrainJob. Raises RequestError where Trainer would miscount whatever it is told."""
    jobs = mappings_at(runtime, "spec", "template", "spec", "replicatedJobs")
    jobs = [it for it in jobs if it.get("name") == NODE or is_trainer(it)]
    if any(str(_pod_spec(it).get("schedulerName")) in leave_schedulers for it in jobs):
        return []
    trainer, policy = mapping_at(spec, "trainer"), mapping_at(runtime, "spec", "mlPolicy")
    defaults = (mapping_at(it, "resources") for job in jobs for it in node_containers(job))
    resources = mapping_at(trainer, "resourcesPerNode") or next(filter(None, defaults), {})
    if not ((request := slice_in(resources)) and (misread := _misread(resources, request))):
        return []
    for framework in _UNCORRECTABLE.keys() & policy.keys():
        raise RequestError(
            f"Kubeflow Trainer reads {misread} as the number of {_UNCORRECTABLE[framework]} on "
            f"a node; ask for whole cards with {names.NVIDIA_GPU}: {request.count}, in a namespace "
            f'labelled {names.CONVERT_NVIDIA_GPU}: "true", or use a runtime without '
            f"mlPolicy.{framework}"
        )
    # torchrun counts the cards itself, but torchtune's recipe is chosen by Trainer's count.
    counts = "mpi" in policy and value_at(policy, "mpi", "numProcPerNode") in (None, 1)
    tunes = "torch" in policy and trainer.get("command") == ["tune", "run"]
    if "numProcPerNode" in trainer or not (counts or tunes):
        return []
    return add("/spec/trainer", trainer | {"numProcPerNode": request.count})


def keep_count(spec: object, stored: object) -> Patch:
    """`trainer` cannot change, so a manifest that replaces its TrainJob gets our count again."""
    written, kept = mapping_at(spec, "trainer"), mapping_at(stored, "trainer")
    others = {key: value for key, value in kept.items() if key != "numProcPerNode"}
    resources = mapping_at(kept, "resourcesPerNode")
    could_be_ours = slice_in(resources) or not resources
    return add("/spec/trainer", kept) if could_be_ours and written == others != kept else []


def _pod_spec(replicated_job: Json) -> Json:
    return mapping_at(replicated_job, "template", "spec", "template", "spec")


def _misread(resources: Json, request: GpuRequest) -> str | None:
    amounts = mapping_at(resources, "limits") | mapping_at(resources, "requests")
    for name, amount in sorted(amounts.items()):
        if name in GPU_RESOURCES and "gpu" in name and parse_quantity(amount) != request.count:
            return f"{name}: {amount}"
    return None
