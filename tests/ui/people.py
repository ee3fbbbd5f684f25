"""People with rights in some namespaces."""

from gpuslice.reports.own.stored import GPU_REPORTS
from tests.install.chart import render
from tests.support.access import account_may
from tests.support.cluster import CRDS, NAMESPACES
from tests.support.wait import eventually

RBAC = "rbac.authorization.k8s.io/v1"
# What the controller manager, which does not run here, would put together as the role edit.
EDIT = ("system:aggregate-to-view", "system:aggregate-to-edit", "gpuslice-view")
# A built-in role that may list pods, and get no ConfigMap.
PODS_ONLY = "system:heapster"


def install_reports(admin):
    admin.apply(CRDS, render()["CustomResourceDefinition", GPU_REPORTS.crd_name])
    eventually(lambda: admin.get(GPU_REPORTS.path()))


def account(admin, name):
    """Its token."""
    path = f"{NAMESPACES}/default/serviceaccounts"
    admin.apply(path, {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": name}})
    return admin.create(f"{path}/{name}/token", {"spec": {}})["status"]["token"]


def grant(admin, name, namespace, roles=EDIT):
    """In place of what it had there."""
    admin.delete(path := f"/apis/{RBAC}/namespaces/{namespace}/rolebindings")
    for role in roles:
        binding = {
            "metadata": {"name": role},
            "roleRef": {"kind": "ClusterRole", "name": role},
            "subjects": [{"kind": "ServiceAccount", "name": name, "namespace": "default"}],
        }
        admin.create(path, binding)

    def may(verb, resource, group=""):
        return account_may(
            admin, f"default:{name}", verb, resource, group=group, namespace=namespace
        )

    eventually(lambda: may("get", "gpureports", "gpuslice.io") == ("gpuslice-view" in roles))
    eventually(lambda: may("get", "configmaps") == (roles == EDIT))
    eventually(lambda: may("list", "pods") == (roles == EDIT or PODS_ONLY in roles))
