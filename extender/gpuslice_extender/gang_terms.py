"""Take the recorded terms off a gang's pods once a member that succeeded has been deleted.

A new leader could not count that member. It would take the gang for part-bound, and release it.
"""

import asyncio
from collections.abc import Callable

import structlog

from gpuslice.domain.gang import BOUND_UNDER
from gpuslice.kube.api import Api, KubeError
from gpuslice.kube.fit.reader import Reader
from gpuslice.kube.moves import annotate
from gpuslice.scheduling.view import View

LOOK_SECONDS = 1.0
RETRY_SECONDS = 10.0

log = structlog.get_logger()


async def clear_outdated_terms(api: Api, view: View, why_closed: Callable[[], str | None]) -> None:
    while True:
        await asyncio.sleep(LOOK_SECONDS)
        if why_closed() or not (outdated := view.outdated_gang_terms()):
            continue
        try:
            for pod in (await Reader(api).bound(outdated)).values():
                await annotate(api, pod.metadata, {BOUND_UNDER: ""})
        except KubeError as error:
            log.warning("gang terms not cleared yet", error=str(error))
            await asyncio.sleep(RETRY_SECONDS)
