"""Objects that a real API server stores and no decoder takes, under the real components."""

import json
import ssl

import httpx
import pytest
import yaml

from gpuslice.domain import names
from gpuslice.kube.crd import device_crd
from tests.support import kinds
from tests.support.cluster import CRDS, DEVICES, PODS, install_device_crd
from tests.support.kinds import ELASTIC, NOS, path_of
from tests.support.wait import eventually

LISTS = "[" * 2000 + "]" * 2000
FIELDS = '{"f:a":' * 2000 + "{}" + "}" * 2000


@pytest.fixture
def send(cluster):
    """A request as text, since `json` can neither write these objects nor read them back."""
    plane = cluster.plane
    token = yaml.safe_load(plane.kubeconfig.read_text())["users"][0]["user"]["token"]
    client = httpx.Client(
        base_url=plane.url,
        headers={"Authorization": f"Bearer {token}"},
        verify=ssl.create_default_context(cafile=plane.ca_file),
        trust_env=False,
        timeout=60,
    )

    def request(method, path, body=None):
        text = json.dumps(body or {}).replace('"LISTS"', LISTS).replace('"FIELDS"', FIELDS)
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        reply = client.request(method, path, content=text, headers={"Content-Type": kind})
        return reply.raise_for_status().text

    lax = device_crd()
    schema = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    lax["spec"]["versions"][0]["schema"] = {"openAPIV3Schema": schema}
    cluster.admin.apply(CRDS, lax)
    with client:
        yield request
        request("DELETE", DEVICES)
        request("DELETE", PODS, {"gracePeriodSeconds": 0})
    install_device_crd(cluster.admin)


def test_each_deeply_nested_object_holds_up_only_its_own(cluster, send, gpuslice):
    def create(version, kind, namespace, spec):
        manifest = {"apiVersion": version, "kind": kind, "metadata": {"name": "deep"}, "spec": spec}
        assert LISTS in send("POST", path_of(version, kind, namespace), manifest)

    def news(topic):
        return httpx.get(f"{page}news", trust_env=False).json()[topic]["value"]

    def problems(check):
        checks = {it["name"]: it for it in json.loads(gpuslice("doctor", "-o", "json").out)}
        return " ".join(it["problem"] for it in checks[check]["findings"])

    for node in ("open", "closed"):
        cluster.add_gpu_node(node, 80, 80, 80)
    cluster.add_namespace("red")
    kinds.install(cluster.admin, ELASTIC, "PodGroup")
    kinds.install(cluster.admin, NOS, "ElasticQuota")
    extender, page = cluster.start_scheduling(), cluster.start_page()
    eventually(lambda: news("usage"))

    # First on the lines of running watches.
    create(ELASTIC, "PodGroup", "default", {"minMember": 1, "x": "LISTS"})
    create(NOS, "ElasticQuota", "red", {"max": {names.GPU: "LISTS"}})
    eventually(lambda: LISTS in send("PATCH", f"{DEVICES}/closed", {"spec": {"x": "LISTS"}}))
    assert "nested too deeply" in eventually(lambda: cluster.events("UnreadableDevice"))[0]
    assert "max of cards is 0" in eventually(lambda: cluster.events("InvalidQuota", "red"))[0]
    cluster.submit("member", gpu=10, labels={"scheduling.x-k8s.io/pod-group": "deep"})
    cause = "PodGroup default/deep cannot be read: spec.x: it is nested too deeply"
    assert cause in cluster.why_waiting("member")
    cluster.submit_to("red", "held", gpu=10)
    assert "at its max" in eventually(lambda: cluster.events("FailedScheduling", "red"))[-1]
    assert cluster.run("first", gpu=100)["spec"]["nodeName"] == "open"
    # No schema prunes this, on any kind of object.
    managed = {"manager": "m", "operation": "Update", "apiVersion": "v1", "fieldsType": "FieldsV1"}
    metadata = {"managedFields": [managed | {"fieldsV1": "FIELDS"}]}
    assert FIELDS in send("PATCH", f"{PODS}/first", {"metadata": metadata})

    # Then in the lists of those that start.
    extender.kill()
    cluster.start_extender()
    assert cluster.run("second", gpu=200)["spec"]["nodeName"] == "open"
    assert not cluster.fits("open", gpu=10) and not cluster.fits("closed", gpu=10)
    assert cause in gpuslice("explain", "member").said
    assert "nested too deeply" in problems("agents") and "is 0" in problems("quotas")
    eventually(lambda: "second" in json.dumps(news("usage")))
    eventually(lambda: cause in json.dumps(news("waiting")))
    quota = f"{path_of(NOS, 'ElasticQuota', 'red')}/deep"
    assert names.LAST_GOOD not in send("GET", quota)

    send("PATCH", f"{DEVICES}/closed", {"spec": {"x": None}})
    send("DELETE", quota)
    eventually(lambda: cluster.admin.get("/api/v1/namespaces/red/pods/held")["spec"]["nodeName"])
