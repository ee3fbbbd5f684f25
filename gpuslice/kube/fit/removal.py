"""Whether an autoscaler, with default settings, would remove a node that its slices had left."""

from collections.abc import Collection, Container

from gpuslice.kube.autoscalers import DO_NOT_DISRUPT, NODE_POOL_LABEL, SAFE_TO_EVICT
from gpuslice.kube.fit.budgets import Budget
from gpuslice.kube.fit.reader import Reader
from gpuslice.kube.full_pod import FullPod
from gpuslice.scheduling.view import View

_SAFE_VOLUMES = f"{SAFE_TO_EVICT}-local-volumes"
_DAEMON_SET_POD = "cluster-autoscaler.kubernetes.io/daemonset-pod"
# cluster-autoscaler trusts no other controller to make a pod again.
_KNOWN_CONTROLLERS = ("ReplicaSet", "StatefulSet", "ReplicationController", "Job")


async def would_be_kept(reader: Reader, view: View, node: str, moved: Container[str]) -> bool:
    by_karpenter = NODE_POOL_LABEL in view.labels(node)
    for pod in await reader.pods_on(node):
        if pod.metadata.uid in moved or pod.metadata.deletion_timestamp:
            continue
        budgets = await reader.budgets(pod.metadata.namespace)
        if keeps_its_node(pod, budgets, by_karpenter=by_karpenter):
            return True
        if not _goes_with_its_node(pod):
            others = view.suitable(pod.node_rules).keys() - {node}
            for claim in pod.volume_claims:
                others &= {*view.matching(await reader.rules_of_claim(claim))}
            if not others:
                return True
    return False


def keeps_its_node(pod: FullPod, budgets: Collection[Budget], *, by_karpenter: bool) -> bool:
    """A pod that nothing replaces, or that forbids its eviction, counts under either autoscaler."""
    metadata, safe = pod.metadata, pod.metadata.annotations.get(SAFE_TO_EVICT)
    if metadata.annotations.get(DO_NOT_DISRUPT, "false") != "false":
        return True
    if _goes_with_its_node(pod):
        return False
    covering = [it for it in budgets if it.covers(pod)]
    # The Eviction API refuses a pod that is under several.
    if len(covering) > 1 or any(it.allowance < 1 for it in covering):
        return True
    if safe in ("true", "false", "on-completion"):
        return safe != "true"
    controller = next((it.kind for it in metadata.owner_references if it.controller), None)
    if by_karpenter:
        return controller is None
    safe_volumes = metadata.annotations.get(_SAFE_VOLUMES, "").split(",")
    return (
        controller not in _KNOWN_CONTROLLERS
        or (metadata.namespace == "kube-system" and not covering)
        or any(it.is_local and it.name not in safe_volumes for it in pod.spec.volumes or ())
    )


def _goes_with_its_node(pod: FullPod) -> bool:
    return pod.metadata.is_daemon or pod.metadata.annotations.get(_DAEMON_SET_POD) == "true"
