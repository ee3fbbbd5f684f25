"""The chart under the rules of managed clusters and GitOps tools, with the real Helm 4."""

import json

import pytest
import yaml

from gpuslice.kube.crd import device_crd
from gpuslice.sim.cluster import AdminError
from tests.install.chart import CHART, containers_of, helm, render
from tests.support.cluster import CRDS, MUTATING_WEBHOOKS, NAMESPACES, NODES
from tests.support.versions import new_control_plane
from tests.support.wait import eventually

CRD = f"{CRDS}/devices.scheduling.koordinator.sh"
CRITICAL = ["system-node-critical", "system-cluster-critical"]
# As GKE sets its API server up.
LIMITED = {
    "resource": "pods",
    "matchScopes": [{"scopeName": "PriorityClass", "operator": "In", "values": CRITICAL}],
}


@pytest.fixture
def control_plane(tmp_path):
    api = "apiserver.config.k8s.io/v1"
    quota = {"apiVersion": api, "kind": "ResourceQuotaConfiguration", "limitedResources": [LIMITED]}
    plugins = [{"name": "ResourceQuota", "configuration": quota}]
    config = tmp_path / "admission.json"
    config.write_text(
        json.dumps({"apiVersion": api, "kind": "AdmissionConfiguration", "plugins": plugins})
    )
    flags = [f"--admission-control-config-file={config}"]
    with new_control_plane(tmp_path / "plane", controllers=True, api_server_flags=flags) as plane:
        yield plane


def release(plane, *arguments):
    helm(*arguments, "--namespace=gpuslice", f"--kubeconfig={plane.kubeconfig}")


def test_under_gkes_quota_rule_beside_koordinator_and_through_a_driver_upgrade(control_plane):
    admin = control_plane.admin
    theirs = device_crd()
    theirs["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["description"] = "Koordinator's"
    admin.apply(CRDS, theirs)
    admin.create(NODES, {"metadata": {"name": "n", "labels": {"gpuslice.io/enabled": "true"}}})
    admin.patch(
        f"{NODES}/n/status", {"status": {"conditions": [{"type": "Ready", "status": "True"}]}}
    )
    release(control_plane, "install", "gpuslice", CHART, "--create-namespace")
    release(control_plane, "upgrade", "gpuslice", CHART, "--set=logLevel=debug")
    assert admin.get(CRD)["spec"]["versions"] == theirs["spec"]["versions"]

    def components():
        pods = admin.list(f"{NAMESPACES}/gpuslice/pods")
        return {pod["metadata"]["labels"]["app.kubernetes.io/component"] for pod in pods}

    def agent_pod():
        pods = admin.list(f"{NAMESPACES}/gpuslice/pods?labelSelector=pod-template-generation=2")
        return pods[0]["metadata"]["name"]

    def label(key, value):
        admin.patch(f"{NODES}/n", {"metadata": {"labels": {f"nvidia.com/gpu.deploy.{key}": value}}})

    wanted = {"agent", "library", "scheduler", "webhook", "reconciler", "reporter"}
    eventually(lambda: components() == wanted, 60)
    for key in ("client", "operator-validator"):
        path = f"{NAMESPACES}/gpuslice/pods/{eventually(agent_pod)}"
        admin.create(
            f"{path}/binding", {"metadata": admin.get(path)["metadata"], "target": {"name": "n"}}
        )
        label(key, "paused-for-driver-upgrade")
        eventually(lambda path=path: admin.get(path)["metadata"]["deletionTimestamp"])
        admin.delete(path)
        label(key, "true")
    assert eventually(agent_pod)

    release(control_plane, "uninstall", "gpuslice", "--no-hooks")
    cleanup = render()["Job", "gpuslice-cleanup"]["spec"]["template"]["spec"]
    pod = {"metadata": {"name": "p"}, "spec": cleanup | {"serviceAccountName": "default"}}
    assert admin.create(f"{NAMESPACES}/gpuslice/pods?dryRun=All", pod)
    pod["spec"]["priorityClassName"] = CRITICAL[1]
    with pytest.raises(AdminError, match="insufficient quota to match these scopes"):
        admin.create(f"{NAMESPACES}/gpuslice/pods?dryRun=All", pod)


def test_the_crd_and_a_library_installed_by_hand_outlast_upgrades(control_plane):
    admin, hami = control_plane.admin, "--set=agent.isolation=hami-core"
    by_hand = "--set=agent.isolationLibrary=/usr/local/vgpu/libvgpu.so"
    release(control_plane, "install", "gpuslice", CHART, "--create-namespace", hami, by_hand)
    uid = admin.get(CRD)["metadata"]["uid"]
    hooks = admin.get(f"{MUTATING_WEBHOOKS}/gpuslice")
    assert hooks["metadata"]["annotations"]["admissions.enforcer/disabled"] == "true"
    release(control_plane, "upgrade", "gpuslice", CHART, hami)
    (agent,) = containers_of(
        admin.get("/apis/apps/v1/namespaces/gpuslice/daemonsets/gpuslice-agent")
    )
    assert "--isolation-library=/usr/local/vgpu/libvgpu.so" in agent["args"]
    release(control_plane, "rollback", "gpuslice", "1")
    release(control_plane, "uninstall", "gpuslice", "--no-hooks")
    release(control_plane, "install", "gpuslice", CHART)
    assert admin.get(CRD)["metadata"]["uid"] == uid


def test_what_argo_cd_renders():
    def rendered(*flags):
        text = helm("template", "gpuslice", CHART, "--include-crds", "--kube-version=1.31", *flags)
        return {(o["kind"], o["metadata"]["name"]): o for o in yaml.safe_load_all(text) if o}

    first, name = rendered(), ("CustomResourceDefinition", device_crd()["metadata"]["name"])
    assert containers_of(first["Deployment", "gpuslice-scheduler"])[1]["image"].endswith(":v1.31.0")
    assert first[name]["spec"] == device_crd()["spec"]
    assert (
        "Prune=false" in first[name]["metadata"]["annotations"]["argocd.argoproj.io/sync-options"]
    )
    assert name not in rendered("--api-versions=scheduling.koordinator.sh/v1alpha1/Device")
    binding = "RoleBinding", "gpuslice-scc-privileged"
    assert binding not in first
    assert binding in rendered("--api-versions=security.openshift.io/v1")


def test_by_default_the_agent_needs_neither_the_librarys_image_nor_its_file():
    def rendered(*settings):
        objects = render(*settings)
        (agent,) = containers_of(objects["DaemonSet", "gpuslice-agent"])
        assert "--isolation=auto" in agent["args"]
        assert "library" not in [mount["name"] for mount in agent["volumeMounts"]]
        library = objects.get(("DaemonSet", "gpuslice-library"))
        return agent["args"], library and containers_of(library)[0]["image"]

    assert rendered()[1] == "docker.io/projecthami/hami:v2.10.0"
    assert rendered("agent.isolationImage=mirror/it:1")[1] == "mirror/it:1"
    flags, image = rendered("agent.isolationLibrary=/opt/it.so")
    assert ("--isolation-library=/host/opt/it.so" in flags, image) == (True, None)
    assert ("DaemonSet", "gpuslice-library") not in render("agent.isolation=none")


def test_a_library_that_is_on_the_nodes_is_not_copied():
    def agent(*settings):
        return render("agent.isolation=vgpu-manager", *settings)["DaemonSet", "gpuslice-agent"]

    copier, _ = containers_of(agent("agent.isolationImage=mirror/it:1"))
    assert (copier["image"], "/installed/" in copier["command"][2]) == ("mirror/it:1", True)
    (main,) = containers_of(agent("agent.isolationLibrary=/opt/it.so"))
    assert "--isolation-library=/opt/it.so" in main["args"]
