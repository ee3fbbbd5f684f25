"""What somebody who has signed in is shown, by the rights that the cluster gives them."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from http import HTTPStatus

from cachetools import TTLCache
from fastapi import Request
from msgspec.structs import replace

from gpuslice.kube import history
from gpuslice.kube.api import Api, ApiError
from gpuslice.kube.informer import decode_page
from gpuslice.kube.objects import KubeObject
from gpuslice.kube.resources import CONFIG_MAPS, DEVICES, NAMESPACES, NODES, PODS, Resource
from gpuslice.reports.own import stored
from gpuslice.reports.own.sight import Sight
from gpuslice.ui.board import Board, Topic
from gpuslice.ui.evictions import NOT_ALLOWED
from gpuslice.ui.namespace import NamespaceBoards
from gpuslice.ui.observer import Observer
from gpuslice.ui.people.door import Door
from gpuslice.ui.people.rights import Person, Right, Rights
from gpuslice.ui.people.viewers import Explain, View, Viewer, new_run, not_a_name, refused
from gpuslice.ui.views import Waiter, waiter_view

# Kubernetes cannot list a user's namespaces, so each is a question. Those with GPU pods come first.
MOST_NAMESPACES_TRIED = 1_000
_LISTED_SECONDS = 10
_METADATA_ONLY = {"Accept": "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"}


def _right(verb: str, resource: Resource, namespace: str = "", name: str = "") -> Right:
    group = resource.api_version.rpartition("/")[0]
    right = {"verb": verb, "group": group, "resource": resource.plural}
    return right | {"namespace": namespace, "name": name}


_TO_SEE_THE_CLUSTER = [_right("list", it) for it in (PODS, NODES, DEVICES)]


def _to_see(namespace: str) -> Sequence[Right]:
    return _right("list", PODS, namespace), _right(
        "get", stored.GPU_REPORTS, namespace, stored.NAME
    )


class AsEachPerson:
    def __init__(
        self, api: Api, door: Door, rights: Rights, observer: Observer, board: Board, cluster: str
    ) -> None:
        self._api, self._door, self._rights = api, door, rights
        self._observer, self._board, self._cluster = observer, board, cluster
        self._boards = NamespaceBoards(api, cluster, on_demand=True)
        self._listed = TTLCache[Resource, list[str]](2, _LISTED_SECONDS)
        self._run = new_run()

    async def view_for(self, request: Request, namespace: str) -> View:
        person, can_sign_out = await self._door.who_sent(request)
        viewer = Viewer(run=self._run, name=person.user.username, can_sign_out=can_sign_out)
        if await self._rights.may(person, _TO_SEE_THE_CLUSTER):
            return await self._view(person, viewer, self._board, self._observer.row_of)
        viewer.namespaces = await self._menu(person)
        viewer.namespace = namespace = namespace or next(iter(viewer.namespaces), "")
        if not namespace:
            why = "no namespace was found in which you have the role view; name one that you have"
            return refused(viewer, self._cluster, why)
        if why := not_a_name(namespace):
            return refused(viewer, self._cluster, why)
        if await self._rights.may(person, _to_see(namespace)) and (
            board := await self._boards.board_of(namespace)
        ):
            return await self._view(person, viewer, board, partial(self._explain_in, namespace))
        why = f"you need the role view in namespace {namespace}, to read its pods and its GpuReport"
        return refused(viewer, self._cluster, why)

    async def _view(self, person: Person, viewer: Viewer, board: Board, explain: Explain) -> View:
        right = _right("get", CONFIG_MAPS, viewer.namespace, history.NAME)
        allowed = await self._rights.may(person, [right])
        instead: dict[Topic, object] = {} if allowed else {"evictions": NOT_ALLOWED}
        return View(replace(viewer, sees_evictions=allowed), board, explain, instead)

    async def _explain_in(self, allowed: str, namespace: str, name: str) -> Waiter | None:
        if namespace != allowed:
            return None
        found = await self._observer.explain(namespace, name)
        if found is None or any(it.metadata.namespace != allowed for it in found.pods):
            return None
        # The explanation may be of another moment than the snapshot.
        sight = Sight.of(self._observer.snapshot, [allowed])
        known = sight.known.union(await self._namespaces(NAMESPACES))
        sight = dataclasses.replace(sight, known=known)
        return waiter_view(
            sight.text(found.gang), found.pods, sight.explanation(found.told), found.at
        )

    async def _menu(self, person: Person) -> list[str]:
        for resource in (stored.GPU_REPORTS, NAMESPACES):
            names = (await self._namespaces(resource))[:MOST_NAMESPACES_TRIED]
            if found := await self._rights.among(person, {it: _to_see(it) for it in names}):
                return found
        return []

    async def _namespaces(self, resource: Resource) -> list[str]:
        """All, or those that have such an object."""
        if (names := self._listed.get(resource)) is None:
            try:
                body = await self._api.request("GET", resource.path(), headers=_METADATA_ONLY)
            except ApiError as error:
                if error.status != HTTPStatus.NOT_FOUND:
                    raise
                return []
            items = (it.metadata for it in decode_page(body, KubeObject).items or ())
            names = self._listed[resource] = sorted({it.namespace or it.name for it in items})
        return names
