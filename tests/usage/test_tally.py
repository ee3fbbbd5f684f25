"""What the agent adds up for each slice."""

import re

import pytest
import yaml

from gpuslice.domain.allocation import Grant, Slice, peak_shares
from gpuslice.domain.demand import Role
from gpuslice.domain.errors import UserError
from gpuslice.domain.holding import gpus_in, held_shares
from gpuslice.domain.inventory import NOTHING, Share
from gpuslice.domain.quantity import GI
from gpuslice.kube.objects import Metadata, OwnerReference
from gpuslice_nodeagent.metering.workload import workload_of
from gpuslice_nodeagent.settings.metrics import MetricsSettings, parse_pod_labels
from tests.install.chart import CHART
from tests.support.metered import MeteredNode, asking, bound_pod

POD = bound_pod("ml/train", "a", 50, 20)


def run(node, minutes, core, gibibytes=8, **card):
    for _ in range(minutes):
        node.read(node.now + 60, (POD, core, gibibytes), **card)


@pytest.fixture
def node():
    started = MeteredNode("a")
    started.read(1000, (POD, 0, 0))
    return started


def test_use_is_added_up_in_seconds_of_a_whole_card(node):
    run(node, 10, 40, 8)
    run(node, 5, 10, 16)

    assert node.values("container_granted_gpus") == [0.5]
    assert node.values("slice_held_seconds_total") == node.values("slice_measured_seconds_total")
    assert node.values("slice_held_seconds_total") == [900]
    assert node.values("slice_compute_gpu_seconds_total") == [270]
    assert node.values("slice_memory_gpu_seconds_total") == [120]
    assert node.values("slice_memory_peak_bytes") == [16 * GI]
    assert node.values("slice_core_peak_percent") == [40]


def test_a_pause_is_idle_time_only_once_it_has_lasted(node):
    run(node, 14, 0)
    assert node.values("container_idle_seconds") == [840]
    run(node, 1, 1)
    assert node.values("container_idle_seconds") == node.values("slice_idle_seconds_total") == [0]
    run(node, 20, 0)
    assert node.values("container_idle_seconds") == [1200]
    assert node.values("slice_idle_seconds_total") == [1200]


@pytest.mark.parametrize(
    "card",
    [{"core_known": False}, {"unseen": {7: Share(30, GI)}}, {"mps_servers": {7: Share(30, GI)}}],
)
def test_compute_that_cannot_be_traced_is_not_idleness(node, card):
    run(node, 30, 0, **card)

    assert node.values("container_idle_seconds") == []
    assert node.values("slice_held_seconds_total") == [1800]
    assert node.values("slice_measured_seconds_total") == [0]
    assert node.values("slice_idle_seconds_total") == [0]


def test_a_meter_that_hangs_measures_nothing_meanwhile(node):
    node.now += 3600
    assert (node.values("agent_metering"), node.values("container_idle_seconds")) == ([0], [])
    run(node, 2, 0)
    assert (node.values("agent_metering"), node.values("container_idle_seconds")) == ([1], [60])
    assert node.values("slice_held_seconds_total") == [3720]


def test_a_burst_is_no_peak(node):
    for second in range(2, 121, 2):
        node.read(1000 + second, (POD, 100 if second % 20 == 0 else 0, 1))
    assert node.values("slice_core_peak_percent") == [10]


def test_a_tally_outlives_its_pod_by_ten_minutes():
    node = MeteredNode("a")
    labels = {"team": "x", "pod-template-hash": "5d"}
    node.read(1000, (bound_pod("ml/p", "a", 50, 20, start=990, labels=labels), 0, 0))
    node.read(1600)
    assert node.values("container_granted_gpus") == node.values("container_idle_seconds") == []
    assert node.values("slice_held_seconds_total") == [10]
    assert node.values("pod_label_time_seconds") == [1000]
    node.read(1602)
    assert node.values("slice_info") == node.values("pod_label_time_seconds") == []


def test_only_listed_label_keys_are_exported():
    labels = {"team": "x", "app": "y", "customer": "secret"}
    (node := MeteredNode("a")).read(0, (bound_pod("ml/p", "a", 50, 20, labels=labels), 0, 0))
    assert re.findall(r'key="(.*?)"', node.text()) == ["app", "team"]
    chart = yaml.safe_load((CHART / "values.yaml").read_text())["monitoring"]["podLabels"]
    assert parse_pod_labels(" ,".join(chart)) == MetricsSettings().pod_labels
    assert parse_pod_labels("") == set()
    for bad in ("team=x", "*", ",".join(map(str, range(65)))):
        with pytest.raises(UserError, match="--pod-labels"):
            parse_pod_labels(bad)


def test_an_init_container_holds_only_what_the_others_do_not():
    node = MeteredNode("a")
    init = [asking("small", 10, 8), asking("large", 10, 60)]
    node.read(0, (bound_pod("ml/p", "a", 10, 20, init=init), 0, 0))
    assert node.values("container_granted_gpus") == [0, 0.5, 0.25]

    roles = Role.SIDECAR, Role.INIT, Role.SIDECAR, Role.APP
    grants = tuple(
        Grant(str(core), role, (Slice("A", core, GI),))
        for core, role in zip((10, 70, 5, 20), roles, strict=True)
    )
    assert sum(held_shares(grants).values(), NOTHING) == peak_shares(grants)["A"]


def test_a_card_had_alone_or_of_unknown_size_is_one_gpu():
    assert gpus_in(Slice("A", 10, GI, exclusive=True).share, 80 * GI) == 1
    assert gpus_in(Slice("A", 100, 0).share, 0) == 1


@pytest.mark.parametrize(
    ("kind", "owner", "workload"),
    [
        ("ReplicaSet", "chat-5d", "Deployment/chat"),
        ("ReplicaSet", "bare", "ReplicaSet/bare"),
        ("Job", "nightly-29974380", "CronJob/nightly"),
        ("Job", "export-20260131", "Job/export-20260131"),
        ("StatefulSet", "notebook", "StatefulSet/notebook"),
        (None, "", "Pod/p"),
    ],
)
def test_pods_are_known_by_their_workload(kind, owner, workload):
    owners = [OwnerReference(kind=kind, name=owner, controller=True)] if kind else []
    pod = Metadata(name="p", labels={"pod-template-hash": "5d"}, owner_references=owners)
    assert workload_of(pod) == workload
