"""Which RuntimeClass GPU pods need, by what the agents say of their nodes."""

from contextlib import suppress

from gpuslice.domain.attachment import Attachment, common_handler
from gpuslice.kube.api import Api
from gpuslice.kube.devices import DeviceError, inventory_of
from gpuslice.kube.informer import Informer, Store
from gpuslice.kube.objects import Device
from gpuslice.kube.resources import DEVICES, RUNTIME_CLASSES
from gpuslice.kube.runtime_classes import RuntimeClass, class_for
from gpuslice.runtime.process import run_together


class RuntimeClasses:
    def __init__(self, api: Api) -> None:
        self._nodes: dict[str, Attachment] = {}
        self._devices = Informer(api, DEVICES, Device, self._keep, self._discard)
        self._classes = Store(api, RUNTIME_CLASSES, RuntimeClass)

    async def run(self) -> None:
        await run_together(self._devices.run(), self._classes.run())

    def needed(self) -> str:
        return class_for(common_handler(self._nodes.values()), self._classes.objects.values())

    def why_unsure(self) -> str | None:
        """A failing watch must not stop every GPU pod: the extender explains those that it hits."""
        starting = (each for each in (self._devices, self._classes) if not each.error)
        return next(filter(None, (each.why_stale() for each in starting)), None)

    def _keep(self, device: Device) -> None:
        with suppress(DeviceError):
            self._nodes[device.metadata.name] = inventory_of(device).attachment

    def _discard(self, name: str, uid: str) -> None:
        self._nodes.pop(name, None)
