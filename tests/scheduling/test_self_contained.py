"""Self-contained pods: the best node beyond the sample, and passing pods that do not fit."""

import pytest
from msgspec.structs import replace

from gpuslice.domain import names
from gpuslice.domain.footprint import Footprint
from gpuslice.domain.inventory import Inventory
from gpuslice.domain.refusal import Cause, Refusal
from gpuslice.kube.feed import feed_bound_pod, feed_node
from gpuslice.kube.full_pod import FullPod
from gpuslice.kube.objects import Node
from gpuslice.kube.pods import footprint_on_node
from gpuslice.scheduling.actions import Overtake
from gpuslice.scheduling.placer import Placer
from gpuslice.scheduling.placing.overtaking import FEW_PASSES, MIN_REFUSED
from gpuslice.scheduling.promise import State
from gpuslice.scheduling.scheduler import Scheduler
from tests.build import decode, unbound
from tests.scheduling.calls import nominated, run, wait
from tests.stack import cards, container, limits, pod_manifest

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
TERM = {"labelSelector": {"matchLabels": {"app": "web"}}, "topologyKey": "zone"}
SHUNS_WEB = {"affinity": {"podAntiAffinity": {REQUIRED: [TERM]}}}
WITH_A_CLAIM = {"volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": "data"}}]}
SOFT_SPREAD = {"topologySpreadConstraints": [{"whenUnsatisfiable": "ScheduleAnyway"}]}


def show_node(scheduler, name, spec=None, **totals):
    allocatable = limits(**{"cpu": 8, "ram": "64Gi", "pods": 110, "gpu": 100} | totals)
    node = {"metadata": {"name": name}, "spec": spec or {}, "status": {"allocatable": allocatable}}
    feed_node(scheduler, decode(node, Node))


def cluster(nodes="abc", dedicated=True):
    scheduler = Scheduler(Placer(), dedicated=dedicated)
    for name in nodes:
        scheduler.device_changed(name, Inventory(gpus=cards(name, 16), served_by_agent=False))
        show_node(scheduler, name)
    return scheduler


def show_bound(scheduler, name, node, spec=None, **amounts):
    manifest = pod_manifest(name, spec={"nodeName": node, **(spec or {})}, **amounts)
    manifest["metadata"]["uid"] = name
    pod = decode(manifest, FullPod)
    feed_bound_pod(scheduler, pod, footprint_on_node(pod), 0)


@pytest.fixture
def three():
    """Node c is the best for a share."""
    scheduler = cluster()
    run(scheduler, unbound("first", gpu=60), "c")
    return scheduler


def sampled(scheduler, pod=None, now=0):
    pod = pod or unbound("p", gpu=30, cpu=2, labels={"app": "web"})
    return scheduler.filter(pod, ["a", "b"], now, pick=True, sampled=True).nodes


def test_the_best_node_of_all_passes_and_is_held(three):
    assert (sampled(three), three.view.promise("p").node) == (["c"], "c")
    assert three.bind(three.view.unbound("p"), "c", 0)[0].slices[0].uuid == "GPU-c-0"


def test_a_pod_whose_sample_is_full_needs_no_second_attempt():
    scheduler = cluster()
    for name in "ab":
        run(scheduler, unbound(f"on-{name}", gpu=100), name)
    assert sampled(scheduler) == ["c"]


def test_only_a_dedicated_scheduler_is_sent_beyond_its_sample():
    scheduler = cluster(dedicated=False)
    run(scheduler, unbound("first", gpu=60), "c")
    assert sampled(scheduler) == ["a"]


def test_a_pod_that_comes_back_is_left_to_kube_schedulers_word(three):
    assert [sampled(three), sampled(three)] == [["c"], ["a"]]


@pytest.mark.parametrize(
    "spec",
    [
        WITH_A_CLAIM,
        SHUNS_WEB,
        {"affinity": {"podAffinity": {REQUIRED: [TERM]}}},
        {"affinity": {"podAffinity": {REQUIRED: [{"topologyKey": "zone"}]}}},
        {"topologySpreadConstraints": [{"whenUnsatisfiable": "DoNotSchedule"}]},
        {"volumes": [{"name": "v", "azureDisk": {}}]},
        {"volumes": [{"name": "v", "ephemeral": {}}]},
        {"resourceClaims": [{"name": "nic"}]},
        {"hostUsers": False},
        {"schedulerName": "another"},
        {"containers": [container(gpu=30) | {"ports": [{"hostPort": 80}]}]},
        {"containers": [container(gpu=30) | {"restartPolicyRules": [{}]}]},
        {"containers": [container(**{"gpu": 30, "ephemeral-storage": "1Gi"})]},
        {"overhead": {"example.com/nic": "1"}},
    ],
    ids=str,
)
def test_a_pod_with_anything_else_to_check_stays_in_the_sample(three, spec):
    assert sampled(three, unbound("p", gpu=30, spec=spec)) == ["a"]


def test_a_token_and_scratch_space_are_nothing_to_check(three):
    volumes = [{"name": it, it: {}} for it in ("projected", "emptyDir", "downwardAPI", "nfs")]
    assert sampled(three, unbound("p", gpu=30, spec={"volumes": volumes})) == ["c"]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda it: show_node(it, "c", pods=1),
        lambda it: show_node(it, "c", gpu=0),
        lambda it: show_node(it, "c", cpu=0),
        lambda it: show_node(it, "c", {"unschedulable": True}),
        lambda it: show_node(it, "c", {"taints": [{"key": "k", "effect": "NoSchedule"}]}),
        lambda it: show_bound(it, "other", "c", cpu=7),
        lambda it: it.pod_bound("other", Footprint(node="c", fault="unreadable")),
        lambda it: it.pod_nominated("other", "c"),
    ],
)
def test_a_node_that_kube_scheduler_might_refuse_is_passed_over(three, spoil):
    spoil(three)
    assert sampled(three) == ["a"]


def test_totals_count_what_a_shrunk_pod_still_asks_for(three):
    footprint = three.view.promise("first").footprint
    three.pod_bound("first", footprint, gpu_requests=((names.GPU, 80_000),))
    assert sampled(three) == ["a"]


@pytest.mark.parametrize("is_bound", [True, False])
def test_a_pod_that_another_shuns_stays_in_the_sample_until_that_has_gone(three, is_bound):
    if is_bound:
        show_bound(three, "other", "b", SHUNS_WEB, cpu=1)
    else:
        three.pod_pending(unbound("other", gpu=1, spec=SHUNS_WEB), None, 0)
    assert sampled(three) in (["a"], ["b"])
    for uid in ("p", "other"):
        three.pod_gone(uid, 0)
    assert sampled(three) == ["c"]


def test_nothing_is_taken_for_granted_while_kube_scheduler_has_a_choice(three):
    choosy = unbound("choosy", cpu=1, spec=SOFT_SPREAD)
    assert three.filter(choosy, ["a", "b", "c"], 0, pick=True).nodes == ["a", "b", "c"]
    assert sampled(three) == ["a"]
    three.pod_gone("p", 0)
    three.bind(choosy, "b", 0)
    assert sampled(three) == ["c"]


def test_bind_refuses_a_node_that_another_scheduler_has_filled_meanwhile(three):
    assert sampled(three) == ["c"]
    show_bound(three, "other", "c", cpu=7)
    assert three.bind(three.view.unbound("p"), "c", 0) == Refusal(Cause.HOST_KEPT)
    assert three.view.promise("p") is None


def held_up(scheduler, *pods, refused=MIN_REFUSED, **details):
    """kube-scheduler has refused some pods of a burst. These come behind the rest of it."""
    burst = [unbound(f"huge-{at}", gpu=800, age=9, **details) for at in range(200)]
    wait(scheduler, *burst[:refused])
    for pod in (*burst[refused:], *pods):
        scheduler.pod_pending(pod, None, 0)


def overtaken(scheduler, now=1, **details):
    actions = scheduler.tick(now, **details)
    return {it.pod.uid: it.node for it in actions if isinstance(it, Overtake)}


def test_a_pod_that_fits_is_bound_ahead_of_a_burst_that_does_not(three):
    held_up(three, unbound("p", gpu=30))
    assert overtaken(three, 0.1) == {}
    assert overtaken(three, 0.5, leading=False) == {}
    assert overtaken(three) == {"p": "c"}
    assert three.view.promise("p").state is State.BINDING
    assert overtaken(three, 2) == {}


def test_no_pod_overtakes_a_queue_that_moves_or_is_short(three):
    held_up(three, unbound("p", gpu=30), refused=MIN_REFUSED - 1)
    assert overtaken(three) == {}
    wait(three, unbound("one-more", gpu=800))
    for at in range(FEW_PASSES):
        run(three, unbound(f"small-{at}", gpu=1), "a", now=2)
    assert [list(overtaken(three, now)) for now in (2.1, 3)] == [[], ["p"]]


def test_those_that_overtake_keep_their_order_and_leave_room_for_older_pods():
    scheduler = cluster("ab")
    older = unbound("older", gpu=100, age=2, spec=WITH_A_CLAIM)
    held_up(scheduler, unbound("last", gpu=100), unbound("next", gpu=100, age=1), older)
    assert list(overtaken(scheduler)) == ["next"]
    assert scheduler.view.promise("older") is None


def test_no_pod_overtakes_a_more_urgent_one_that_may_yet_preempt(three):
    urgent = unbound("urgent", gpu=200, spec={"priority": 10})
    held_up(three, urgent, unbound("p", gpu=30))
    assert overtaken(three) == {}
    wait(three, urgent)
    assert overtaken(three, 2) == {"p": "c"}


def test_a_pod_that_is_woken_for_freed_room_need_not_queue_again():
    scheduler = cluster("a")
    run(scheduler, unbound("first", gpu=100), "a")
    held_up(scheduler)
    wait(scheduler, unbound("p", gpu=100))
    scheduler.pod_gone("first", 1)
    assert (overtaken(scheduler), nominated(scheduler)) == ({}, {"p": "a"})
    assert overtaken(scheduler, 2) == {"p": "a"}


def test_kube_scheduler_cannot_sell_the_cpu_of_a_pod_that_it_has_yet_to_see(three):
    held_up(three, unbound("p", gpu=30, cpu=6))
    assert overtaken(three) == {"p": "c"}
    other = replace(unbound("other", cpu=6), self_contained=False)
    assert three.filter(other, ["c"], 1) == ([], {Refusal(Cause.HOST_KEPT): ["c"]})
