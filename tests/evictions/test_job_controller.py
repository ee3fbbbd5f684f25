"""What the real Job controller makes of our evictions."""

import pytest

from gpuslice.kube.api import ApiError, connect
from gpuslice.kube.evictions import Evictor
from gpuslice.kube.jobs import replacement_delay, why_job_would_fail
from gpuslice.kube.objects import Pod
from tests.accounts import credentials
from tests.build import decode
from tests.evictions.scene import JOBS, RECLAIM, add_job, marks
from tests.proxy import Fault
from tests.support.cluster import PODS
from tests.support.wait import eventually

IGNORE = {"rules": [{"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]}]}


@pytest.fixture
def control_plane(plane_with_controllers):
    return plane_with_controllers


async def test_evictions_cost_a_default_job_nothing_and_real_failures_still_count(stack, proxy):
    admin = stack.admin
    stack.add_node("n")
    jobs = {
        "plain": {},
        "indexed": {"completionMode": "Indexed"},
        "restarting": {"restart": "OnFailure"},
        "patient": {"podReplacementPolicy": "Failed"},
    }
    for name, spec in jobs.items():
        add_job(admin, name, parallelism=8, completions=8, **spec)
    add_job(admin, "strict", parallelism=2, completions=2, backoffLimit=3)
    add_job(admin, "ignoring", parallelism=2, completions=2, podFailurePolicy=IGNORE)

    def live(job, count):
        def look():
            pods = [decode(it, Pod) for it in admin.list(f"{PODS}?labelSelector=job-name={job}")]
            pods = [it for it in pods if not (it.finished or it.metadata.deletion_timestamp)]
            return len(pods) == count and pods

        return eventually(look, 60)

    def status(job):
        return admin.get(f"{JOBS}/{job}")["status"]

    def has(job, *types):
        return any(it["type"] in types for it in status(job).get("conditions", ()))

    async def evict(pods):
        """And end them as a kubelet does."""
        await Evictor(api, None).evict([(pod, RECLAIM) for pod in pods])
        for pod in pods:
            stack.finish(pod.metadata.name, "Failed")
            stack.delete(pod.metadata.name)

    async with connect(credentials(stack.plane, "extender", server_of=proxy.kubeconfig)) as api:
        for job, later in (("strict", "its Job has no retry left"), ("ignoring", None)):
            pods = live(job, 2)
            assert await why_job_would_fail(api, pods[0], pods) is None
            assert await replacement_delay(api, pods[0], pods) == 20
            await evict(pods)
            jobs[job] = later
        for _ in range(3):
            for job in list(jobs)[:4]:
                pods = live(job, 8)
                assert await why_job_would_fail(api, pods[0], pods) is None
                assert await replacement_delay(api, pods[0], pods) == 0
                await evict(pods)
        for job in ("strict", "ignoring"):
            pods = live(job, 2)
            assert await why_job_would_fail(api, pods[0], pods) == jobs.pop(job)
            assert await replacement_delay(api, pods[0], pods) == 80
        assert (status("strict")["failed"], "failed" in status("ignoring")) == (2, False)
        assert [job for job in jobs if live(job, 8) and "failed" in status(job)] == []

        # Those whose eviction is refused count again, for better and for worse.
        for job in jobs:
            pods = live(job, 8)
            proxy.faults += [Fault("/eviction", 8), Fault("/eviction", status=429)]
            with pytest.raises(ApiError, match="429"):
                await evict(pods)
            assert all(marks(admin, pod.metadata.name) == {"tracked"} for pod in pods)

    failing = live("plain", 8)
    for job in list(jobs)[1:]:
        for pod in live(job, 8):
            stack.finish(pod.metadata.name)
    for pod in failing[:6]:
        stack.finish(pod.metadata.name, "Failed")
    eventually(lambda: status("plain")["failed"] == 6, 60)
    assert not has("plain", "Failed", "FailureTarget")
    stack.finish(failing[6].metadata.name, "Failed")
    eventually(lambda: has("plain", "Failed", "FailureTarget"), 60)
    eventually(lambda: all(has(job, "Complete") for job in list(jobs)[1:]), 60)
