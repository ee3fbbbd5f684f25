"""Real cards, through NVML. No handle leaves this package."""

import contextlib
import ctypes
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pynvml
from msgspec.structs import replace

from gpuslice.domain.inventory import Gpu, Traits
from gpuslice.domain.quantity import MI
from gpuslice.kube.devices import model_name
from gpuslice_nodeagent.hardware import pci
from gpuslice_nodeagent.hardware.backend import (
    UNKNOWN_MINOR,
    UNKNOWN_SIZE,
    BackendError,
    Scan,
    in_common,
)
from gpuslice_nodeagent.hardware.nvml_mig import NvmlMig

# Answers that say something about the call, and nothing about the card's health.
_UNSUPPORTED = frozenset(
    {
        pynvml.NVML_ERROR_NOT_SUPPORTED,
        pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
        pynvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH,
        pynvml.NVML_ERROR_INVALID_ARGUMENT,
        pynvml.NVML_ERROR_NO_PERMISSION,
    }
)
# A card in an XID storm must not keep a scan from ending.
_MAX_EVENTS_PER_SCAN = 1000


class NvmlBackend:
    def __init__(self, sysfs: Path = Path("/sys")) -> None:
        self.mig = NvmlMig()
        self._sysfs = sysfs
        self._events: Any = None
        # UUIDs by handle address: a card that has fallen off the bus cannot be asked for its own.
        self._watched: dict[int | None, str] = {}
        self._is_open = False

    def open(self) -> None:
        try:
            pynvml.nvmlInit()
        except pynvml.NVMLError as error:
            raise BackendError(
                f"cannot start NVML: {error}; install the NVIDIA driver, or to try gpuslice "
                "without a GPU, pass --simulate a100-80gb:8"
            ) from None
        self._is_open = True

    def close(self) -> None:
        if not self._is_open:
            return
        if self._events is not None:
            with contextlib.suppress(pynvml.NVMLError):
                pynvml.nvmlEventSetFree(self._events)
        try:
            pynvml.nvmlShutdown()
        except pynvml.NVMLError as error:
            raise BackendError(f"cannot shut NVML down: {error}") from None

    def scan(self) -> Scan:
        try:
            count = pynvml.nvmlDeviceGetCount()
            driver = _optional(pynvml.nvmlSystemGetDriverVersion) or ""
            cuda = _optional(pynvml.nvmlSystemGetCudaDriverVersion)
        except pynvml.NVMLError as error:
            raise BackendError(f"NVML cannot list the GPUs: {error}") from None
        cards, faults, ecc_errors, capabilities, sizes = [], [], {}, [], []
        for index in range(count):
            try:
                handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                gpu, peers = self._read(handle)
                if (errors := _ecc_errors(handle)) is not None:
                    ecc_errors[gpu.uuid] = errors
                capabilities.append(_optional(pynvml.nvmlDeviceGetCudaComputeCapability, handle))
                sizes.append(_total_mebibytes(handle))
                self._watch(handle, gpu.uuid)
                cards.append((gpu, peers))
            except pynvml.NVMLError as error:
                faults.append(f"the GPU at index {index} cannot be read: {error}")
        xids, answering = self._xids(), {gpu.uuid for gpu, _ in cards}
        # The XID that took a node's only card off the bus must still be told.
        if faults and not cards and not xids:
            raise BackendError("; ".join(faults))
        # A card that comes back needs its events registered anew.
        self._watched = {key: uuid for key, uuid in self._watched.items() if uuid in answering}
        uuids = {gpu.bus_id: gpu.uuid for gpu, _ in cards if gpu.bus_id}
        gpus = (replace(gpu, nvlinks=_by_uuid(peers, uuids)) for gpu, peers in cards)
        traits = Traits(
            cuda_version=(cuda // 1000, cuda % 1000 // 10) if cuda else None,
            compute_capability=in_common(capabilities),
            memory_mib=in_common(sizes) or None,
        )
        return Scan(tuple(gpus), driver, tuple(faults), xids, ecc_errors, traits)

    def _watch(self, handle: Any, uuid: str) -> None:
        if self._watched.get(_address(handle)) == uuid:
            return
        # A card without events is still a good card.
        with contextlib.suppress(pynvml.NVMLError):
            if self._events is None:
                self._events = pynvml.nvmlEventSetCreate()
            kind = pynvml.nvmlEventTypeXidCriticalError
            if pynvml.nvmlDeviceGetSupportedEventTypes(handle) & kind:
                pynvml.nvmlDeviceRegisterEvents(handle, kind, self._events)
            self._watched[_address(handle)] = uuid

    def _xids(self) -> tuple[tuple[str, int], ...]:
        found = []
        # A timeout means that none is left. Any other error names no card, so it fails none.
        with contextlib.suppress(pynvml.NVMLError):
            for _ in range(_MAX_EVENTS_PER_SCAN if self._watched else 0):
                event = pynvml.nvmlEventSetWait(self._events, 0)
                if uuid := self._watched.get(_address(event.device)):
                    found.append((uuid, int(event.eventData)))
        return tuple(found)

    def _read(self, handle: Any) -> tuple[Gpu, Counter[str]]:
        """A card, and how many NVLinks lead to each other bus ID."""
        uuid = pynvml.nvmlDeviceGetUUID(handle)
        minor = _optional(pynvml.nvmlDeviceGetMinorNumber, handle)
        memory = _usable_memory(handle)
        bus = _bus_id(_optional(pynvml.nvmlDeviceGetPciInfo, handle))
        peers, switch_links = _nvlinks(handle)
        gpu = Gpu(
            uuid=uuid,
            minor=UNKNOWN_MINOR if minor is None else minor,
            model=model_name(_optional(pynvml.nvmlDeviceGetName, handle) or ""),
            memory_bytes=memory,
            note="" if memory else UNKNOWN_SIZE,
            numa_node=pci.numa_node(self._sysfs, bus),
            pcie_id=pci.root_port(self._sysfs, bus),
            bus_id=bus,
            nvswitch_links=switch_links,
        )
        return gpu, peers


def _optional(call: Callable[..., Any], *arguments: object) -> Any:
    """The call's result, or None where this card or driver does not support it."""
    try:
        return call(*arguments)
    except pynvml.NVMLError as error:
        if error.value in _UNSUPPORTED:
            return None
        raise


def _address(handle: Any) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value


def _ecc_errors(handle: Any) -> int | None:
    kind = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC
    count = _optional(pynvml.nvmlDeviceGetTotalEccErrors, handle, *kind)
    return None if count is None else int(count)


def _usable_memory(handle: Any) -> int:
    if memory := _optional(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2):
        return max(0, int(memory.total - memory.reserved))
    # Older drivers count their reserve as used, where it cannot be told from workloads.
    memory = _optional(pynvml.nvmlDeviceGetMemoryInfo, handle)
    return int(memory.total) if memory else 0


def _total_mebibytes(handle: Any) -> int:
    memory = _optional(pynvml.nvmlDeviceGetMemoryInfo, handle)
    return int(memory.total) // MI if memory else 0


def _bus_id(info: Any) -> str:
    return pci.bus_id(info.busId) if info else ""


def _nvlinks(handle: Any) -> tuple[Counter[str], int]:
    peers: Counter[str] = Counter()
    switch_links = 0
    for link in range(pynvml.NVML_NVLINK_MAX_LINKS):
        if not _optional(pynvml.nvmlDeviceGetNvLinkState, handle, link):
            continue
        kind = _optional(pynvml.nvmlDeviceGetNvLinkRemoteDeviceType, handle, link)
        if kind == pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH:
            switch_links += 1
        else:
            peers[_bus_id(_optional(pynvml.nvmlDeviceGetNvLinkRemotePciInfo, handle, link))] += 1
    return peers, switch_links


def _by_uuid(peers: Counter[str], uuids: dict[str, str]) -> tuple[tuple[str, int], ...]:
    return tuple(sorted((uuids[bus], count) for bus, count in peers.items() if bus in uuids))
