"""An engineer with the role edit in one namespace, under the real controllers and scheduler."""

import json
import re
import time

import pytest
import yaml

from gpuslice.domain import names
from gpuslice.domain.measured_use import PodUse, UseRecord, encode_use
from gpuslice.reports.own.stored import GPU_REPORTS, NAME
from gpuslice.sim.cluster import Admin, AdminError
from tests.cli.tenants import Tenants
from tests.install.chart import render
from tests.stack import pod_manifest
from tests.support import kinds
from tests.support.access import account_may
from tests.support.cluster import CRDS, DEVICES, NAMESPACES
from tests.support.wait import eventually

RBAC = "/apis/rbac.authorization.k8s.io/v1"
PODS = f"{NAMESPACES}/blue/pods"


@pytest.fixture
def control_plane(plane_with_controllers):
    return plane_with_controllers


def signed_in(plane, role):
    """The token and the flag of one who has this role in blue, which is their context's."""
    admin, subject = plane.admin, {"kind": "ServiceAccount", "name": role, "namespace": "blue"}
    admin.create(f"{NAMESPACES}/blue/serviceaccounts", {"metadata": {"name": role}})
    binding = {"roleRef": {"kind": "ClusterRole", "name": role}, "subjects": [subject]}
    admin.create(f"{RBAC}/namespaces/blue/rolebindings", binding | {"metadata": {"name": role}})
    eventually(lambda: account_may(admin, f"blue:{role}", "list", "pods", namespace="blue"))
    made = admin.create(f"{NAMESPACES}/blue/serviceaccounts/{role}/token", {"spec": {}})
    path = plane.kubeconfig_for(token := made["status"]["token"])
    config = yaml.safe_load(path.read_text())
    config["contexts"][0]["context"]["namespace"] = "blue"
    path.write_text(yaml.safe_dump(config))
    return token, f"--kubeconfig={path}"


def test_an_engineer_learns_why_and_by_whom_and_sees_no_other_pod(cluster, gpuslice, tmp_path):
    plane, admin, heard = cluster.plane, cluster.admin, []
    admin.apply(CRDS, render()["CustomResourceDefinition", GPU_REPORTS.crd_name])
    tenants = Tenants(cluster, gpuslice, tmp_path)
    kinds.set_quota(admin, "red", 150, 200), kinds.set_quota(admin, "blue", 50, 200)
    (token, edit), (_, view) = signed_in(plane, "edit"), signed_in(plane, "view")
    reporter = cluster.start("reporter")
    cluster.start_scheduling()
    tenants.scene(n=2)

    def run(line, who=edit):
        result = gpuslice(*line.split(), who)
        heard.append(result.out + result.err)
        return result

    tenants.add("blue/old", 2), tenants.run(old=2)
    tenants.add("red/secret", 3, gpu=50)
    (eviction,) = tenants.until(lambda: json.loads(run("history -ojson").out))[:1]
    assert "for a pod in namespace red of team red" in eviction["message"]
    tenants.until(lambda: "is gone (Reclaimed)" in run(f"explain {eviction['name']}").said)
    assert "for pod red/secret-" in gpuslice("history", "-n", "blue").said
    admin.delete("/apis/apps/v1/namespaces/blue/replicasets/old")
    tenants.run(secret=3, old=0)
    tenants.add("blue/serve", gpu=25), tenants.run(serve=1)

    engineer = Admin(plane.port, plane.ca_file, token)
    engineer.create(PODS, pod_manifest("train", memory="70Gi"))
    told = tenants.until(lambda: "would fit now" in (it := run("explain train").said) and it)
    assert re.search(r"In line place 1 of 1 Team blue has 0.25 of .* As of .* ago$", told), told
    assert "would fit now" in run("explain train", view).said
    assert "In line place 1 of 1 Team blue has 0.25" in gpuslice("explain", "blue/train").said

    status = run("status").said
    assert "blue/serve-" in status and "train has place 1 of 1" in status, status
    assert "Fits now on A100 " in status and "red" not in status.split()
    assert "Fits now on A100 " in gpuslice("status", "-n", "blue").said
    assert "has 1 pod bound, on n" in run("explain rs/serve").said

    advised = re.search(rf"would fit now: {names.GPU_MEMORY}: (\w+)", told)[1]
    engineer.delete(f"{PODS}/train")
    engineer.create(PODS, pod_manifest("train", memory=advised))
    tenants.run(train=1)
    assert "is bound to n" in run("explain train").said

    report = engineer.get(path := GPU_REPORTS.path(NAME, "blue"))
    for forge in (
        lambda: engineer.patch(path, {"spec": {"data": ""}}),
        lambda: engineer.delete(path),
        lambda: engineer.create(GPU_REPORTS.path(namespace="blue"), report),
        lambda: engineer.get(GPU_REPORTS.path(NAME, "red")),
    ):
        with pytest.raises(AdminError, match="forbidden"):
            forge()
    stored = (engineer.list(f"{NAMESPACES}/blue/{it}") for it in ("events", "configmaps"))
    heard.append(json.dumps([*stored]))

    use = PodUse(core=10, slices={"main": ((10, 1024),)})
    pods = {it["metadata"]["uid"]: use for it in tenants.pods("")}
    record = UseRecord(version=1, time=int(time.time()), period_seconds=120, pods=pods)
    admin.patch(
        f"{DEVICES}/n", {"metadata": {"annotations": {names.MEASURED_USE: encode_use(record)}}}
    )
    cluster.submit_to("blue", "next", gpu=200)
    top = eventually(lambda: "10% 20Gi 1Gi" in (it := run("top -n blue")).said and it, 60, 0.3)
    assert "blue/serve-" in top.said and "as of" in top.err
    (row,) = json.loads(run("usage -n blue -ojson").out)["rows"]
    assert row["name"] == "blue" and row["grantedGpuHours"] > 0

    for line in ("status -n red", "top -n red", "usage -n red", "history -n red", "explain red/x"):
        assert run(line).code == 1
    assert "must be able to list" in run("explain --add-node h100:8").err
    assert "secret" not in "".join(heard)
    assert "cannot" not in reporter.output() and "may not list" not in "".join(heard)
