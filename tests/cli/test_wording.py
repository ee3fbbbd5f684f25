"""The text of status, explain and doctor on empty, full and broken clusters."""

import json

import pytest
from msgspec.structs import replace

from gpuslice.cli.output import Screen
from gpuslice.cli.text.doctor import check_lines
from gpuslice.domain.inventory import Control, Enforcement, Mode
from gpuslice.reports.doctor.findings import Check, fault, warning
from tests.stack import cards
from tests.support.cluster import DEVICES, NODES


@pytest.fixture
def full(cluster):
    for node in "ab":
        cluster.add_gpu_node(node, 16)
        cluster.place(f"on-{node}", node, 0, core=50, memory_gi=16)
    cluster.submit("waits", memory="4Gi")
    return cluster


@pytest.fixture
def broken(cluster):
    sick, cordoned, mig, unsized = cards("mixed", 16, 16, 16, 0)
    cluster.add_gpu_node("mixed", 16)
    gpus = [
        replace(sick, healthy=False, note="XID 79"),
        replace(cordoned, healthy=False, note="cordoned: fan"),
        replace(mig, mode=Mode.MIG),
        unsized,
    ]
    limits = Enforcement(memory=Control.WATCHED, compute=Control.ENFORCED)
    cluster.publish("mixed", gpus, by_agent=True, enforcement=limits)
    cluster.place("orphan", "mixed", 7)
    for name in ("garbled", "blocked", "drained"):
        cluster.add_gpu_node(name, 16)
    cluster.admin.patch(f"{DEVICES}/garbled", {"metadata": {"labels": {"gpuslice.io/agent": "9"}}})
    cluster.admin.patch(f"{NODES}/drained", {"spec": {"unschedulable": True}})
    cluster.submit("stray", gpu=1, spec={"nodeName": "blocked"})
    cluster.submit("waits", memory="4Gi")
    return cluster


def test_an_empty_cluster(cluster, gpuslice):
    for flags in ([], ["--free"], ["--unhealthy"]):
        assert gpuslice("status", *flags).out == "No node reports a GPU. Run gpuslice doctor.\n"
    cluster.submit("waits", gpu=1)
    assert "Waiting 1 GPU pod; to see why" in gpuslice("status").said
    said = gpuslice("doctor").said
    assert "FAULT certificate The MutatingWebhookConfiguration gpuslice is missing. Fix:" in said
    assert "ok cards No card is unhealthy or cordoned." in said
    assert said.endswith("Found 3 faults.")


def test_a_full_cluster(full, gpuslice):
    assert gpuslice("status").out.splitlines()[-4:] == [
        "Cards     2 on 2 nodes",
        "Granted   50% of the compute and 100% of the memory (32Gi of 32Gi)",
        "Free      nothing",
        "Waiting   1 GPU pod; to see why, run gpuslice explain POD",
    ]
    assert gpuslice("status", "--free").out.startswith("No card has room for a slice.\n")
    assert gpuslice("status", "--unhealthy").out.startswith("No card is unhealthy or cordoned.\n")
    assert gpuslice("status", "--free", "--model=T4").out.startswith("No card matches.\n")
    said = gpuslice("explain", "waits").said
    assert "Why Each of 2 nodes (a and b) has no GPU with 4Gi of memory free." in said
    assert gpuslice("explain", "on-a").said == (
        "pod default/on-a is bound to a (Pending) Holds 16Gi and 50% of the compute on gpu-0 of a"
    )


def test_an_idle_cluster_has_nothing_stranded(cluster, gpuslice):
    cluster.add_gpu_node("a", 16, 16)
    said = gpuslice("status").said
    assert said.startswith("a (limits are counted, not enforced)")
    assert said.endswith(
        "Free 32Gi of memory in all at most 16Gi on one card, with 100% of the compute "
        "(gpu-0 of a) at most 2 whole cards on one node"
    )


def test_cards_in_other_modes_have_no_amounts(cluster, gpuslice):
    cluster.add_gpu_node("a", gpus=[replace(gpu, mode=Mode.MIG) for gpu in cards("a", 80, 80)])
    said = gpuslice("status").said
    assert said.startswith("a gpu-0")
    assert said.endswith("Cards 2 on 1 node 2 are not shared as slices")


def test_a_broken_cluster(broken, gpuslice):
    said = gpuslice("status").said
    for words in (
        "mixed (memory limits are watched, compute limits are enforced)",
        "slices, unhealthy Reason: XID 79",
        "slices, cordoned Reason: fan",
        "0% memory size unknown",
        "Takes no new GPU pods: the node is cordoned",
        "garbled Takes no new GPU pods: its Device cannot be read",
        "2 are unhealthy or cordoned 1 is not shared as slices",
    ):
        assert words in said
    assert "Cards" not in gpuslice("status", "garbled").out

    said = gpuslice("explain", "waits").said
    assert "Node blocked runs a pod whose GPU allocation is missing or unreadable." in said
    assert "Node drained is cordoned. Node garbled has an unreadable Device object." in said
    assert "Holds 1Gi on GPU-mixed-7 of mixed" in gpuslice("explain", "orphan").said


def test_a_failed_check_never_says_that_all_is_well(broken, gpuslice):
    text = gpuslice("doctor")
    for check in json.loads(gpuslice("doctor", "-ojson").out):
        assert (check["subject"] in text.said) == (not check["findings"])
    assert "FAULT cards gpu-0 of mixed is unhealthy: XID 79 Fix: Reset" in text.said
    assert max(map(len, text.out.splitlines())) <= 80


def test_a_long_list_of_findings_is_cut_and_counted():
    findings = [warning("Slow.", "Wait."), *[fault("Broken.", "Repair it.")] * 11]
    lines = list(check_lines([Check(name="cards", subject="", findings=findings)], Screen()))
    assert [line.strip() for line in lines[-3:]] == [
        "And 2 more. To see all, add -o yaml.",
        "",
        "Found 11 faults and 1 warning.",
    ]
