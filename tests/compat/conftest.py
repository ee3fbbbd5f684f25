import json

import pytest

from tests.cli.conftest import cluster, gpuslice
from tests.compat.release import sample
from tests.support.cluster import DEVICES, NODES, PODS

__all__ = ["cluster", "gpuslice"]


@pytest.fixture
def old_node(cluster):
    """The Node and the Device as 0.1.0 left them."""
    left = sample("cluster.json")
    cluster.admin.create(NODES, left["node"])
    cluster.admin.create(DEVICES, left["device"])
    return left["node"]["metadata"]["name"]


@pytest.fixture
def old_pods(cluster, old_node):
    """Its pods too. A UID cannot be chosen, so this gives the new one for each old one."""
    uids = {}
    for pod in sample("cluster.json")["pods"]:
        old, name = pod["metadata"].pop("uid"), pod["metadata"]["name"]
        uids[old] = cluster.admin.create(PODS, pod)["metadata"]["uid"]
        metadata = json.loads(json.dumps(pod["metadata"]).replace(old, uids[old]))
        cluster.admin.patch(f"{PODS}/{name}", {"metadata": metadata})
        cluster.admin.patch(f"{PODS}/{name}/status", {"status": pod["status"]})
    return uids
