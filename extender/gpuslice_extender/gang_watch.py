"""Watches of what gangs need besides live pods: PodGroups, owners, and succeeded members."""

import asyncio
from collections.abc import Callable
from functools import partial

from gpuslice.domain.gang import VOLCANO
from gpuslice.domain.gang_unit import OwnerKind
from gpuslice.kube.api import Api
from gpuslice.kube.events import EventRecorder
from gpuslice.kube.feed import feed_owner
from gpuslice.kube.gang_owners import OWNERS, OwnerObject
from gpuslice.kube.gangs import (
    POD_GROUPS,
    FinishedPod,
    PodGroupObject,
    pod_group_of,
    unheeded_fields,
)
from gpuslice.kube.informer import Informer
from gpuslice.kube.objects import Metadata
from gpuslice.kube.optional import PatientInformer, run_beside_its_crd
from gpuslice.kube.pods import SUCCEEDED
from gpuslice.kube.resources import PODS
from gpuslice.runtime.process import run_together
from gpuslice.scheduling.scheduler import Scheduler
from gpuslice_extender.enqueuer import Enqueuer
from gpuslice_extender.gang_terms import clear_outdated_terms

LOOK_SECONDS = 0.25
WARN_SECONDS = 1.0


class GangWatch:
    def __init__(self, api: Api, scheduler: Scheduler) -> None:
        self._api = api
        self._scheduler = scheduler
        self._enqueuer = Enqueuer(api)
        self._events = EventRecorder(api, "gpuslice-extender")
        self._succeeded = Informer(
            api, PODS, FinishedPod, self._pod_succeeded, self._pod_gone, field_selector=SUCCEEDED
        )
        self._pod_groups = {
            resource: PatientInformer(
                api, resource, PodGroupObject, partial(self._changed, it), partial(self._gone, it)
            )
            for it, resource in POD_GROUPS.items()
        }
        self._unlisted = set(OWNERS)
        scheduler.owners_unlisted(self._unlisted)
        # By a key of POD_GROUPS, and NAMESPACE/NAME: each warning, and those not given yet.
        self._warnings: dict[tuple[str, str], str] = {}
        self._unwarned: dict[tuple[str, str], Metadata] = {}

    async def run(self, why_closed: Callable[[], str | None]) -> None:
        await run_together(
            self._follow_succeeded(),
            self._enqueuer.run(why_closed),
            self._events.run(),
            self._warn(why_closed),
            clear_outdated_terms(self._api, self._scheduler.view, why_closed),
            *map(self._follow_owners, OWNERS),
            *(run_beside_its_crd(self._api, *each) for each in self._pod_groups.items()),
        )

    async def _follow_succeeded(self) -> None:
        # A cluster with no gangs may keep many finished pods, which we then need not list.
        while not self._scheduler.view.any_gangs:  # noqa: ASYNC110
            await asyncio.sleep(LOOK_SECONDS)
        await self._succeeded.run()

    async def _follow_owners(self, kind: OwnerKind) -> None:
        """From when a gang first has an owner of the kind."""
        scheduler, resource = self._scheduler, OWNERS[kind].resource
        while all(it is not kind for it, _ in scheduler.view.gang_owners):  # noqa: ASYNC110
            await asyncio.sleep(LOOK_SECONDS)
        informer = PatientInformer(
            self._api,
            resource,
            OwnerObject,
            partial(feed_owner, scheduler, kind),
            lambda key, _: scheduler.owner_changed((kind, key), None),
        )

        async def listed() -> None:
            await informer.synced.wait()
            self._unlisted.remove(kind)
            scheduler.owners_unlisted(self._unlisted)

        await asyncio.gather(informer.run(), listed())

    async def _warn(self, why_closed: Callable[[], str | None]) -> None:
        """Only of the PodGroups whose pods come to us, as another scheduler may serve the rest."""
        while True:
            await asyncio.sleep(WARN_SECONDS)
            due = self._unwarned and not why_closed()
            in_use = self._scheduler.view.pod_groups_in_use() if due else set()
            for kind, key in list(self._unwarned) if in_use else ():
                if (kind.partition("/")[0], key) in in_use:
                    about, message = self._unwarned.pop((kind, key)), self._warnings[kind, key]
                    version = POD_GROUPS[kind].api_version
                    self._events.warn("PodGroup", about, "FieldsIgnored", message, version)

    def _changed(self, kind: str, group: PodGroupObject) -> None:
        key, warning = group.metadata.key, unheeded_fields(group, kind)
        self._scheduler.pod_group_changed(kind, key, pod_group_of(group))
        if not warning:
            self._forget_warning(kind, key)
        elif warning != self._warnings.get((kind, key)):
            self._warnings[kind, key], self._unwarned[kind, key] = warning, group.metadata
        if kind == VOLCANO:
            self._enqueuer.changed(key, group)

    def _gone(self, kind: str, key: str, uid: str) -> None:
        self._scheduler.pod_group_changed(kind, key, None)
        self._forget_warning(kind, key)
        if kind == VOLCANO:
            self._enqueuer.changed(key, None)

    def _forget_warning(self, kind: str, key: str) -> None:
        self._warnings.pop((kind, key), None)
        self._unwarned.pop((kind, key), None)

    def _pod_succeeded(self, pod: FinishedPod) -> None:
        self._scheduler.member_succeeded(pod.metadata.uid, pod.membership)

    def _pod_gone(self, key: str, uid: str) -> None:
        self._scheduler.member_succeeded(uid, None)
