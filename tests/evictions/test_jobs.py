"""Whether a Job would outlive an eviction, and how long it would back off."""

import json

import pytest

from gpuslice.kube.jobs import TRACKING_FINALIZER, Job, replacement_delay, why_job_would_fail
from gpuslice.kube.objects import Pod
from gpuslice.kube.resources import JOBS
from tests.build import decode

OWNER = {"apiVersion": "batch/v1", "kind": "Job", "name": "train", "uid": "j", "controller": True}
NO_RETRY, FATAL = "its Job has no retry left", "its Job's podFailurePolicy would fail it"
UNLIMITED = 2**31 - 1


class Cluster:
    def __init__(self, spec, status=None, pods=()):
        self.job = {
            "metadata": {"namespace": "x", "uid": "j"},
            "spec": spec,
            "status": status or {},
        }
        self.pods = list(pods)

    async def find(self, resource, name, namespace):
        return json.dumps(self.job).encode() if resource == JOBS else None

    async def list_page(self, resource, namespace, query):
        return json.dumps({"metadata": {}, "items": self.pods}).encode()


def manifest(uid, phase="Running", owner=OWNER, **metadata):
    own = {"namespace": "x", "uid": uid, "ownerReferences": [owner]}
    return {"metadata": own | metadata, "status": {"phase": phase}}


def going(count, **details):
    pods = [decode(manifest(f"p{index}", **details), Pod) for index in range(count)]
    return pods[0], pods


def on_eviction(action):
    return {"action": action, "onPodConditions": [{"type": "DisruptionTarget"}]}


def on_codes(action, operator, *values):
    return {"action": action, "onExitCodes": {"operator": operator, "values": values}}


@pytest.mark.parametrize(
    ("rules", "why"),
    [
        ([], NO_RETRY),
        ([on_eviction("Ignore")], None),
        ([on_eviction("Count"), on_eviction("Ignore")], NO_RETRY),
        ([on_eviction("FailJob")], FATAL),
        ([on_eviction("FailIndex")], FATAL),
        ([on_codes("FailJob", "NotIn", 42), on_eviction("Ignore")], FATAL),
        ([on_codes("FailJob", "In", 143), on_eviction("Ignore")], FATAL),
        ([on_codes("FailJob", "In", 42), on_eviction("Ignore")], None),
        ([on_codes("FailJob", "NotIn", 137, 143), on_eviction("Ignore")], None),
        ([on_eviction("Ignore"), on_codes("FailJob", "NotIn", 42)], None),
        ([on_codes("Count", "In", 137), on_eviction("Ignore")], NO_RETRY),
        ([on_codes("Ignore", "In", 137, 143)], None),
        ([on_codes("Ignore", "In", 143)], NO_RETRY),
    ],
)
async def test_the_first_rule_that_could_match_decides(rules, why):
    cluster = Cluster({"backoffLimit": 0, "podFailurePolicy": {"rules": rules}})
    assert await why_job_would_fail(cluster, *going(1)) == why


TRACKED = {"finalizers": [TRACKING_FINALIZER]}
TERMINATING = {"deletionTimestamp": "2026-01-01T00:00:00Z"}
UNCOUNTED = {"uncountedTerminatedPods": {"failed": ["old"]}}


@pytest.mark.parametrize(
    ("status", "others", "failures"),
    [
        ({}, [manifest("old", **TRACKED)], 0),
        ({"failed": 2}, [], 2),
        (UNCOUNTED, [], 1),
        (UNCOUNTED, [manifest("old", "Failed", **TRACKED)], 1),
        ({}, [manifest("old", "Failed", **TRACKED)], 1),
        ({}, [manifest("old", **TRACKED, **TERMINATING)], 1),
        ({"failed": 1}, [manifest("old", **TERMINATING)], 1),
        ({}, [manifest("old", "Failed", OWNER | {"uid": "other"}, **TRACKED)], 0),
    ],
)
async def test_each_failure_spends_one_retry_however_far_the_status_lags(status, others, failures):
    cluster = Cluster({"backoffLimit": 3}, status, others)
    assert await why_job_would_fail(cluster, *going(3 - failures)) is None
    assert await why_job_would_fail(cluster, *going(4 - failures)) == NO_RETRY
    assert await replacement_delay(cluster, *going(1)) == 10 * 2**failures


async def test_an_index_has_its_own_retries_and_back_off():
    cluster = Cluster({"backoffLimit": UNLIMITED, "backoffLimitPerIndex": 2}, {"failed": 50})
    for count, why, delay in (("0", None, 10), ("1", None, 20), ("2", NO_RETRY, 40)):
        pods = going(9, annotations={"batch.kubernetes.io/job-index-failure-count": count})
        assert await why_job_would_fail(cluster, *pods) == why
        assert await replacement_delay(cluster, *pods) == delay
    long_failing = Cluster({"backoffLimit": UNLIMITED}, {"failed": 10**6})
    assert await replacement_delay(long_failing, *going(1)) == 600


async def test_only_a_batch_job_with_its_own_terms_is_at_risk():
    strict, volcano = Cluster({"backoffLimit": 0}), {"apiVersion": "batch.volcano.sh/v1alpha1"}
    for cluster, owner in (
        (Cluster({"backoffLimit": 6}, {"failed": 6}), OWNER),
        (strict, OWNER | volcano),
        (strict, OWNER | {"kind": "ReplicaSet"}),
    ):
        assert await why_job_would_fail(cluster, *going(99, owner=owner)) is None
        assert await replacement_delay(cluster, *going(99, owner=owner)) == 0
    earlier = OWNER | {"uid": "earlier"}
    assert await why_job_would_fail(strict, *going(1, owner=earlier)) == "its Job is gone"


def test_a_job_is_live_until_it_ends_is_suspended_or_is_deleted():
    def condition(kind, status="True"):
        return {"status": {"conditions": [{"type": kind, "status": status}]}}

    ended = [condition(it) for it in ("Complete", "Failed", "FailureTarget", "SuccessCriteriaMet")]
    for job in (*ended, {"spec": {"suspend": True}}, {"metadata": TERMINATING}):
        assert not decode(job, Job).is_live
    assert decode(condition("Suspended", "False"), Job).is_live
