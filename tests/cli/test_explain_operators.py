"""`explain -f` tries what an operator would make, and names all that is in its way."""

import json

import pytest
import yaml

from gpuslice.domain import names
from gpuslice.reports.explain.manifests import read_manifest
from gpuslice.sim.cluster import AdminError
from tests.cli.test_explain_workloads import explain  # noqa: F401
from tests.stack import pod_manifest
from tests.support import kinds
from tests.support.cluster import CRDS, NAMESPACES, NODES
from tests.support.wait import eventually
from tests.support.workloads import (
    leader_worker_set,
    manifest,
    ray_cluster,
    runtime,
    template,
    train_job,
    volcano_job,
)

CARD = template(gpu=100)
GANGS = {"podGroupPolicy": {"coscheduling": {}}}
KUEUE = "kueue.x-k8s.io/v1beta2"
LWS = "leaderworkerset.sigs.k8s.io/"


def read(document):
    (workload,) = read_manifest({"file": json.dumps(document).encode()}).workloads
    return workload


def made(workload):
    """How many pods each controller has of each template."""
    return [
        (batch.controller["kind"], batch.controller["name"], batch.pods)
        for each in workload.templates
        for batch in workload.batches(each)
    ]


def test_each_group_of_a_leader_worker_set_has_its_own_labels_and_controller():
    workload = read(leader_worker_set(2, 3, CARD, leader=False))
    assert [(name, pods) for _, name, pods in made(workload)] == [
        *(("serve", 1), ("serve-0", 2)),
        *(("serve", 1), ("serve-1", 2)),
    ]
    batches = list(workload.batches(workload.templates[0]))
    assert [it.labels[f"{LWS}group-index"] for it in batches] == ["0", "0", "1", "1"]
    assert [it.labels.get(f"{LWS}worker-index") for it in batches] == ["0", None, "0", None]
    assert {it.annotations[f"{LWS}size"] for it in batches} == {"3"}


def test_a_train_job_sets_the_count_and_the_resources_of_its_runtime():
    job = train_job("mpi", {"numNodes": 4}, gpu=30)
    pod = {"template": {"spec": {"template": {"spec": {"nodeSelector": {"a": "b"}}}}}}
    patch = {"template": {"spec": {"replicatedJobs": [{"name": "node", **pod}]}}}
    job["spec"]["runtimePatches"] = [{"trainingRuntimeSpec": patch}]
    workload = read(job).with_runtime(runtime("mpi", spec=GANGS, cpu=2))
    assert made(workload) == [("Job", "train-node-0", 3), ("Job", "train-launcher-0", 1)]
    assert workload.pod_group.minimum == 4
    specs = [it.pod["spec"] for it in workload.templates]
    assert [it.get("nodeSelector") for it in specs] == [{"a": "b"}, None]
    for spec in specs:
        assert spec["containers"][0]["resources"]["limits"] == {"cpu": "2", names.GPU: "30"}


def pytorch_job(**policy):
    roles = {"Master": {"template": CARD}, "Worker": {"replicas": 3, "template": CARD}}
    spec = {"pytorchReplicaSpecs": roles, "runPolicy": policy}
    return manifest("kubeflow.org/v1", "PyTorchJob", "train", spec)


def labelled(document, key):
    document["metadata"]["labels"] = {key: "true"}
    return document


@pytest.mark.parametrize(
    ("document", "minimum"),
    [
        (volcano_job(ps=(1, CARD), worker=(4, CARD)), 5),
        (volcano_job({"minAvailable": 2}, ps=(1, CARD), worker=(4, CARD)), 2),
        (pytorch_job(), None),
        (pytorch_job(schedulingPolicy={}), 4),
        (pytorch_job(schedulingPolicy={"minAvailable": 2}), 2),
        (ray_cluster(), None),
        (labelled(ray_cluster(), "ray.io/gang-scheduling-enabled"), 3),
        (labelled(ray_cluster({"minReplicas": 1}), "volcano.sh/queue-name"), 2),
    ],
)
def test_the_pod_group_that_an_operator_makes(document, minimum):
    group = read(document).pod_group
    assert (group and group.minimum) == minimum


def reasons(told):
    return [it["reason"] for it in told["obstacles"]]


def test_a_gang_that_is_stated_outside_the_template(cluster, explain):  # noqa: F811
    cluster.add_gpu_node("node", 16, 16, 16)

    ps, worker = explain(volcano_job(ps=(1, CARD), worker=(3, CARD)))
    assert ps["summary"] == worker["summary"] and "3 of 4 members fit" in ps["summary"]
    assert not ps["placements"]
    told = explain(volcano_job(ps=(1, CARD), worker=(2, CARD)))
    assert [(it["verdict"], len(it["placements"])) for it in told] == [("fits", 1), ("fits", 2)]

    job = train_job("torch", {"numNodes": 4}, gpu=100)
    (alone,) = explain(runtime("torch"), job)
    assert alone["subject"] == "trainjob train (node)"
    assert alone["summary"] == "has room for 3 of 4 pods, on node"
    (gang,) = explain(job, runtime("torch", spec=GANGS))
    assert "3 of 4 members fit" in gang["summary"]
    (lost,) = explain(job)
    assert lost["verdict"] == "refused" and "no ClusterTrainingRuntime 'torch'" in lost["summary"]
    (miscounted,) = explain(train_job("xgboost", gpu=30), runtime("xgboost"))
    assert miscounted["verdict"] == "refused" and "XGBoost workers" in miscounted["summary"]

    pair = template(annotations={names.GANG_SIZE: "2"}, gpu=100)
    jobs = [{"name": "w", "template": {"spec": {"parallelism": 2, "template": pair}}}]
    sets = [
        manifest("jobset.x-k8s.io/v1alpha2", "JobSet", name, {"replicatedJobs": jobs})
        for name in ("first", "second")
    ]
    first, second = explain(*sets)
    assert (len(first["placements"]), second["placements"]) == (2, [])
    assert "tried before it" in second["advice"][0] and "tried before" not in ps["advice"][0]


def test_every_obstacle_is_named(cluster, explain):  # noqa: F811
    cluster.add_gpu_node("node", 16)
    ram = cluster.admin.get(f"{NODES}/node")["status"]["allocatable"]["memory"]
    whole = template(gpu=100)
    whole["spec"]["containers"][0]["resources"]["limits"]["memory"] = ram
    first, second = explain(leader_worker_set(1, 2, whole))
    assert first["verdict"] == "fits" and second["summary"] == "fits on no node"
    assert [it["aboutGpus"] for it in second["obstacles"]] == [False, True]

    taints = [{"key": key, "effect": "NoSchedule"} for key in "ab"]
    cluster.admin.patch(f"{NODES}/node", {"spec": {"taints": taints}})
    pod = pod_manifest("p", memory="20Gi", cpu=9999, spec={"nodeSelector": {"a": "b"}})
    quota = manifest("v1", "ResourceQuota", "none", {"hard": {"pods": "0"}})
    (waits,), (refused,) = explain(pod), explain(quota, pod)
    assert refused["verdict"] == "refused" and reasons(refused) == reasons(waits)
    causes = ("taint a", "taint b", "nodeSelector", "of cpu", "20Gi")
    assert all(cause in reason for cause, reason in zip(causes, reasons(waits), strict=True))

    cluster.admin.patch(f"{NODES}/node", {"spec": {"taints": None}})
    lead, workers = explain(volcano_job(lead=(1, template(cpu=9999)), workers=(2, CARD)))
    assert "of cpu" in reasons(lead)[0] and "GPU" in reasons(workers)[0]


@pytest.fixture
def kueue(cluster):
    """A queue that covers nvidia.com/gpu, and a way to configure Kueue."""
    admin, path = cluster.admin, f"{NAMESPACES}/kueue-system/configmaps"
    for kind in ("LocalQueue", "Workload"):
        kinds.install(admin, KUEUE, kind)
    crd = admin.get(f"{CRDS}/workloads.kueue.x-k8s.io")
    own = {"scope": "Cluster", "names": {"kind": "ClusterQueue", "plural": "clusterqueues"}}
    metadata = {"name": "clusterqueues.kueue.x-k8s.io"}
    metadata["annotations"] = {"api-approved.kubernetes.io": "unapproved, for a test"}
    admin.create(CRDS, {"metadata": metadata, "spec": crd["spec"] | own})
    groups = {"resourceGroups": [{"coveredResources": [names.NVIDIA_GPU]}]}
    queue = manifest(KUEUE, "ClusterQueue", "red", groups)
    eventually(lambda: admin.create(f"/apis/{KUEUE}/clusterqueues", queue))
    kinds.apply(admin, KUEUE, "LocalQueue", "gpus", {"clusterQueue": "red"})
    admin.create(NAMESPACES, {"metadata": {"name": "kueue-system"}})

    def configure(resources, frameworks=("pod",)):
        integrations = {"frameworks": [*frameworks]}
        text = yaml.safe_dump({"integrations": integrations, "resources": resources})
        stored = {
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": {"name": "kueue-manager-config"},
        }
        admin.apply(path, stored | {"data": {"controller_manager_config.yaml": text}})

    yield configure
    admin.delete(f"{path}/kueue-manager-config")
    for plural in ("localqueues", "clusterqueues", "workloads"):
        admin.delete(f"{CRDS}/{plural}.kueue.x-k8s.io")


def test_a_job_that_its_queue_could_never_admit(cluster, kueue, explain):  # noqa: F811
    def job(**amounts):
        labels = {"kueue.x-k8s.io/queue-name": "gpus"}
        return manifest("batch/v1", "Job", "j", {"template": template(**amounts)}, labels=labels)

    cluster.add_gpu_node("node", 16)
    kueue({})
    assert explain(job(gpu=30))[0]["verdict"] == "fits"  # Kueue is not set up for Jobs.
    kueue({}, ["batch/job"])
    (told,) = explain(job(gpu=30, cpu=1))
    assert told["summary"] == "is never admitted by Kueue; otherwise it would go to node"
    assert f"ClusterQueue red does not cover cpu and {names.GPU}." in told["advice"][0]
    assert (told["verdict"], told["placements"]) == ("does-not-fit", [])
    groups = {"resourceGroups": [{"coveredResources": [names.GPU]}]}
    assert explain(manifest(KUEUE, "ClusterQueue", "red", groups), job(gpu=30))[0]["placements"]
    entry = yaml.safe_load(told["advice"][0].rpartition("as with ")[2].removesuffix("."))
    kueue({"transformations": [entry]}, ["batch/job"])
    assert explain(job(gpu=30))[0]["verdict"] == "fits"


def test_a_pod_that_its_queue_could_never_admit(cluster, kueue, explain, gpuslice):  # noqa: F811
    cluster.add_gpu_node("node", 16, 16)
    cluster.start_webhook()
    queued = {"kueue.x-k8s.io/queue-name": "gpus"}
    managed = queued | {"kueue.x-k8s.io/managed": "true"}
    gated = {"schedulingGates": [{"name": "kueue.x-k8s.io/admission"}]}
    # Without Kueue's configuration there is no telling.
    cluster.submit("early", nvidia=2, labels=managed, spec=gated)
    kueue({})
    with pytest.raises(AdminError, match="ClusterQueue red would never admit it"):
        cluster.submit("late", nvidia=2, labels=managed, spec=gated)
    # Kueue counts these from their template.
    parent = {"kueue.x-k8s.io/pod-suspending-parent": "statefulset"}
    cluster.submit("of-a-set", nvidia=2, labels=managed, annotations=parent, spec=gated)
    cluster.submit("of-a-job", nvidia=2, labels=queued, spec=gated)
    assert "ClusterQueue red" in explain("early")[0]["advice"][0]
    web = manifest("apps/v1", "Deployment", "web", {"template": CARD}, labels=queued)
    assert "resources.transformations" in explain(web)[0]["summary"]

    said = f"pod set main: resource {names.GPU_CORE} unavailable in ClusterQueue"
    waits = {"conditions": [{"type": "QuotaReserved", "status": "False", "message": said}]}
    path = kinds.path_of(KUEUE, "Workload")
    cluster.admin.create(path, manifest(KUEUE, "Workload", "pod-early", {"queueName": "gpus"}))
    cluster.admin.patch(f"{path}/pod-early/status", {"status": waits})
    assert "cannot admit pod-early from LocalQueue default/gpus" in gpuslice("doctor").said

    kueue({"excludeResourcePrefixes": ["koordinator.sh/"]})
    cluster.submit("late", nvidia=2, labels=managed, spec=gated)
