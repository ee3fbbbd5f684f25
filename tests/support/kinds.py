"""Other projects' kinds for gangs and quotas, and pods that use them."""

import yaml

from gpuslice.domain import names
from gpuslice.sim.cluster import AdminError
from tests.install.chart import CHART
from tests.support.cluster import CRDS, PODS, PRIORITY_CLASSES
from tests.support.wait import eventually

ELASTIC = "scheduling.x-k8s.io/v1alpha1"
NOS = "nos.nebuly.com/v1alpha1"
TREE = "scheduling.sigs.k8s.io/v1alpha1"
KAI_QUEUES = "scheduling.run.ai/v2"


def path_of(api_version, kind, namespace="default"):
    scope = "" if api_version == KAI_QUEUES else f"namespaces/{namespace}/"
    return f"/apis/{api_version}/{scope}{kind.lower()}s"


def install(admin, api_version, kind, subresources=None):
    """The chart's CRD where it has one, and else one that takes any spec."""
    file = (
        "elasticquotas-tree.yaml"
        if (api_version, kind) == (TREE, "ElasticQuota")
        else "elasticquotas.yaml"
    )
    crd = yaml.safe_load((CHART / "files" / file).read_text())
    if api_version not in (ELASTIC, TREE) or kind != "ElasticQuota":
        group, version = api_version.split("/")
        plural = f"{kind.lower()}s"
        approval = {"api-approved.kubernetes.io": "unapproved, for a test"}
        crd["metadata"] = {"name": f"{plural}.{group}", "annotations": approval}
        crd["spec"] |= {"group": group, "names": {"kind": kind, "plural": plural}}
        schema = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
        crd["spec"]["versions"][0] |= {"name": version, "schema": {"openAPIV3Schema": schema}}
    if (api_version, kind) == (KAI_QUEUES, "Queue"):
        crd["spec"]["scope"] = "Cluster"
    if subresources is not None:
        crd["spec"]["versions"][0]["subresources"] = subresources
    admin.apply(CRDS, crd)
    eventually(lambda: admin.get(path_of(api_version, kind)))


def apply(admin, api_version, kind, name, spec, namespace="default"):
    manifest = {"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, "spec": spec}
    return admin.apply(path_of(api_version, kind, namespace), manifest)


def set_quota(admin, team, least, most):
    """In percent of a card."""
    spec = {"min": {names.GPU: least}, "max": {names.GPU: most}}
    return apply(admin, ELASTIC, "ElasticQuota", "gpus", spec, team)


def set_in_tree(admin, name, least, most, parent="", annotations=None, *, is_parent=False):
    """Koordinator's kind, in cards."""
    labels = {names.QUOTA_PARENT: parent, names.QUOTA_IS_PARENT: str(is_parent).lower()}
    metadata = {"name": name, "labels": labels, "annotations": annotations or {}}
    spec = {"min": {names.NVIDIA_GPU: least}, "max": {names.NVIDIA_GPU: most}}
    manifest = {"apiVersion": TREE, "kind": "ElasticQuota", "metadata": metadata, "spec": spec}
    return admin.apply(path_of(TREE, "ElasticQuota"), manifest)


def gang(name, size):
    return {names.GANG_NAME: name, names.GANG_SIZE: str(size)}


def priority_class(admin, name, value, **fields):
    """Returns once pods can use it: admission looks for it in a cache, and nowhere else."""
    kind = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass"}
    admin.apply(PRIORITY_CLASSES, kind | {"metadata": {"name": name}, "value": value} | fields)
    use = {"priorityClassName": name}
    spec = use | {"containers": [{"name": "main", "image": "none"}]}

    def is_admitted():
        try:
            return admin.create(f"{PODS}?dryRun=All", {"metadata": {"name": "trial"}, "spec": spec})
        except AdminError as error:
            if "no PriorityClass" not in error.message:
                raise
            return False

    eventually(is_admitted)
    return use
