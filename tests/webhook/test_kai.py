"""Pods that were written for KAI, Run:ai or Alibaba's GPU sharing mean here what they do there."""

import json

import jsonpatch
import msgspec
import pytest

from gpuslice.domain import names, preemptibility
from gpuslice.domain.gang_topology import KAI_PREFERRED, KAI_REQUIRED
from gpuslice.domain.request import RequestError
from gpuslice.kube.api import ApiError, UnreachableError
from gpuslice.kube.marks import marks_of
from gpuslice.kube.objects import Metadata, OwnerReference
from gpuslice_extender.webhook import peers
from gpuslice_extender.webhook.kai.owners import owners_to_come
from gpuslice_extender.webhook.kai.reader import Reader
from gpuslice_extender.webhook.kai.translation import (
    PriorityClass,
    Surroundings,
    speaks_kai,
    translate,
)
from gpuslice_extender.webhook.new_pod import NewPod
from gpuslice_extender.webhook.teams import unheeded_labels
from gpuslice_extender.webhook.workloads import left_on_the_workload
from tests.stack import container, limits, pod_manifest
from tests.support.workloads import leader_worker_set, manifest, ray_cluster, template
from tests.webhook.test_peers import admit, warning

FOR_KAI = {"schedulerName": "kai-scheduler"}
HALF = {"gpu-fraction": "0.5"}
DEVICES, NAME = "gpu-fraction-num-devices", "gpu-fraction-container-name"
KOORDINATORS, QUEUE, RUN_AIS = names.TEAM_LABELS
KEEP = {preemptibility.KAI_LABEL: "non-preemptible"}
CLASSES = {"train": PriorityClass(50), "inference": PriorityClass(125), "own": PriorityClass(100)}
GIB, COUNT = "aliyun.com/gpu-mem", "aliyun.com/gpu-count"


def asked(pod, index=0, kind="containers"):
    return pod["spec"][kind][index]["resources"].get("limits", {})


def taken(*workloads, near=None, spec=FOR_KAI, controller="", **details):
    """The pod of these owners, the nearest first, and the warnings."""
    written = pod_manifest("p", spec=spec, **({"nvidia": 1} | details))
    pod = msgspec.convert(written, NewPod)
    pod.metadata.owner_references = [OwnerReference(kind=controller, name="o", controller=True)]
    owners = [owner for it in workloads for owner in owners_to_come(it)]
    ours = translate(pod, Surroundings(owners=owners, **(near or {})), names.SCHEDULER_NAME)
    after = jsonpatch.apply_patch(written, ours.patch)
    assert written["metadata"]["labels"].items() <= after["metadata"]["labels"].items()
    assert after["metadata"]["labels"] == ours.pod.metadata.labels
    assert after["metadata"]["annotations"] == ours.pod.metadata.annotations
    return after, ours.warnings


def workload(kind, version="apps/v1", spec=None, **metadata):
    return manifest(version, kind, "w", spec or {}, **metadata)


def is_protected(pod):
    return marks_of(Metadata(labels=pod["metadata"]["labels"])).protected


@pytest.mark.parametrize(
    ("annotations", "wanted"),
    [
        (HALF, limits(shared=1, ratio=50)),
        ({"gpu-fraction": " .07 "}, limits(shared=1, ratio=7)),
        ({"gpu-fraction": "2.5e-1", DEVICES: "3"}, limits(shared=3, ratio=75)),
        (HALF | {DEVICES: "2"}, limits(shared=2, ratio=100)),
        ({"gpu-memory": "3000"}, limits(shared=1, memory="3000Mi")),
        ({"gpu-memory": "1024", DEVICES: "2"}, limits(shared=2, memory="2Gi")),
    ],
)
def test_an_annotation_is_memory_of_each_card_for_the_first_container(annotations, wanted):
    mutation, pod = admit(container(), container("side"), annotations=annotations)
    assert (asked(pod), asked(pod, 1), mutation.warnings) == (wanted, {}, [])
    assert [len(it.get("env", ())) for it in pod["spec"]["containers"]] == [0, 1]
    assert pod["spec"]["schedulerName"] == names.SCHEDULER_NAME


def test_the_named_container_gets_it_even_with_no_resources_field():
    init = {"initContainers": [{"name": "warm"}]}
    _, pod = admit(spec=init, annotations=HALF | {NAME: "warm"})
    assert (asked(pod, 0, "initContainers"), asked(pod)) == (limits(shared=1, ratio=50), {})


@pytest.mark.parametrize(
    ("details", "said"),
    [
        *(({"annotations": {"gpu-fraction": it}}, "between 0 and 1") for it in ("0", "1", "0,5")),
        *(
            ({"annotations": {"gpu-fraction": it}}, "such as 0.25")
            for it in ("", "NaN", "1e999999")
        ),
        ({"annotations": {"gpu-memory": "4Gi"}}, "did you mean 4096"),
        ({"annotations": {"gpu-memory": "-1"}}, "whole number of MiB"),
        ({"annotations": HALF | {"gpu-memory": "1"}}, "keep one"),
        ({"annotations": HALF | {DEVICES: "0"}}, "whole number of cards"),
        ({"annotations": HALF | {NAME: "absent"}}, "no container 'absent'"),
        ({GIB: "4Gi"}, r"did you mean 4\?"),
        ({GIB: 7, "labels": {COUNT: "2"}}, "did you mean 8"),
        ({GIB: 4, "labels": {COUNT: "two"}}, "whole number of cards"),
        ({GIB: 4, "nvidia": 1}, "keep one"),
        ({"aliyun.com/gpu-core.percentage": 30}, "0 or missing"),
    ],
)
def test_a_request_that_the_peer_would_not_take_is_refused(details, said):
    with pytest.raises(RequestError, match=said):
        admit(**details)


def test_what_kai_refuses_only_draws_a_warning_on_a_pod_that_does_not_name_it():
    for details in ({"annotations": HALF, "nvidia": 1}, {"annotations": {DEVICES: "2"}}):
        with pytest.raises(RequestError, match="annotation gpu-fraction"):
            taken(**details)
        assert "annotation gpu-fraction" in admit(**details)[0].warnings[0]
    assert "no effect beside" in warning(gpu=30, annotations={"gpu-memory": "about 16 GB"})


@pytest.mark.parametrize(
    ("details", "wanted"),
    [
        ({GIB: 3}, limits(shared=1, memory="3Gi")),
        ({GIB: 6, "labels": {COUNT: "3"}}, limits(shared=3, memory="6Gi")),
        ({GIB: 3, "aliyun.com/gpu-core.percentage": 20}, limits(shared=1, memory="3Gi", core=20)),
    ],
)
def test_alibabas_memory_is_a_total_in_gib(details, wanted):
    mutation, pod = admit(**details)
    assert (asked(pod), mutation.warnings) == (wanted, [])


MPS = {"volumes": [{"name": "pipe", "hostPath": {"path": "/tmp/nvidia-mps"}}]}


@pytest.mark.parametrize(
    ("details", "said"),
    [
        ({"annotations": {"gpu-fraction": "0.125"}}, "rounded up to 13%"),
        ({GIB: 2048}, "taken as MiB"),
        ({"annotations": HALF | {"mps": "true"}}, "no MPS server"),
        ({"annotations": HALF, "spec": MPS}, "no MPS server"),
        ({"gpu": 30, "annotations": {"kai.scheduler/segment-size": "2"}}, "no segments"),
        ({"gpu": 30, "labels": {"kai.scheduler/node-pool": "a"}}, "nodeSelector"),
        ({"gpu": 30, "labels": {"run.ai/anything": "a"}}, "has no effect"),
        ({"gpu": 30, "annotations": {QUEUE: "a"}}, "move it to the labels"),
        ({"gpu": 30, "labels": {preemptibility.KAI_LABEL: "no"}}, '"non-preemptible"'),
        ({"labels": HALF}, "move it to the pod's annotations"),
        ({"annotations": {"gpu_fraction": "0.5"}}, "did you mean gpu-fraction"),
        ({"volcano.sh/vgpu-memory": 1}, "a slice is asked for"),
    ],
)
def test_what_is_not_kept_is_named(details, said):
    assert said in warning(**details)


def test_run_ais_limit_above_the_request_is_named():
    bursts = container() | {"env": [{"name": "RUNAI_GPU_MEMORY_LIMIT", "value": "0.9"}]}
    assert names.MEMORY_LIMIT in warning(bursts, annotations=HALF)


def test_the_queue_is_the_pod_groups_then_the_top_owners_then_the_pods():
    def queue(*owners, **details):
        labels = taken(*owners, **details)[0]["metadata"]["labels"]
        return next((labels[key] for key in names.TEAM_LABELS if key in labels), None)

    top, own = workload("Deployment", labels={QUEUE: "top"}), {QUEUE: "own"}
    between = workload("ReplicaSet", labels={QUEUE: "between"})
    assert queue(between, top) == queue(between, top, labels=own) == "top"
    assert queue(between, workload("Deployment"), labels=own) == "own"
    assert queue(top, near={"pod_group": {"queue": "group"}}) == "group"
    assert queue(top, labels={KOORDINATORS: "theirs"}) == "theirs"
    assert queue(workload("Deployment", labels={RUN_AIS: "old"})) == "old"
    assert (queue(), queue(near={"fallback_queue": "rest"})) == (None, "rest")
    flow = workload("Workflow", "argoproj.io/v1alpha1", labels={QUEUE: "flow"})
    assert (queue(flow), queue(flow, labels=own)) == ("flow", "own")
    jobs = {"jobTemplate": {"metadata": {"labels": {QUEUE: "job"}}}}
    assert queue(workload("CronJob", "batch/v1", jobs, labels={QUEUE: "cron"})) == "job"
    with pytest.raises(RequestError, match="is not a name"):
        queue(near={"pod_group": {"queue": "a/b"}})


@pytest.mark.parametrize(
    ("owner", "details", "priority", "protected"),
    [
        (workload("StatefulSet"), {}, 50, False),
        (workload("Deployment"), {}, 125, True),
        (workload("Deployment"), {"nvidia": 0}, None, False),
        (workload("Deployment"), {"labels": {preemptibility.KAI_LABEL: "preemptible"}}, 125, False),
        (workload("Deployment"), {"labels": {names.PREEMPTIBLE: "true"}}, 125, False),
        (workload("Deployment"), {"labels": {"priorityClassName": "train"}}, 50, False),
        (workload("Deployment"), {"spec": {}, "labels": {QUEUE: "q"}}, None, False),
        (workload("Job", "batch/v1", labels={"priorityClassName": "own"}), {}, 100, True),
        (workload("Job", "batch/v1", labels=KEEP), {}, 50, True),
        (workload("Notebook", "kubeflow.org/v1"), {}, None, True),
        (workload("Job", "batch/v1"), {"spec": FOR_KAI | {"priorityClassName": "own"}}, None, True),
        (
            workload("Job", labels={preemptibility.KAI_LABEL: "preemptible"}),
            {"labels": KEEP},
            50,
            False,
        ),
    ],
)
def test_priority_decides_preemptibility_where_no_label_does(owner, details, priority, protected):
    pod, warnings = taken(owner, near={"classes": CLASSES}, **details)
    assert (pod["spec"].get("priority"), is_protected(pod), warnings) == (priority, protected, [])


def test_a_class_that_went_with_kai_still_protects_and_is_named():
    pod, (said,) = taken(labels={"priorityClassName": "build"})
    assert is_protected(pod) and "priority" not in pod["spec"] and "no PriorityClass build" in said


def test_any_peers_label_protects_unless_ours_says_otherwise():
    for labels in (KEEP, {preemptibility.KOORDINATOR_LABEL: "false"}):
        assert marks_of(Metadata(labels=labels)).protected
        assert not marks_of(Metadata(labels=labels | {names.PREEMPTIBLE: "true"})).protected


def torch(version="v1", kind="PyTorchJob", **spec):
    roles = {"Master": {}, "Worker": {"replicas": 4}}
    return workload(kind, f"kubeflow.org/{version}", {"pytorchReplicaSpecs": roles} | spec)


def ray(**group):
    cluster = ray_cluster(group)
    del cluster["spec"]["enableInTreeAutoscaling"]
    return workload("RayJob", "ray.io/v1", {"rayClusterSpec": cluster["spec"]})


RACK = {"annotations": {KAI_REQUIRED: "rack", "kai.scheduler/topology": "any"}}
KNATIVE = {
    "labels": {"serving.knative.dev/revision": "r"},
    "annotations": {"autoscaling.knative.dev/min-scale": "3"},
}


@pytest.mark.parametrize(
    ("owner", "details", "size"),
    [
        (workload("Job", "batch/v1", {"parallelism": 4}), {}, None),
        (workload("Deployment"), {}, None),
        (workload("Deployment"), KNATIVE, "3"),
        (workload("JobSet", "jobset.x-k8s.io/v1alpha2"), {}, "all"),
        (leader_worker_set(2, 4, template()), {}, "all"),
        (torch(), {}, "5"),
        (torch(), {"annotations": {names.GANG_SIZE: "2"}}, "2"),
        (torch(), {"spec": {}, "labels": {QUEUE: "q"}}, None),
        (torch(elasticPolicy={"minReplicas": 2}), {}, "2"),
        (torch(runPolicy={"schedulingPolicy": {"minAvailable": 3}}), {}, "3"),
        (torch("v2beta1", "MPIJob"), {}, "all"),
        (ray(), {}, "all"),
        (ray(replicas=3, minReplicas=2, numOfHosts=2), {}, "5"),
        (ray(), {"controller": "Job"}, None),
        (workload("Job", "batch/v1", **RACK), {}, "all"),
        (workload("StatefulSet", **RACK), {}, "1"),
    ],
)
def test_a_workload_is_the_gang_that_kai_makes_of_it(owner, details, size):
    pod, warnings = taken(owner, **details)
    annotations = pod["metadata"]["annotations"]
    assert (annotations.get(names.GANG_SIZE), warnings) == (size, [])
    assert (KAI_REQUIRED in annotations) == ("annotations" in owner["metadata"])


@pytest.mark.parametrize(
    ("owner", "details", "said"),
    [
        (workload("PodClique", "grove.io/v1alpha1"), {}, "gangs of a PodClique"),
        (workload("Deployment", **RACK), {}, "in no gang"),
        (ray(), {"annotations": {KAI_PREFERRED: "rack"}}, "Ray's groups"),
        (
            torch() | {"metadata": {"annotations": {"kai.scheduler/segment-size": "2"}}},
            {},
            "segments",
        ),
        (torch(), {"annotations": {"pod-group-name": "late"}}, "create the PodGroup first"),
    ],
)
def test_a_gang_that_we_cannot_make_is_named(owner, details, said):
    assert said in "".join(taken(owner, **details)[1])


def test_kais_marks_on_a_workload_whose_pods_do_not_lead_to_it_are_named():
    def said(scheduler):
        pod = msgspec.convert(pod_manifest("p", spec={"schedulerName": scheduler}), NewPod)
        return list(left_on_the_workload(Metadata(labels={QUEUE: "q"}), [pod]))

    assert [len(said(it)) for it in ("gpuslice", "kai-scheduler", "default-scheduler")] == [1, 0, 0]


def test_only_our_own_pods_are_translated_and_only_a_peers_are_left_to_it():
    def read(scheduler, **details):
        written = pod_manifest("p", spec={"schedulerName": scheduler}, **details)
        pod = msgspec.convert(written, NewPod)
        return speaks_kai(pod), peers.peer_of(pod, names.SCHEDULER_NAME)

    assert read("runai-scheduler") == read("other", annotations=HALF) == (True, peers.KAI)
    assert read("gpuslice", annotations=HALF) == read("kai-scheduler", gpu=30) == (True, None)
    assert read("other", nvidia=1, labels={RUN_AIS: "a"}) == read("gpuslice") == (False, None)
    assert read("other", **{GIB: 1}) == (False, peers.ALIYUN)


@pytest.mark.parametrize(
    ("queues", "own_team", "wanted"),
    [
        (("vision-east", "lab", "default-queue"), "", "vision-east"),
        (("vision", "lab", "default-queue"), "own", "lab"),
        (("default-queue",), "", "default-queue"),
        (("default-queue",), "own", ""),
        ((), "", ""),
    ],
)
async def test_a_pod_that_names_no_queue_falls_to_one_that_exists(queues, own_team, wanted):
    class Cluster:
        async def find(self, *_):
            raise ApiError(403, "forbidden")

        async def of_namespace(self, _):
            return own_team

    declared = [manifest("scheduling.run.ai/v2", "Queue", it, {}) for it in queues]
    declared.append(manifest("v1", "Namespace", "default", {}, labels={RUN_AIS: "lab"}))
    labels = {"project": "vision", "kai.scheduler/node-pool": "east"}
    pod = msgspec.convert(pod_manifest("p", spec=FOR_KAI, labels=labels), NewPod)
    pod.metadata.owner_references = [OwnerReference("Secret", "s", "u", True, "v1")]
    near = await Reader(Cluster(), Cluster(), declared).surroundings(pod, "default", None)
    assert (near.fallback_queue, [it.kind for it in near.owners]) == (wanted, ["Secret"])


class Listing:
    answer = UnreachableError("down")

    async def list_page(self, *_):
        if isinstance(self.answer, Exception):
            raise self.answer
        return json.dumps({"metadata": {}, "items": self.answer}).encode()


async def test_a_peer_counts_as_absent_only_once_that_was_seen():
    api, now = Listing(), [0.0]
    known = peers.Peers(api, lambda: now[0])

    async def later(answer, seconds=peers.FRESH_SECONDS):
        api.answer, now[0] = answer, now[0] + seconds
        return await known.sign_of(peers.KAI)

    with pytest.raises(UnreachableError):
        await later(api.answer)
    assert "may be installed" in await later(ApiError(403, "forbidden"))
    assert "x/kai-operator" in await later(
        [{"metadata": {"name": "kai-operator", "namespace": "x"}}]
    )
    assert await later(UnreachableError("down")) and await later([], 1)
    assert await later([]) == ""


@pytest.mark.parametrize(("tree", "count"), [(True, 0), (None, 0), (False, 2)])
async def test_a_teams_label_draws_a_warning_only_where_none_can_be_named(tree, count):
    class Teams:
        async def of_namespace(self, _):
            return ""

        async def can_be_named(self):
            return tree

    for key in names.TEAM_LABELS:
        labels = KEEP | {key: "team"}
        assert admit(gpu=30, labels=labels)[0].warnings == []
        assert len(await unheeded_labels(Teams(), "default", labels, labels)) == count
