"""Answer requests to resize, and end each resize once the node's agent has confirmed it.

Every write names the pod's resource version. One whose reply is lost may still land, so its
growth stays booked until the pod shows another version.
"""

import asyncio
import secrets
from collections.abc import Callable
from dataclasses import dataclass

from gpuslice.domain import names
from gpuslice.domain.allocation import RecordError, peak_shares
from gpuslice.domain.inventory import ResizeReport
from gpuslice.domain.koordinator_record import encode_koordinator_record
from gpuslice.domain.request import RequestError
from gpuslice.domain.resize import Resize, Wish, parse_wish
from gpuslice.kube.api import Api, ApiError, Json, KubeError
from gpuslice.kube.events import EventRecorder
from gpuslice.kube.full_pod import FullPod, find_pod
from gpuslice.kube.marks import marks_of
from gpuslice.kube.objects import Pod
from gpuslice.kube.pods import first_allocation_of, footprint_on_node, resize_on
from gpuslice.kube.resizes import condition_of, resize_of
from gpuslice.kube.resources import PODS
from gpuslice.runtime import clock
from gpuslice.scheduling.scheduler import Scheduler
from gpuslice_extender.binder import BIND_TIMEOUT_SECONDS
from gpuslice_extender.resize_checks import Bounds

# How long a request waits for the agent to say whether the limits can change.
AGENT_SECONDS = 20.0
_LOOK_SECONDS = 0.2
_RETRY_SECONDS = 2.0


@dataclass
class _Case:
    pod: Pod
    # Since when it has had its request.
    since: float
    # The resource version that a write named, which may yet land.
    sent: str = ""
    due_at: float = 0.0


class Resizer:
    def __init__(self, api: Api, scheduler: Scheduler, events: EventRecorder) -> None:
        self._api = api
        self._scheduler = scheduler
        self._events = events
        self._cases: dict[str, _Case] = {}

    def pod_changed(self, pod: Pod) -> None:
        """Of a bound pod."""
        uid, case = pod.metadata.uid, self._cases.get(pod.metadata.uid)
        if case:
            case.since = case.since if _request(case.pod) == _request(pod) else clock.now()
            case.pod = pod
        elif _is_open(pod):
            self._cases[uid] = _Case(pod, clock.now())

    def pod_gone(self, uid: str) -> None:
        if self._cases.pop(uid, None):
            self._scheduler.resizes.settle(uid, None)

    async def run(self, why_closed: Callable[[], str | None]) -> None:
        """One pod at a time, so that each sees what the last took of a ResourceQuota."""
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            for uid, case in list(self._cases.items()):
                if not (case.sent or _is_open(case.pod)):
                    self._cases.pop(uid, None)
                elif self._is_due(case) and not why_closed():
                    try:
                        await self._step(case, why_closed)
                    except KubeError as error:
                        if not (isinstance(error, ApiError) and error.status == 409):
                            self._events.warn("Pod", case.pod.metadata, "ResizeFailed", str(error))
                        case.due_at = clock.now() + _RETRY_SECONDS

    def _is_due(self, case: _Case) -> bool:
        now, reports = clock.now(), self._reports(case.pod)
        is_heard = reports or now >= case.since + AGENT_SECONDS or not self._has_agent(case.pod)
        asks = _request(case.pod) is not None and is_heard
        return now >= case.due_at and bool(case.sent or asks or self._confirmed(case.pod))

    async def _step(self, case: _Case, why_closed: Callable[[], str | None]) -> None:
        known = case.pod.metadata
        if (pod := await find_pod(self._api, known.namespace, known.name, known.uid)) is None:
            self.pod_gone(known.uid)
            return
        if case.sent == (version := pod.metadata.resource_version):
            # Any change to the pod voids that write.
            void = self._patch(pod, {names.RETRY: secrets.token_hex(6)})
            await self._api.patch(PODS, known.name, void, known.namespace)
            return
        self._scheduler.resizes.settle(known.uid, footprint_on_node(pod))
        self.pod_changed(pod)
        case.sent = ""
        if not (self._is_due(case) and (patch := await self._answer(pod))):
            return
        case.sent = version
        if not why_closed():
            await self._api.request(
                "PATCH",
                PODS.path(known.name, known.namespace, "status"),
                patch,
                content_type="application/strategic-merge-patch+json",
                query={"timeout": f"{BIND_TIMEOUT_SECONDS}s"},
                timeout=BIND_TIMEOUT_SECONDS,
            )

    async def _answer(self, pod: FullPod) -> Json | None:
        if done := self._confirmed(pod):
            self._events.note("Pod", pod.metadata, "Resized", "its slice has its new size")
            return self._patch(pod, {}, done)
        if (text := _request(pod)) is None:
            return None
        try:
            resize = await self._grant(pod, parse_wish(text))
        except (RequestError, RecordError) as error:
            self._events.warn("Pod", pod.metadata, "ResizeRefused", str(error))
            return self._patch(pod, {names.RESIZE: None, names.RESIZE_REFUSED: str(error)})
        return self._patch(pod, {names.RESIZE: None, names.RESIZE_REFUSED: None}, resize)

    async def _grant(self, pod: FullPod, wish: Wish) -> Resize:
        """Books it. Raises RequestError or RecordError to refuse."""
        current = resize_of(pod, first_allocation_of(pod))
        container = current.grant_for(wish).container
        if wish.core and marks_of(pod.metadata, bound=True).spare_core:
            raise RequestError("an opportunistic pod reserves no compute")
        report = next((it for it in self._reports(pod) if it.container == container), None)
        if report is None:
            raise RequestError(
                f"no agent has answered for node {pod.spec.node_name}; "
                "it must run gpuslice's agent, 0.3.0 or later"
            )
        if why := (wish.memory_bytes and report.fixed_memory) or (wish.core and report.fixed_core):
            raise RequestError(f"its limit cannot change while it runs: {why}")
        promise = self._scheduler.view.promise(pod.metadata.uid)
        if not promise or dict(promise.footprint.shares) != peak_shares(current.grants):
            raise RequestError("its allocation has been edited since it was bound")
        bounds = await Bounds.read(self._api, self._scheduler, pod, current)
        resize = current.granting(wish)
        shares = peak_shares(resize.grants)
        if why := bounds.objection(wish) or self._scheduler.resizes.book(pod.metadata.uid, shares):
            raise RequestError(why + bounds.what_would_fit(wish))
        return resize

    def _patch(
        self, pod: Pod, annotations: dict[str, str | None], resize: Resize | None = None
    ) -> Json:
        version = pod.metadata.resource_version
        metadata = {"uid": pod.metadata.uid, "resourceVersion": version, "annotations": annotations}
        if resize is None:
            return {"metadata": metadata}
        if inventory := self._scheduler.view.node(pod.spec.node_name).inventory:
            record = encode_koordinator_record(peak_shares(resize.grants), inventory)
            annotations[names.KOORDINATOR_ALLOCATION] = record
        return {"metadata": metadata, "status": {"conditions": [condition_of(resize)]}}

    def _confirmed(self, pod: Pod) -> Resize | None:
        resize, reports = _pending(pod), self._reports(pod)
        is_done = resize and any(it.applied == resize.revision for it in reports)
        return resize.confirmed() if resize and is_done else None

    def _reports(self, pod: Pod) -> list[ResizeReport]:
        inventory = self._scheduler.view.node(pod.spec.node_name).inventory
        reports = inventory.resizes if inventory else ()
        return [it for it in reports if it.pod_uid == pod.metadata.uid]

    def _has_agent(self, pod: Pod) -> bool:
        inventory = self._scheduler.view.node(pod.spec.node_name).inventory
        has_slices = names.ALLOCATION in pod.metadata.annotations
        return bool(has_slices and inventory and inventory.served_by_agent)


def _request(pod: Pod) -> str | None:
    return pod.metadata.annotations.get(names.RESIZE)


def _pending(pod: Pod) -> Resize | None:
    resize = resize_on(pod)
    return resize if resize and resize.pending else None


def _is_open(pod: Pod) -> bool:
    return _request(pod) is not None or _pending(pod) is not None
