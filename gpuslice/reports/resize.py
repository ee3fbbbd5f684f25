"""Ask the extender to resize a pod, and say what came of it. It only gets and patches that pod."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from gpuslice.domain import names
from gpuslice.domain.allocation import RecordError
from gpuslice.domain.errors import UserError
from gpuslice.domain.quantity import readable_bytes
from gpuslice.domain.request import RequestError
from gpuslice.domain.resize import Resize, Wish
from gpuslice.domain.text import is_name
from gpuslice.kube.api import Api
from gpuslice.kube.full_pod import find_pod
from gpuslice.kube.moves import annotate
from gpuslice.kube.objects import Pod
from gpuslice.kube.pods import first_allocation_of
from gpuslice.kube.resizes import resize_of
from gpuslice.kube.resources import PODS
from gpuslice.kube.salvage import decode_object

# Longer than the extender waits for the node's agent.
ANSWER_SECONDS = 30.0
_POLL_SECONDS = 0.25


async def request_resize(api: Api, namespace: str, name: str, wish: Wish, wait: float) -> str:
    """Raises UserError unless it is granted."""
    body = await api.find(PODS, name, namespace) if is_name(name) and is_name(namespace) else None
    if body is None:
        raise UserError(f"there is no pod {name[:80]!r} in namespace {namespace[:80]}")
    pod = decode_object(body, Pod)
    key = pod.metadata.key
    if pod.finished or not pod.spec.node_name:
        raise UserError(f"pod {key} is not running; change the request in its manifest")
    try:
        before = _record(pod)
        wish = replace(wish, container=before.grant_for(wish).container)
        await annotate(api, pod.metadata, {names.RESIZE: str(wish), names.RESIZE_REFUSED: None})
        pod = await _answered(api, pod)
        if refusal := pod.metadata.annotations.get(names.RESIZE_REFUSED):
            raise RequestError(refusal)
        if not _has_been_granted(_record(pod), wish):
            raise RequestError("somebody else has changed the request")
        pod = await _until(api, pod, lambda it: not _record(it).pending, wait)
        return _outcome(pod, _record(pod), wish)
    except (RecordError, RequestError) as error:
        raise UserError(f"pod {key} is not resized: {error}") from None


async def _answered(api: Api, pod: Pod) -> Pod:
    def is_answered(it: Pod) -> bool:
        return names.RESIZE not in it.metadata.annotations

    if not is_answered(pod := await _until(api, pod, is_answered, ANSWER_SECONDS)):
        await annotate(api, pod.metadata, {names.RESIZE: None})
        raise RequestError("no extender has answered, so the request is withdrawn; try doctor")
    return pod


async def _until(api: Api, pod: Pod, is_done: Callable[[Pod], bool], seconds: float) -> Pod:
    known, deadline = pod.metadata, time.monotonic() + seconds
    while True:
        if (found := await find_pod(api, known.namespace, known.name, known.uid)) is None:
            raise RequestError("it has been deleted")
        if is_done(found) or time.monotonic() >= deadline:
            return found
        await asyncio.sleep(_POLL_SECONDS)


def _record(pod: Pod) -> Resize:
    return resize_of(pod, first_allocation_of(pod))


def _has_been_granted(resize: Resize, wish: Wish) -> bool:
    slices = resize.wanted(resize.grant_for(wish))
    return all(
        wish.memory_bytes in (0, it.memory_bytes) and wish.core in (0, it.core) for it in slices
    )


def _outcome(pod: Pod, resize: Resize, wish: Wish) -> str:
    grant = resize.grant_for(wish)
    held, new = grant.slices[0], resize.wanted(grant)[0]
    size = readable_bytes(new.memory_bytes) if new.memory_bytes else "all the memory"
    cards = f" of each of {len(grant.slices)} cards" * (len(grant.slices) > 1)
    who = f"container {grant.container} of pod {pod.metadata.key}"
    amounts = f"{size} and {new.core}% of the compute{cards}"
    if new.memory_bytes < held.memory_bytes:
        return (
            f"{who} is shrinking to {amounts}. It keeps {readable_bytes(held.memory_bytes)} "
            f"until the agent measures its use at {size} or less."
        )
    if resize.pending:
        return (
            f"{who} is granted {amounts}. Its limit has not changed yet: the agent may be waiting "
            "for a neighbour's burst to end."
        )
    watched = "" if _is_limited(pod, grant.container) else " No limit holds it to that memory."
    return f"{who} now has {amounts}.{watched}"


def _is_limited(pod: Pod, container: str) -> bool:
    with suppress(msgspec.DecodeError, RecursionError, LookupError, TypeError):
        shown = msgspec.json.decode(pod.metadata.annotations.get(names.ENFORCEMENT, ""))
        return bool(shown["containers"][container]["provider"] != "none")
    return False
