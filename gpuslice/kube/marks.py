"""Read what a pod's metadata says about charging and evicting it, and its times."""

import sys
from contextlib import suppress
from datetime import datetime
from functools import lru_cache

from gpuslice.domain import names
from gpuslice.domain.marks import Marks
from gpuslice.domain.offers import idle_timeout_in, spare_core_in
from gpuslice.domain.preemptibility import is_protected
from gpuslice.kube.autoscalers import DO_NOT_DISRUPT, SAFE_TO_EVICT
from gpuslice.kube.gangs import named_membership
from gpuslice.kube.objects import Metadata, Pod
from gpuslice.scheduling.patience import LONGEST_GRACE_SECONDS

# The labels, and their values, by which each operator marks the pod that the others depend on.
_LEADERS = {
    ("leaderworkerset.sigs.k8s.io/worker-index", "0"),
    ("ray.io/node-type", "head"),
    ("training.kubeflow.org/job-role", "master"),
    ("training.kubeflow.org/job-role", "launcher"),
    ("training.kubeflow.org/replica-type", "master"),
    ("training.kubeflow.org/replica-type", "chief"),
    ("volcano.sh/task-spec", "master"),
    ("spark-role", "driver"),
    ("batch.kubernetes.io/job-completion-index", "0"),
    ("apps.kubernetes.io/pod-index", "0"),
}


def marks_of(pod: Metadata, *, bound: bool = False) -> Marks:
    """A bound pod stays with the team that was charged, whatever becomes of its labels."""
    labels, annotations = pod.labels, pod.annotations
    controller = next((it.uid for it in pod.owner_references if it.controller), "")
    charged = annotations.get(names.TEAM) if bound else None
    named = (labels.get(key) for key in names.TEAM_LABELS)
    spare_core = spare_core_in(labels, annotations)
    # A member of a gang would yield alone.
    spare_core = 0 if spare_core and named_membership(pod) else spare_core
    return Marks(
        workload=sys.intern(controller or pod.key),
        protected=is_protected(labels) and not spare_core,
        admitted=annotations.get(names.PROTECTED) == "true",
        pinned=annotations.get(DO_NOT_DISRUPT, "false").strip().lower() != "false"
        or annotations.get(SAFE_TO_EVICT, "").strip().lower() == "false",
        leader=not _LEADERS.isdisjoint(labels.items()),
        team=sys.intern(charged or next(filter(None, named), "")),
        charged=bool(charged),
        labels=tuple(map(_shared, labels.items())),
        idle_timeout=idle_timeout_in(annotations),
        replaces_idle=annotations.get(names.REPLACES_IDLE) == "true",
        spare_core=spare_core,
    )


@lru_cache(maxsize=16_384)
def _shared(label: tuple[str, str]) -> tuple[str, str]:
    """Most pods have the labels of many others."""
    return label


def seconds_of(timestamp: str | None) -> float | None:
    """Since 1970."""
    with suppress(ValueError):
        return datetime.fromisoformat(timestamp).timestamp() if timestamp else None
    return None


def scheduled_since(pod: Pod) -> float | None:
    """When it was bound, or when kube-scheduler first found no node for it."""
    conditions = (it for it in pod.status.conditions if it.type == "PodScheduled")
    tried = next((it for it in conditions if it.reason != "SchedulingGated"), None)
    return seconds_of(tried.last_transition_time) if tried else None


def started_at(pod: Pod) -> float | None:
    since = seconds_of(pod.status.start_time) or scheduled_since(pod)
    return since or seconds_of(pod.metadata.creation_timestamp)


def ends_by(pod: Metadata, now: float) -> float | None:
    """For a terminating pod: the end of its grace period, or of as much as a plan waits for."""
    if not pod.deletion_timestamp:
        return None
    too_long = max((pod.deletion_grace_period_seconds or 0) - LONGEST_GRACE_SECONDS, 0)
    return (seconds_of(pod.deletion_timestamp) or now) - too_long
