"""The node's current inventory, kept up by scanning."""

import asyncio
from collections.abc import AsyncIterator

import structlog
from msgspec.structs import replace

from gpuslice.domain.inventory import Inventory
from gpuslice_nodeagent.hardware.backend import BackendError, GpuBackend, Scan

log = structlog.get_logger()


def updated(previous: Inventory, scan: Scan) -> Inventory:
    """A card that no longer answers stays listed, as unhealthy, since pods may still hold it."""
    reason = "; ".join(scan.faults) or "the driver no longer lists it"
    gpus = {gpu.uuid: replace(gpu, healthy=False, note=f"lost: {reason}") for gpu in previous.gpus}
    gpus |= {gpu.uuid: gpu for gpu in scan.gpus}
    return Inventory(
        gpus=tuple(sorted(gpus.values(), key=lambda gpu: (gpu.minor, gpu.uuid))),
        driver_version=scan.driver_version or previous.driver_version,
    )


class Monitor:
    def __init__(self, backend: GpuBackend, first: Scan, interval_seconds: float) -> None:
        self.inventory = Inventory(gpus=())
        self._backend = backend
        self._interval_seconds = interval_seconds
        self._faults: tuple[str, ...] = ()
        self._changed = asyncio.Event()
        self._apply(first)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(self._interval_seconds)
            try:
                scan = await asyncio.to_thread(self._backend.scan)
            except BackendError as error:
                scan = Scan((), "", (str(error),))
            self._apply(scan)

    async def follow(self) -> AsyncIterator[Inventory]:
        """The inventory now, and the latest one after each change."""
        while True:
            changed = self._changed
            yield self.inventory
            await changed.wait()

    def _apply(self, scan: Scan) -> None:
        for fault in scan.faults:
            if fault not in self._faults:
                log.error("GPU fault", fault=fault)
        self._faults = scan.faults
        inventory = updated(self.inventory, scan)
        if inventory != self.inventory:
            self.inventory = inventory
            healthy = sum(gpu.healthy for gpu in inventory.gpus)
            log.info("GPUs found", healthy=healthy, unhealthy=len(inventory.gpus) - healthy)
            self._changed.set()
            self._changed = asyncio.Event()
