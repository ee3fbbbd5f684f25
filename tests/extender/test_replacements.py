"""Whether a Job would replace a pod that is moved."""

import asyncio
import json

import pytest

from gpuslice.kube.fit.replacements import why_not_replaced
from gpuslice.kube.full_pod import FullPod
from tests.build import decode


class OneJob:
    def __init__(self, job):
        self.job = job

    async def find(self, resource, name, namespace):
        return self.job and json.dumps(self.job).encode()


def on_eviction(action):
    return {"rules": [{"action": action, "onPodConditions": [{"type": "DisruptionTarget"}]}]}


@pytest.mark.parametrize(
    ("spec", "failed", "moved", "replaced"),
    [
        ({}, 5, 1, True),
        ({}, 6, 1, False),
        ({}, 5, 2, False),
        ({"backoffLimit": 0}, 0, 1, False),
        ({"backoffLimit": 0, "podFailurePolicy": on_eviction("Ignore")}, 0, 1, True),
        ({"podFailurePolicy": on_eviction("FailJob")}, 0, 1, False),
        ({"backoffLimit": 2**31 - 1, "backoffLimitPerIndex": 1}, 9, 1, True),
        ({"backoffLimit": 2**31 - 1, "backoffLimitPerIndex": 0}, 0, 1, False),
        (None, 0, 1, False),
    ],
)
def test_a_job_must_have_a_retry_left_or_ignore_evictions(spec, failed, moved, replaced):
    owner = {"kind": "Job", "name": "train", "uid": "1", "controller": True}
    pod = decode({"metadata": {"namespace": "x", "ownerReferences": [owner]}}, FullPod)
    api = OneJob(None if spec is None else {"spec": spec, "status": {"failed": failed}})
    assert (asyncio.run(why_not_replaced(api, pod, [pod] * moved)) is None) == replaced
