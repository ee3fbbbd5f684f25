"""`explain -f` forms the gangs that the operators' own pods would."""

import pytest

from gpuslice.domain import names
from gpuslice.domain.gang_unit import JOBSET_EXCLUSIVE, LWS_EXCLUSIVE
from tests.cli.test_explain_workloads import explain  # noqa: F401
from tests.stack import container
from tests.support.cluster import NODES
from tests.support.workloads import (
    leader_worker_set,
    manifest,
    ray_cluster,
    runtime,
    template,
    train_job,
    volcano_job,
)

ALL = {names.GANG_SIZE: "all"}
CARD, NO_CARD = template(annotations=ALL, gpu=100), template(annotations=ALL)
LWS = "leaderworkerset.sigs.k8s.io/"


def job_set(jobs):
    job = {
        "name": "w",
        "replicas": jobs,
        "template": {"spec": {"parallelism": 2, "template": CARD}},
    }
    return manifest("jobset.x-k8s.io/v1alpha2", "JobSet", "set", {"replicatedJobs": [job]})


def ray_job(workers):
    spec = ray_cluster({"minReplicas": workers, "template": CARD})["spec"]
    spec["headGroupSpec"]["template"] = NO_CARD
    return manifest("ray.io/v1", "RayJob", "ray", {"rayClusterSpec": spec})


def mpi_job(workers):
    roles = {"Launcher": {"template": NO_CARD}, "Worker": {"replicas": workers, "template": CARD}}
    return manifest("kubeflow.org/v2beta1", "MPIJob", "mpi", {"mpiReplicaSpecs": roles})


def with_initializer():
    made = runtime("torch", spec={"podGroupPolicy": {"coscheduling": {}}})
    jobs = made["spec"]["template"]["spec"]["replicatedJobs"]
    jobs[0]["dependsOn"] = [{"name": "data", "status": "Complete"}]
    jobs.insert(0, {"name": "data", "template": {"spec": {"template": template()}}})
    return made


def test_each_operators_unit_is_placed_whole_or_not_at_all(cluster, explain):  # noqa: F811
    def cards(*objects):
        return [len(it["placements"]) for it in explain(*objects)]

    cluster.add_gpu_node("node", 16, 16, 16, 16, 16)
    for size, placed in ((5, 5), (6, 0)):
        web = manifest("apps/v1", "Deployment", "web", {"replicas": size, "template": CARD})
        assert cards(web) == [placed]
        assert cards(ray_job(size)) == cards(mpi_job(size)) == [0, placed]
        assert cards(with_initializer(), train_job("torch", {"numNodes": size}, gpu=100)) == [
            0,
            placed,
        ]
    assert (cards(job_set(2)), cards(job_set(3))) == ([4], [0])
    assert cards(leader_worker_set(2, 3, CARD, leader=False)) == [3]
    leaders, workers = explain(leader_worker_set(3, 2, CARD))
    assert [len(it["placements"]) for it in (leaders, workers)] == [2, 2]
    assert "2 of 3 pods, on node; the next waits for its gang default/serve-2" in workers["summary"]

    # The minimum fits, but not with the one decode pod that it must have.
    job = volcano_job(prefill=(4, template(gpu=100)), decode=(1, template(gpu=600)))
    job["spec"]["tasks"][0]["minAvailable"] = 2
    assert cards(job) == [0, 0]


def test_a_ray_cronjob_has_the_size_of_its_clusters(cluster, explain):  # noqa: F811
    cluster.add_gpu_node("node", 16, 16)
    for workers, placed in ((2, 2), (3, 0)):
        spec = {"schedule": "@daily", "jobTemplate": ray_job(workers)["spec"]}
        told = explain(manifest("ray.io/v1", "RayCronJob", "nightly", spec))
        assert len(told[1]["placements"]) == placed
    assert "3 of 4 members fit" in told[1]["summary"]


@pytest.mark.parametrize(
    ("key", "make"),
    [
        (JOBSET_EXCLUSIVE, job_set),
        (LWS_EXCLUSIVE, lambda groups: leader_worker_set(groups, 2, CARD, leader=False)),
    ],
    ids=["jobset", "lws"],
)
def test_exclusive_placement_gives_each_job_a_domain(cluster, explain, key, make):  # noqa: F811
    def told(count):
        workload = make(count)
        workload["metadata"]["annotations"] = {key: "rack"}
        return explain(workload)[0]

    for node in "ab":
        cluster.add_gpu_node(node, 16, 16, 16, 16)
        cluster.admin.patch(f"{NODES}/{node}", {"metadata": {"labels": {"rack": node}}})
    two, three = told(2), told(3)
    assert sorted(it["node"] for it in two["placements"]) == [*"aabb"]
    assert (two["verdict"], three["verdict"]) == ("fits", "does-not-fit")
    assert "one value of rack to itself" in three["obstacles"][-1]["reason"]


def test_a_group_that_waits_already_is_tried_with_its_own_pods(cluster, explain):  # noqa: F811
    cluster.add_gpu_node("node", 16, 16, 16)
    for index in "10":
        labels = {f"{LWS}name": "serve", f"{LWS}group-index": "0", f"{LWS}worker-index": index}
        own = container(core=100, ratio=100, shared=1)
        cluster.submit(
            f"serve-0-{index}", own, labels=labels, annotations=ALL | {f"{LWS}size": "2"}
        )
    told = explain(leader_worker_set(2, 2, CARD))
    assert [len(it["placements"]) for it in told] == [1, 1]
    assert "default/serve-1: 1 of 2 members fit" in told[0]["summary"]
