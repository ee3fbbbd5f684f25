"""What the objects of a manifest would bring to a cluster."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from gpuslice.domain.errors import UserError
from gpuslice.formats.yaml_reader import load_documents
from gpuslice.kube.api import Json
from gpuslice.reports.base import listed
from gpuslice.reports.explain.operators import (
    Batch,
    PodGroup,
    batches_of,
    kind_of,
    pod_group_made_by,
)
from gpuslice.reports.explain.templates import Template, templates_in
from gpuslice.reports.explain.train_jobs import job_set_of, pod_group_for
from gpuslice_extender.webhook.documents import mapping_at
from gpuslice_extender.webhook.kai.owners import Owner, owners_to_come
from gpuslice_extender.webhook.kueue import as_queued
from gpuslice_extender.webhook.trainer import GROUP, runtime_of

# Where Kubernetes' own kinds keep their pod template. In these, a missing one is a mistake.
_OWN_KINDS = {
    "Pod": (),
    "CronJob": ("spec", "jobTemplate", "spec", "template"),
    **dict.fromkeys(
        ("Deployment", "StatefulSet", "ReplicaSet", "ReplicationController", "DaemonSet", "Job"),
        ("spec", "template"),
    ),
}
_OWN_GROUPS = ("", "apps", "batch", "extensions")
_OWN_VERSIONS = {
    "Pod": "v1",
    "ReplicationController": "v1",
    "Job": "batch/v1",
    "CronJob": "batch/v1",
}
_TRAIN_JOB = (GROUP, "TrainJob")
# Such a kind makes no pod itself: another object refers to it.
_BLUEPRINTS = ("Template", "Runtime", "Policy", "Config")
_MAX_NAME_SHOWN = 253


@dataclass(frozen=True, kw_only=True)
class WorkloadObject:
    """An object that has pod templates."""

    kind: str
    name: str
    namespace: str | None
    title: str
    document: Json
    templates: list[Template]
    pod_group: PodGroup | None = None
    # The TrainJob of which `document` is the JobSet.
    maker: Json | None = None

    @property
    def owners(self) -> list[Owner]:
        """Of its pods, the nearest first."""
        return [*owners_to_come(self.document), *(owners_to_come(self.maker) if self.maker else ())]

    @property
    def is_built_in(self) -> bool:
        return _is_built_in(self.document)

    @property
    def is_train_job(self) -> bool:
        """Such a one has no templates until it is joined `with_runtime`."""
        return kind_of(self.document) == _TRAIN_JOB

    def with_runtime(self, runtime: Json) -> "WorkloadObject":
        job_set = job_set_of(self.document, runtime)
        templates = templates_in(job_set)
        group = pod_group_for(self.document, runtime, templates)
        return replace(
            self, document=job_set, templates=templates, pod_group=group, maker=self.document
        )

    def batches(self, template: Template) -> Iterator[Batch]:
        labels = mapping_at(self.document, "metadata", "labels")
        queued = as_queued(self.kind, {key: str(it) for key, it in labels.items()})
        for batch in batches_of(self.document, template, self.pod_group):
            yield replace(batch, labels=batch.labels | queued)

    def title_of(self, template: Template) -> str:
        named = template.role and not self.is_built_in
        return f"{self.title} ({template.role[:_MAX_NAME_SHOWN]})" if named else self.title


@dataclass(frozen=True)
class Manifest:
    workloads: list[WorkloadObject] = field(default_factory=list)
    # The objects that have no pod template.
    others: list[Json] = field(default_factory=list)
    # Why some that seem to have one cannot be read.
    unreadable: list[str] = field(default_factory=list)

    def add(self, document: Json) -> None:
        try:
            if workload := workload_of(document):
                self.workloads.append(workload)
            else:
                self.others.append(document)
        except UserError as error:
            if _is_built_in(document):
                raise
            self.unreadable.append(str(error))

    def runtime_for(self, job: WorkloadObject, default_namespace: str) -> WorkloadObject | None:
        kind, name = runtime_of(job.document.get("spec"))
        for each in reversed(self.workloads):
            is_near = (each.namespace or default_namespace) == (job.namespace or default_namespace)
            if (each.kind, each.name) == (kind, name) and (is_near or kind.startswith("Cluster")):
                return each
        return None

    def of_kind(self, kind: str) -> list[Json]:
        return [each for each in self.others if each["kind"] == kind]


def read_manifest(files: Mapping[str, bytes]) -> Manifest:
    """`files` has each one's content by its path, which errors name."""
    manifest = Manifest()
    for path, content in files.items():
        try:
            for each in objects_in(content):
                manifest.add(each)
        except UserError as error:
            raise UserError(f"{path}: {error}") from None
    if manifest.unreadable and not manifest.workloads:
        raise UserError(f"{listed(list(files), 3)}: {manifest.unreadable[0]}")
    if not manifest.workloads:
        kinds = sorted({repr(each["kind"][:80]) for each in manifest.others})
        found = f"only {', '.join(kinds[:5])}" if kinds else "it is empty"
        raise UserError(f"{listed(list(files), 3)} has no Pod and no pod template: {found}")
    return manifest


def objects_in(content: bytes) -> Iterator[Json]:
    for document in load_documents(content):
        yield from _objects(_without_nulls(document))


def workload_of(document: Json) -> WorkloadObject | None:
    kind, title, metadata = document["kind"], title_of(document), mapping_at(document, "metadata")
    if _is_built_in(document):
        _require_template(document, title)
        document = document | {"apiVersion": _OWN_VERSIONS.get(kind, "apps/v1")}
    is_train_job = kind_of(document) == _TRAIN_JOB
    try:
        templates = [] if is_train_job else templates_in(document)
        pod_group = pod_group_made_by(document, templates)
    except UserError as error:
        raise UserError(f"{title}: {error}") from None
    if kind.endswith(_BLUEPRINTS):
        templates = [replace(each, replicas=0) for each in templates]
    if not (templates or is_train_job):
        return None
    return WorkloadObject(
        kind=kind,
        name=str(metadata.get("name", "")),
        namespace=str(metadata["namespace"]) if metadata.get("namespace") else None,
        title=title,
        document=document,
        templates=templates,
        pod_group=pod_group,
    )


def title_of(document: Json) -> str:
    metadata = mapping_at(document, "metadata")
    name = str(metadata.get("name") or metadata.get("generateName") or "(unnamed)")
    return f"{document['kind'][:80].lower()} {name[:_MAX_NAME_SHOWN]}"


def _without_nulls(value: Any) -> Any:
    """A key with nothing after it is as good as absent. The copy shares no part, as aliases do."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return [*map(_without_nulls, value)] if isinstance(value, list) else value


def _objects(document: Any) -> Iterator[Json]:
    if document is None:
        return
    if not isinstance(document, dict) or not isinstance(kind := document.get("kind"), str):
        raise UserError("a document has no kind, so it is not a Kubernetes object")
    if not isinstance(items := document.get("items"), list):
        yield document
        return
    # The API server leaves the kind out of the items of a PodList and its like.
    implied = {"kind": kind.removesuffix("List")} if kind != "List" else {}
    if implied and "apiVersion" in document:
        implied["apiVersion"] = document["apiVersion"]
    for item in items:
        yield from _objects(implied | item if isinstance(item, dict) else item)


def _is_built_in(document: Json) -> bool:
    group, kind = kind_of(document)
    return kind in _OWN_KINDS and group in _OWN_GROUPS


def _require_template(document: Json, title: str) -> None:
    path = _OWN_KINDS[document["kind"]]
    if not (template := mapping_at(document, *path)):
        raise UserError(f"{title} has no {'.'.join(path)}")
    containers = mapping_at(template, "spec").get("containers")
    if not containers:
        raise UserError(f"{title} has no containers")
    if not (isinstance(containers, list) and all(isinstance(each, dict) for each in containers)):
        raise UserError(f"{title} is malformed: $.spec.containers is not a list of containers")
