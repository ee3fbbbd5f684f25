"""The extender behind a real kube-scheduler."""

import os
import signal
import time
from collections import Counter

from msgspec.structs import replace

from gpuslice.domain import names
from gpuslice.domain.quantity import GI
from gpuslice.scheduling.placing.overtaking import MIN_REFUSED
from gpuslice_extender.scheduler_config import scheduler_config
from tests.stack import allocated, cards, pod_manifest
from tests.support.cluster import DEVICES, PODS
from tests.support.wait import eventually


def bound_pods(stack):
    return [pod for pod in stack.admin.list(PODS) if "nodeName" in pod["spec"]]


def test_three_halves_never_share_a_card_while_the_watch_lags(stack, proxy):
    for index in range(10):
        stack.add_gpu_node(f"n{index}", 24, labels={"round": str(index)})
    stack.start_scheduling(kubeconfig=proxy.kubeconfig)
    proxy.watch_delay = 2
    stack.submit_all(
        pod_manifest(f"p{n}", memory="12Gi", spec={"nodeSelector": {"round": str(n // 3)}})
        for n in range(30)
    )
    eventually(lambda: len(bound_pods(stack)) >= 20)
    time.sleep(3)
    assert Counter(pod["spec"]["nodeName"] for pod in bound_pods(stack)) == {
        f"n{index}": 2 for index in range(10)
    }


def test_a_self_contained_pod_is_not_kept_to_kube_schedulers_sample_or_queue(stack):
    for index in range(130):
        stack.add_gpu_node(f"n{index}", 16)
    stack.start_extender("--dedicated-scheduler")
    scheduler = stack.start_scheduler()
    stack.run("first", gpu=40, spec={"nodeSelector": {"kubernetes.io/hostname": "n77"}})
    # Each sample leaves out another 30 nodes, so one of these has not been offered that node.
    assert {stack.run(f"p{n}", gpu=10)["spec"]["nodeName"] for n in range(6)} == {"n77"}
    assert stack.events("FailedScheduling") == []

    stack.submit_all(pod_manifest(f"huge-{n}", gpu=800) for n in range(MIN_REFUSED))
    assert all(stack.why_waiting(f"huge-{n}") for n in range(MIN_REFUSED))
    os.kill(scheduler.pid, signal.SIGSTOP)  # As good as busy with a long queue.
    assert list(allocated(stack.run("late", gpu=100)).values()) == [(100, 16 * GI)]
    eventually(lambda: any("ahead of waiting pods" in it for it in stack.events("Scheduled")))


def test_a_burst_fills_every_card_with_no_failed_bind(stack, proxy):
    stack.add_gpu_node("big", *[80] * 8, labels={"size": "big"})
    stack.add_gpu_node("other", 16, labels={"size": "small"})
    extender = stack.start_scheduling(kubeconfig=proxy.kubeconfig)
    proxy.latency = 0.05
    big = {"nodeSelector": {"size": "big"}}
    stack.submit_all(pod_manifest(f"p{n}", memory="10Gi", spec=big) for n in range(64))
    stack.run("elsewhere", gpu=10, spec={"nodeSelector": {"size": "small"}})
    eventually(lambda: len(bound_pods(stack)) == 65, 30)
    per_card = Counter(uuid for pod in bound_pods(stack) for uuid in allocated(pod))
    assert per_card == {f"GPU-big-{minor}": 8 for minor in range(8)} | {"GPU-other-0": 1}
    assert "bind failed" not in extender.output()


def test_a_waiting_pod_binds_when_room_appears(stack, proxy):
    stack.add_gpu_node("n", 16)
    stack.start_scheduling(kubeconfig=proxy.kubeconfig)
    stack.run("a", gpu=100)
    stack.submit("b", gpu=100)
    assert "0/1 nodes are available: 1 node(s) had no GPU wholly free." in stack.why_waiting("b")

    # kube-scheduler retries at once, and is refused because our watch is behind.
    proxy.watch_delay = 3
    stack.finish("a")
    assert allocated(stack.bound("b")) == {"GPU-n-0": (100, 16 * GI)}

    proxy.watch_delay = 0
    stack.submit("c", gpu=100)
    stack.why_waiting("c")
    stack.publish("n", cards("n", 16, 16))
    assert list(allocated(stack.bound("c"))) == ["GPU-n-1"]


def test_a_pod_refused_by_an_earlier_extender_is_woken_too(stack):
    stack.add_gpu_node("n", gpus=[replace(cards("n", 16)[0], healthy=False)])
    extender = stack.start_scheduling()
    stack.submit("a", gpu=10)
    assert "healthy" in stack.why_waiting("a")
    assert extender.stop() == 0
    stack.publish("n", cards("n", 16))
    stack.start_extender()
    stack.bound("a")


def test_a_released_hold_wakes_the_pod_it_blocked(stack):
    stack.add_gpu_node("n", 16)
    stack.start_scheduling()
    ghost = stack.submit("ghost", gpu=100, spec={"schedulerName": "nobody"})
    assert stack.filter(ghost, "n")["NodeNames"] == ["n"]
    stack.submit("a", gpu=100)
    stack.why_waiting("a")
    stack.bound("a", timeout=20)


def test_a_terminating_pod_keeps_its_slice(stack):
    stack.add_gpu_node("n", 16)
    stack.start_scheduling()
    stack.run("a", gpu=60)
    stack.admin.delete(f"{PODS}/a", grace_seconds=600)
    stack.submit("b", gpu=60)
    stack.why_waiting("b")
    stack.delete("a")
    stack.bound("b")


def test_soft_affinity_outweighs_packing(stack):
    for name in "ab":
        stack.add_gpu_node(name, 16)
    stack.start_scheduling("--node-policy=binpack")
    busy = stack.run("first", gpu=30)["spec"]["nodeName"]
    assert stack.run("packed", gpu=10)["spec"]["nodeName"] == busy
    (idle,) = {"a", "b"} - {busy}
    term = {"key": "kubernetes.io/hostname", "operator": "In", "values": [idle]}
    preferred = [{"weight": 100, "preference": {"matchExpressions": [term]}}]
    affinity = {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferred}}
    assert stack.run("prefers", gpu=10, spec={"affinity": affinity})["spec"]["nodeName"] == idle
    # The hold on the node that we favoured is gone.
    assert stack.fits(busy, gpu=60)


def test_the_cluster_can_spread_nodes_and_cards(stack):
    for name in "ab":
        stack.add_gpu_node(name, 16, 16)
    stack.start_scheduling("--node-policy=spread", "--card-policy=spread")
    pods = [stack.run(f"p{n}", gpu=10) for n in range(4)]
    assert pods[0]["spec"]["nodeName"] != pods[1]["spec"]["nodeName"]
    assert len({uuid for pod in pods for uuid in allocated(pod)}) == 4


def test_what_is_ours_to_book(stack):
    totals = {names.GPU: "100", names.NVIDIA_GPU: "1", names.GPU_SHARED: "100"}
    stack.add_gpu_node("n", 16, by_agent=True, totals=totals)
    stack.start_scheduling()
    stack.submit("skipped-the-webhook", gpu=30)
    assert "webhook" in stack.why_waiting("skipped-the-webhook")
    stack.submit("invalid", shared=1)
    assert "invalid GPU request: container 'main'" in stack.why_waiting("invalid")
    assert allocated(stack.run("theirs", nvidia=1)) == {}
    assert allocated(stack.run("cpu-only", cpu=1)) == {}
    copied = {names.ALLOCATION: "{}", names.KOORDINATOR_ALLOCATION: '{"gpu":[]}'}
    whole = stack.run("whole", gpu=100, shared=1, annotations=copied)
    assert allocated(whole) == {"GPU-n-0": (100, 16 * GI)}


def test_corruption_closes_only_its_own_node_and_is_reported(stack):
    for name in ("bad-device", "bad-pod", "good"):
        stack.add_gpu_node(name, 16)
    twice = [{"type": "gpu", "id": "GPU-0", "health": True}] * 2
    stack.admin.patch(f"{DEVICES}/bad-device", {"spec": {"devices": twice}})
    stack.submit("bad", gpu=10, annotations={names.ALLOCATION: "{"}, spec={"nodeName": "bad-pod"})
    stack.start_scheduling()
    assert stack.run("a", gpu=100)["spec"]["nodeName"] == "good"
    stack.submit("b", gpu=10)
    reason = stack.why_waiting("b")
    assert "1 node(s) had an unreadable Device object" in reason
    assert "1 node(s) ran a pod whose GPU allocation is missing or unreadable" in reason
    assert "one GPU id twice" in eventually(lambda: stack.events("UnreadableDevice"))[0]
    assert "bad-pod takes no GPU pod" in eventually(lambda: stack.events("UnreadableAllocation"))[0]
    stack.delete("bad")
    assert stack.bound("b")["spec"]["nodeName"] == "bad-pod"


def test_a_shared_scheduler_needs_the_extender_for_gpu_pods_alone(stack):
    stack.add_gpu_node("gpu", 16, 16)
    stack.add_node("plain")
    extender = stack.start_extender()
    config = scheduler_config(f"http://127.0.0.1:{stack.extender_port}")
    config["profiles"].append({"schedulerName": "default-scheduler"})
    stack.start_scheduler(config)
    assert list(allocated(stack.run("slice", gpu=55, cpu=28))) == ["GPU-gpu-0"]
    # Beside it, one of these would leave too little CPU for such a pod on the other card.
    assert {stack.run(f"cpu-{n}", cpu=15)["spec"]["nodeName"] for n in range(4)} == {"plain"}

    stack.run("second", gpu=55)
    stack.submit("too-many", gpu=55)
    (event, *_) = eventually(lambda: stack.events("FailedScheduling"))
    assert "no GPU with 55 percent of memory free" in event

    extender.kill()
    stack.submit("needs-us", gpu=10)
    stack.run("ordinary", cpu=1, spec={"schedulerName": "default-scheduler"})
    assert "nodeName" not in stack.pod("needs-us")["spec"]
