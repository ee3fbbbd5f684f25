"""Whether a moved pod would really run again, by what only the API server knows."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import msgspec

from gpuslice.domain.text import is_name
from gpuslice.kube.api import Api, ApiError
from gpuslice.kube.fit.inspection import Inspector, Sited
from gpuslice.kube.full_pod import FullPod
from gpuslice.kube.moves import replacing_controller
from gpuslice.kube.objects import Fields, KubeObject
from gpuslice.kube.resources import JOBS
from gpuslice.scheduling.scheduler import Scheduler

_INDEX_FAILURES = "batch.kubernetes.io/job-index-failure-count"


class _FailureRule(Fields):
    action: str = ""
    on_pod_conditions: list[dict[str, Any]] | None = None

    @property
    def is_about_evictions(self) -> bool:
        return any(
            it.get("type") == "DisruptionTarget" and it.get("status", "True") == "True"
            for it in self.on_pod_conditions or ()
        )


class _FailurePolicy(Fields):
    rules: list[_FailureRule] = []


class _JobSpec(Fields):
    backoff_limit: int = 6
    backoff_limit_per_index: int | None = None
    pod_failure_policy: _FailurePolicy = msgspec.field(default_factory=_FailurePolicy)


class _JobStatus(Fields):
    failed: int = 0


class _Job(KubeObject):
    spec: _JobSpec = msgspec.field(default_factory=_JobSpec)
    status: _JobStatus = msgspec.field(default_factory=_JobStatus)


class Unfit(msgspec.Struct, frozen=True):
    # Those on which the replacement could not run.
    nodes: Collection[str]
    reason: str


async def unfit_moves(
    api: Api,
    scheduler: Scheduler,
    destinations: Mapping[str, str],
    pods: Mapping[str, FullPod],
    arriving: Sequence[Sited] = (),
) -> dict[str, Unfit]:
    """By UID. `pods` are those of the moved pods' namespaces, and `arriving` are placed first."""
    moved = [(pods[uid], node) for uid, node in destinations.items() if uid in pods]
    refusals = await Inspector(api, scheduler).refusals(
        [*arriving, *moved], destinations.keys(), pods.values()
    )
    unfit = {}
    for (pod, node), nodes in zip(moved, refusals[len(arriving) :], strict=True):
        if reason := await why_not_replaced(api, pod, [it for it, _ in moved]):
            unfit[pod.metadata.uid] = Unfit(set(scheduler.nodes.names), reason)
        elif nodes:
            reason = f"its volumes, ports, affinity or other requests rule out node {node}"
            unfit[pod.metadata.uid] = Unfit(nodes, reason)
    return unfit


async def why_not_replaced(api: Api, pod: FullPod, moved: Collection[FullPod]) -> str | None:
    """A Job counts an eviction as a failure, unless its podFailurePolicy says otherwise."""
    owner = replacing_controller(pod.metadata)
    if owner is None or owner.kind != "Job":
        return None if owner else "no controller would replace it"
    try:
        named = is_name(owner.name)
        body = await api.find(JOBS, owner.name, pod.metadata.namespace) if named else None
    except ApiError as error:
        if error.status != 403:
            raise
        return f"its Job cannot be read: {error.message}"
    if body is None:
        return "its Job is gone"
    job = msgspec.json.decode(body, type=_Job)
    rules = (it.action for it in job.spec.pod_failure_policy.rules if it.is_about_evictions)
    if (action := next(rules, "Count")) != "Count":
        return None if action == "Ignore" else "its Job's podFailurePolicy would fail it"
    failures = job.status.failed + sum(replacing_controller(it.metadata) == owner for it in moved)
    of_index = pod.metadata.annotations.get(_INDEX_FAILURES, "0")[:9]
    per_index = job.spec.backoff_limit_per_index
    spent = per_index is not None and (not of_index.isdecimal() or int(of_index) >= per_index)
    return "its Job has no retry left" if spent or failures > job.spec.backoff_limit else None
