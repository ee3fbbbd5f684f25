"""The chart's ServiceAccounts, so that tests run each component with a release's own rights."""

from functools import cache

import yaml

from tests.install.chart import account_kubeconfig, render
from tests.support.access import account_may
from tests.support.wait import eventually

NAMESPACE = "kube-system"
LEASES = f"/apis/coordination.k8s.io/v1/namespaces/{NAMESPACE}/leases"
ACCOUNTS = {"extender": "scheduler", "scheduler": "scheduler"} | {
    name: name for name in ("webhook", "reconciler", "reporter", "page", "agent")
}

_POLICIES = (
    "gpuslice-agent-own-node",
    "gpuslice-history-writes",
    "gpuslice-resize-record",
    "gpuslice-scheduler-writes",
    "gpuslice-unbound-stand-ins",
    "gpuslice-notebook-stops",
)


@cache
def _objects():
    values = "agent.evictOverGrant=true", "agent.nvidiaPluginLabel=a=b", "extender.autoscaler=true"
    return render(*values, "page.enabled=true", namespace=NAMESPACE)


def _apply(admin, manifest):
    prefix = "/api" if manifest["apiVersion"] == "v1" else "/apis"
    namespace = manifest["metadata"].get("namespace")
    scope = f"/namespaces/{namespace}" if namespace else ""
    plural = (manifest["kind"].lower() + "s").replace("policys", "policies")
    admin.apply(f"{prefix}/{manifest['apiVersion']}{scope}/{plural}", manifest)


def install_accounts(admin):
    for (kind, name), manifest in _objects().items():
        if kind == "ServiceAccount" or "Role" in kind or name in _POLICIES:
            _apply(admin, manifest)
    account, group = f"{NAMESPACE}:gpuslice-scheduler", "scheduling.koordinator.sh"
    eventually(lambda: account_may(admin, account, "list", "devices", group=group))


def create_lease(admin, component):
    _apply(admin, _objects()["Lease", f"gpuslice-{component}"])


def credentials(plane, command, node=None, server_of=None):
    """A kubeconfig for `command`'s account. `server_of` is another whose server to use."""
    path = account_kubeconfig(plane, NAMESPACE, ACCOUNTS[command], node)
    config = yaml.safe_load(path.read_text())
    config["contexts"][0]["context"]["namespace"] = NAMESPACE  # As in a pod.
    if server_of:
        config["clusters"] = yaml.safe_load(server_of.read_text())["clusters"]
    path = path.with_name(f"{path.name}-{server_of.name if server_of else NAMESPACE}")
    path.write_text(yaml.safe_dump(config))
    return path
