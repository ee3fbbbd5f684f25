"""Evict several pods, or none of them."""

from collections.abc import Callable, Iterable, Sequence

from gpuslice.domain.text import is_name
from gpuslice.kube.api import Api, ApiError, KubeError
from gpuslice.kube.evictions import evict
from gpuslice.kube.fit.budgets import Budget, budget_of
from gpuslice.kube.full_pod import LivePod, find_pod
from gpuslice.kube.informer import list_all
from gpuslice.kube.objects import Metadata, Pod
from gpuslice.kube.pods import UNFINISHED
from gpuslice.kube.resources import DISRUPTION_BUDGETS, PODS


async def pods_in(api: Api, namespaces: Iterable[str]) -> dict[str, LivePod]:
    """By UID."""
    return {
        pod.metadata.uid: pod
        for namespace in sorted(filter(is_name, set(namespaces)))
        for pod in await list_all(api, PODS, LivePod, namespace, UNFINISHED)
    }


class Evictor:
    def __init__(self, api: Api, why_closed: Callable[[], str | None]) -> None:
        self._api = api
        self._why_closed = why_closed

    async def evict_within_budgets(
        self, victims: Sequence[Pod], on_evicted: Callable[[Metadata], None]
    ) -> None:
        """A rehearsal passes each pod alone, so what they take together is added up first."""
        budgets = await list_all(self._api, DISRUPTION_BUDGETS, Budget)
        allowances = {budget.metadata.key: budget.allowance for budget in budgets}
        keys = [budget_of(victim, budgets) for victim in victims]
        for key in filter(None, set(keys)):
            if keys.count(key) > allowances.get(key, 0):
                raise KubeError(f"disruption budget {key} does not let {keys.count(key)} pod(s) go")
        by_risk = sorted(zip(keys, victims, strict=True), key=lambda each: not each[0])
        await self.evict([victim.metadata for _, victim in by_risk], on_evicted)

    async def evict(
        self, victims: Sequence[Metadata], on_evicted: Callable[[Metadata], None]
    ) -> None:
        """Evicting some and failing on the rest would help nobody, so all are rehearsed first.

        Those whose budget someone else may yet use up should come first.
        """
        for victim in [it for it in victims if await self._evict_one(it, dry_run=True)]:
            if await self._evict_one(victim):
                on_evicted(victim)

    async def _evict_one(self, victim: Metadata, *, dry_run: bool = False) -> bool:
        """False if it has gone by itself."""
        if reason := self._why_closed():
            raise KubeError(reason)
        try:
            await evict(self._api, victim, dry_run=dry_run)
        except ApiError as error:
            # A conflict is with a later pod of its name, or with a write to its budget.
            if error.status not in (404, 409) or await find_pod(
                self._api, victim.namespace, victim.name, victim.uid
            ):
                raise
            return False
        return True
