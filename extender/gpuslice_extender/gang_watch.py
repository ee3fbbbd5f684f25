"""Watches of what gangs need besides live pods: PodGroups, and members that have succeeded."""

import asyncio
from collections.abc import Callable
from functools import partial

from gpuslice.domain.gang import VOLCANO
from gpuslice.kube.api import Api
from gpuslice.kube.gangs import POD_GROUPS, PodGroupObject, named_membership, pod_group_of
from gpuslice.kube.informer import Informer
from gpuslice.kube.objects import KubeObject
from gpuslice.kube.optional import PatientInformer, run_beside_its_crd
from gpuslice.kube.pods import SUCCEEDED
from gpuslice.kube.resources import PODS
from gpuslice.runtime.process import run_together
from gpuslice.scheduling.scheduler import Scheduler
from gpuslice_extender.enqueuer import Enqueuer


class GangWatch:
    def __init__(self, api: Api, scheduler: Scheduler) -> None:
        self._api = api
        self._scheduler = scheduler
        self._enqueuer = Enqueuer(api)
        self._succeeded = Informer(
            api, PODS, KubeObject, self._pod_succeeded, self._pod_gone, field_selector=SUCCEEDED
        )
        self._pod_groups = {
            resource: PatientInformer(
                api, resource, PodGroupObject, partial(self._changed, it), partial(self._gone, it)
            )
            for it, resource in POD_GROUPS.items()
        }

    async def run(self, why_closed: Callable[[], str | None]) -> None:
        watches = (run_beside_its_crd(self._api, *each) for each in self._pod_groups.items())
        await run_together(self._follow_succeeded(), self._enqueuer.run(why_closed), *watches)

    async def _follow_succeeded(self) -> None:
        # A cluster with no gangs may keep many finished pods, which we then need not list.
        while not self._scheduler.view.any_gangs:  # noqa: ASYNC110
            await asyncio.sleep(0.5)
        await self._succeeded.run()

    def _changed(self, api_group: str, group: PodGroupObject) -> None:
        self._scheduler.pod_group_changed(api_group, group.metadata.key, pod_group_of(group))
        if api_group == VOLCANO:
            self._enqueuer.changed(group.metadata.key, group)

    def _gone(self, api_group: str, key: str, uid: str) -> None:
        self._scheduler.pod_group_changed(api_group, key, None)
        if api_group == VOLCANO:
            self._enqueuer.changed(key, None)

    def _pod_succeeded(self, pod: KubeObject) -> None:
        self._scheduler.member_succeeded(pod.metadata.uid, named_membership(pod.metadata))

    def _pod_gone(self, key: str, uid: str) -> None:
        self._scheduler.member_succeeded(uid, None)
