"""The Helm chart, through the real helm."""

import subprocess
from pathlib import Path

import yaml

from gpuslice.sim.cluster import ensure_binaries
from tests.support.cluster import MUTATING_WEBHOOKS

CHART = Path(__file__).parents[2] / "manifests"


def helm(*arguments, timeout=120):
    command = [ensure_binaries() / "helm", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=timeout, check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout


def render(*settings, namespace="gpuslice", version="1.34.3"):
    """Every object, by kind and name."""
    flags = [f"--namespace={namespace}", f"--kube-version={version}"]
    text = helm("template", "gpuslice", CHART, *flags, *(f"--set={each}" for each in settings))
    return {(o["kind"], o["metadata"]["name"]): o for o in yaml.safe_load_all(text) if o}


def containers_of(workload):
    spec = workload["spec"]["template"]["spec"]
    return [*spec.get("initContainers", ()), *spec["containers"]]


def account_kubeconfig(plane, namespace, component, node=None):
    """Credentials of one of the chart's ServiceAccounts. An agent's name its node."""
    spec = {"expirationSeconds": 7200}
    if node:
        spec["boundObjectRef"] = {"apiVersion": "v1", "kind": "Node", "name": node}
    path = f"/api/v1/namespaces/{namespace}/serviceaccounts/gpuslice-{component}/token"
    return plane.kubeconfig_for(plane.admin.create(path, {"spec": spec})["status"]["token"])


def call_webhook_on_loopback(admin, port):
    """There is no Service network here. The webhook's certificate follows the new address."""

    def on_loopback(hook):
        url = f"https://127.0.0.1:{port}{hook['clientConfig']['service']['path']}"
        return {"name": hook["name"], "clientConfig": {"service": None, "url": url}}

    for path in (f"{MUTATING_WEBHOOKS}/gpuslice", f"{MUTATING_WEBHOOKS}/zz-gpuslice"):
        hooks = [on_loopback(it) for it in admin.get(path)["webhooks"]]
        admin.request("PATCH", path, {"webhooks": hooks}, "application/strategic-merge-patch+json")
