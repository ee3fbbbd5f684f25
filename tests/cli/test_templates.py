"""The pod templates of each kind, and how many pods its controller makes of them."""

import json

import pytest

from gpuslice.domain.errors import UserError
from gpuslice.reports.explain.manifests import read_manifest
from gpuslice.reports.explain.rollout import Pace, is_applied, pace_of

SPEC = {"containers": [{"name": "main"}]}
POD = {"template": {"metadata": {"labels": {"a": "b"}}, "spec": SPEC}}
RAY = {
    "headGroupSpec": POD,
    "workerGroupSpecs": [
        {"groupName": "hosts", "replicas": 2, "numOfHosts": 4, **POD},
        {"groupName": "least", "minReplicas": 3, **POD},
        {"groupName": "most", "replicas": 9, "maxReplicas": 5, **POD},
        {"groupName": "unset", **POD},
        {"groupName": "suspended", "replicas": 2, "suspend": True, **POD},
    ],
}
RAY_PODS = {"head": 1, "hosts": 8, "least": 3, "most": 5, "unset": 0, "suspended": 0}
JOBS = [
    {"name": "lead", "template": {"spec": POD}},
    {
        "name": "rest",
        "replicas": 3,
        "template": {"spec": {"parallelism": 4, "completions": 2, **POD}},
    },
]
GROUP = {"size": 4, "workerTemplate": POD["template"]}
WORKERS = {"pipelineParallelSize": 3}


def manifest(kind, spec, **fields):
    document = {"apiVersion": "example.com/v1", "kind": kind, "spec": spec, **fields}
    return read_manifest({"file": json.dumps(document).encode()})


@pytest.mark.parametrize(
    ("kind", "spec", "pods"),
    [
        ("Deployment", {"replicas": 0, **POD}, {"": 0}),
        ("Job", {"parallelism": 8, "completions": 2, **POD}, {"": 2}),
        ("Job", {"completions": 9, **POD}, {"": 1}),
        ("CronJob", {"jobTemplate": {"spec": {"parallelism": 3, **POD}}}, {"": 3}),
        ("RayCluster", RAY, RAY_PODS),
        ("RayJob", {"rayClusterSpec": RAY}, RAY_PODS),
        ("RayService", {"rayClusterConfig": RAY}, RAY_PODS),
        (
            "PyTorchJob",
            {"pytorchReplicaSpecs": {"Master": POD, "Worker": {"replicas": 3, **POD}}},
            {"Master": 1, "Worker": 3},
        ),
        (
            "MPIJob",
            {"slotsPerWorker": 8, "mpiReplicaSpecs": {"Launcher": POD, "Worker": POD}},
            {"Launcher": 1, "Worker": 0},
        ),
        ("JobSet", {"replicatedJobs": JOBS}, {"lead": 1, "rest": 6}),
        ("LeaderWorkerSet", {"replicas": 2, "leaderWorkerTemplate": GROUP}, {"worker": 8}),
        (
            "LeaderWorkerSet",
            {"replicas": 2, "leaderWorkerTemplate": GROUP | {"leaderTemplate": POD["template"]}},
            {"leader": 2, "worker": 6},
        ),
        (
            "InferenceService",
            {"predictor": {"minReplicas": 2, "model": {}}, "transformer": SPEC},
            {"predictor": 2, "transformer": 1},
        ),
        (
            "InferenceService",
            {"predictor": {"triton": {}, "workerSpec": WORKERS}},
            {"predictor": 1, "worker": 2},
        ),
        (
            "LLMInferenceService",
            {"replicas": 2, "parallelism": {"data": 8}, "template": SPEC},
            {"": 2},
        ),
        ("ServingRuntime", SPEC, {"": 0}),
        ("Job", {"tasks": [{"name": "ps", "replicas": 2, **POD}]}, {"ps": 2}),
        ("Unheard", {"pools": [{"replicas": 2, "pod": SPEC}]}, {"pools[0] pod": 2}),
    ],
)
def test_each_template_is_found_and_counted(kind, spec, pods):
    (workload,) = manifest(kind, spec, status={"last": POD}).workloads
    assert {template.role: template.replicas for template in workload.templates} == pods


def test_a_template_keeps_its_own_metadata():
    (workload,) = manifest(
        "RayCluster", RAY, metadata={"name": "ray", "labels": {"c": "d"}}
    ).workloads
    assert workload.templates[0].pod == POD["template"]
    assert workload.title_of(workload.templates[0]) == "raycluster ray (head)"


def test_a_predictors_model_is_its_container_and_inherits_annotations():
    resources = {"limits": {"koordinator.sh/gpu": 30}}
    predictor = {"model": {"resources": resources}, "annotations": {"a": "own"}, **SPEC}
    metadata = {"annotations": {"a": "outer", "b": "outer"}}
    (workload,) = manifest(
        "InferenceService", {"predictor": predictor}, metadata=metadata
    ).workloads
    pod = workload.templates[0].pod
    assert pod["metadata"]["annotations"] == {"a": "own", "b": "outer"}
    assert [each.get("resources") for each in pod["spec"]["containers"]] == [resources, None]


def test_the_items_of_a_typed_list_need_no_kind():
    (workload,) = manifest("PodList", None, items=[{"spec": SPEC}]).workloads
    assert workload.kind == "Pod"


def test_a_schema_of_containers_is_no_template():
    with pytest.raises(UserError, match="no pod template: only 'CustomResourceDefinition'"):
        manifest("CustomResourceDefinition", {"properties": {"containers": {"type": "array"}}})


@pytest.mark.parametrize("count", ["2", -1, 1.5, True, 1 << 40])
def test_a_count_must_be_a_number(count):
    with pytest.raises(UserError, match="replicas is not a number of pods"):
        manifest("PyTorchJob", {"pytorchReplicaSpecs": {"Worker": {"replicas": count, **POD}}})


@pytest.mark.parametrize(
    ("replicas", "limits", "pace"),
    [
        (3, {}, Pace(1, 0)),
        (5, {}, Pace(2, 1)),
        (2, {"maxSurge": 0}, Pace(0, 1)),
        (10, {"maxSurge": "1%", "maxUnavailable": 3}, Pace(1, 3)),
    ],
)
def test_surge_rounds_up_and_unavailability_down(replicas, limits, pace):
    assert pace_of({"spec": {"strategy": {"rollingUpdate": limits}}}, replicas) == pace


@pytest.mark.parametrize(
    ("written", "same"),
    [
        ({"image": "a:1", "args": ["x"], "limits": {"cpu": 0.5}, "stdin": False}, True),
        ({"image": "a:2", "args": ["x"], "limits": {"cpu": "500m"}}, False),
        ({"image": "a:1", "args": [], "limits": {"cpu": "500m"}}, False),
        ({"image": "a:1", "args": ["x"], "limits": {"cpu": 1}}, False),
        ({"image": "a:1", "args": ["x"]}, False),
    ],
)
def test_defaults_and_spellings_are_no_change(written, same):
    stored = {"image": "a:1", "args": ["x"], "limits": {"cpu": "500m"}, "imagePullPolicy": "Always"}
    assert is_applied(written, stored) == same
