import json

import pytest
from msgspec.structs import replace

from gpuslice.domain import names
from gpuslice.domain.inventory import Inventory, Offer, Share
from gpuslice.domain.quantity import GI
from gpuslice_reconciler.framework import Hardware, NodeView, plan
from gpuslice_reconciler.gpu_plugin import RECORD_ANNOTATION, GpuPlugin
from gpuslice_reconciler.settings import NODE_ANNOTATION, SettingsError, parse_cluster_settings
from tests.stack import cards


def decide(node, gpus, *, held=None, settings="", timer_due=False, by_agent=True, offers=()):
    plugin = GpuPlugin()
    plugin.setup(parse_cluster_settings(settings))
    inventory = Inventory(
        gpus=tuple(gpus or ()), driver_version="580.1", served_by_agent=by_agent, offers=offers
    )
    hardware = None if gpus is None else Hardware(inventory=inventory, held=held or {})
    return plan([plugin], node, hardware, timer_due=timer_due)


def test_totals_and_labels_of_mixed_cards():
    small, large = cards("n", 16, 80)
    node = decide(NodeView(), [replace(small, model="Tesla-T4"), large]).node
    totals = {names.GPU: 200, names.GPU_CORE: 200, names.GPU_MEMORY_RATIO: 200}
    assert node.capacity == node.allocatable == totals | {names.GPU_MEMORY: 96 * GI}
    assert node.labels == {
        names.VENDOR_LABEL: "nvidia",
        names.DRIVER_LABEL: "580.1",
        "nvidia.com/gpu.count": "2",
        "nvidia.com/gpu.replicas": "1",
        "nvidia.com/gpu.sharing-strategy": "none",
        "nvidia.com/cuda.driver-version.full": "580.1",
        "nvidia.com/cuda.driver-version.major": "580",
        "nvidia.com/cuda.driver-version.minor": "1",
        "nvidia.com/cuda.driver.major": "580",
        "nvidia.com/cuda.driver.minor": "1",
    }


def test_a_second_pass_writes_nothing_and_a_reset_undoes_the_first():
    before = NodeView(labels={"zone": "a"}, capacity={"x/y": 1}, allocatable={"x/y": 1})
    after = decide(before, cards("n", 16), by_agent=False).node
    assert after.capacity[names.GPU_SHARED] == 100
    assert after.labels["nvidia.com/gpu.product"] == "NVIDIA-A100"
    assert after.labels["nvidia.com/gpu.memory"] == "16384"
    again = decide(after, cards("n", 16), by_agent=False, timer_due=True)
    assert (again.status_reason, again.meta_reason, again.deferred) == (None, None, False)
    assert decide(after, None).node == before


def test_the_kubelets_slots_are_left_alone_until_it_abandons_them():
    slots = {names.GPU_SHARED: 7}
    node = decide(NodeView(capacity=slots, allocatable=slots), cards("n", 16)).node
    assert decide(node, None).node.capacity == slots
    assert decide(NodeView(capacity={names.GPU_SHARED: 0}), None).node.capacity == {}


def test_nvidia_labels_that_others_set_are_kept():
    theirs = {"nvidia.com/gpu.product": "Theirs"}
    node = decide(NodeView(labels=theirs), cards("n", 16)).node
    assert node.labels["nvidia.com/gpu.product"] == "Theirs"
    assert node.labels["nvidia.com/gpu.count"] == "1"
    assert decide(node, None).node.labels == theirs
    discovered = decide(NodeView(labels={"nvidia.com/gfd.timestamp": "1"}), cards("n", 16)).node
    assert "nvidia.com/gpu.count" not in discovered.labels


def test_the_labels_of_instances_go_with_them():
    plain = decide(NodeView(), cards("n", 80)).node
    cut = decide(plain, cards("n", 80), offers=(Offer(count=7, profile="1g.10gb"),)).node
    assert cut.labels["nvidia.com/mig-1g.10gb.count"] == "7"
    assert cut.labels["nvidia.com/mig.strategy"] == "mixed"
    assert decide(cut, cards("n", 80)).node == plain


def test_record_version_1_names_what_to_take_back_and_nothing_foreign():
    labels = {names.MODEL_LABEL: "A100", "node-restriction.kubernetes.io/pool": "secure"}
    record = json.dumps({"version": 1, "labels": labels, "slots": True, "cards": "0123456789ab"})
    node = NodeView(
        labels=labels, annotations={RECORD_ANNOTATION: record}, capacity={names.GPU_SHARED: 100}
    )
    assert decide(node, None).node == NodeView(
        labels={"node-restriction.kubernetes.io/pool": "secure"}
    )


@pytest.mark.parametrize(
    "change",
    [
        lambda gpus: gpus[1:],
        lambda gpus: [replace(gpus[0], healthy=False), *gpus[1:]],
        lambda gpus: [*gpus, replace(gpus[0], uuid="GPU-new")],
        lambda gpus: [replace(gpus[0], uuid="GPU-new", memory_bytes=GI), *gpus[1:]],
    ],
)
def test_one_card_of_sixteen_always_syncs(change):
    gpus = cards("n", *[16] * 16)
    node = decide(NodeView(), gpus).node
    assert decide(node, change(gpus), settings='{"resourceDiffThreshold": 5}').status_reason


def test_a_small_difference_waits_for_the_timer():
    node = decide(NodeView(), cards("n", 100)).node
    at_threshold = decide(node, cards("n", 90))
    assert (at_threshold.status_reason, at_threshold.deferred) == (None, True)
    assert decide(node, cards("n", 90), timer_due=True).status_reason
    assert decide(node, cards("n", 89)).status_reason


def test_a_failed_card_counts_for_what_pods_hold_of_it():
    good, bad = cards("n", 16, 16)
    held = {bad.uuid: Share(30, 4 * GI, 1)}
    capacity = decide(NodeView(), [good, replace(bad, healthy=False)], held=held).node.capacity
    assert capacity == {
        names.GPU: 130,
        names.GPU_CORE: 130,
        names.GPU_MEMORY_RATIO: 125,
        names.GPU_MEMORY: 20 * GI,
    }
    assert decide(NodeView(), [replace(bad, healthy=False)]).node.capacity == {}


def test_settings_rise_from_cluster_to_selector_to_node():
    in_pool = {"matchExpressions": [{"key": "pool", "operator": "In", "values": ["a"]}]}
    config = {
        "enable": False,
        "resourceDiffThreshold": 0.2,
        "nodeConfigs": [
            {"nodeSelector": in_pool, "updateTimeThresholdSeconds": 60},
            {"nodeSelector": {"matchLabels": {"pool": "a"}}, "resourceDiffThreshold": 0.9},
        ],
    }
    settings = parse_cluster_settings("\ufeff" + json.dumps(config) + "\r\n")

    def values(labels, own=""):
        return tuple(settings.for_node(labels, {NODE_ANNOTATION: own}).model_dump().values())

    assert values({}) == (0.2, 300)
    assert values({"pool": "a"}) == (0.2, 60)
    assert values({"pool": "a"}, '{"resourceDiffThreshold": 0.01}') == (0.01, 60)
    assert values({"pool": "a"}, "{oops") == (0.2, 60)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"resourceDiffThreshold": 0}', "resourceDiffThreshold: Input should be greater than 0"),
        ('{"resourceDiffThreshold": true}', "valid number"),
        ('{"nodeConfigs": [{"updateTimeThresholdSeconds": "x"}]}', "nodeConfigs.0.updateTime"),
        ("{\n,}", "line 2"),
        ("[" * 10_000, "recursion limit"),
    ],
    ids=lambda value: value[:30],
)
def test_bad_settings_name_the_place(text, cause):
    with pytest.raises(SettingsError, match=cause):
        parse_cluster_settings(text)
