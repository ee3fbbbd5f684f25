"""Partitions under a team's quota, with the chart's webhook and a real kube-scheduler."""

from collections import Counter

from msgspec.structs import replace

from gpuslice.domain import names
from gpuslice.domain.card_models import MODELS
from gpuslice.domain.inventory import Mode, Part
from gpuslice.domain.sharing import annotations as nos
from gpuslice.domain.sharing.geometry import Shape
from tests.extender.test_gangs import runs
from tests.extender.test_quotas import used
from tests.stack import cards
from tests.support import kinds
from tests.support.cluster import NAMESPACES, NODES
from tests.support.wait import eventually
from tests.webhook.test_chart import install, pod  # noqa: F401

PROFILE = "3g.40gb"
HALF = f"nvidia.com/mig-{PROFILE}"


def test_a_max_bounds_partitioning_and_borrowed_instances_come_back(install):  # noqa: F811
    chart = install("elasticQuota.installCrd=true")
    stack, gpus = chart.stack, cards("a", 80, 80, 80)

    def annotations():
        return stack.node("a")["metadata"].get("annotations", {})

    def report(*cards):
        found = nos.PartitionReport(shapes=(Shape(80, MODELS["a100-80gb"].mig),), cards=cards)
        patch = nos.status_patch(annotations(), found, annotations().get(nos.SPEC_PLAN, ""))
        stack.admin.patch(f"{NODES}/a", {"metadata": {"annotations": patch}})

    def submit(team, index):
        stack.admin.create(f"{NAMESPACES}/{team}/pods", pod(f"{team}-{index}", **{HALF: 1}))

    def routing(namespace="red", **details):
        stored, said = chart.try_out(pod(**details), namespace)
        return stored["spec"]["schedulerName"] if stored else said

    for team in ("red", "blue"):
        stack.add_namespace(team)
    stack.add_gpu_node("a", gpus=gpus, labels={nos.PARTITIONING_LABEL: "mig"})
    report(*(nos.CardReport(uuid=it.uuid, shape=0) for it in gpus))
    assert routing(**{HALF: 1}) == "default-scheduler"
    kinds.install(stack.admin, kinds.ELASTIC, "ElasticQuota")
    kinds.set_quota(stack.admin, "red", 0, 100)
    kinds.set_quota(stack.admin, "blue", 50, 50)
    assert routing("default", **{HALF: 1}) == routing(scheduler="other", **{HALF: 1}) == "gpuslice"
    assert "cannot set nodeName" in routing(spec={"nodeName": "a"}, **{HALF: 1})
    assert routing(nvidia=1) == "default-scheduler"

    stack.start_scheduling()
    reconciler = stack.start_reconciler("--partition-batch-seconds=0.1")
    for index in range(4):
        submit("red", index)
    last = f"{NAMESPACES}/red/pods/red-3"
    eventually(lambda: "red is at its max (cards: 1)" in str(stack.admin.get(last)["status"]))
    eventually(lambda: nos.read_spec(annotations()) == {0: Counter({PROFILE: 2})})

    # As the agent and the kubelet would. The other cards are given to time-slicing.
    shared = [replace(it, mode=Mode.TIME_SLICING) for it in gpus[1:]]
    parts = (
        Part(resource=names.NVIDIA_GPU, card=it.uuid, device=it.uuid, replicas=4) for it in shared
    )
    stack.publish("a", (replace(gpus[0], mode=Mode.MIG), *shared), parts=tuple(parts))
    totals = {HALF: "2", names.NVIDIA_GPU: "8"}
    stack.admin.patch(f"{NODES}/a/status", {"status": {"allocatable": totals, "capacity": totals}})
    runs(stack, red=2)
    assert nos.read_spec(annotations()) == {0: Counter({PROFILE: 2})}
    eventually(lambda: used(stack, "red") == {names.GPU: "100"})
    first = stack.admin.get(f"{NAMESPACES}/red/pods/red-0")
    assert first["metadata"]["annotations"][names.TEAM] == "red"
    replica, _ = chart.try_out(pod(nvidia=1), "red")
    assert replica["spec"]["schedulerName"] == "gpuslice"
    assert replica["spec"]["containers"][0]["resources"]["limits"][names.NVIDIA_GPU] == "1"

    reconciler.kill()
    stack.admin.patch(f"{NODES}/a", {"metadata": {"labels": {nos.PARTITIONING_LABEL: None}}})
    submit("blue", 0)
    runs(stack, red=1, blue=1)
    assert len(stack.events("Reclaimed", "red")) == 1
    chart.webhook.kill()
    assert "failed calling webhook" in routing(**{HALF: 1})
