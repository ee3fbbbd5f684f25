"""Beside a DRA driver, on the real API server and kube-scheduler."""

import asyncio
import json

import pytest
import yaml

from gpuslice.domain import names
from gpuslice.kube.api import connect
from gpuslice.reports.doctor.dra_checks import check_dra
from gpuslice.reports.snapshot import read_snapshot
from gpuslice_nodeagent.agent import run_agent
from gpuslice_nodeagent.hardware.simulated import SimulatedBackend
from gpuslice_nodeagent.inventory import dra
from gpuslice_nodeagent.settings.agent import AgentSettings
from tests.accounts import credentials
from tests.cli.conftest import cluster, gpuslice  # noqa: F401
from tests.dra.objects import (
    API,
    NETWORK,
    NVIDIA,
    allocation,
    claim,
    device,
    device_class,
    request,
    resource_slice,
    template,
    using,
)
from tests.extender.test_gangs import HOSTNAME, add_nodes, runs, submit
from tests.stack import allocated, container, pod_manifest
from tests.support.cluster import DEVICES
from tests.support.kinds import priority_class
from tests.support.wait import eventually_async as until

SLICES, CLASSES = f"{API}/resourceslices", f"{API}/deviceclasses"
CLAIMS = f"{API}/namespaces/default/resourceclaims"


@pytest.fixture
def admin(stack):
    yield stack.admin
    for each in stack.admin.list(CLAIMS):
        stack.admin.patch(
            f"{CLAIMS}/{each['metadata']['name']}", {"metadata": {"finalizers": None}}
        )
    for path in (SLICES, CLASSES, CLAIMS):
        stack.admin.delete(path)


async def test_a_published_card_is_off_sale_until_no_claim_holds_it(
    stack, admin, tmp_path, monkeypatch
):
    monkeypatch.setattr(dra, "LINGER_SECONDS", 0.2)
    monkeypatch.setattr(dra, "_POLL_SECONDS", 0.05)
    stack.add_node("n")
    first, second, _ = (gpu.uuid for gpu in SimulatedBackend("n", "t4:3").scan().gpus)
    settings = AgentSettings(node_name="n", simulate="t4:3", state_dir=tmp_path)
    whole, instance = device("gpu-0", uuid=first), device("mig", uuid="MIG-x", parentUUID=second)
    admin.create(SLICES, resource_slice("n", NVIDIA, whole))

    def on_sale():
        return [card["health"] for card in admin.get(f"{DEVICES}/n")["spec"]["devices"]]

    async def doctor():
        async with connect(stack.plane.kubeconfig) as api:
            (finding,) = await check_dra(api, await read_snapshot(api))
        return finding.problem

    async with connect(credentials(stack.plane, "agent", "n")) as api:
        agent = asyncio.create_task(run_agent(api, settings))
        assert await until(on_sale) == [False, True, True]
        admin.apply(SLICES, resource_slice("n", NVIDIA, whole, instance))
        await until(lambda: on_sale() == [False, False, True])
        assert f"{NVIDIA} publishes gpu-0 and gpu-1 of n, so gpuslice has stopped" in await doctor()

        # The driver goes while the agent restarts, and one of its pods runs on.
        agent.cancel()
        await asyncio.wait([agent])
        admin.create(CLAIMS, claim("c", request(of=NVIDIA)))
        admin.patch(
            f"{CLAIMS}/c/status", {"status": {"allocation": allocation("n", NVIDIA, "mig")}}
        )
        admin.delete(SLICES)
        agent = asyncio.create_task(run_agent(api, settings))
        await until(lambda: on_sale() == [True, False, True])
        assert "has left gpu-1 to a DRA driver" in await doctor()
        admin.delete(CLAIMS)
        await until(lambda: all(on_sale()))
        agent.cancel()
        await asyncio.wait([agent])


def test_a_slice_and_a_claim_for_a_nic(cluster, admin, gpuslice, tmp_path):  # noqa: F811
    def explain(*documents):
        (path := tmp_path / "all.yaml").write_text(yaml.safe_dump_all(documents))
        return gpuslice("explain", "-f", path).said

    cluster.add_gpu_node("tight", 16)
    cluster.add_gpu_node("wired", 80)
    cluster.start_webhook()
    cluster.start_scheduling()
    admin.create(SLICES, resource_slice("wired", NETWORK, device("nic-0")))
    pod = pod_manifest("p", memory="16Gi", spec=using(template="t"))
    said = explain(template("t", request()), pod)
    assert "fits on no node" in said and f"there is no DeviceClass {NETWORK}" in said
    pod_template = {"metadata": {"labels": {"a": "b"}}, "spec": pod["spec"]}
    two = {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "d"}}
    two["spec"] = {"replicas": 2, "template": pod_template}
    said = explain(device_class(NETWORK), template("t", request()), two)
    assert "has room for 1 of 2 pods, on wired" in said

    admin.create(CLASSES, device_class(NETWORK))
    for name, driver in (("first", NETWORK), ("second", NETWORK), ("card", NVIDIA)):
        admin.create(CLAIMS, claim(name, request(of=driver)))
    main = container(memory="16Gi")
    main["resources"]["claims"] = [{"name": "nic"}]
    side = container("side") | {"resources": {"claims": [{"name": "nic"}]}}
    bound = cluster.run("first", main, side, spec=using("first"))
    assert (bound["spec"]["nodeName"], list(allocated(bound))) == ("wired", ["GPU-wired-0"])
    (result,) = admin.get(f"{CLAIMS}/first")["status"]["allocation"]["devices"]["results"]
    assert result["device"] == "nic-0"
    hidden = [{"name": names.VISIBLE_DEVICES_ENV, "value": "void"}]
    assert [each.get("env") for each in bound["spec"]["containers"]] == [None, hidden]
    assert "env" not in cluster.submit("card", side, spec=using("card"))["spec"]["containers"][0]

    cluster.submit("second", main, spec=using("second"))
    assert "cannot allocate all claims" in cluster.why_waiting("second")
    (told,) = json.loads(gpuslice("explain", "second", "-ojson").out)
    assert (told["verdict"], told["placements"]) == ("does-not-fit", [])
    assert [it["reason"] for it in told["obstacles"]] == [
        "has no free devices for the pod's claim nic"
    ]


def test_pods_are_evicted_only_where_the_claim_can_be_met(stack, admin):
    add_nodes(stack, "bare", "wired", cards=1)
    stack.start_scheduling()
    admin.create(CLASSES, device_class(NETWORK))
    admin.create(SLICES, resource_slice("wired", NETWORK, device("nic-0")))
    admin.create(CLAIMS, claim("c", request()))
    # The victim on the node with no NIC is the cheaper one.
    dearer = priority_class(admin, "dearer", 10)
    stack.run("cheap", gpu=100, spec={"nodeSelector": {HOSTNAME: "bare"}})
    stack.run("dear", gpu=100, spec=dearer)
    submit(stack, "job", 2, gpu=50, spec=priority_class(admin, "urgent", 1_000) | using("c"))
    runs(stack, cheap=1, job=2)
