"""Cards that a DRA driver publishes in a ResourceSlice. We leave those to it.

The kubelet deletes a driver's slices while that is away, and the driver's pods run on. So a card
returns only when its slice has been gone for a while, and no claim holds it.
"""

import asyncio
import time
from collections.abc import Iterable
from contextlib import suppress

import msgspec

from gpuslice.kube import dra
from gpuslice.kube.api import Api, KubeError
from gpuslice.kube.dra import DeviceId, ResourceClaim, ResourceSlice
from gpuslice.kube.informer import Store, field_equals, list_all
from gpuslice.kube.resources import Resource
from gpuslice.runtime.process import run_together
from gpuslice_nodeagent.inventory.monitor import Monitor
from gpuslice_nodeagent.node.state import StateFile
from gpuslice_nodeagent.settings.agent import AgentSettings

# How long a slice must be gone. Claims, and an API that is not served, are looked at as often.
LINGER_SECONDS = 60.0
_POLL_SECONDS = 1.0
# Running pods need the agent, so a silent API server must not keep it from starting.
_START_SECONDS = 5


class _Saved(msgspec.Struct, frozen=True):
    # Each device with the UUID of its card.
    published: frozenset[tuple[DeviceId, str]] = frozenset()


class DraConflicts:
    def __init__(self, api: Api, settings: AgentSettings, monitor: Monitor) -> None:
        self._api = api
        self._monitor = monitor
        self._selector = field_equals("spec.nodeName", settings.node_name)
        self._file = StateFile(settings.state_path, "dra.json", settings.node_name, _Saved)
        # When each was last known to be published or held.
        self._seen = dict.fromkeys((self._file.load() or _Saved()).published, time.monotonic())
        self._shown = _Saved()

    async def start(self) -> None:
        """Before the Device is published, so that it never shows such a card on sale."""
        self._note(())
        with suppress(KubeError, TimeoutError):
            async with asyncio.timeout(_START_SECONDS):
                if prefix := await dra.served_prefix(self._api):
                    slices = Resource(prefix, dra.SLICES)
                    self._note(await list_all(self._api, slices, ResourceSlice, "", self._selector))

    async def run(self) -> None:
        """A watch that keeps failing starts afresh, as an upgrade may have removed its version."""
        while True:
            try:
                if prefix := await dra.served_prefix(self._api):
                    await self._watch(prefix)
                self._monitor.report("dra", [])
                await self._release(None)
                await asyncio.sleep(LINGER_SECONDS)
            except KubeError:
                await asyncio.sleep(5 * _POLL_SECONDS)

    async def _watch(self, prefix: str) -> None:
        """Ends only with a KubeError."""

        async def follow() -> None:
            while not store.error:
                if store.synced.is_set():
                    self._monitor.report("dra", [])
                    self._note(store.objects.values())
                    await self._release(prefix)
                await asyncio.sleep(_POLL_SECONDS)
            problem = "the agent cannot watch ResourceSlices, so a card may be sold twice"
            self._monitor.report("dra", [f"{problem}; read its log, and upgrade the chart"])
            raise KubeError(store.error)

        store: Store[ResourceSlice] = Store(
            self._api,
            Resource(prefix, dra.SLICES),
            ResourceSlice,
            lambda _: self._note(store.objects.values()),
            field_selector=self._selector,
        )
        await run_together(store.run(), follow())

    async def _release(self, prefix: str | None) -> None:
        now = time.monotonic()
        due = {each: at for each, at in self._seen.items() if now - at > LINGER_SECONDS}
        held = set[DeviceId]()
        if due and prefix:
            claims = await list_all(self._api, Resource(prefix, dra.CLAIMS), ResourceClaim)
            held = held.union(*(claim.held for claim in claims))
        for (device, uuid), at in due.items():
            # It may have been published again meanwhile.
            if device in held or self._seen[device, uuid] != at:
                self._seen[device, uuid] = now
            else:
                del self._seen[device, uuid]
        self._note(())

    def _note(self, slices: Iterable[ResourceSlice]) -> None:
        self._seen |= {each: time.monotonic() for it in slices for each in it.cards()}
        if (found := _Saved(frozenset(self._seen))) != self._shown:
            self._shown = found
            self._file.save(found)
            reasons = {uuid: dra.LEFT_TO_DRIVER + it.driver for it, uuid in sorted(self._seen)}
            self._monitor.withhold("dra", reasons)
