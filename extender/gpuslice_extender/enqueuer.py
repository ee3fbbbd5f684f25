"""Admit Volcano's PodGroups as its scheduler would. Kubeflow makes no pod of a job until then.

Volcano itself may serve other namespaces, so this is done only in those that opt in.
"""

import asyncio
from collections.abc import Callable

import structlog

from gpuslice.domain import names
from gpuslice.domain.gang import VOLCANO
from gpuslice.kube.api import Api, KubeError
from gpuslice.kube.gangs import POD_GROUPS, PodGroupObject
from gpuslice.kube.objects import KubeObject, Metadata
from gpuslice.kube.resources import NAMESPACES
from gpuslice.kube.salvage import decode_object

LOOK_SECONDS = 2.0

log = structlog.get_logger()


class Enqueuer:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._pending: dict[str, Metadata] = {}

    def changed(self, key: str, group: PodGroupObject | None) -> None:
        if group and group.is_pending:
            self._pending[key] = group.metadata
        else:
            self._pending.pop(key, None)

    async def run(self, why_closed: Callable[[], str | None]) -> None:
        while True:
            await asyncio.sleep(LOOK_SECONDS)
            for namespace in (
                () if why_closed() else {it.namespace for it in self._pending.values()}
            ):
                try:
                    await self._admit_all(namespace)
                except KubeError as error:
                    log.warning("PodGroups not admitted", namespace=namespace, error=str(error))

    async def _admit_all(self, namespace: str) -> None:
        body = await self._api.find(NAMESPACES, namespace) or b"{}"
        if decode_object(body, KubeObject).metadata.labels.get(names.GANGS) != "true":
            return
        for group in [it for it in self._pending.values() if it.namespace == namespace]:
            # Only some releases of its CRD have a status subresource.
            for subresource in ("", "status"):
                body = await self._api.patch(
                    POD_GROUPS[VOLCANO],
                    group.name,
                    {"status": {"phase": "Inqueue"}},
                    namespace,
                    subresource=subresource,
                )
                if not decode_object(body, PodGroupObject).is_pending:
                    break
