"""A neighbour uses 72Gi of an 80Gi card, on a grant of 20Gi."""

import json

from msgspec.structs import replace

from gpuslice.cli.text import status
from gpuslice.domain.inventory import Excess
from gpuslice.domain.quantity import GI
from tests.stack import cards

NAMED = "container main of pod default/greedy uses up to 72Gi on a grant of 20Gi"


def test_its_excess_is_not_sold_and_each_report_names_it(cluster, gpuslice, monkeypatch):
    cluster.add_gpu_node("node", 80)
    cluster.place("greedy", "node", 0, memory_gi=20)
    excess = Excess(
        pod_uid=cluster.pod("greedy")["metadata"]["uid"],
        namespace="default",
        pod="greedy",
        container="main",
        granted_bytes=20 * GI,
        excess_bytes=52 * GI,
    )
    (card,) = cards("node", 80)
    cluster.publish("node", [replace(card, unmanaged_bytes=53 * GI, over_grant=(excess,))])
    cluster.start_scheduling()
    cluster.submit("thirty", memory="30Gi")
    assert "containers over their grant hold some" in cluster.why_waiting("thirty")

    said = gpuslice("explain", "thirty").said
    assert f"On gpu-0 of node, {NAMED}." in said
    assert "Stop the unmanaged processes that hold 1Gi" in said
    assert "the largest free share is 7Gi" in said
    assert "It fits on node once default/greedy ends." in said
    assert f"! {NAMED} ! 1Gi is in use outside any slice" in gpuslice("status").said
    monkeypatch.setattr(status, "MAX_CARDS_IN_DETAIL", 0)
    assert f"! On gpu-0 of node, {NAMED}" in gpuslice("status").said
    assert f"warn grants On gpu-0 of node, {NAMED}. Fix: Raise" in gpuslice("doctor").said
    shown = json.loads(gpuslice("status", "-o", "json").out)["nodes"][0]["cards"][0]
    assert (shown["freeMemoryBytes"], shown["unmanagedBytes"]) == (7 * GI, GI)
    assert [(it["pod"], it["container"], it["excessBytes"]) for it in shown["overGrant"]] == [
        ("greedy", "main", 52 * GI)
    ]

    cluster.publish("node", [card])
    assert cluster.bound("thirty")["spec"]["nodeName"] == "node"
