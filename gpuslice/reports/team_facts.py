"""All that the teams' shares depend on, beside the cards and the pods."""

import asyncio
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TypeVar

from gpuslice.kube import past_use
from gpuslice.kube.api import Api
from gpuslice.kube.elastic_quotas import ElasticQuota
from gpuslice.kube.informer import field_equals
from gpuslice.kube.objects import ConfigMap, KubeObject
from gpuslice.kube.optional import PatientInformer
from gpuslice.kube.quota_watch import QuotaWatch
from gpuslice.kube.resources import CONFIG_MAPS, NAMESPACES, Resource
from gpuslice.runtime.process import run_together
from gpuslice.scheduling.view import View

T = TypeVar("T", bound=KubeObject)

OF_PAST_USE = field_equals("metadata.name", past_use.NAME)


@dataclass(frozen=True)
class TeamFacts:
    quotas: Collection[ElasticQuota] = ()
    # Some are exempt from quotas.
    namespaces: Collection[KubeObject] = ()
    # The ConfigMaps that may hold the past use.
    records: Collection[ConfigMap] = ()


NO_TEAMS = TeamFacts()


class TeamWatch:
    """Namespaces and past use are watched only once they matter, and where that is allowed."""

    def __init__(self, api: Api, on_change: Callable[[], None]) -> None:
        self._api = api
        self._on_change = on_change
        self._is_wide = asyncio.Event()
        self._quotas = QuotaWatch(api, self._quotas_changed)
        self._namespaces: dict[str, KubeObject] = {}
        self._records: dict[str, ConfigMap] = {}
        self._others = (
            self._informer(NAMESPACES, KubeObject, self._namespaces),
            self._informer(CONFIG_MAPS, ConfigMap, self._records, OF_PAST_USE),
        )

    @property
    def facts(self) -> TeamFacts:
        quotas = [*self._quotas.objects.values()]
        return TeamFacts(quotas, [*self._namespaces.values()], [*self._records.values()])

    async def run(self) -> None:
        await run_together(self._quotas.run(), self._watch_the_others())

    async def wait_until_synced(self) -> None:
        await self._quotas.wait_until_synced()
        for informer in self._others if self._is_wide.is_set() else ():
            await informer.synced.wait()

    def widen_for(self, view: View) -> None:
        """Once a pod is quiet, its namespace's idle timeout matters."""
        if view.any_quiet:
            self._is_wide.set()

    async def _watch_the_others(self) -> None:
        await self._is_wide.wait()
        await run_together(*(it.run() for it in self._others))

    def _quotas_changed(self) -> None:
        self._is_wide.set()
        self._on_change()

    def _informer(
        self, resource: Resource, kind: type[T], objects: dict[str, T], selector: str = ""
    ) -> PatientInformer[T]:
        def changed(it: T) -> None:
            objects[it.metadata.key] = it
            self._on_change()

        def gone(key: str, uid: str) -> None:
            objects.pop(key, None)
            self._on_change()

        return PatientInformer(self._api, resource, kind, changed, gone, field_selector=selector)
