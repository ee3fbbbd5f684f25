"""Bind: book the slices, then write the node and the allocation in one request.

A Binding whose reply is lost may still land, so its slices stay booked. Every Binding names the
pod's resource version; changing the pod therefore voids it, and only then is the booking dropped.
"""

import asyncio
from collections.abc import Awaitable, Callable

import structlog

from gpuslice.domain import names
from gpuslice.domain.allocation import Allocation, encode_allocation, peak_shares
from gpuslice.domain.gang import BOUND_UNDER
from gpuslice.domain.koordinator_record import encode_koordinator_record
from gpuslice.domain.placement import Placement
from gpuslice.domain.refusal import Refusal
from gpuslice.domain.text import is_name
from gpuslice.kube.api import Api, ApiError, KubeError
from gpuslice.kube.feed import metadata_of, unbound_pod
from gpuslice.kube.full_pod import find_pod
from gpuslice.kube.resources import PODS
from gpuslice.runtime import clock
from gpuslice.scheduling.actions import Bind, Dismiss, Overtake
from gpuslice.scheduling.pods import UnboundPod
from gpuslice.scheduling.scheduler import AlreadyBoundError, Scheduler
from gpuslice_extender.wakeups import RETRY_SECONDS, touch
from gpuslice_extender.wire import BindArgs

BIND_TIMEOUT_SECONDS = 5
ATTEMPTS = 3
# A watch that was cut can miss a pod's whole life, so a Binding that it never shows is checked.
RECHECK_SECONDS = 15.0
MAX_GANG_BINDINGS_AT_ONCE = 32
_HUNG_UP = "kube-scheduler stopped waiting in bind; its httpTimeout may be too short"

log = structlog.get_logger()


class BindError(Exception):
    """kube-scheduler shows the message on the pod and tries again."""


class Binder:
    def __init__(
        self, api: Api, scheduler: Scheduler, why_closed: Callable[[], str | None]
    ) -> None:
        self._api = api
        self._scheduler = scheduler
        self._why_closed = why_closed
        # The binds that wait for their gangs, by UID. Each ends with an error, or an empty one.
        self._waiting: dict[str, asyncio.Future[str]] = {}
        self._writing = asyncio.Semaphore(MAX_GANG_BINDINGS_AT_ONCE)

    async def bind(self, args: BindArgs, hang_up: Callable[[], Awaitable[object]]) -> None:
        """`hang_up` returns once kube-scheduler has stopped waiting for the answer."""
        uid = args.pod_uid
        if not (uid and all(map(is_name, (args.pod_namespace, args.pod_name, args.node)))):
            raise BindError("PodName, PodNamespace, PodUID and Node must each be a name")
        known = self._scheduler.view.unbound(uid)
        named = known and (known.namespace, known.name) == (args.pod_namespace, args.pod_name)
        pod = known if known and named and known.resource_version else await self._read(args)
        if pod.request_error:
            raise BindError(pod.request_error)
        try:
            placement = self._scheduler.bind(pod, args.node, clock.now())
        except AlreadyBoundError:
            raise BindError("the pod is bound already, or a bind is still being settled") from None
        if placement is None:
            await self._wait_for_gang(uid, hang_up)
        elif isinstance(placement, Refusal):
            raise BindError(f"the pod no longer fits on {args.node}: {placement}")
        else:
            await self._write(args, placement, pod.resource_version)

    async def bind_member(self, action: Bind) -> None:
        """Even if nobody waits for the answer, since its siblings are being bound."""
        answer = self._waiting.pop(action.pod.uid, None)
        error = await self._write_booked(action)
        if answer and not answer.done():
            answer.set_result(error)

    async def overtake(self, action: Overtake) -> bool:
        """If it fails, the pod is still in kube-scheduler's queue."""
        if error := await self._write_booked(action):
            log.warning(
                "bind failed", pod=metadata_of(action.pod).key, node=action.node, error=error
            )
        return not error

    async def _write_booked(self, action: Bind | Overtake) -> str:
        """Returns the error, if there was one."""
        pod = action.pod
        args = BindArgs(pod.name, pod.namespace, pod.uid, action.node)
        try:
            async with self._writing:
                await self._write(args, action.placement, pod.resource_version)
        except BindError as error:
            return str(error)
        return ""

    def dismiss(self, action: Dismiss) -> None:
        if (answer := self._waiting.pop(action.pod.uid, None)) and not answer.done():
            answer.set_result(f"its gang's turn has ended: {action.reason}")

    def dismiss_all(self) -> None:
        while self._waiting:
            self._waiting.popitem()[1].set_result("the extender is stopping")

    async def _wait_for_gang(self, uid: str, hang_up: Callable[[], Awaitable[object]]) -> None:
        if earlier := self._waiting.get(uid):
            earlier.set_result("a later bind of the pod has taken this one's place")
        answer = self._waiting[uid] = asyncio.get_running_loop().create_future()
        gone = asyncio.ensure_future(hang_up())
        try:
            await asyncio.wait([answer, gone], return_when=asyncio.FIRST_COMPLETED)
        finally:
            gone.cancel()
            if self._waiting.get(uid) is answer:
                del self._waiting[uid]
                self._scheduler.bind_abandoned(uid, _HUNG_UP, clock.now())
        if error := answer.result() if answer.done() else _HUNG_UP:
            raise BindError(error)

    async def _write(self, args: BindArgs, placement: Placement, version: str) -> None:
        uid, check_after = args.pod_uid, 0.0
        try:
            await self._commit(args, self._annotations(args, placement), version)
            check_after = RECHECK_SECONDS
        except BindError:
            self._scheduler.bind_failed(uid)
            raise
        except KubeError as error:
            raise BindError(f"the bind's outcome is not known yet: {error}") from None
        finally:
            self._scheduler.bind_unconfirmed(uid, clock.now() + check_after)

    async def settle(self, pod: UnboundPod) -> None:
        """Ask the API server about a Binding that the watch has not shown in time."""
        try:
            found = await find_pod(self._api, pod.namespace, pod.name, pod.uid)
            if found is None or found.finished:
                self._scheduler.pod_gone(pod.uid, clock.now())
            elif found.spec.node_name:
                self._scheduler.bind_unconfirmed(pod.uid, clock.now() + RECHECK_SECONDS)
            else:
                await touch(self._api, pod, resourceVersion=found.metadata.resource_version)
                self._scheduler.bind_failed(pod.uid)
        except KubeError as error:
            log.warning("bind not settled yet", pod=pod.name, error=str(error))
            self._scheduler.bind_unconfirmed(pod.uid, clock.now() + RETRY_SECONDS)

    def _annotations(self, args: BindArgs, placement: Placement) -> dict[str, str]:
        view = self._scheduler.view
        inventory = view.node(args.node).inventory
        pod, moved_from = view.unbound(args.pod_uid), view.moved_from(args.pod_uid)
        if not (placement or (pod and pod.demand.partitions)) or inventory is None:
            return {}
        terms = view.gang_terms(args.pod_uid)
        protected = bool(pod and view.protects(pod))
        teams = (view.teams_of(pod) if pod else []) or [""]
        about_the_pod = {
            names.TEAM: teams[0],
            names.DEPARTMENT: teams[-1],
            **({names.MOVED_FROM: moved_from} if moved_from else {}),
            **({} if terms is None else {BOUND_UNDER: terms}),
            # A pod may have been created with the annotation, which would be its own word.
            **(
                {names.PROTECTED: str(protected).lower()}
                if protected or (pod and pod.marks.admitted)
                else {}
            ),
        }
        if not placement:
            return about_the_pod
        allocation = Allocation(pod_uid=args.pod_uid, node=args.node, grants=placement)
        return about_the_pod | {
            names.ALLOCATION: encode_allocation(allocation),
            names.KOORDINATOR_ALLOCATION: encode_koordinator_record(
                peak_shares(placement), inventory
            ),
        }

    async def _commit(self, args: BindArgs, annotations: dict[str, str], version: str) -> None:
        """Raises BindError if nothing was written, and KubeError if something may have been."""
        for _ in range(ATTEMPTS):
            if reason := self._why_closed():
                raise BindError(reason)
            try:
                await self._post(args, annotations, version)
                return
            except ApiError as error:
                if error.status >= 500 or error.status == 408:
                    raise
                if error.status != 409:
                    raise BindError(str(error)) from None
            version = (await self._read(args)).resource_version
        raise BindError("the pod kept changing while it was being bound")

    async def _post(self, args: BindArgs, annotations: dict[str, str], version: str) -> None:
        binding = {
            "apiVersion": "v1",
            "kind": "Binding",
            "metadata": {
                "name": args.pod_name,
                "uid": args.pod_uid,
                "resourceVersion": version,
                "annotations": annotations,
            },
            "target": {"kind": "Node", "name": args.node},
        }
        await self._api.request(
            "POST",
            PODS.path(args.pod_name, args.pod_namespace, "binding"),
            binding,
            query={"timeout": f"{BIND_TIMEOUT_SECONDS}s"},
            timeout=BIND_TIMEOUT_SECONDS,
        )

    async def _read(self, args: BindArgs) -> UnboundPod:
        try:
            pod = await find_pod(self._api, args.pod_namespace, args.pod_name, args.pod_uid)
        except KubeError as error:
            raise BindError(str(error)) from None
        if pod is None or pod.finished or pod.metadata.deletion_timestamp:
            raise BindError("the pod is gone or going")
        if pod.spec.node_name:
            raise BindError(f"the pod is bound already, to {pod.spec.node_name}")
        return unbound_pod(pod)
