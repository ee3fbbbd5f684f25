"""The host's /dev/nvidia* nodes. The driver makes none by itself: its programs do, as root."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from gpuslice_nodeagent.host.driver import Driver
from gpuslice_nodeagent.host.root import HostError, Root

CONTROL = "dev/nvidiactl"
# CUDA needs it, and NVML does not.
UVM = "dev/nvidia-uvm"
CONTROL_NODES = (CONTROL, UVM, "dev/nvidia-uvm-tools", "dev/nvidia-modeset")


class DeviceNodes:
    def __init__(self, host: Root) -> None:
        self._host = host
        self._tried: object = None

    async def ensure(
        self, driver: Driver, ctk: Path | None, cards: Collection[str], instances: object
    ) -> frozenset[str]:
        """The nodes that there are, after one try at those of `cards` and of new instances."""
        missing = {CONTROL, UVM, *cards} - self._listed(driver) if cards else set()
        if self._tried != (attempt := (driver, ctk, missing, instances)):
            self._tried = attempt
            if (missing or instances) and (smi := driver.program(self._host, "nvidia-smi")):
                with suppress(HostError):
                    await self._host.under(driver.root).run(smi, "-L")
            if ctk and UVM in missing - self._listed(driver):
                flags = ("--control-devices", "--load-kernel-modules", *driver.flags)
                with suppress(HostError):
                    await self._host.run(ctk, "system", "create-device-nodes", *flags)
        return self._listed(driver)

    def _listed(self, driver: Driver) -> frozenset[str]:
        directory = self._host.resolve(driver.dev_root / "dev")
        return frozenset(f"dev/{path.name}" for path in directory.glob("nvidia*"))
