"""API paths, and the set-up and wiping of the API server that the tests share."""

from gpuslice.kube.crd import device_crd
from gpuslice.sim.cluster import Admin, ControlPlane
from tests.support.wait import eventually

NODES = "/api/v1/nodes"
NAMESPACES = "/api/v1/namespaces"
PODS = f"{NAMESPACES}/default/pods"
EVENTS = f"{NAMESPACES}/default/events"
DEVICES = "/apis/scheduling.koordinator.sh/v1alpha1/devices"
PRIORITY_CLASSES = "/apis/scheduling.k8s.io/v1/priorityclasses"
RUNTIME_CLASSES = "/apis/node.k8s.io/v1/runtimeclasses"
CRDS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
OTHER_CRDS = f"{CRDS}?fieldSelector=metadata.name!=devices.scheduling.koordinator.sh"
MUTATING_WEBHOOKS = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations"
VALIDATING_WEBHOOKS = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations"

_BUILT_IN_NAMESPACES = {"default", "kube-system", "kube-public", "kube-node-lease"}


def install_device_crd(admin: Admin) -> None:
    admin.apply(CRDS, device_crd())
    eventually(lambda: admin.get(DEVICES))


def wipe(plane: ControlPlane) -> None:
    """Remove what a test left behind."""
    plane.stop_schedulers()
    admin = plane.admin
    for path in (MUTATING_WEBHOOKS, VALIDATING_WEBHOOKS, DEVICES, NODES, RUNTIME_CLASSES):
        admin.delete(path)
    # One by one, since deleting them as a collection would leave their objects in etcd.
    for crd in admin.list(OTHER_CRDS):
        admin.delete(f"{CRDS}/{crd['metadata']['name']}")
    eventually(lambda: not admin.list(OTHER_CRDS))
    for namespace in admin.list(NAMESPACES):
        name = namespace["metadata"]["name"]
        _empty(admin, name)
        if name not in _BUILT_IN_NAMESPACES:
            # No namespace controller runs, so its finalizer is ours to lift.
            doomed = admin.delete(f"{NAMESPACES}/{name}")
            admin.request("PUT", f"{NAMESPACES}/{name}/finalize", {**doomed, "spec": {}})
        elif len(labels := namespace["metadata"]["labels"]) > 1:
            admin.patch(f"{NAMESPACES}/{name}", {"metadata": {"labels": dict.fromkeys(labels)}})


def _empty(admin: Admin, namespace: str) -> None:
    base = f"{NAMESPACES}/{namespace}"
    admin.delete(f"{base}/pods")
    for pod in admin.list(f"{base}/pods"):
        admin.patch(f"{base}/pods/{pod['metadata']['name']}", {"metadata": {"finalizers": None}})
    admin.delete(f"/apis/apps/v1/namespaces/{namespace}/daemonsets")
    # By default a Job would wait for the garbage collector, which does not run.
    jobs = f"/apis/batch/v1/namespaces/{namespace}/jobs"
    admin.request("DELETE", jobs, {"propagationPolicy": "Background"})
    admin.delete(f"{base}/events")
    admin.delete(f"{base}/secrets")
    admin.delete(f"{base}/resourcequotas")
    admin.delete(f"{base}/limitranges")
    admin.delete(f"/apis/policy/v1/namespaces/{namespace}/poddisruptionbudgets")
    # The API server keeps a config map and a lease of its own in kube-system.
    admin.delete(
        f"{base}/configmaps?fieldSelector=metadata.name!=extension-apiserver-authentication"
    )
    admin.delete(
        f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases"
        "?labelSelector=!apiserver.kubernetes.io/identity"
    )
