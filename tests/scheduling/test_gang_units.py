"""The unit that each operator means, its size, and the minimums of its roles."""

import pytest
import yaml

from gpuslice.domain.gang import KAI, KUBERNETES, SCHEDULER_PLUGINS, VOLCANO
from gpuslice.domain.gang_unit import JOBSET_EXCLUSIVE, LWS_EXCLUSIVE, VOLCANO_TASK, OwnerKind
from gpuslice.kube.gang_owners import owner_in
from gpuslice.kube.gangs import PodGroupObject, named_membership, pod_group_of, unheeded_fields
from gpuslice.kube.objects import Pod
from tests.build import decode
from tests.docs.pages import blocks
from tests.scheduling.operators import (
    ALL,
    LWS,
    Stage,
    job_spec,
    member,
    of_deployment,
    of_group,
    of_job,
    of_jobset,
    of_ray,
    replicated_job,
    size,
    template,
)
from tests.stack import cards

KUEUE = {"kueue.x-k8s.io/pod-group-name": "group"}, {"kueue.x-k8s.io/pod-group-total-count": "3"}
SERVE = {"scheduling.k8s.io/group-name": "serve"}


def starts_only_whole(play, pods):
    """Each pod waits for the last."""
    before = set(play.nodes)
    for pod in pods:
        play.run(1)
        assert set(play.nodes) == before
        play.add(pod)
    play.run()
    assert set(play.nodes) - before == {pod["metadata"]["name"] for pod in pods}


def put_lws(play, pods, annotations, startup="LeaderCreated", metadata=None):
    group = {"size": pods, "workerTemplate": template(annotations)}
    spec = {"leaderWorkerTemplate": group, "startupPolicy": startup}
    play.put(OwnerKind.LEADER_WORKER_SET, "lws", spec, annotations=metadata or {})


@pytest.mark.parametrize("stated", [size(2), ALL])
@pytest.mark.parametrize("readable", [True, False])
def test_a_leader_binds_with_its_own_worker(stated, readable):
    play = Stage(2)
    if readable:
        put_lws(play, 2, stated)
    play.add(*(of_group("lws", group, 0, 2, stated) for group in range(2)))
    assert play.run() == {}
    play.add(*(of_group("lws", group, 1, 2, stated) for group in range(2)))
    play.run()
    assert set(play.nodes) == {"lws-0", "lws-0-1"}


def test_a_leader_is_in_its_group_before_its_own_webhook_has_labelled_it():
    leader = of_group("lws", 3, 0, 2)
    del leader["metadata"]["labels"][f"{LWS}group-index"]
    assert named_membership(decode(leader, Pod).metadata).name == "default/lws-3"


@pytest.mark.parametrize(("labels", "stated"), [KUEUE, ({}, ALL), ({}, size(3))])
@pytest.mark.parametrize(
    "why", [{"startup": "LeaderReady"}, {"metadata": {LWS_EXCLUSIVE: "rack"}}], ids=str
)
def test_workers_that_are_made_after_their_leader_are_a_gang_of_their_own(labels, stated, why):
    play = Stage(3)
    put_lws(play, 3, stated, **why)
    leader, *workers = (of_group("lws", 0, it, 3, stated, labels) for it in range(3))
    starts_only_whole(play, [leader])
    starts_only_whole(play, workers)


@pytest.mark.parametrize("readable", [True, False])
def test_kueues_count_of_a_group_holds_only_if_its_pods_are_known_to_come_together(readable):
    play, (labels, stated) = Stage(3), KUEUE
    if readable:
        put_lws(play, 3, stated)
    starts_only_whole(
        play, [of_group("lws", 0, it, 3, stated, labels) for it in range(1 + 2 * readable)]
    )


@pytest.mark.parametrize(
    ("driver", "workers"), [(ALL, ALL), (size(5), size(5)), (size(1), size(2))]
)
def test_a_jobset_is_one_gang(driver, workers):
    play = Stage(5)
    jobs = [replicated_job("driver", 1, 1, driver), replicated_job("w", 2, 2, workers)]
    play.put(OwnerKind.JOBSET, "set", {"replicatedJobs": [*jobs, replicated_job("log", 1, 1, {})]})
    pods = [*of_jobset("set", "w", 2, 2, workers), *of_jobset("set", "driver", 1, 1, driver)]
    starts_only_whole(play, pods)


@pytest.mark.parametrize(("least", "lost"), [(3, 6), (2, 2)])
def test_no_job_that_was_bound_as_a_gang_of_its_own_is_taken_below_its_minimum(least, lost):
    play = Stage(6, records=False)
    play.put(OwnerKind.JOBSET, "set", {"replicatedJobs": [replicated_job("w", 2, 3, size(least))]})
    play.add(*of_jobset("set", "w", 2, 3, size(least)))
    play.run()
    play.fail_over()
    play.gang("urgent", 2, gpu=100, priority=10)
    assert play.run()["urgent"] == 2
    assert len(play.evicted) == lost and len({it[:7] for it in play.evicted}) == 2


def test_a_jobset_of_which_only_one_job_was_bound_before_the_upgrade_keeps_running():
    play = Stage(2, records=False)
    pods = list(of_jobset("set", "w", 2, 2, size(2)))
    play.add(*pods[:2])
    play.run()
    play.add(*pods[2:])
    play.fail_over()
    play.put(OwnerKind.JOBSET, "set", {"replicatedJobs": [replicated_job("w", 2, 2, size(2))]})
    assert play.run(150) == {"set": 2} and not play.evicted


@pytest.mark.parametrize(
    ("stated", "labels"), [(ALL, {}), ({}, {"scheduling.x-k8s.io/pod-group": "train"})]
)
def test_a_trainjob_starts_step_by_step(stated, labels):
    play = Stage(3)
    play.put(SCHEDULER_PLUGINS, "train", {"minMember": 5})
    jobs = [
        replicated_job("init", 1, 1, stated),
        replicated_job("node", 1, 3, stated, dependsOn=[{"name": "init", "status": "Complete"}]),
        replicated_job("launcher", 1, 1, stated, dependsOn=[{"name": "node", "status": "Ready"}]),
    ]
    play.put(OwnerKind.JOBSET, "train", {"replicatedJobs": jobs})
    starts_only_whole(play, [*of_jobset("train", "init", 1, 1, stated, labels, cpu=1)])
    play.succeed("train-init-0-0")
    starts_only_whole(play, [*of_jobset("train", "node", 1, 3, stated, labels)])
    starts_only_whole(play, [*of_jobset("train", "launcher", 1, 1, stated, labels, cpu=1)])


def test_with_exclusive_placement_the_jobs_first_pods_go_first():
    play, exclusive = Stage(6), {JOBSET_EXCLUSIVE: "rack"}
    spec = {"replicatedJobs": [replicated_job("w", 2, 3)]}
    play.put(OwnerKind.JOBSET, "set", spec, annotations=exclusive)
    pods = list(of_jobset("set", "w", 2, 3, ALL | exclusive))
    starts_only_whole(play, pods[::3])
    starts_only_whole(play, pods[1:3] + pods[4:])


@pytest.mark.parametrize(("autoscales", "workers"), [(False, 4), (True, 2)])
def test_a_ray_cluster_starts_with_its_head(autoscales, workers):
    play = Stage(8)
    group = {
        "replicas": 3,
        "minReplicas": 1,
        "maxReplicas": 2,
        "numOfHosts": 2,
        "template": template(ALL),
    }
    spec = {
        "enableInTreeAutoscaling": autoscales,
        "headGroupSpec": {"template": template(ALL)},
        "workerGroupSpecs": [
            group | {"groupName": "w"},
            group | {"groupName": "s", "suspend": True},
        ],
    }
    play.put(OwnerKind.RAY_CLUSTER, "ray", spec)
    pods = [of_ray(f"ray-{it}", "w") for it in range(workers)]
    starts_only_whole(play, [*pods, of_ray("ray-head", "headgroup", cpu=1)])


@pytest.mark.parametrize("policy", ["AtStartup", "WaitForWorkersReady"])
def test_an_mpijobs_launcher_is_with_its_workers_if_it_is_made_with_them(policy):
    def labels(role):
        written = {"operator-name": "mpi-operator", "job-name": "mpi", "job-role": role}
        return {f"training.kubeflow.org/{key}": value for key, value in written.items()}

    play, controller = Stage(2), ("kubeflow.org/v2beta1", "MPIJob", "mpi")
    roles = {
        "Launcher": {"template": template(ALL)},
        "Worker": {"replicas": 2, "template": template(ALL)},
    }
    play.put(OwnerKind.MPI_JOB, "mpi", {"mpiReplicaSpecs": roles, "launcherCreationPolicy": policy})
    workers = [member(f"mpi-{it}", controller, ALL, labels("worker")) for it in range(2)]
    launcher = [of_job("mpi-launcher", "mpi-launcher", ALL, labels("launcher"), cpu=1)]
    for pods in [workers + launcher] if policy == "AtStartup" else [workers, launcher]:
        starts_only_whole(play, pods)


def test_a_volcano_jobs_task_is_not_waited_for_before_it_can_be_made():
    play, controller = Stage(3), ("batch.volcano.sh/v1alpha1", "Job", "vc")
    play.put(VOLCANO, "serve", {"minMember": 3, "minTaskMember": {"w": 2, "m": 1}})
    tasks = [
        {"name": "w", "replicas": 2},
        {"name": "m", "replicas": 1, "dependsOn": {"name": ["w"]}},
    ]
    play.put(OwnerKind.VOLCANO_JOB, "vc", {"tasks": tasks})
    for task, pods in (("w", 2), ("m", 1)):
        written = SERVE | {VOLCANO_TASK: task}
        starts_only_whole(play, [member(f"{task}-{it}", controller, written) for it in range(pods)])


def test_a_deployment_and_a_job_of_one_name_are_two_gangs():
    play = Stage(2)
    play.add(of_job("job-0", "web", size(2)), of_deployment("web-0", "web", "a", size(2)))
    assert play.run() == {}


def test_a_gang_waits_for_its_owner_and_says_why():
    play = Stage(4)
    play.add(of_job("job-0", "job"), member("set-0", ("apps/v1", "StatefulSet", "set"), ALL))
    play.put(OwnerKind.STATEFUL_SET, "set", {"replicas": 2})
    assert play.run() == {}
    assert "there is no Job default/job that gpuslice may read" in play.refusals["job-0"]
    assert "set podManagementPolicy: Parallel" in play.refusals["set-0"]
    play.scheduler.owners_unlisted([OwnerKind.JOB])
    play.put(OwnerKind.JOB, "job", job_spec(3, completions=1))
    assert play.run() == {}
    play.scheduler.owners_unlisted([])
    assert play.run() == {"job": 1}


def test_all_is_refused_where_no_owner_tells_a_size():
    pod = member("p", ("sparkoperator.k8s.io/v1", "SparkApplication", "spark"), ALL)
    assert (
        "from a SparkApplication; write a number"
        in named_membership(decode(pod, Pod).metadata).error
    )


ROLES = {
    VOLCANO: ({"minTaskMember": {"prefill": 2, "decode": 1}}, SERVE, VOLCANO_TASK),
    KAI: (
        {"subGroups": [{"name": "prefill", "minMember": 2}, {"name": "decode", "minMember": 1}]},
        {"pod-group-name": "serve"},
        "kai.scheduler/subgroup-name",
    ),
}


def serving(kind, cards, minimum, roles):
    play, (spec, named, key) = Stage(cards), ROLES[kind]
    for index, role in enumerate(roles):
        play.add(of_job(f"{role}-{index}", role, named, {key: role}))
    play.put(kind, "serve", spec | {"minMember": minimum})
    return play


@pytest.mark.parametrize("kind", ROLES)
@pytest.mark.parametrize("minimum", [3, 4])
@pytest.mark.parametrize("order", [1, -1])
def test_each_role_has_its_minimum(kind, minimum, order):
    assert serving(kind, 8, minimum, ["prefill"] * 4).run() == {}
    play = serving(kind, minimum, minimum, [*["prefill"] * 4, "decode"][::order])
    assert play.run() == {"prefill": minimum - 1, "decode": 1}


def test_only_a_role_that_is_beyond_its_minimum_loses_single_members():
    play = serving(VOLCANO, 4, 3, ["prefill", "decode", "prefill", "decode"][::-1])
    play.run()
    play.gang("urgent", 1, gpu=100, priority=10)
    assert play.run() == {"prefill": 2, "decode": 1, "urgent": 1}


def test_kubernetes_own_pod_group_gives_a_minimum_and_a_topology():
    play = Stage(1)
    for node, rack in (("b", "1"), ("c", "2"), ("d", "2")):
        play.add_node(node, cards(node, 80), rack=rack)
    spec = {"schedulingPolicy": {"gang": {"minCount": 2}}}
    play.put(
        f"{KUBERNETES}/v1beta1",
        "g",
        spec | {"schedulingConstraints": {"topology": [{"key": "rack"}]}},
    )
    named = {"schedulingGroup": {"podGroupName": "g"}}
    starts_only_whole(play, [of_job(f"g-{it}", "job", {}, gpu=100, spec=named) for it in range(2)])
    assert play.nodes_of("g") == {"c": 1, "d": 1}


@pytest.mark.parametrize(
    ("spec", "named"),
    [
        ({"minMember": 3, "minTaskMember": {"a": 2}, "queue": "default", "minResources": {}}, ""),
        ({"schedulingPolicy": {"basic": {}}, "disruptionMode": {"all": {}}, "priority": 0}, ""),
        ({"queue": "q", "minResources": {"cpu": "1"}, "new": 1}, "minResources, new, queue"),
        (
            {"minMember": 1, "minTaskMember": {"a": 2}},
            "minTaskMember (it adds up to more than minMember)",
        ),
        ({"subGroups": [{"name": "a"}, {"name": "b", "parent": "a"}]}, "subGroups.parent"),
        *(({"disruptionMode": it}, "") for it in ({"single": {}}, "Pod", "PodGroup")),
        ({"disruptionMode": {"new": {}}}, "disruptionMode.new"),
        ({"topologyConstraint": {"topology": "t", "preferredTopologyLevel": "rack"}}, ""),
        ({"disruptionMode": "New"}, "disruptionMode"),
    ],
)
def test_each_field_of_a_pod_group_that_has_no_effect_is_named(spec, named):
    warning = unheeded_fields(decode({"spec": spec}, PodGroupObject))
    assert warning.partition(": ")[2].replace("spec.", "") == named


def test_a_roles_minimum_has_the_limits_of_a_gangs():
    group = decode({"spec": {"minMember": 1, "minTaskMember": {"a": -1}}}, PodGroupObject)
    assert "the minimum of 'a' is -1, and must be 0 to 10,000" in pod_group_of(group)


def test_the_manuals_examples_have_the_sizes_that_it_says():
    examples = (it for block in blocks("yaml") for it in yaml.safe_load_all(block))
    owners = dict(filter(None, (owner_in(it, "ns") for it in examples)))
    assert owners[OwnerKind.JOBSET, "ns/train"].sizes == {"workers": 4}
    assert owners[OwnerKind.LEADER_WORKER_SET, "ns/serve"].sizes == {"leader": 1, "worker": 3}
    assert owners[OwnerKind.RAY_CLUSTER, "ns/ray"].sizes == {"headgroup": 1, "gpus": 3}


def test_a_ray_cronjob_in_a_file_has_the_size_of_its_clusters():
    cluster = {"workerGroupSpecs": [{"groupName": "w", "replicas": 2}]}
    cron = {"apiVersion": "ray.io/v1", "kind": "RayCronJob", "metadata": {"name": "nightly"}}
    key, owner = owner_in(cron | {"spec": {"jobTemplate": {"rayClusterSpec": cluster}}}, "ns")
    assert (key, owner.sizes) == ((OwnerKind.RAY_CLUSTER, "ns/nightly"), {"headgroup": 1, "w": 2})


def test_a_cronjob_in_a_file_has_the_size_of_its_jobs():
    cron = {"apiVersion": "batch/v1", "kind": "CronJob", "metadata": {"name": "nightly"}}
    key, owner = owner_in(cron | {"spec": {"jobTemplate": {"spec": job_spec(3)}}}, "ns")
    assert (key, owner.sizes) == ((OwnerKind.JOB, "ns/nightly"), {"": 3})
    assert "Job ns/nightly gives it no size" in owner_in(cron | {"spec": 3}, "ns")[1]
