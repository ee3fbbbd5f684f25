"""The pods that a manifest file would create."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from gpuslice.domain.errors import UserError
from gpuslice.domain.yaml_reader import load_documents
from gpuslice.kube.api import Json

# Where each kind keeps the spec that has its pod template, and the field that counts its pods.
_KINDS = {
    "Deployment": (("spec",), "replicas"),
    "StatefulSet": (("spec",), "replicas"),
    "ReplicaSet": (("spec",), "replicas"),
    "DaemonSet": (("spec",), ""),
    "Job": (("spec",), "parallelism"),
    "CronJob": (("spec", "jobTemplate", "spec"), "parallelism"),
}


@dataclass(frozen=True)
class PodTemplate:
    title: str
    namespace: str | None
    replicas: int
    pod: Json


def workloads_in(data: bytes, path: str) -> list[PodTemplate]:
    """Objects that make no pods are passed over. `path` names the file in errors."""
    try:
        documents = load_documents(data)
        workloads = [each for document in documents for each in _workloads(document)]
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    if not workloads:
        kinds = sorted({repr(each["kind"][:80]) for each in documents if each is not None})
        found = f"only {', '.join(kinds[:5])}" if kinds else "it is empty"
        raise UserError(f"{path} has no Pod, {', '.join(_KINDS)} or List of them: {found}")
    return workloads


def _without_nulls(value: Any) -> Any:
    """A key with nothing after it is as good as absent."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return [*map(_without_nulls, value)] if isinstance(value, list) else value


def _workloads(document: Any) -> Iterator[PodTemplate]:
    if document is None:
        return
    if not isinstance(document, dict) or not isinstance(kind := document.get("kind"), str):
        raise UserError("a document has no kind, so it is not a Kubernetes object")
    if kind.endswith("List") and isinstance(document.get("items"), list):
        for item in document["items"]:
            yield from _workloads(item)
    elif kind == "Pod" or kind in _KINDS:
        yield _workload(kind, _without_nulls(document))


def _workload(kind: str, document: Json) -> PodTemplate:
    metadata = _mapping(document, ("metadata",), kind)
    title = f"{kind.lower()} {metadata.get('name') or metadata.get('generateName') or '(unnamed)'}"
    pod, replicas = document, 1
    if kind in _KINDS:
        path, counter = _KINDS[kind]
        pod = _mapping(document, (*path, "template"), title)
        replicas = _mapping(document, path, title).get(counter, 1)
        if type(replicas) is not int or replicas < 0:
            raise UserError(f"{title}: {counter} is not a number of pods")
    spec = _mapping(pod, ("spec",), title)
    if not spec.get("containers"):
        raise UserError(f"{title} has no containers")
    namespace = metadata.get("namespace")
    template = {"metadata": pod.get("metadata", {}), "spec": spec}
    return PodTemplate(title, str(namespace) if namespace else None, max(replicas, 1), template)


def _mapping(document: Json, path: tuple[str, ...], title: str) -> Json:
    for key in path:
        if not isinstance(document.get(key), dict):
            raise UserError(f"{title} has no {'.'.join(path)}")
        document = document[key]
    return document
