"""Which members of a gang the chart's webhook sends to our scheduler."""

import pytest

from gpuslice.domain import names
from gpuslice_extender.webhook.gpu_nodes import GpuNodes
from gpuslice_extender.webhook.mutation import Rules, mutate
from gpuslice_extender.webhook.new_pod import NewPod
from tests.build import decode
from tests.stack import limits, pod_manifest
from tests.support.kinds import gang
from tests.webhook.test_chart import install  # noqa: F401

VOLCANO = {"scheduling.k8s.io/group-name": "train"}
THEIRS = {"schedulerName": "volcano"}


def test_a_member_with_no_slice_comes_to_us_only_by_a_sign(install):  # noqa: F811
    cluster = install()
    cluster.stack.add_namespace("ours", {names.GANGS: "true"})

    def admitted(namespace="default", **details):
        pod, warnings = cluster.try_out(pod_manifest("p", spec=THEIRS, **details), namespace)
        assert pod and "means nothing" not in warnings, warnings
        return pod["spec"]["schedulerName"], pod["spec"]["containers"][0]["resources"].get("limits")

    assert admitted(annotations=VOLCANO) == ("volcano", None)
    assert admitted("ours") == ("volcano", None)
    assert admitted("ours", annotations=VOLCANO) == ("gpuslice", {names.GANG_MEMBER: "0"})
    marked = {"cpu": "1", names.GANG_MEMBER: "0"}
    assert admitted(annotations=gang("train", 2), cpu=1) == ("gpuslice", marked)
    cards = limits(shared=8, core=800, ratio=800)
    assert admitted(annotations=gang("train", 2), nvidia=8) == ("gpuslice", cards)

    manifest = pod_manifest("again", spec=THEIRS, annotations=gang("train", 2), cpu=1)
    assert all(cluster.kubectl(manifest, "apply")[0] for _ in range(2))
    pod, said = cluster.try_out(pod_manifest("p", gpu=10, annotations={names.GANG_SIZE: "2"}))
    assert pod is None and "needs the annotation gpuslice.io/gang-name" in said


@pytest.mark.parametrize(("annotations", "warned"), [({}, True), (gang("train", 2), False)])
def test_a_workload_of_kubernetes_1_35_is_not_silently_split_up(annotations, warned):
    spec = {"workloadRef": {"name": "train", "podGroup": "workers"}}
    pod = decode(pod_manifest("p", gpu=100, spec=spec, annotations=annotations), NewPod)
    warnings = mutate(pod, Rules(), GpuNodes()).warnings
    assert any("workloadRef makes no gang" in it for it in warnings) == warned


def test_a_jobs_author_is_told_to_annotate_its_template(install):  # noqa: F811
    cluster, size = install(), {names.GANG_SIZE: "4"}
    spec = pod_manifest("p", gpu=100, spec={"restartPolicy": "Never"})["spec"]

    def warnings(on_job, on_template):
        template = {"metadata": {"annotations": on_template}, "spec": spec}
        metadata = {"name": "train", "annotations": on_job}
        job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata}
        return cluster.try_out(job | {"spec": {"template": template}})[1]

    assert warnings({}, size) == ""
    assert "move it to the pod template's metadata" in warnings(size, {})
