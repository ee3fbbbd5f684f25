"""A real kube-scheduler preempts. With no kubelet, a victim terminates until we delete it."""

import time
from contextlib import ExitStack

import pytest

from gpuslice.domain import names
from tests.stack import allocated, container, limits
from tests.support.cluster import PODS
from tests.support.kinds import priority_class
from tests.support.wait import eventually

BUDGETS = "/apis/policy/v1/namespaces/default/poddisruptionbudgets"
CLAIMS = "/api/v1/namespaces/default/persistentvolumeclaims"
VOLUMES = "/api/v1/persistentvolumes"
CSI_NODES = "/apis/storage.k8s.io/v1/csinodes"
RUNNING = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
PRIORITIES = {"low": 10, "middle": 20, "urgent": 1000, "polite": 1001}
# With 60% of each of two cards taken, the node's totals are short of 90% and suffice for 70%.
both_cases = pytest.mark.parametrize("percent", [90, 70], ids=["totals-short", "totals-suffice"])


@pytest.fixture
def cluster(stack):
    for name, value in PRIORITIES.items():
        policy = "Never" if name == "polite" else "PreemptLowerPriority"
        priority_class(stack.admin, name, value, preemptionPolicy=policy)
    stack.add_gpu_node("n", 16, 16, totals=limits(gpu=200))
    stack.start_scheduling()
    return stack


def tenant(stack, name, percent, card, priority="low"):
    stack.run(
        name,
        gpu=percent,
        spec={"priorityClassName": priority},
        annotations={names.INCLUDE_UUIDS: f"GPU-n-{card}"},
        labels={"app": name},
    )


def terminating(stack):
    pods = stack.admin.list(PODS)
    return [pod["metadata"]["name"] for pod in pods if "deletionTimestamp" in pod["metadata"]]


def protect(stack, app):
    spec = {"minAvailable": 1, "selector": {"matchLabels": {"app": app}}}
    stack.admin.create(BUDGETS, {"metadata": {"name": app}, "spec": spec})
    status = {"observedGeneration": 1, "disruptionsAllowed": 0}
    stack.admin.patch(f"{BUDGETS}/{app}/status", {"status": status})


@both_cases
def test_one_victim_goes_and_its_slice_is_kept(cluster, percent):
    tenant(cluster, "cheap", 60, card=1)
    tenant(cluster, "dear", 60, card=0, priority="middle")
    cluster.submit("urgent", gpu=percent, spec={"priorityClassName": "urgent"})
    assert eventually(lambda: terminating(cluster)) == ["cheap"]

    # It would fit beside the victim, and then be in the urgent pod's way.
    cluster.submit("thief", gpu=35, annotations={names.INCLUDE_UUIDS: "GPU-n-1"})
    cluster.why_waiting("thief")
    assert terminating(cluster) == ["cheap"]
    cluster.delete("cheap")
    assert list(allocated(cluster.bound("urgent"))) == ["GPU-n-1"]
    assert terminating(cluster) == []
    assert "nodeName" not in cluster.pod("thief")["spec"]
    assert eventually(lambda: cluster.events("Preempting")) == [
        "evicting 1 pod(s) of lower priority on n"
    ]


@both_cases
def test_a_budget_steers_the_choice_even_to_more_victims(cluster, percent):
    tenant(cluster, "guarded", 60, card=0)
    tenant(cluster, "a", 35, card=1, priority="middle")
    tenant(cluster, "b", 25, card=1, priority="middle")
    protect(cluster, "guarded")
    cluster.submit("urgent", gpu=percent, spec={"priorityClassName": "urgent"})
    expected = ["a", "b"] if percent == 90 else ["a"]
    eventually(lambda: terminating(cluster) == expected)
    for name in expected:
        cluster.delete(name)
    assert list(allocated(cluster.bound("urgent"))) == ["GPU-n-1"]


def test_nobody_is_evicted_in_vain(cluster):
    for card in (0, 1):
        tenant(cluster, f"peer-{card}", 40, card, priority="urgent")
        tenant(cluster, f"low-{card}", 20, card)
    protect(cluster, "low-1")
    on_guarded_card = {names.INCLUDE_UUIDS: "GPU-n-1"}
    waiting = {
        "totals-short": ("urgent", 90, {}),
        "totals-suffice": ("urgent", 70, {}),
        "never-preempts": ("polite", 50, {}),
        "budget-forbids": ("urgent", 50, on_guarded_card),
        "not-higher": ("low", 50, {}),
    }
    for name, (priority, percent, annotations) in waiting.items():
        spec = {"priorityClassName": priority}
        cluster.submit(name, gpu=percent, spec=spec, annotations=annotations)
        cluster.why_waiting(name)
    time.sleep(2)
    assert terminating(cluster) == []


def test_two_urgent_pods_get_a_victim_each_and_a_cpu_pod_preempts_as_usual(cluster):
    for card in (0, 1):
        tenant(cluster, f"low-{card}", 60, card)
    cluster.run("hog", cpu=60, spec={"priorityClassName": "low"})
    urgent = {"priorityClassName": "urgent"}
    cluster.submit("first", gpu=70, spec=urgent)
    cluster.submit("second", gpu=70, spec=urgent)
    eventually(lambda: terminating(cluster) == ["low-0", "low-1"])
    for card in (0, 1):
        cluster.delete(f"low-{card}")
    assert allocated(cluster.bound("first")).keys() != allocated(cluster.bound("second")).keys()
    cluster.submit("cpu", cpu=60, spec=urgent)
    assert eventually(lambda: terminating(cluster)) == ["hog"]


def test_a_budget_holds_while_its_controller_lags(cluster):
    """No disruption controller runs here, so only the Eviction API lowers the budget."""
    cluster.add_gpu_node("m", 16, 16, totals=limits(gpu=200))
    for number in range(4):
        name = f"web-{number}"
        cluster.run(name, gpu=100, spec={"priorityClassName": "low"}, labels={"app": "web"})
        cluster.admin.patch(f"{PODS}/{name}/status", {"status": RUNNING})
    protect(cluster, "web")
    status = {"disruptionsAllowed": 1, "currentHealthy": 4, "desiredHealthy": 3}
    cluster.admin.patch(f"{BUDGETS}/web/status", {"status": status})
    urgent = [f"urgent-{number}" for number in range(4)]
    for name in urgent:
        cluster.submit(name, gpu=100, spec={"priorityClassName": "urgent"})
    for name in urgent:
        cluster.why_waiting(name)
    (victim,) = eventually(lambda: terminating(cluster))
    assert list(cluster.admin.get(f"{BUDGETS}/web")["status"]["disruptedPods"]) == [victim]
    node = cluster.pod(victim)["spec"]["nodeName"]
    eventually(lambda: cluster.pod("urgent-0")["status"]["nominatedNodeName"] == node)

    # kube-scheduler would keep this room for a pod that has no victims, for as long as it waits.
    (other,) = {"m", "n"} - {node}
    cluster.admin.patch(f"{PODS}/urgent-3/status", {"status": {"nominatedNodeName": other}})
    # A deletion makes it try the waiting pods again.
    cluster.run("bystander", cpu=1)
    cluster.delete("bystander")
    eventually(lambda: "nominatedNodeName" not in cluster.pod("urgent-3")["status"])
    assert terminating(cluster) == [victim]


class Scene:
    """A node of its own with two cards, where `cheap` is the one to leave its card."""

    def __init__(self, stack, node, cleanup):
        self.stack, self.node, self._cleanup = stack, node, cleanup
        stack.add_gpu_node(node, 16, 16, totals=limits(gpu=200))
        self.run("dear", "middle", gpu=60, annotations={names.INCLUDE_UUIDS: f"GPU-{node}-0"})
        self.run("cheap", gpu=60)

    def submit(self, name, priority="low", *, spec=None, status=None, **details):
        here = {
            "priorityClassName": priority,
            "nodeSelector": {"kubernetes.io/hostname": self.node},
        }
        self.stack.submit(f"{self.node}-{name}", spec=here | (spec or {}), **details)
        if status:
            self.stack.admin.patch(f"{PODS}/{self.node}-{name}/status", {"status": status})

    def run(self, name, priority="low", **details):
        self.submit(name, priority, **details)
        self.stack.bound(f"{self.node}-{name}")

    def create(self, path, name, spec, **metadata):
        admin = self.stack.admin
        admin.create(path, {"metadata": {"name": name, **metadata}, "spec": spec})
        self._cleanup.callback(admin.delete, f"{path}/{name}")
        self._cleanup.callback(admin.patch, f"{path}/{name}", {"metadata": {"finalizers": None}})

    def mounting(self, name, mode="ReadWriteOnce"):
        name, size = f"{self.node}-{name}", {"storage": "1Gi"}
        source = {"csi": {"driver": "disks.example.com", "volumeHandle": name}}
        self.create(VOLUMES, name, {"accessModes": [mode], "capacity": size, **source})
        spec = {"accessModes": [mode], "resources": {"requests": size}, "volumeName": name}
        self.create(CLAIMS, name, spec, annotations={"pv.kubernetes.io/bind-completed": "yes"})
        return {"volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": name}}]}

    def limit_volumes(self, count):
        driver = {"name": "disks.example.com", "nodeID": "id", "allocatable": {"count": count}}
        self.create(CSI_NODES, self.node, {"drivers": [driver]})


# Each returns the urgent pod's spec, and who must go. That pod asks for 70% and 10 of 64 CPUs.


def exclusive_claim(scene):
    spec = scene.mounting("data", "ReadWriteOncePod")
    scene.run("holder", spec=spec)
    return spec, ["cheap", "holder"]


def volume_limit(scene):
    scene.limit_volumes(1)
    scene.run("holder", spec=scene.mounting("theirs"))
    return scene.mounting("ours"), ["cheap", "holder"]


def sidecar_port(scene):
    ports = {"ports": [{"containerPort": 80, "hostPort": 80}]}
    spec = {"initContainers": [container("proxy", sidecar=True) | ports]}
    scene.run("listener", spec=spec)
    return spec, ["cheap", "listener"]


def pod_level_resources(scene):
    scene.run("hog", spec={"resources": {"requests": {"cpu": "60"}}})
    return {}, ["cheap", "hog"]


def resized(asked, in_force, **status):
    resources = {"resources": {"requests": {"cpu": str(in_force)}}}
    statuses = [{"name": "main", "image": "", "imageID": "", **resources}]
    return {"cpu": asked, "status": {"containerStatuses": statuses, **status}}


def infeasible_resize(scene):
    refused = [{"type": "PodResizePending", "status": "True", "reason": "Infeasible"}]
    scene.run("grower", spec={"nodeName": scene.node}, **resized(100, 1, conditions=refused))
    return {}, ["cheap"]


def unfinished_shrink(scene):
    scene.run("shrinker", spec={"nodeName": scene.node}, **resized(1, 60))
    return {}, ["cheap", "shrinker"]


def stale_nomination(scene):
    scene.run("hog", cpu=20)
    scene.submit("ghost", "polite", cpu=40, spec={"nodeSelector": {"no": "where"}})
    scene.stack.why_waiting(f"{scene.node}-ghost")
    nominated = {"status": {"nominatedNodeName": scene.node}}
    scene.stack.admin.patch(f"{PODS}/{scene.node}-ghost/status", nominated)
    return {}, ["cheap", "hog"]


SCENES = [
    exclusive_claim,
    volume_limit,
    sidecar_port,
    pod_level_resources,
    infeasible_resize,
    unfinished_shrink,
    stale_nomination,
]


def test_the_victims_are_just_those_that_kube_scheduler_needs_gone(cluster):
    with ExitStack() as cleanup:
        specs, expected = {}, []
        for build in SCENES:
            scene = Scene(cluster, build.__name__.replace("_", "-"), cleanup)
            specs[scene], victims = build(scene)
            expected += [f"{scene.node}-{victim}" for victim in victims]
        for scene, spec in specs.items():
            scene.submit("urgent", "urgent", gpu=70, cpu=10, spec=spec)

        def all_terminate():
            assert set(terminating(cluster)) == set(expected)
            return True

        eventually(all_terminate)
        for victim in expected:
            cluster.delete(victim)
        for scene in specs:
            cluster.bound(f"{scene.node}-urgent")
        assert terminating(cluster) == []


def test_a_pod_whose_cpus_were_taken_while_it_waited_keeps_its_slice_and_evicts_again(cluster):
    tenant(cluster, "cheap", 60, card=1)
    tenant(cluster, "dear", 60, card=0, priority="middle")
    cluster.submit("urgent", gpu=70, cpu=10, spec={"priorityClassName": "urgent"})
    assert eventually(lambda: terminating(cluster)) == ["cheap"]
    cluster.run("hog", cpu=60, spec={"priorityClassName": "low"})
    cluster.submit("successor", gpu=60, spec={"priorityClassName": "low"})
    cluster.delete("cheap")
    eventually(lambda: terminating(cluster) == ["hog"])
    cluster.delete("hog")
    assert list(allocated(cluster.bound("urgent"))) == ["GPU-n-1"]
    assert "nodeName" not in cluster.pod("successor")["spec"]
