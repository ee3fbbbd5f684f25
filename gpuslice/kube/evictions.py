"""The Eviction API, which honours disruption budgets."""

from gpuslice.kube.api import Api
from gpuslice.kube.objects import Metadata
from gpuslice.kube.resources import PODS


async def evict(api: Api, pod: Metadata, *, dry_run: bool = False) -> None:
    """Evict this very pod, and never a later one of its name."""
    eviction = {
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"name": pod.name, "namespace": pod.namespace},
        "deleteOptions": {"preconditions": {"uid": pod.uid}, "dryRun": ["All"] if dry_run else []},
    }
    await api.request("POST", PODS.path(pod.name, pod.namespace, "eviction"), eviction)
