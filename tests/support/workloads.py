"""Manifests of other projects' workloads."""

from tests.stack import container, limits

TRAINER = "trainer.kubeflow.org/v1alpha1"
TRAINS = {"labels": {"trainer.kubeflow.org/trainjob-ancestor-step": "trainer"}}


def manifest(api_version, kind, name, spec, **metadata):
    metadata = {"name": name, **metadata}
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec}


def template(name="main", annotations=None, **amounts):
    spec = {"containers": [container(name, **amounts)]}
    return {"metadata": {"annotations": annotations or {}}, "spec": spec}


def ray_cluster(group=None, **amounts):
    workers = {"groupName": "gpus", "replicas": 2, "template": template(**amounts)} | (group or {})
    spec = {"headGroupSpec": {"template": template()}, "workerGroupSpecs": [workers]}
    return manifest("ray.io/v1", "RayCluster", "ray", spec | {"enableInTreeAutoscaling": True})


def runtime(framework, policy=None, kind="ClusterTrainingRuntime", spec=None, **amounts):
    def job(name, metadata):
        own = {"template": template("node", **amounts)}
        return {"name": name, "template": {"metadata": metadata, "spec": own}}

    jobs = [job("node", TRAINS)]
    if framework == "mpi":
        jobs = [job("node", {}), job("launcher", TRAINS)]
        policy = {"numProcPerNode": 1, "runLauncherAsNode": True} | (policy or {})
    own = {
        "mlPolicy": {"numNodes": 1, framework: policy or {}},
        "template": {"spec": {"replicatedJobs": jobs}},
    }
    return manifest(TRAINER, kind, framework, own | (spec or {}))


def train_job(runtime_name, trainer=None, runtime_kind="ClusterTrainingRuntime", **amounts):
    resources = {"resourcesPerNode": {"limits": limits(**amounts)}} if amounts else {}
    spec = {
        "runtimeRef": {"name": runtime_name, "kind": runtime_kind},
        "trainer": resources | (trainer or {}),
    }
    return manifest(TRAINER, "TrainJob", "train", spec)


def leader_worker_set(replicas, size, pod, leader=True):
    group = {"size": size, "workerTemplate": pod} | ({"leaderTemplate": pod} if leader else {})
    spec = {"replicas": replicas, "leaderWorkerTemplate": group}
    return manifest("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", "serve", spec)


def volcano_job(spec=None, **tasks):
    """Each task is its replicas and its template."""
    listed = [{"name": name, "replicas": n, "template": pod} for name, (n, pod) in tasks.items()]
    return manifest("batch.volcano.sh/v1alpha1", "Job", "train", {"tasks": listed} | (spec or {}))
