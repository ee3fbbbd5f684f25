"""Evict the pods that ask to be moved, as `gpuslice defrag` and `gpuslice drain` have them do."""

import asyncio
from contextlib import suppress

from gpuslice.domain import names
from gpuslice.kube.api import Api, KubeError
from gpuslice.kube.events import EventRecorder
from gpuslice.kube.fit.replacements import unfit_moves
from gpuslice.kube.moves import annotate
from gpuslice.kube.objects import Metadata
from gpuslice.scheduling.actions import Move
from gpuslice.scheduling.scheduler import Scheduler
from gpuslice_extender import metrics
from gpuslice_extender.preemption.evictor import Evictor, pods_in


def note_move(events: EventRecorder, pod: Metadata, node: str, why: str) -> None:
    metrics.MOVED_PODS.inc()
    message = f"evicted {why}; a slice on node {node} is kept for its replacement"
    events.note("Pod", pod, "Moved", message)


class Mover:
    def __init__(
        self, api: Api, scheduler: Scheduler, events: EventRecorder, evictor: Evictor
    ) -> None:
        self._api = api
        self._scheduler = scheduler
        self._events = events
        self._evictor = evictor
        # One at a time, so that each sees what the last took of a budget or of a Job's retries.
        self._turn = asyncio.Lock()

    async def move(self, move: Move) -> None:
        """A refusal ends the request. After an error, such as a spent budget, it is tried again."""
        pod = Metadata(name=move.name, namespace=move.namespace, uid=move.uid)
        try:
            async with self._turn:
                refusal = move.refusal or await self._evict(move)
            if not refusal:
                return
            answer = {names.MOVE_TO: None, names.MOVE_REFUSED: refusal}
        except KubeError as error:
            answer = {names.MOVE_REFUSED: (refusal := str(error))}
        self._scheduler.moves.cancel(move.uid)
        self._events.warn("Pod", pod, "MoveRefused", refusal)
        with suppress(KubeError):
            await annotate(self._api, pod, answer)

    async def _evict(self, move: Move) -> str | None:
        """Returns why the pod must stay."""
        pods = await pods_in(self._api, [move.namespace])
        pod = pods.get(move.uid)
        if pod is None or pod.metadata.deletion_timestamp:
            return None
        if unfit := await unfit_moves(self._api, self._scheduler, {move.uid: move.node}, pods):
            return unfit[move.uid].reason
        # It may have waited for its turn until the request was withdrawn, or the slice given up.
        if names.MOVE_TO in pod.metadata.annotations and move.uid in self._scheduler.moves:
            await self._evictor.evict_within_budgets(
                [pod], lambda it: note_move(self._events, it, move.node, "on request")
            )
        else:
            self._scheduler.moves.cancel(move.uid)
        return None
