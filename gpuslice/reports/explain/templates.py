"""The pod templates in an object of any kind, and how many pods each makes at once.

A pod's spec is known by its list of `containers`. Each mapping above it may multiply its pods.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from gpuslice.domain import names
from gpuslice.domain.errors import UserError
from gpuslice.kube.api import Json
from gpuslice_extender.webhook.documents import mapping_at

# Keys on the way to a template that say nothing of its role.
_SCAFFOLDING = (
    "spec",
    "template",
    "jobTemplate",
    "leaderWorkerTemplate",
    "rayClusterSpec",
    "rayClusterConfig",
)
# Under one of these, a part of an InferenceService has the fields of its main container.
_KSERVE_FORMATS = (
    *("model", "huggingface", "triton", "pytorch", "tensorflow", "onnx"),
    *("sklearn", "xgboost", "lightgbm", "paddle", "pmml", "art"),
)
_FROM_RUNTIME = "KServe may add resources and containers from the ServingRuntime."
_ESTIMATED = "This is an estimate, since KServe chooses the number of workers and their GPUs."


@dataclass(frozen=True, kw_only=True)
class Template:
    # Which of its object's templates this is, such as "Worker".
    role: str = ""
    replicas: int = 1
    # Its metadata and spec.
    pod: Json
    notes: tuple[str, ...] = ()
    # The keys that lead to its spec, and the mappings from its object down to that.
    path: tuple[str, ...] = ()
    above: tuple[Json, ...] = ()


def templates_in(document: Json) -> list[Template]:
    """Raises UserError for a count that is no number."""
    if document["kind"] == "InferenceService":
        return list(_inference_templates(document))
    found = list(_search({key: each for key, each in document.items() if key != "status"}, (), {}))
    if str(document.get("apiVersion")).startswith("batch.volcano.sh/"):
        # Volcano makes no pod for a task that states no replicas.
        return [it if "replicas" in it.above[:3][-1] else replace(it, replicas=0) for it in found]
    return found


def count_of(spec: Json, key: str, default: int) -> int:
    count = spec.get(key, default)
    if type(count) is not int or not 0 <= count < 1 << 31:
        raise UserError(f"{key} is not a number of pods: {repr(count)[:40]}")
    return count


def _search(value: Json, path: tuple[str, ...], metadata: Any) -> Iterator[Template]:
    containers = value.get("containers")
    if isinstance(containers, list) and any(isinstance(each, dict) for each in containers):
        yield Template(
            replicas=_copies(value, path), pod={"metadata": metadata, "spec": value}, above=(value,)
        )
        return
    for key, role, child in _children(value):
        beside = value.get("metadata", {}) if key == "spec" else {}
        for found in _search(child, (*path, key), beside):
            yield replace(
                found,
                path=(key, *found.path),
                above=(value, *found.above),
                role=f"{role} {found.role}".strip(),
                replicas=found.replicas * _copies(value, path) * _members(value, key),
            )


def _children(value: Json) -> Iterator[tuple[str, str, Json]]:
    for key, child in value.items():
        if isinstance(child, dict):
            silent = key in _SCAFFOLDING or key.endswith("ReplicaSpecs")
            yield (
                key,
                "" if silent else key.removesuffix("GroupSpec").removesuffix("Template"),
                child,
            )
        for index, item in enumerate(child if isinstance(child, list) else ()):
            if isinstance(item, dict):
                names_of_item = (item.get("name"), item.get("groupName"), f"{key}[{index}]")
                yield key, next(it for it in names_of_item if it and isinstance(it, str)), item


def _copies(spec: Json, path: tuple[str, ...]) -> int:
    """How many of what is under this mapping run at once."""
    # In KServe's kinds `parallelism` is a mapping, and about the model.
    if {"parallelism", "completions"} & spec.keys() and not mapping_at(spec, "parallelism"):
        parallelism = count_of(spec, "parallelism", 1)
        return min(parallelism, count_of(spec, "completions", parallelism))
    if path[-1:] == ("workerGroupSpecs",):
        wanted = max(count_of(spec, "replicas", 0), count_of(spec, "minReplicas", 0))
        groups = 0 if spec.get("suspend") else min(wanted, count_of(spec, "maxReplicas", wanted))
        return groups * count_of(spec, "numOfHosts", 1)
    if path[-2:] == ("mpiReplicaSpecs", "Worker"):
        return count_of(spec, "replicas", 0)
    return count_of(spec, "replicas", count_of(spec, "minReplicas", 1))


def _members(group: Json, key: str) -> int:
    """A LeaderWorkerSet's `size` counts the leader, who is a worker if it has no template."""
    if key != "workerTemplate":
        return 1
    return max(0, count_of(group, "size", 1) - ("leaderTemplate" in group))


def _inference_templates(service: Json) -> Iterator[Template]:
    for role in ("predictor", "transformer", "explainer"):
        part = mapping_at(service, "spec", role)
        metadata = {
            key: mapping_at(service, "metadata", key) | mapping_at(part, key)
            for key in ("labels", "annotations")
        }
        main = [
            {"name": "kserve-container", **part[key]}
            for key in _KSERVE_FORMATS
            if isinstance(part.get(key), dict)
        ]
        if spec := _inference_spec(part, main[:1]):
            replicas = count_of(part, "minReplicas", 1)
            pod, notes = {"metadata": metadata, "spec": spec}, (_FROM_RUNTIME,) * bool(main)
            yield Template(role=role, replicas=replicas, pod=pod, notes=notes)
        if isinstance(workers := part.get("workerSpec"), dict):
            yield _inference_workers(workers, metadata)


def _inference_spec(part: Json, main: list[Json]) -> Json | None:
    others = part.get("containers", [])
    containers = [*main, *others] if isinstance(others, list) else others
    return part | {"containers": containers} if containers else None


def _inference_workers(workers: Json, metadata: Json) -> Template:
    """The model's GPUs are shared out among the predictor and its workers."""
    default = {"name": "worker-container", "resources": {"limits": {names.NVIDIA_GPU: 1}}}
    spec = workers | {"containers": workers.get("containers") or [default]}
    first = spec["containers"][0] if isinstance(spec["containers"], list) else None
    own = str(mapping_at(first, "resources", "limits").get(names.NVIDIA_GPU))
    each = int(own) if own.isdecimal() and len(own) < 4 else 1
    total = count_of(spec, "pipelineParallelSize", 1) * count_of(spec, "tensorParallelSize", 1)
    return Template(
        role="worker",
        replicas=max(0, total - 1) // max(1, each),
        pod={"metadata": metadata, "spec": spec},
        notes=(_ESTIMATED,),
    )
