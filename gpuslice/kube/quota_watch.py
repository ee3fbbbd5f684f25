"""Every kind of quota, whether its CRD is there yet or not."""

import asyncio
from collections.abc import Callable
from functools import partial

from gpuslice.kube.api import Api
from gpuslice.kube.elastic_quotas import QUOTA_KINDS, ElasticQuota, QuotaObject, read_quota
from gpuslice.kube.optional import PatientInformer, run_beside_its_crd
from gpuslice.kube.resources import Resource


class QuotaWatch:
    def __init__(self, api: Api, on_change: Callable[[], None]) -> None:
        """`on_change` is not called for a change that no team would notice, as of a status."""
        self.objects: dict[tuple[Resource, str], ElasticQuota] = {}
        self._api = api
        self._on_change = on_change
        self._informers = {
            it: PatientInformer(
                api, it, QuotaObject, partial(self._changed, it), partial(self._gone, it)
            )
            for it in QUOTA_KINDS
        }

    async def run(self) -> None:
        await asyncio.gather(
            *(run_beside_its_crd(self._api, *it) for it in self._informers.items())
        )

    async def wait_until_synced(self) -> None:
        for informer in self._informers.values():
            await informer.synced.wait()

    def _changed(self, resource: Resource, stored: QuotaObject) -> None:
        key = resource, stored.metadata.key
        old = self.objects.get(key)
        self.objects[key] = new = read_quota(resource, stored, old.record if old else "")
        if not (old and old.meaning == new.meaning):
            self._on_change()

    def _gone(self, resource: Resource, key: str, uid: str) -> None:
        self.objects.pop((resource, key), None)
        self._on_change()
