"""Bind: book the slices, then write the node and the allocation in one request.

A Binding whose reply is lost may still land, so its slices stay booked. Every Binding names the
pod's resource version; changing the pod therefore voids it, and only then is the booking dropped.
"""

import asyncio
import time
from collections.abc import Callable
from typing import NamedTuple

import msgspec
import structlog
from cachetools import TTLCache

from gpuslice.domain import names
from gpuslice.domain.allocation import Allocation, encode_allocation, peak_shares
from gpuslice.domain.demand import Demand
from gpuslice.domain.koordinator_record import encode_koordinator_record
from gpuslice.domain.placement import Placement
from gpuslice.domain.refusal import Refusal
from gpuslice.domain.request import RequestError
from gpuslice.kube.api import Api, ApiError, KubeError
from gpuslice.kube.objects import Pod
from gpuslice.kube.pods import demand_of
from gpuslice.kube.resources import PODS, is_name
from gpuslice.scheduling.ledger import AlreadyBoundError, Ledger
from gpuslice_extender.preemption.nominations import Nominations
from gpuslice_extender.waker import touch
from gpuslice_extender.wire import BindArgs

BIND_TIMEOUT_SECONDS = 5
ATTEMPTS = 3
# A watch that was cut can miss a pod's whole life, so a booking that it never confirms is checked.
RECHECK_SECONDS = 15.0

log = structlog.get_logger()


class BindError(Exception):
    """kube-scheduler shows the message on the pod and tries again."""


class _Expected(NamedTuple):
    demand: Demand
    resource_version: str
    priority: int


class Binder:
    def __init__(
        self,
        api: Api,
        ledger: Ledger,
        nominations: Nominations,
        why_closed: Callable[[], str | None],
    ) -> None:
        self._nominations = nominations
        self._api = api
        self._ledger = ledger
        self._why_closed = why_closed
        self._expected: TTLCache[str, _Expected] = TTLCache(10_000, 60)
        self._unsettled: dict[str, tuple[BindArgs, float]] = {}

    def expect(self, pod: Pod, demand: Demand) -> None:
        """Bind is told only a pod's name. Remembering it from filter saves reading it."""
        uid, version = pod.metadata.uid, pod.metadata.resource_version
        if uid and version:
            self._expected[uid] = _Expected(demand, version, pod.spec.priority)

    async def bind(self, args: BindArgs) -> None:
        if not (args.pod_uid and all(map(is_name, (args.pod_namespace, args.pod_name, args.node)))):
            raise BindError("PodName, PodNamespace, PodUID and Node must each be a name")
        expected = self._expected.pop(args.pod_uid, None)
        demand, version, priority = expected or await self._read(args)
        try:
            with self._nominations.lifted_for(args.pod_uid, priority):
                placement = self._ledger.book(args.pod_uid, demand, args.node)
        except AlreadyBoundError:
            raise BindError("the pod is bound already, or a bind is still being settled") from None
        if isinstance(placement, Refusal):
            raise BindError(f"the pod no longer fits on {args.node}: {placement}")

        self._unsettled.pop(args.pod_uid, None)
        check_after = 0.0
        try:
            await self._commit(args, self._annotations(args, placement), version)
            check_after = RECHECK_SECONDS
        except BindError:
            self._ledger.unbook(args.pod_uid)
            raise
        except KubeError as error:
            raise BindError(f"the bind's outcome is not known yet: {error}") from None
        finally:
            if self._ledger.is_booked(args.pod_uid):
                self._unsettled[args.pod_uid] = (args, time.monotonic() + check_after)

    async def settle(self) -> None:
        """Ask the API server about the bookings that the watch has not confirmed in time."""
        self._unsettled = {
            uid: entry for uid, entry in self._unsettled.items() if self._ledger.is_booked(uid)
        }
        now = time.monotonic()
        due = [args for args, when in self._unsettled.values() if when <= now]
        await asyncio.gather(*map(self._settle, due[:20]))

    async def _settle(self, args: BindArgs) -> None:
        try:
            pod = await self._find(args)
            if pod and pod.spec.node_name and not pod.finished:
                self._unsettled[args.pod_uid] = (args, time.monotonic() + RECHECK_SECONDS)
                return
            if pod and not pod.spec.node_name:
                version = pod.metadata.resource_version
                await touch(self._api, args.pod_namespace, args.pod_name, resourceVersion=version)
        except KubeError as error:
            log.warning("bind not settled yet", pod=args.pod_name, error=str(error))
            self._unsettled[args.pod_uid] = (args, time.monotonic() + 1)
            return
        self._ledger.unbook(args.pod_uid)

    def _annotations(self, args: BindArgs, placement: Placement) -> dict[str, str]:
        inventory = self._ledger.placer.node(args.node).inventory
        if not placement or inventory is None:
            return {}
        allocation = Allocation(pod_uid=args.pod_uid, node=args.node, grants=placement)
        return {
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

    async def _read(self, args: BindArgs) -> _Expected:
        try:
            pod = await self._find(args)
            if pod is None or pod.finished or pod.metadata.deletion_timestamp:
                raise BindError("the pod is gone or going")
            if pod.spec.node_name:
                raise BindError(f"the pod is bound already, to {pod.spec.node_name}")
            return _Expected(demand_of(pod), pod.metadata.resource_version, pod.spec.priority)
        except (KubeError, RequestError) as error:
            raise BindError(str(error)) from None

    async def _find(self, args: BindArgs) -> Pod | None:
        body = await self._api.find(PODS, args.pod_name, args.pod_namespace)
        pod = None if body is None else msgspec.json.decode(body, type=Pod)
        return pod if pod and pod.metadata.uid == args.pod_uid else None
