"""Warnings about protection, and about gangs' Jobs that an eviction could fail."""

from gpuslice.domain import names
from gpuslice.kube.api import connect
from gpuslice.kube.team_lookup import team_of
from tests.proxy import Fault
from tests.stack import pod_manifest
from tests.support import kinds
from tests.webhook.test_chart import install  # noqa: F401

PROTECTED = {names.PREEMPTIBLE: "false"}
IGNORE = {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]}
FATAL = {"action": "FailJob", "onExitCodes": {"operator": "NotIn", "values": [42]}}


def job(metadata, **terms):
    spec = pod_manifest("p", gpu=100, spec={"restartPolicy": "Never"})["spec"]
    kind = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "train"}}
    return kind | {"spec": terms | {"template": {"metadata": metadata, "spec": spec}}}


def test_a_label_that_protects_nothing_draws_a_warning(install):  # noqa: F811
    cluster = install()

    def warnings(**metadata):
        """A pod's, which its workload gets too."""
        pod, said = cluster.try_out(pod_manifest("p", gpu=100, **metadata))
        assert pod and cluster.try_out(job(metadata))[1] == said
        return said

    assert "does nothing, because namespace default has no" in warnings(labels=PROTECTED)
    assert "has no ElasticQuota" in warnings(labels={names.PREEMPTIBLE: "False"})
    assert warnings(labels={names.PREEMPTIBLE: "TRUE"}) == ""
    kinds.install(cluster.admin, kinds.ELASTIC, "ElasticQuota")
    kinds.set_quota(cluster.admin, "kube-public", 100, 100)
    assert "has no ElasticQuota" in warnings(labels=PROTECTED)
    kinds.set_quota(cluster.admin, "default", 100, 100)
    assert warnings(labels=PROTECTED) == ""
    assert "'no' does nothing" in warnings(labels={names.PREEMPTIBLE: "no"})
    assert "move it to the pod's labels" in warnings(annotations=PROTECTED)
    assert f"mean {names.PREEMPTIBLE}?" in warnings(labels={"gpuslice.io/preemptable": "false"})
    assert "the namespace's labels" in warnings(labels={names.QUOTA_EXEMPT: "true"})
    assert "team's ElasticQuota" in warnings(annotations={"gpuslice.io/minruntime": "60"})
    ours = {names.PROTECTED: "true", names.EVICTING: "{}", names.TEAM: "a", names.DEPARTMENT: "b"}
    pod, said = cluster.try_out(pod_manifest("p", gpu=100, annotations=ours))
    assert (ours.keys() & pod["metadata"].get("annotations", {}).keys(), said) == (set(), "")


def test_a_gangs_job_is_told_to_ignore_evictions(install):  # noqa: F811
    cluster, gang = install(), {"annotations": {names.GANG_SIZE: "4"}}

    def is_warned(manifest):
        stored, said = cluster.try_out(manifest)
        assert stored, said
        return "DisruptionTarget" in said

    assert not is_warned(job(gang))
    assert not is_warned(job({}, backoffLimit=0))
    assert not is_warned(job(gang, backoffLimit=0, podFailurePolicy={"rules": [IGNORE, FATAL]}))
    assert is_warned(job(gang, backoffLimit=20))
    assert is_warned(job(gang, podFailurePolicy={"rules": [FATAL, IGNORE]}))
    for terms in ({}, {"backoffLimit": 1}):
        spec = {"schedule": "@daily", "jobTemplate": {"spec": job(gang, **terms)["spec"]}}
        assert is_warned(job({}) | {"kind": "CronJob", "spec": spec}) == bool(terms)


async def test_a_team_may_be_a_composite_and_quotas_that_cannot_be_read_are_no_error(stack, proxy):
    kind, spec = "CompositeElasticQuota", {"namespaces": ["a"], "min": {names.GPU: 100}}
    kinds.install(stack.admin, kinds.NOS, kind)
    kinds.apply(stack.admin, kinds.NOS, kind, "both", spec)
    async with connect(proxy.kubeconfig) as api:
        assert [await team_of(api, it) for it in "ab"] == ["default/both", ""]
        proxy.faults.append(Fault("quotas", status=403))
        assert await team_of(api, "b") is None
        proxy.lists_held = True
        assert await team_of(api, "b") is None
