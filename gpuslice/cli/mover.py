"""Ask the extender to move pods, since it alone can keep a slice, and wait until they are gone."""

import asyncio
import time
from collections.abc import Callable, Sequence

from gpuslice.domain import names
from gpuslice.domain.reasons import Reason
from gpuslice.domain.site import encode_site
from gpuslice.kube.api import Api, ApiError
from gpuslice.kube.events import EventRecorder
from gpuslice.kube.evictions import Cause, Evictor
from gpuslice.kube.full_pod import find_pod
from gpuslice.kube.moves import annotate
from gpuslice.kube.objects import Metadata, Pod
from gpuslice.kube.team_lookup import team_of
from gpuslice.reports.moves.plans import PodOnCards
from gpuslice.runtime.logs import configure_logging

_POLL_SECONDS = 0.5
# Jobs may take days.
_LONGEST_POLL_SECONDS = 10.0
_GONE = (404, 409, 422)


def metadata_of(pod: PodOnCards) -> Metadata:
    return Metadata(name=pod.name, namespace=pod.namespace, uid=pod.uid)


async def carry_out(
    api: Api, pods: Sequence[PodOnCards], deadline: float, say: Callable[[str], None]
) -> int:
    """Returns how many are still there. One with nowhere to go is only evicted, or awaited."""
    configure_logging("warning")  # To standard error, as the plan may be on the other.
    # Each with what to say of it if the time runs out.
    left, failed = {pod.uid: (pod, "") for pod in pods}, 0
    began = time.monotonic()
    try:
        for pod in pods:
            if pod.to:
                await _ask(api, pod, encode_site(pod.to.site))
        while left and time.monotonic() < deadline:
            now, only_jobs = time.monotonic(), all(pod.awaited for pod, _ in left.values())
            rest = min((now - began) / 10, _LONGEST_POLL_SECONDS, deadline - now) * only_jobs
            await asyncio.sleep(max(rest, _POLL_SECONDS))
            for pod, _ in list(left.values()):
                ended, why = await _look_at(api, pod)
                left[pod.uid] = pod, why
                if ended:
                    del left[pod.uid]
                    failed += bool(why)
                    done = "moved" if pod.to else "finished" if pod.awaited else "evicted"
                    say(f"{pod.namespace}/{pod.name} {f'stays: {why}' if why else done}")
    finally:
        # Also on an interrupt, or they would be moved when nobody expects it.
        for pod, _ in left.values():
            if pod.to:
                await _ask(api, pod, None)
    for pod, why in left.values():
        say(f"{pod.namespace}/{pod.name} is still there: {why or 'the time has run out'}")
    return failed + len(left)


async def _ask(api: Api, pod: PodOnCards, to: str | None) -> None:
    try:
        await annotate(api, metadata_of(pod), {names.MOVE_TO: to, names.MOVE_REFUSED: None})
    except ApiError as error:
        if error.status not in _GONE:
            raise


async def _look_at(api: Api, pod: PodOnCards) -> tuple[bool, str]:
    """Whether there is no more to wait for, and why the pod is still there."""
    live = await find_pod(api, pod.namespace, pod.name, pod.uid)
    if live is None or live.finished:
        return True, ""
    if live.metadata.deletion_timestamp:
        return False, "it is terminating"
    if pod.awaited:
        return False, "it has not finished"
    if pod.to:
        annotations = live.metadata.annotations
        why = annotations.get(names.MOVE_REFUSED)
        if names.MOVE_TO not in annotations:
            return True, why or "the request was withdrawn"
        return False, why or "the extender has not answered; run gpuslice doctor"
    try:
        await _evict(api, live)
    except ApiError as error:
        if error.status not in (*_GONE, 429, 500):  # The last two are about disruption budgets.
            raise
        return False, error.message
    return False, "it is terminating"


async def _evict(api: Api, pod: Pod) -> None:
    team = pod.metadata.annotations.get(names.TEAM) or await team_of(api, pod.metadata.namespace)
    cause = Cause(reason=Reason.DRAINED, team=team or "")
    events = EventRecorder(api, "gpuslice-drain")
    try:
        await Evictor(api, events).evict([(pod, cause)])
    finally:
        await events.flush()
