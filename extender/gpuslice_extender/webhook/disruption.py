"""Warnings about what a pod or a Job has asked for in case of an eviction."""

from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from gpuslice.domain import preemptibility
from gpuslice.kube.job_terms import JobSpec, Outcome

# Their templates sit in a Job's spec.
JOB_GROUPS = ("batch", "jobset.x-k8s.io")


def unheeded_value(labels: Mapping[str, str]) -> Iterator[str]:
    for key, (yes, no) in preemptibility.VALUES.items():
        if (value := labels.get(key, no)).lower() not in (yes, no):
            yield f'label {key}: {value[:63]!r} does nothing; write "{yes}" or "{no}"'


def without_a_quota(namespace: str, key: str, value: str) -> str:
    return (
        f'label {key}: "{value}" does nothing, because namespace {namespace} has no '
        "ElasticQuota in force; a pod is protected only within its team's min"
    )


def about_a_gang_job(job_spec: dict[str, Any]) -> Iterator[str]:
    try:
        spec = msgspec.convert(job_spec, JobSpec)
    except msgspec.ValidationError:
        return  # The API server refuses it.
    if spec.has_own_terms and spec.on_eviction is not Outcome.IGNORED:
        yield (
            "this gang's Job has its own backoff limit or podFailurePolicy, so evicting the gang "
            "can fail it; begin its podFailurePolicy with a rule to Ignore the condition "
            "DisruptionTarget, or set neither"
        )
