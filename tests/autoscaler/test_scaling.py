"""What the autoscalers read, from the real extender, reconciler and kube-scheduler."""

import pytest
import yaml

from gpuslice.domain import names
from gpuslice.kube.autoscalers import (
    DO_NOT_DISRUPT,
    KEPT,
    NEVER,
    SCALE_DOWN_DISABLED,
    SCALE_UP_DELAY,
    STARTED,
)
from gpuslice.sim.cluster import Admin, AdminError
from gpuslice_nodeagent.hardware.simulated import SimulatedBackend
from tests.accounts import credentials
from tests.autoscaler.simulation import STAND_INS, Simulation
from tests.stack import limits, pod_manifest
from tests.support import kinds
from tests.support.cluster import NAMESPACES, NODES, PODS
from tests.support.wait import eventually

TAINT = {"key": names.STARTUP_TAINT, "value": "true", "effect": "NoSchedule"}
OTHER_TAINT = {"key": "other", "effect": "PreferNoSchedule"}


def annotations(stack, node):
    return stack.node(node)["metadata"].get("annotations", {})


def start_node(stack, name):
    """As far as its kubelet takes it before the driver is there."""
    stack.add_node(name, labels={names.AGENT_NODE_LABEL: "true"})
    stack.admin.patch(f"{NODES}/{name}", {"spec": {"taints": [OTHER_TAINT, TAINT]}})


def load_driver(stack, name, node_type):
    scan = SimulatedBackend(name, node_type).scan()
    stack.publish(name, scan.gpus, traits=scan.traits)


def test_one_node_is_asked_for_from_zero_on_a_fragmented_pool_and_on_a_full_one(cluster, gpuslice):
    cluster.add_node("cpu-only")
    cluster.add_namespace("red")
    kinds.install(cluster.admin, kinds.ELASTIC, "ElasticQuota")
    kinds.set_quota(cluster.admin, "red", 0, 50)
    cluster.start_scheduling("--autoscaler")
    simulation = Simulation(cluster)

    # From zero. By totals, three pods of 60% would fit two cards, and so would 100Gi.
    for name in ("first", "second", "third"):
        cluster.submit(name, gpu=60)
    cluster.submit("huge", memory="100Gi")
    cluster.submit_to("red", "over-quota", gpu=100)
    stand_ins = simulation.stand_ins(4)
    assert simulation.left_over(stand_ins, 1, "h100:2") == 2
    assert simulation.left_over(stand_ins, 3, "h100:2") == 1
    for pod in (cluster.pod("huge"), *cluster.admin.list(f"{NAMESPACES}/red/pods")):
        assert pod["metadata"]["annotations"][SCALE_UP_DELAY] == NEVER
    assert (
        "asks the autoscaler for a node for it. It has no answer"
        in gpuslice("explain", "huge").said
    )
    assert "is not asked for a node" in gpuslice("explain", "red/over-quota").said
    assert (
        "is a stand-in"
        in gpuslice("explain", f"kube-system/{stand_ins[0]['metadata']['name']}").said
    )
    assert "stand-in" not in gpuslice("status", "--all").said
    assert "asks the autoscaler" in eventually(lambda: cluster.events("StandInCreated"))[0]
    cluster.delete("huge")
    simulation.stand_ins(3)

    # They stay while the node starts, and go before its taint does.
    start_node(cluster, "a")
    reconciler = cluster.start_reconciler()
    assert "is still starting" in gpuslice("explain", "first").said
    load_driver(cluster, "a", "h100:2")
    eventually(lambda: cluster.node("a")["spec"]["taints"] == [OTHER_TAINT])
    assert len(cluster.admin.list(STAND_INS)) == 1
    assert annotations(cluster, "a")[STARTED]
    reconciler.kill()  # It would take the resources off the simulation's nodes.
    eventually(lambda: cluster.running().total() == 2, 20)

    # Each card has 40% free. The pod itself would pass for one that fits.
    (waiting,) = (it for it in cluster.admin.list(PODS) if "nodeName" not in it["spec"])
    stand_ins = simulation.stand_ins(1)
    eventually(
        lambda: all(names.HAS_SLICES in it["metadata"]["labels"] for it in cluster.admin.list(PODS))
    )
    assert simulation.left_over(stand_ins, 0) == 1
    assert simulation.left_over(stand_ins, 1, "h100:2") == 0
    eventually(lambda: annotations(cluster, "a")[SCALE_DOWN_DISABLED] == "true")
    assert annotations(cluster, "a")[DO_NOT_DISRUPT] == "true"
    assert KEPT not in annotations(cluster, "cpu-only")

    # Full.
    for name in ("fill1", "fill2"):
        cluster.run(name, gpu=40)
    assert simulation.left_over(simulation.stand_ins(1), 0) == 1
    assert simulation.left_over(stand_ins, 1, "h100:2") == 0

    cluster.admin.delete(f"{PODS}?fieldSelector=spec.nodeName=a")
    cluster.bound(waiting["metadata"]["name"])
    simulation.stand_ins(0)
    cluster.admin.delete(PODS)
    eventually(
        lambda: (
            annotations(cluster, "a").keys().isdisjoint({SCALE_DOWN_DISABLED, DO_NOT_DISRUPT, KEPT})
        )
    )


def test_a_gang_gets_its_nodes_and_a_later_extender_removes_what_is_left(stack):
    stack.add_gpu_node("a", 80, totals=limits(gpu=100, shared=100))
    stack.admin.patch(f"{NODES}/a", {"metadata": {"annotations": {DO_NOT_DISRUPT: "true"}}})
    extender = stack.start_scheduling("--autoscaler")
    simulation = Simulation(stack)
    stack.run("running", gpu=100)
    for index in range(3):
        stack.submit(f"member-{index}", gpu=400, annotations=kinds.gang("g", 3))
    stack.submit("single", gpu=10)
    stand_ins = simulation.stand_ins(4)
    assert simulation.left_over(stand_ins, 1) > 0
    assert simulation.left_over(stand_ins, 2) == 0

    # A stand-in that someone deletes comes back.
    stack.admin.delete(f"{STAND_INS}/{stand_ins[0]['metadata']['name']}")
    simulation.stand_ins(4)

    extender.kill()
    stack.delete("member-0")
    extender = stack.start_extender("--autoscaler")

    def only_the_single_pods_is_left():
        (left,) = simulation.stand_ins(1)
        return left["spec"]["containers"][0]["resources"]["requests"][names.GPU] == "10"

    # The old ones go first, so for a moment the last of those is alone.
    eventually(only_the_single_pods_is_left, 20)

    extender.kill()
    stack.start_extender()
    simulation.stand_ins(0)
    eventually(lambda: annotations(stack, "a") == {DO_NOT_DISRUPT: "true"})
    eventually(lambda: SCALE_UP_DELAY not in stack.pod("single")["metadata"].get("annotations", {}))


def test_a_nearly_empty_node_is_emptied_and_then_released(stack):
    def replica(name, **annotations):
        manifest = pod_manifest(
            name, gpu=30, labels={names.MOVABLE: "true"}, annotations=annotations
        )
        owner = {"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "r", "uid": "r"}
        manifest["metadata"]["ownerReferences"] = [owner | {"controller": True}]
        stack.admin.create(PODS, manifest)
        return stack.bound(name)["spec"]["nodeName"]

    stack.add_gpu_node("last", 80)
    stack.start_scheduling("--autoscaler", "--move-after=1")
    assert replica("old") == "last"
    eventually(lambda: annotations(stack, "last")[SCALE_DOWN_DISABLED])
    stack.add_gpu_node("busy", 80)
    stack.run("stays", gpu=60, spec={"nodeSelector": {"kubernetes.io/hostname": "busy"}})
    eventually(lambda: stack.pod("old")["metadata"]["deletionTimestamp"], 20)
    assert replica("new") == "busy"
    assert "so that node last can be removed" in eventually(lambda: stack.events("Moved"))[0]
    assert SCALE_DOWN_DISABLED in annotations(stack, "last")
    stack.reap()
    eventually(lambda: SCALE_DOWN_DISABLED not in annotations(stack, "last"))
    assert SCALE_DOWN_DISABLED in annotations(stack, "busy")


def test_the_api_server_lets_the_scheduler_make_only_stand_ins_and_lets_nobody_bind_one(stack):
    token = yaml.safe_load(credentials(stack.plane, "scheduler").read_text())["users"][0]["user"][
        "token"
    ]
    scheduler = Admin(stack.plane.port, stack.plane.ca_file, token)
    stack.add_node("a")
    name, inert = f"{names.STAND_IN_SCHEDULER}-x", {"schedulerName": names.STAND_IN_SCHEDULER}
    scheduler.create(STAND_INS, pod_manifest(name, spec=inert))
    binding = {"metadata": {"name": name}, "target": {"name": "a"}}
    for refusal, attempt in (
        ("never bound", lambda: stack.admin.create(f"{STAND_INS}/{name}/binding", binding)),
        ("never bound", lambda: scheduler.create(f"{NAMESPACES}/kube-system/bindings", binding)),
        ("but a stand-in", lambda: scheduler.create(STAND_INS, pod_manifest(f"{name}y"))),
        ("but a stand-in", lambda: scheduler.create(STAND_INS, pod_manifest("other", spec=inert))),
        (
            "but a stand-in",
            lambda: scheduler.create(
                STAND_INS, pod_manifest(f"{name}y", spec=inert | {"nodeName": "a"})
            ),
        ),
        ("forbidden", lambda: scheduler.create(PODS, pod_manifest(name, spec=inert))),
        (
            "only the annotations",
            lambda: scheduler.patch(f"{NODES}/a", {"spec": {"unschedulable": True}}),
        ),
        (
            "only the annotations",
            lambda: scheduler.patch(f"{NODES}/a", {"metadata": {"annotations": {"a": "b"}}}),
        ),
    ):
        with pytest.raises(AdminError, match=refusal):
            attempt()
