"""Gangs under a real kube-scheduler."""

import time

import pytest

from gpuslice.domain import names
from gpuslice.domain.gang import BOUND_UNDER
from gpuslice_extender.scheduler_config import scheduler_config
from tests.extender.test_preemption import CLAIMS, VOLUMES
from tests.proxy import Fault
from tests.scheduling.operators import of_jobset, of_ray, replicated_job, size
from tests.stack import limits, pod_manifest
from tests.support import kinds
from tests.support.cluster import PODS
from tests.support.kinds import gang, priority_class
from tests.support.wait import eventually

HOSTNAME = "kubernetes.io/hostname"
KOORDINATOR = "gang.scheduling.koordinator.sh"


def add_nodes(stack, *nodes, cards=8):
    for node in nodes:
        stack.add_gpu_node(node, *[80] * cards, totals=limits(gpu=100 * cards))


def submit(stack, name, size, members=None, **details):
    for index in members or range(size):
        stack.submit(f"{name}-{index}", annotations=gang(name, size), **details)


def runs(stack, timeout=20, **counts):
    eventually(lambda: stack.reap() is None or stack.running() == counts, timeout)


def affinity(kind, **labels):
    term = {"labelSelector": {"matchLabels": labels}, "topologyKey": HOSTNAME}
    return {"affinity": {kind: {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}}


def test_each_peers_spelling_makes_a_gang_though_its_crd_comes_later(stack):
    spellings = {
        "plugins": ({"labels": {"scheduling.x-k8s.io/pod-group": "plugins"}}, kinds.ELASTIC),
        "koord": (
            {"labels": {"pod-group.scheduling.sigs.k8s.io": "koord"}},
            "scheduling.sigs.k8s.io/v1alpha1",
        ),
        "volcano": (
            {"annotations": {"scheduling.k8s.io/group-name": "volcano"}},
            "scheduling.volcano.sh/v1beta1",
        ),
        "kai": ({"annotations": {"pod-group-name": "kai"}}, "scheduling.run.ai/v2alpha2"),
        "inline": (
            {"annotations": {f"{KOORDINATOR}/name": "inline", f"{KOORDINATOR}/min-available": "2"}},
            None,
        ),
        "kueue": (
            {
                "labels": {"kueue.x-k8s.io/pod-group-name": "kueue"},
                "annotations": {"kueue.x-k8s.io/pod-group-total-count": "2"},
            },
            None,
        ),
    }
    add_nodes(stack, "a")
    stack.start_scheduling()
    for name, (details, api_version) in spellings.items():
        stack.submit(f"{name}-0", gpu=10, **details)
        reason = "there is no PodGroup" if api_version else "it has fewer than 2 members"
        assert reason in stack.why_waiting(f"{name}-0")
        if api_version:
            kinds.install(stack.admin, api_version, "PodGroup")
            kinds.apply(stack.admin, api_version, "PodGroup", name, {"minMember": 2, "queue": "q"})
    assert stack.running() == {}
    for name, (details, _) in spellings.items():
        stack.submit(f"{name}-1", gpu=10, **details)
    runs(stack, **dict.fromkeys(spellings, 2))
    told = ["binding 2 member(s) of its gang together"] * len(spellings)
    eventually(lambda: stack.events("GangScheduled") == told)
    warning = "These fields of PodGroup default/volcano have no effect: spec.queue"
    eventually(lambda: warning in stack.events("FieldsIgnored"))
    assert "default/kai" not in str(stack.events("FieldsIgnored"))


def test_a_jobset_has_its_size_from_its_owner_and_its_bindings_record_that(stack):
    jobset = "jobset.x-k8s.io/v1alpha2", "JobSet"
    kinds.install(stack.admin, *jobset)
    kinds.apply(stack.admin, *jobset, "set", {"replicatedJobs": [replicated_job("w", 2, 1)]})
    add_nodes(stack, "a")
    stack.start_scheduling()
    first, second = of_jobset("set", "w", 2, 1)
    stack.admin.create(PODS, first)
    assert "there is no" not in stack.why_waiting("set-w-0-0")
    stack.admin.create(PODS, second)
    for name in ("set-w-0-0", "set-w-1-0"):
        assert stack.bound(name)["metadata"]["annotations"][BOUND_UNDER] == "2/1"


def test_the_record_is_cleared_once_a_member_that_succeeded_is_deleted(stack):
    add_nodes(stack, "a")
    stack.start_scheduling()
    stack.admin.create(PODS, of_ray("ray-0", "workers", size(2)))
    stack.finish("ray-0")
    stack.admin.create(PODS, of_ray("ray-1", "workers", size(2)))

    def terms():
        return stack.bound("ray-1")["metadata"]["annotations"][BOUND_UNDER]

    assert terms() == "2/0"
    stack.admin.delete(f"{PODS}/ray-0")
    eventually(lambda: terms() == "")


@pytest.mark.parametrize("subresources", [{}, {"status": {}}], ids=["plain", "status"])
def test_volcanos_pod_group_is_admitted_where_the_namespace_opts_in(stack, subresources):
    volcano = "scheduling.volcano.sh/v1beta1", "PodGroup"
    kinds.install(stack.admin, *volcano, subresources)
    stack.add_namespace("ours", {names.GANGS: "true"})
    for namespace in ("default", "ours"):
        kinds.apply(stack.admin, *volcano, "train", {"minMember": 2}, namespace)
    stack.start_extender()

    def status(namespace):
        return stack.admin.get(f"{kinds.path_of(*volcano, namespace)}/train").get("status")

    eventually(lambda: status("ours") == {"phase": "Inqueue"})
    assert status("default") is None


@pytest.mark.parametrize("dedicated", [True, False], ids=["own-scheduler", "shared-scheduler"])
def test_members_with_no_gpu_bind_only_with_the_rest(stack, dedicated):
    add_nodes(stack, "a", "b")
    stack.start_webhook()
    for node in "ab":
        stack.admin.patch(
            f"/api/v1/nodes/{node}/status",
            {
                "status": {
                    side: limits(core=800, ratio=800, shared=800)
                    for side in ("capacity", "allocatable")
                }
            },
        )
    stack.start_extender()
    url = f"http://127.0.0.1:{stack.extender_port}"
    stack.start_scheduler(scheduler_config(url, dedicated=dedicated))
    submit(stack, "job", 5, range(3), cpu=30, spec={"schedulerName": "default-scheduler"})
    submit(stack, "job", 5, range(3, 5), cpu=30, gpu=50)
    assert "no room for all 5 members" in stack.why_waiting("job-4")
    stack.run("small", gpu=100)
    assert stack.running() == {"small": 1}
    stack.add_node("c")
    runs(stack, job=5, small=1)


def test_a_gang_stopped_by_what_only_kube_scheduler_checks_binds_none_and_then_all(stack):
    add_nodes(stack, "a", "b", "c")
    stack.start_scheduling()
    stack.run("guard", labels={"app": "guard"}, spec={"nodeSelector": {HOSTNAME: "c"}})
    rules = affinity("podAntiAffinity", app="job")
    terms = rules["affinity"]["podAntiAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
    terms.append({"labelSelector": {"matchLabels": {"app": "guard"}}, "topologyKey": HOSTNAME})
    submit(stack, "job", 3, gpu=800, labels={"app": "job"}, spec=rules)
    eventually(lambda: stack.events("GangTurnFailed"), 30)
    assert stack.running() == {"guard": 1}
    stack.run("small", gpu=800, spec={"nodeSelector": {HOSTNAME: "a"}})
    stack.delete("small"), stack.delete("guard")
    runs(stack, 40, job=3)


def test_workers_with_an_affinity_to_a_leader_that_comes_last_start(stack):
    add_nodes(stack, "a", "b")
    stack.start_scheduling()
    submit(stack, "job", 3, range(2), gpu=100, spec=affinity("podAffinity", role="leader"))
    assert "affinity" in stack.why_waiting("job-1")
    submit(stack, "job", 3, [2], gpu=100, labels={"role": "leader"})
    runs(stack, job=3)


def test_a_gang_is_completed_after_its_extender_is_killed_between_two_bindings(stack, proxy):
    add_nodes(stack, "a", "b")
    proxy.faults.append(Fault("pods/job-3/binding", 1_000, status=500))
    extender = stack.start_scheduling(kubeconfig=proxy.kubeconfig)
    submit(stack, "job", 4, gpu=400)
    runs(stack, job=3)
    extender.kill()
    stack.submit("other", gpu=400)
    stack.start_extender()
    runs(stack, 30, job=4)


def test_a_turn_ends_when_kube_scheduler_hangs_up(stack):
    add_nodes(stack, "a")
    stack.start_extender()
    config = scheduler_config(f"http://127.0.0.1:{stack.extender_port}", dedicated=True)
    config["extenders"][0]["httpTimeout"] = "1s"
    stack.start_scheduler(config)
    submit(stack, "job", 2, [0], gpu=400)
    claim = {"name": "data", "persistentVolumeClaim": {"claimName": "missing"}}
    submit(stack, "job", 2, [1], gpu=400, spec={"volumes": [claim]})
    assert "httpTimeout" in eventually(lambda: stack.events("GangTurnFailed"), 10)[0]
    assert stack.fits("a", gpu=800)


def test_an_urgent_gang_evicts_a_whole_gang_and_only_if_it_then_fits(stack):
    add_nodes(stack, "a", "b", "c")
    stack.start_scheduling()
    urgent = priority_class(stack.admin, "urgent", 1_000)
    submit(stack, "low", 3, gpu=800)
    runs(stack, low=3)
    claim = {"name": "data", "persistentVolumeClaim": {"claimName": "missing"}}
    submit(stack, "toobig", 4, gpu=800, spec=urgent)
    submit(stack, "novolume", 2, gpu=800, spec=urgent | {"volumes": [claim]})
    submit(stack, "nordma", 2, gpu=800, spec=urgent, **{"example.com/rdma": 1})
    submit(stack, "nofriend", 2, gpu=800, spec=urgent | affinity("podAffinity", app="none"))
    time.sleep(3)
    assert stack.running() == {"low": 3}
    submit(stack, "job", 2, gpu=800, spec=urgent)
    runs(stack, job=2)
    assert len(stack.events("Preempted")) == 3


@pytest.mark.parametrize("amounts", [{"gpu": 800}, {"cpu": 40}], ids=["gpu", "no-gpu"])
def test_an_urgent_pod_evicts_a_whole_gang(stack, amounts):
    add_nodes(stack, "a", "b")
    stack.start_scheduling()
    submit(stack, "low", 2, gpu=100, cpu=40)
    runs(stack, low=2)
    stack.submit("urgent", spec=priority_class(stack.admin, "urgent", 1_000), **amounts)
    runs(stack, urgent=1)


def test_a_gang_that_cannot_be_made_whole_is_evicted(stack):
    add_nodes(stack, "a", cards=2)
    stack.start_scheduling("--release-after=2")
    submit(stack, "job", 2, gpu=100)
    runs(stack, job=2)
    stack.delete("job-1")
    stack.run("other", gpu=100)
    submit(stack, "job", 2, [2], gpu=100)
    runs(stack, other=1)
    assert "job-2 has no room" in eventually(lambda: stack.events("GangReleased"))[0]


def test_in_a_cluster_that_is_sampled_a_gang_still_takes_the_fewest_nodes(stack):
    for index in range(130):
        stack.add_gpu_node(f"n{index:03}", 80)
    add_nodes(stack, "zbig")
    stack.start_scheduling()
    stack.submit_all(
        pod_manifest(f"job-{index}", gpu=100, annotations=gang("job", 8)) for index in range(8)
    )
    runs(stack, job=8)
    assert {pod["spec"]["nodeName"] for pod in stack.admin.list(PODS)} == {"zbig"}
    assert names.ALLOCATION in stack.pod("job-0")["metadata"]["annotations"]


def test_an_urgent_gang_evicts_only_where_its_volume_and_its_spread_let_it_run(stack):
    for node in ("x1", "x2", "y1", "z1"):
        stack.add_gpu_node(node, 80, labels={"zone": node[0]}, totals=limits(gpu=100))
    stack.start_scheduling()
    for node in ("x1", "x2", "y1", "z1"):
        stack.run(f"{node}-low", gpu=100, spec={"nodeSelector": {HOSTNAME: node}})
    zones = {"key": "zone", "operator": "In", "values": ["x", "z"]}
    common = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
    volume = common | {
        "capacity": {"storage": "1Gi"},
        "hostPath": {"path": "/data"},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [zones]}]}},
    }
    claim = common | {"volumeName": "zoned", "resources": {"requests": {"storage": "1Gi"}}}
    bound = {"name": "zoned", "annotations": {"pv.kubernetes.io/bind-completed": "yes"}}
    stack.admin.create(VOLUMES, {"metadata": {"name": "zoned"}, "spec": volume})
    stack.admin.create(CLAIMS, {"metadata": bound, "spec": claim})
    spread = {"maxSkew": 1, "topologyKey": "zone", "whenUnsatisfiable": "DoNotSchedule"}
    spec = priority_class(stack.admin, "urgent", 1_000) | {
        "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "zoned"}}],
        "topologySpreadConstraints": [spread | {"labelSelector": {"matchLabels": {"app": "job"}}}],
    }
    try:
        submit(stack, "job", 2, gpu=100, labels={"app": "job"}, spec=spec)
        runs(stack, 40, job=2, x1=1, y1=1)  # Of x1 and x2, the newer has less to lose.
    finally:
        for path in (f"{CLAIMS}/zoned", f"{VOLUMES}/zoned"):
            stack.admin.patch(path, {"metadata": {"finalizers": None}})
            stack.admin.delete(path)
