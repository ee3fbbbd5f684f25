"""One release from helm install to helm uninstall, on a real kubelet.

Each component runs with the chart's own arguments and ServiceAccount, as a process of this host.
"""

import json
import re

import httpx
import pytest
import yaml

from gpuslice.domain import names
from gpuslice.sim.cluster import Admin, AdminError, free_port
from gpuslice.sim.installation import Installation, is_ready
from tests.install.chart import (
    CHART,
    account_kubeconfig,
    call_webhook_on_loopback,
    containers_of,
    helm,
    render,
)
from tests.stack import Stack, allocated, cards, container, pod_manifest
from tests.support import kubelet as real
from tests.support.cluster import DEVICES, MUTATING_WEBHOOKS, NAMESPACES, NODES, PODS
from tests.support.versions import new_control_plane
from tests.support.wait import eventually

NAMESPACE = "gpuslice"
# Every release of Kubernetes has this gate.
GATE = "AllAlpha=false"
SETTINGS = ("agent.simulate=a100-80gb:4", f"scheduler.featureGates.{GATE}")


@pytest.fixture
def control_plane(tmp_path, version):
    """A cluster of its own, since a release's policies reach every pod."""
    with new_control_plane(tmp_path / "control-plane", version=version) as plane:
        yield plane


class Release:
    def __init__(self, stack: Stack):
        self.stack, self.plane, self.admin = stack, stack.plane, stack.admin
        self.objects = render(*SETTINGS)
        self.ports = {name: free_port() for name in ("scheduler", "reconciler", "agent")}
        self.ports["webhook"] = stack.webhook_port
        self.running = {}
        self.helm("install", "gpuslice", CHART, "--create-namespace", f"--set={SETTINGS[0]}")
        call_webhook_on_loopback(self.admin, stack.webhook_port)
        # No quota controller runs here, and a quota admits no pod until it has been counted.
        counted = {"status": {"hard": {"pods": "1M"}, "used": {"pods": "0"}}}
        quota = f"{NAMESPACES}/{NAMESPACE}/resourcequotas/gpuslice-critical-pods/status"
        self.admin.patch(quota, counted)

    def helm(self, *arguments):
        helm(*arguments, f"--namespace={NAMESPACE}", f"--kubeconfig={self.plane.kubeconfig}")

    def start(self, component, *more, node=None):
        (workload,) = (
            o
            for (kind, name), o in self.objects.items()
            if name == f"gpuslice-{component}" and kind in ("Deployment", "DaemonSet")
        )
        listen = f"127.0.0.1:{self.ports[component]}"
        arguments = [
            re.sub(r"=:\d+$", f"={listen}", each).replace(":8888", f":{self.stack.extender_port}")
            for each in containers_of(workload)[0]["args"]
        ]
        kubeconfig = account_kubeconfig(self.plane, NAMESPACE, component, node)
        self.running[component] = Installation.start(
            self.stack, *arguments, *more, kubeconfig=kubeconfig
        )
        if component == "scheduler":
            text = self.objects["ConfigMap", "gpuslice-scheduler"]["data"]["scheduler.yaml"]
            config = yaml.safe_load(text.replace(":8888", f":{self.stack.extender_port}"))
            config["clientConnection"] = {"kubeconfig": str(kubeconfig)}
            # The chart's flags go after the config's.
            launcher = [
                "sh",
                "-c",
                f'exec "$@" {" ".join(containers_of(workload)[1]["command"][2:])}',
                "sh",
            ]
            assert GATE in launcher[2]
            self.running["kube-scheduler"] = self.plane.start_scheduler(
                yaml.safe_dump(config), launcher
            )

    def wait_until_ready(self):
        for component, port in self.ports.items():
            self.running[component].wait_until(
                lambda p=port, c=component: is_ready(p, tls=c == "webhook")
            )

    def acting_as(self, component, node=None):
        config = yaml.safe_load(
            account_kubeconfig(self.plane, NAMESPACE, component, node).read_text()
        )
        return Admin(self.plane.port, self.plane.ca_file, config["users"][0]["user"]["token"])

    def metrics(self):
        served = set()
        account = f"{NAMESPACES}/{NAMESPACE}/serviceaccounts/gpuslice-metrics"
        token = self.admin.create(f"{account}/token", {"spec": {}})["status"]["token"]
        for component, port in self.ports.items():
            url = f"{'https' if component == 'webhook' else 'http'}://127.0.0.1:{port}/metrics"
            with httpx.Client(verify=False, trust_env=False) as client:
                to_anyone = client.get(url)
                text = client.get(url, headers={"Authorization": f"Bearer {token}"}).text
            assert to_anyone.status_code == (403 if component in ("agent", "scheduler") else 200)
            assert not re.search(r"[{,](namespace|pod|pod_uid|team)=", to_anyone.text)
            own = set(re.findall(r"^gpuslice_\w+", text, re.MULTILINE))
            assert own, f"{component} serves no metric"
            # This cluster has no team; tests/usage runs their panels on one that has.
            served |= own | set(re.findall(r"^# TYPE (gpuslice_team_\w+)", text, re.MULTILINE))
        return served


def denied(attempt):
    try:
        attempt()
    except AdminError as error:
        return error.message
    return ""


def run_the_examples(stack, kubelet):
    for file in sorted((CHART / "examples").glob("*.yaml")):
        example = yaml.safe_load(file.read_text())
        (main,) = example["spec"]["containers"]
        runnable = real.container("main") | {"resources": main["resources"]}
        stack.admin.create(PODS, example | {"spec": real.pod("", runnable)["spec"]})
        name = example["metadata"]["name"]
        held = allocated(stack.bound(name, 60))
        seen = eventually(
            lambda n=name: kubelet.environment(n, "main")[names.VISIBLE_DEVICES_ENV], 60
        )
        assert set(seen.split(",")) == held.keys()


def check_policies(release, node):
    stack, admin = release.stack, release.admin
    for path in (f"{PODS}/share", f"{PODS}/share/status"):
        for key in (names.ALLOCATION, names.KOORDINATOR_ALLOCATION):
            for value in ("{}", None):
                edit = {"metadata": {"annotations": {key: value}}}
                assert "cannot change" in denied(lambda p=path, e=edit: admin.patch(p, e))
        for key in (names.PROTECTED, names.TEAM, names.DEPARTMENT):
            edit = {"metadata": {"annotations": {key: "true"}}}
            assert "cannot change" in denied(lambda p=path, e=edit: admin.patch(p, e))
    admin.patch(f"{PODS}/share", {"metadata": {"annotations": {"note": "fine"}}})

    stack.submit("elsewhere", spec={"nodeName": "koordlet"})
    agent, nameless = release.acting_as("agent", node), release.acting_as("agent")
    mark = {"metadata": {"annotations": {"gpuslice.io/x": "y"}}}
    for path in (
        f"{NODES}/koordlet",
        f"{NODES}/koordlet/status",
        f"{DEVICES}/koordlet",
        f"{PODS}/elsewhere",
    ):
        assert "its token names" in denied(lambda p=path: agent.patch(p, mark))
    assert "its token names" in denied(lambda: nameless.patch(f"{NODES}/{node}", mark))
    for edit in (
        {"metadata": {"labels": {"pool": "secure"}}},
        {"metadata": {"annotations": {"cordon.gpuslice.io/x": "y"}}},
        {"spec": {"unschedulable": True}},
    ):
        assert "only its own" in denied(lambda e=edit: agent.patch(f"{NODES}/{node}", e))
    agent.patch(f"{NODES}/{node}", mark)
    for component in ("agent", "scheduler", "webhook", "reconciler"):
        reader = release.acting_as(component)
        assert "forbidden" in denied(lambda r=reader: r.list("/api/v1/secrets"))


def check_life_without_the_webhook(release):
    admin = release.admin
    release.running["webhook"].kill()
    opted_in = {names.CONVERT_NVIDIA_GPU: "true"}
    admin.create(NAMESPACES, {"metadata": {"name": "team", "labels": opted_in}})

    def create(namespace="default", scheduler="default-scheduler", spec=None, **details):
        manifest = pod_manifest("p", spec={"schedulerName": scheduler, **(spec or {})}, **details)
        return denied(lambda: admin.create(f"{NAMESPACES}/{namespace}/pods?dryRun=All", manifest))

    own = release.objects["Deployment", "gpuslice-webhook"]["spec"]["template"]["spec"]
    assert create(NAMESPACE, spec=own) == ""
    assert [create("kube-system"), create(cpu=1), create("team", "gpuslice"), create(nvidia=1)] == [
        ""
    ] * 4
    assert create(**{"nvidia.com/mig-1g.10gb": 1}) == ""
    assert create("team", nvidia=1, labels={names.CONVERT_NVIDIA_GPU: "false"}) == ""
    spellings = [*names.SLICE_RESOURCES, "nvidia.com/gpumem", "nvidia.com/vgpu-number"]
    for refusal in (
        *(create(**{name: 1}) for name in spellings),
        create(spec={"initContainers": [container("init", gpu=1)]}),
        create("team", nvidia=1),
        create(nvidia=1, labels=opted_in),
        create(scheduler="gpuslice", nvidia=1),
    ):
        assert re.search(r'failed calling webhook "\w+\.gpuslice\.io"', refusal)


def uninstall(release, kubelet):
    stack, admin = release.stack, release.admin
    admin.delete(PODS)
    for child in release.running.values():
        child.kill()
    # No job controller runs here, so we play the hook's part.
    release.helm("uninstall", "gpuslice", "--no-hooks")
    rbac = "/apis/rbac.authorization.k8s.io/v1"
    for kind, path in (
        ("ServiceAccount", f"{NAMESPACES}/{NAMESPACE}/serviceaccounts"),
        ("ClusterRole", f"{rbac}/clusterroles"),
        ("ClusterRoleBinding", f"{rbac}/clusterrolebindings"),
    ):
        admin.create(path, release.objects[kind, "gpuslice-cleanup"])
    # A kubelet would go on restoring gpu.shared for five minutes; the image test waits that out.
    kubelet.stop_kubelet()
    kubeconfig = account_kubeconfig(stack.plane, NAMESPACE, "cleanup")
    cleanup = stack.start("cleanup", "--quiet-seconds=1", kubeconfig=kubeconfig)
    assert cleanup.wait(60) == 0, cleanup.output()

    assert admin.list(MUTATING_WEBHOOKS) == []
    assert [device["metadata"]["name"] for device in admin.list(DEVICES)] == ["koordlet"]
    for node in admin.list(NODES):
        node["metadata"].pop("managedFields")
        assert not re.search("gpuslice|koordinator|nvidia", json.dumps(node))


def test_install_run_and_uninstall(stack, kubelet):
    release = Release(stack)
    stack.add_gpu_node("koordlet", gpus=cards("koordlet", 1, model="Tiny"), totals={"pods": "0"})
    release.start(
        "agent",
        f"--node-name={kubelet.name}",
        f"--kubelet-dir={kubelet.kubelet_dir}",
        node=kubelet.name,
    )
    for component in ("scheduler", "webhook", "reconciler"):
        release.start(component)
    release.wait_until_ready()

    run_the_examples(stack, kubelet)
    cut = pod_manifest("p", spec={"schedulerName": "other"}, **{"nvidia.com/mig-1g.10gb": 1})
    tolerations = stack.admin.create(f"{PODS}?dryRun=All", cut)["spec"]["tolerations"]
    assert names.NVIDIA_GPU in [each["key"] for each in tolerations]
    doctor = stack.start("doctor")
    assert doctor.wait(60) == 0, doctor.output()

    monitoring = "".join(
        (CHART / "files" / name).read_text() for name in ("alerts.yaml", "dashboard.json")
    )
    named = set(re.findall(r"gpuslice_\w+", monitoring))
    assert named - release.metrics() == set()

    check_policies(release, kubelet.name)
    check_life_without_the_webhook(release)
    for name, child in release.running.items():
        # kube-scheduler's own caches may ask before the API server has read the new roles.
        assert name == "kube-scheduler" or "forbidden" not in child.output(), child.output()
    uninstall(release, kubelet)
