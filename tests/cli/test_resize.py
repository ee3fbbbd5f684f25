"""`gpuslice resize` against a real API server and extender. The test speaks for the agent."""

import json

import pytest

from gpuslice.domain import names
from gpuslice.domain.inventory import ResizeReport
from gpuslice.domain.quantity import GI
from gpuslice.sim.cluster import AdminError
from tests.stack import allocated, cards
from tests.support.cluster import NAMESPACES, PODS
from tests.support.wait import eventually

HERE = f"{NAMESPACES}/default"


def test_growth_is_bounded_recorded_by_the_extender_alone_and_outlasts_it(cluster, gpuslice):
    def answer(applied=0):
        uids = [cluster.pod(it)["metadata"]["uid"] for it in "ab"]
        reports = tuple(ResizeReport(uid, "main", applied=applied) for uid in uids)
        cluster.publish("n", cards("n", 80), by_agent=True, resizes=reports)

    def resize(*arguments):
        result = gpuslice("resize", *arguments, "--wait=0")
        assert (result.code == 0) == (not result.err)
        return result.out + result.err

    def fits(size):
        return cluster.fits("n", shared=1, memory=f"{size}Gi")

    cluster.add_gpu_node("n", 80)
    for name in "ab":
        cluster.place(name, "n", 0, core=30, memory_gi=20)
    cluster.submit("unbound", gpu=10)
    extender = cluster.start_extender()
    assert "no agent has answered" in resize("a", "--memory=30Gi")
    assert "is not running" in resize("unbound", "--core=5")
    assert "no pod 'c'" in resize("default/c", "--core=5")
    assert "did you mean 30Gi" in resize("a", "--memory=30")
    assert "that run with a slice: main" in resize("a", "--core=5", "-c", "x")
    answer()
    eventually(lambda: not cluster.fits("n", memory="1Gi"))
    assert resize("a", "--memory=70Gi", "--core=90").endswith(
        "has 40% of its compute free; the most that would fit is --memory 60Gi or --core 70\n"
    )

    cluster.admin.patch(f"{PODS}/b", {"metadata": {"labels": {names.OPPORTUNISTIC: "true"}}})
    assert "an opportunistic pod reserves no compute" in resize("b", "--core=40")
    cluster.admin.patch(f"{PODS}/b", {"metadata": {"labels": {names.OPPORTUNISTIC: None}}})

    key = f"requests.{names.GPU_MEMORY}"
    quota = {"metadata": {"name": "q"}, "spec": {"hard": {key: "60Gi"}}}
    cluster.admin.create(f"{HERE}/resourcequotas", quota)
    status = {"status": {"hard": {key: "60Gi"}, "used": {key: "40Gi"}}}
    cluster.admin.patch(f"{HERE}/resourcequotas/q/status", status)
    bounds = {"type": "Container", "max": {names.GPU_MEMORY_RATIO: 45}}
    cluster.admin.create(
        f"{HERE}/limitranges", {"metadata": {"name": "r"}, "spec": {"limits": [bounds]}}
    )
    assert "LimitRange r allows" in (said := resize("a", "--memory=37Gi")) and "36Gi" in said
    assert "is granted 35Gi and 30%" in resize("a", "--memory=35Gi")
    assert "ResourceQuota q has 5Gi" in (said := resize("b", "--memory=30Gi")) and "25Gi" in said
    assert allocated(cluster.pod("a")) == {"GPU-n-0": (30, 35 * GI)}
    assert "It keeps 20Gi" in resize("b", "--memory=5Gi")

    extender.kill()
    cluster.start_extender()
    assert fits(25) and not fits(26)
    answer(applied=1)
    eventually(lambda: fits(40) and not fits(41))
    status = json.loads(gpuslice("status", "-o", "json").out)
    assert status["nodes"][0]["cards"][0]["grantedMemoryBytes"] == 40 * GI

    (record,) = (
        it for it in cluster.pod("b")["status"]["conditions"] if it["type"] == names.RESIZED
    )
    for conditions in ([], [record | {"message": record["message"].replace("30", "90")}]):
        with pytest.raises(AdminError, match="only gpuslice's extender grants"):
            cluster.admin.patch(f"{PODS}/b/status", {"status": {"conditions": conditions}})
