"""Quotas of each kind, as they are read from the API server."""

import json

from gpuslice.domain import names
from gpuslice.kube.elastic_quotas import KOORDINATOR, QUEUES, QuotaObject, read_quota
from gpuslice.kube.salvage import decode_object

KOORDINATORS = "quota.scheduling.koordinator.sh/"


def stored(resource, name, spec, namespace="", labels=None, annotations=None):
    metadata = {"name": name, "namespace": namespace, "uid": f"{namespace}/{name}"}
    metadata |= {"labels": labels or {}, "annotations": annotations or {}}
    text = json.dumps({"metadata": metadata, "spec": spec}).encode()
    return read_quota(resource, decode_object(text, QuotaObject))


def koordinators(
    name, least, most, parent="", namespace="quotas", annotations=None, *, is_parent=False
):
    """In cards."""
    labels = {names.QUOTA_PARENT: parent, names.QUOTA_IS_PARENT: str(is_parent).lower()}
    spec = {"min": {names.NVIDIA_GPU: least}, "max": {names.NVIDIA_GPU: most}}
    return stored(KOORDINATOR, name, spec, namespace, labels, annotations)


def queue(name, quota, limit=-1, **spec):
    gpu = {"quota": quota, "limit": limit, "overQuotaWeight": 1}
    return stored(QUEUES, name, {"resources": {"gpu": gpu}, **spec})
