"""The cluster as a dry run has left it, for the checks that the extender makes on the real one."""

from collections import Counter
from collections.abc import Collection, Mapping

from msgspec.structs import replace

from gpuslice.kube.api import Api
from gpuslice.kube.fit.budgets import Budget
from gpuslice.kube.fit.reader import Reader
from gpuslice.kube.full_pod import FullPod
from gpuslice.kube.objects import Node
from gpuslice.reports.snapshot import Snapshot
from gpuslice.scheduling.pods import UnboundPod
from gpuslice.scheduling.promise import State


class ImaginedReader(Reader):
    """Only volumes, Jobs and disruption budgets come from the API server."""

    def __init__(
        self,
        api: Api,
        snapshot: Snapshot,
        pods: Mapping[str, FullPod],
        imagined: Mapping[str, FullPod],
        spent: Counter[str],
    ) -> None:
        """`spent` counts the dry run's evictions by the key of their budget."""
        super().__init__(api)
        self._snapshot = snapshot
        self._pods = pods
        self._imagined = imagined
        self._spent = spent

    async def node(self, name: str) -> Node | None:
        return self._snapshot.nodes.get(name)

    async def pods_on(self, node: str) -> Collection[FullPod]:
        promises = self._snapshot.view.promises_on(node).items()
        pods = (self._snapshot.pods.get(uid) for uid, it in promises if it.state is State.BOUND)
        return [pod for pod in pods if isinstance(pod, FullPod)]

    async def pods_in(self, namespace: str) -> Collection[FullPod]:
        return [pod for pod in self._pods.values() if pod.metadata.namespace == namespace]

    async def nominees(self) -> Collection[FullPod]:
        return ()  # The books have the room that is kept for them.

    async def unbound(self, pods: Collection[UnboundPod]) -> dict[str, FullPod]:
        found = ((it, self._imagined.get(it.uid) or self._snapshot.pods.get(it.uid)) for it in pods)
        return {
            spec.uid: replace(
                pod, metadata=replace(pod.metadata, uid=spec.uid, namespace=spec.namespace)
            )
            for spec, pod in found
            if isinstance(pod, FullPod)
        }

    async def device_claims(self) -> None:
        """The dry run has barred the nodes that lack a pod's devices."""

    def allowance(self, budget: Budget) -> int:
        return budget.allowance - self._spent[budget.metadata.key]
