"""Whether a Job would outlive the eviction of its pods, and how soon it would replace them."""

from collections.abc import Collection
from contextlib import suppress
from http import HTTPStatus

import msgspec

from gpuslice.domain.text import is_name
from gpuslice.kube.api import Api, ApiError
from gpuslice.kube.history import read_records
from gpuslice.kube.history_records import Record
from gpuslice.kube.informer import decode_page
from gpuslice.kube.job_terms import JobSpec, Outcome, backoff_seconds
from gpuslice.kube.objects import Condition, Fields, KubeObject, Metadata, OwnerReference, Pod
from gpuslice.kube.resources import JOBS, PODS
from gpuslice.kube.salvage import decode_object

# The Job controller counts a pod, as failed or as succeeded, only while the pod has this.
TRACKING_FINALIZER = "batch.kubernetes.io/job-tracking"
_INDEX_FAILURES = "batch.kubernetes.io/job-index-failure-count"
_INDEX_IGNORED_FAILURES = "batch.kubernetes.io/job-index-ignored-failure-count"
_ENDINGS = ("Complete", "Failed", "SuccessCriteriaMet", "FailureTarget")


class _Uncounted(Fields):
    failed: list[str] = []


class _JobStatus(Fields):
    failed: int = 0
    uncounted_terminated_pods: _Uncounted = msgspec.field(default_factory=_Uncounted)
    conditions: list[Condition] = []


class Job(KubeObject):
    spec: JobSpec = msgspec.field(default_factory=JobSpec)
    status: _JobStatus = msgspec.field(default_factory=_JobStatus)

    @property
    def has_own_terms(self) -> bool:
        return self.spec.has_own_terms

    @property
    def is_live(self) -> bool:
        ended = any(it.type in _ENDINGS and it.status == "True" for it in self.status.conditions)
        return not (ended or self.spec.suspend or self.metadata.deletion_timestamp)


class _TrackedMetadata(Metadata):
    finalizers: list[str] = []


class TrackedPod(Pod):
    metadata: _TrackedMetadata = msgspec.field(default_factory=_TrackedMetadata)

    @property
    def is_tracked(self) -> bool:
        return TRACKING_FINALIZER in self.metadata.finalizers


def job_owner(pod: Metadata) -> OwnerReference | None:
    """Volcano has a kind called Job too."""
    owners = (it for it in pod.owner_references if it.controller and it.kind == "Job")
    return next((it for it in owners if it.api_version == JOBS.api_version), None)


async def find_job(api: Api, pod: Metadata) -> Job | None:
    """The pod's own, and never a later one of its name."""
    owner = job_owner(pod)
    if owner is None or not is_name(owner.name):
        return None
    body = await api.find(JOBS, owner.name, pod.namespace)
    job = None if body is None else decode_object(body, Job)
    return job if job and job.metadata.uid == owner.uid else None


async def why_job_would_fail(api: Api, pod: Pod, going: Collection[Pod]) -> str | None:
    """`going` are all the pods that are evicted together, with this one."""
    if job_owner(pod.metadata) is None:
        return None
    try:
        job = await find_job(api, pod.metadata)
    except ApiError as error:
        if error.status != HTTPStatus.FORBIDDEN:
            raise
        return f"its Job cannot be read: {error.message}"
    if job is None:
        return "its Job is gone"
    if not job.has_own_terms or job.spec.on_eviction is Outcome.IGNORED:
        return None
    if job.spec.on_eviction is Outcome.FATAL:
        return "its Job's podFailurePolicy would fail it"
    per_index = job.spec.backoff_limit_per_index
    spent = per_index is not None and _count(pod, _INDEX_FAILURES) >= per_index
    if spent or await _failures_after(api, job, pod, going) > job.spec.backoff_limit:
        return "its Job has no retry left"
    return None


async def replacement_delay(api: Api, pod: Pod, going: Collection[Pod]) -> float:
    """The most seconds for which the Job controller backs off, once the pod has ended.

    It starts afresh after a success, which a Job's status does not date.
    """
    job = await find_job(api, pod.metadata)
    if job is None or not job.has_own_terms:
        return 0.0
    if job.spec.backoff_limit_per_index is not None:
        earlier = _count(pod, _INDEX_FAILURES) + _count(pod, _INDEX_IGNORED_FAILURES)
        return backoff_seconds(earlier + 1)
    # It backs off for the failures that it ignores as well, and those are in no status.
    ignores = job.spec.on_eviction is Outcome.IGNORED
    ignored = await _evicted_from(api, job) if ignores else set()
    return backoff_seconds(await _failures_after(api, job, pod, going, ignored))


def failures_after(
    job: Job, pods: Collection[TrackedPod], going: Collection[Pod], others: Collection[str] = ()
) -> int:
    """What `status.failed` comes to, which lags behind the pods. `others` are UIDs to add."""
    own = [it for it in pods if _is_of(job, it)]
    ending = (it for it in own if it.metadata.deletion_timestamp or it.status.phase == "Failed")
    uncounted = {
        *job.status.uncounted_terminated_pods.failed,
        *(it.metadata.uid for it in ending if it.is_tracked),
        *(it.metadata.uid for it in going if _is_of(job, it) and not _has_ended(it)),
        *others,
    }
    return job.status.failed + len(uncounted)


async def _failures_after(
    api: Api, job: Job, pod: Pod, going: Collection[Pod], others: Collection[str] = ()
) -> int:
    labels = ",".join(f"{key}={value}" for key, value in job.spec.selector.match_labels.items())
    query = {"labelSelector": labels, "fieldSelector": "status.phase!=Succeeded"}
    body = await api.list_page(PODS, job.metadata.namespace, query)
    pods = decode_page(body, TrackedPod).items or []
    # Read after the pods, or one that was counted in between would be in neither.
    later = await find_job(api, pod.metadata) or job
    return failures_after(later, pods, going, others)


async def _evicted_from(api: Api, job: Job) -> set[str]:
    """UIDs, as far as the history can be read."""
    with suppress(ApiError):
        records = (await read_records(api, job.metadata.namespace)).values()
        victims = (it.victim for it in records if isinstance(it, Record))
        return {it.uid for it in victims if it.controller_uid == job.metadata.uid}
    return set()


def _is_of(job: Job, pod: Pod) -> bool:
    owner = job_owner(pod.metadata)
    return owner is not None and owner.uid == job.metadata.uid


def _has_ended(pod: Pod) -> bool:
    return pod.finished or bool(pod.metadata.deletion_timestamp)


def _count(pod: Pod, annotation: str) -> int:
    """As the Job controller does, take what is no number for 0."""
    text = pod.metadata.annotations.get(annotation, "")
    return int(text) if text.isascii() and text.isdecimal() and len(text) <= 10 else 0
