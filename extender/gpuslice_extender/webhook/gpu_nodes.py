"""What admission needs to know of the cluster's GPU nodes."""

from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from gpuslice.domain.attachment import common_handler
from gpuslice.domain.inventory import Inventory, Mode, QuotaScope
from gpuslice.kube.api import Api
from gpuslice.kube.devices import DeviceError, inventory_of
from gpuslice.kube.informer import Informer, Store
from gpuslice.kube.objects import Device
from gpuslice.kube.resources import DEVICES, RUNTIME_CLASSES
from gpuslice.kube.runtime_classes import RuntimeClass, class_for
from gpuslice.runtime.process import run_together


@dataclass(frozen=True, kw_only=True)
class GpuNodes:
    # Empty if no node needs one.
    runtime_class: str = ""
    models: frozenset[str] = frozenset()
    reports_numa: bool = False
    # Whether our agents have cards, and offer none of them as nvidia.com/gpu.
    only_slices: bool = False
    # Under which they hand out replicas and MIG instances.
    shared_resources: frozenset[str] = frozenset()
    # By namespace: what resized pods hold beyond their specs.
    grown: Mapping[str, Mapping[QuotaScope, Counter[str]]] = field(default_factory=dict)


def summarise(inventories: Collection[Inventory], runtime_class: str) -> GpuNodes:
    gpus = [gpu for inventory in inventories for gpu in inventory.gpus]
    modes = {gpu.mode for each in inventories if each.served_by_agent for gpu in each.gpus}
    grown: dict[str, dict[QuotaScope, Counter[str]]] = {}
    for scope, amounts in (it for each in inventories for it in each.resized.growth):
        grown.setdefault(scope.namespace, {}).setdefault(scope, Counter()).update(amounts)
    return GpuNodes(
        grown=grown,
        runtime_class=runtime_class,
        models=frozenset(gpu.model for gpu in gpus),
        reports_numa=any(gpu.numa_node is not None for gpu in gpus),
        only_slices=modes == {Mode.SLICES},
        shared_resources=frozenset(it.resource for each in inventories for it in each.parts),
    )


class GpuNodeWatch:
    def __init__(self, api: Api) -> None:
        self._inventories: dict[str, Inventory] = {}
        self._summary: GpuNodes | None = None
        self._devices = Informer(api, DEVICES, Device, self._keep, self._discard)
        self._classes = Store(api, RUNTIME_CLASSES, RuntimeClass, self._outdate)

    async def run(self) -> None:
        await run_together(self._devices.run(), self._classes.run())

    def summary(self) -> GpuNodes:
        if self._summary is None:
            inventories = self._inventories.values()
            handler = common_handler([each.attachment for each in inventories])
            runtime_class = class_for(handler, self._classes.objects.values())
            self._summary = summarise(inventories, runtime_class)
        return self._summary

    def why_unsure(self) -> str | None:
        """A failing watch must not stop every GPU pod: the extender explains those that it hits."""
        starting = (each for each in (self._devices, self._classes) if not each.error)
        return next(filter(None, (each.why_stale() for each in starting)), None)

    def _keep(self, device: Device) -> None:
        with suppress(DeviceError):
            self._inventories[device.metadata.name] = inventory_of(device)
        self._outdate(device.metadata.name)

    def _discard(self, name: str, uid: str) -> None:
        self._inventories.pop(name, None)
        self._outdate(name)

    def _outdate(self, name: str) -> None:
        self._summary = None
