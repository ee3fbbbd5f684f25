"""MIG on real cards. Profiles and their placements are whatever NVML says."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import pynvml

from gpuslice.domain.sharing.geometry import Piece, Profile
from gpuslice.domain.sharing.profiles import is_profile, profile_name
from gpuslice_nodeagent.hardware.mig import Instance, InstancesHidden, MigCard, MigError

# Answers that mean "there is no such thing".
_ABSENT = frozenset(
    {
        pynvml.NVML_ERROR_NOT_SUPPORTED,
        pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
        pynvml.NVML_ERROR_INVALID_ARGUMENT,
        pynvml.NVML_ERROR_NOT_FOUND,
    }
)
_MAX_LISTED = 64


class NvmlMig:
    """NVML must have been started."""

    def read(self, card: str) -> MigCard:
        with _opened(card, "read the MIG state of") as handle:
            modes = _if_any(pynvml.nvmlDeviceGetMigMode, handle)
            if modes is None:
                return MigCard()
            try:
                found = _described(handle, enabled=bool(modes[0]))
            except pynvml.NVMLError as error:
                if not modes[0]:
                    raise
                denied = error.value == pynvml.NVML_ERROR_NO_PERMISSION
                fix = "run the agent privileged" if denied else "reset the card"
                raise InstancesHidden(
                    f"MIG is on, and NVML does not list the instances: {error}; {fix}"
                ) from None
            if found.enabled and not found.profiles:
                raise InstancesHidden(
                    "MIG is on, and this driver lacks the calls that list the instances; "
                    "upgrade the driver, or turn MIG off"
                )
            return found

    def set_enabled(self, card: str, enabled: bool) -> None:
        verb = f"turn MIG {'on' if enabled else 'off'} for"
        with _opened(card, verb) as handle:
            if _is_before_hopper(handle):
                raise MigError(
                    f"cannot {verb} {card}: before Hopper that needs a reset; "
                    f"run nvidia-smi -i {card} -mig {int(enabled)}, and reset the card"
                )
            if status := pynvml.nvmlDeviceSetMigMode(handle, int(enabled)):
                # Left pending, the change would happen by surprise at the next reset.
                pynvml.nvmlDeviceSetMigMode(handle, int(not enabled))
                raise MigError(
                    f"cannot {verb} {card}: {pynvml.NVMLError(status)}; stop what has the card "
                    "open, or change the mode with nvidia-smi and reset the card"
                )

    def create(self, card: str, piece: Piece) -> None:
        with _opened(card, f"create {piece.profile} on") as handle:
            kind = _kinds(handle).get(piece.profile)
            profile = kind and _profile(handle, piece.profile, kind)
            if not (kind and profile):
                raise MigError(f"{card} has no profile {piece.profile}")
            placement = pynvml.c_nvmlGpuInstancePlacement_t(piece.start, profile.size)
            instance = pynvml.nvmlDeviceCreateGpuInstanceWithPlacement(
                handle, kind.id, ctypes.byref(placement)
            )
            try:
                pynvml.nvmlGpuInstanceCreateComputeInstance(instance, _spanning(instance).id)
            except pynvml.NVMLError:
                pynvml.nvmlGpuInstanceDestroy(instance)
                raise

    def destroy(self, card: str, piece: Piece) -> None:
        with _opened(card, f"destroy {piece.profile} on") as handle:
            for found, _, instance in list(_gpu_instances(handle, _kinds(handle))):
                if found == piece:
                    for kind in _compute_kinds(instance):
                        for compute in _compute_instances(instance, kind):
                            pynvml.nvmlComputeInstanceDestroy(compute)
                    pynvml.nvmlGpuInstanceDestroy(instance)


@contextmanager
def _opened(card: str, verb: str) -> Iterator[Any]:
    try:
        yield pynvml.nvmlDeviceGetHandleByUUID(card)
    except pynvml.NVMLError as error:
        raise MigError(f"cannot {verb} {card}: {error}") from None


def _described(handle: Any, *, enabled: bool) -> MigCard:
    kinds = _kinds(handle)
    profiles = (_profile(handle, name, kind) for name, kind in kinds.items())
    return MigCard(
        enabled=enabled,
        mode_is_fixed=_is_before_hopper(handle),
        profiles=tuple(filter(None, profiles)),
        instances=tuple(_instances(handle, kinds)) if enabled else (),
    )


def _is_before_hopper(handle: Any) -> bool:
    architecture = _if_any(pynvml.nvmlDeviceGetArchitecture, handle)
    return architecture is not None and architecture < pynvml.NVML_DEVICE_ARCH_HOPPER


def _if_any(call: Callable[..., Any], *arguments: object) -> Any:
    try:
        return call(*arguments)
    except pynvml.NVMLError as error:
        if error.value in _ABSENT:
            return None
        raise


def _listed(call: Callable[..., Any], item: Any, owner: Any, profile_id: int) -> list[Any]:
    items, count = (item * _MAX_LISTED)(), ctypes.c_uint(_MAX_LISTED)
    answered = _if_any(call, owner, profile_id, items, ctypes.byref(count)) is not None
    return list(items[: count.value]) if answered else []


def _kinds(handle: Any) -> dict[str, Any]:
    """NVML is asked by an enum, and later calls take the `id` in its answer."""
    kinds = {}
    for number in range(pynvml.NVML_GPU_INSTANCE_PROFILE_COUNT):
        kind = _if_any(pynvml.nvmlDeviceGetGpuInstanceProfileInfo, handle, number)
        if kind and is_profile(name := profile_name(kind.name)):
            kinds[name] = kind
    return kinds


def _profile(handle: Any, name: str, kind: Any) -> Profile | None:
    call = pynvml.nvmlDeviceGetGpuInstancePossiblePlacements
    places = _listed(call, pynvml.c_nvmlGpuInstancePlacement_t, handle, kind.id)
    if not places:
        return None
    starts = tuple(place.start for place in places)
    return Profile(name, kind.sliceCount, places[0].size, starts, kind.instanceCount)


def _gpu_instances(handle: Any, kinds: dict[str, Any]) -> Iterator[tuple[Piece, int, Any]]:
    for name, kind in kinds.items():
        call = pynvml.nvmlDeviceGetGpuInstances
        for instance in _listed(call, pynvml.c_nvmlGpuInstance_t, handle, kind.id):
            info = pynvml.nvmlGpuInstanceGetInfo(instance)
            yield Piece(name, info.placement.start), info.id, instance


def _compute_kinds(instance: Any) -> list[Any]:
    call = pynvml.nvmlGpuInstanceGetComputeInstanceProfileInfo
    shared = pynvml.NVML_COMPUTE_INSTANCE_ENGINE_PROFILE_SHARED
    numbers = range(pynvml.NVML_COMPUTE_INSTANCE_PROFILE_COUNT)
    return [kind for number in numbers if (kind := _if_any(call, instance, number, shared))]


def _spanning(instance: Any) -> Any:
    kinds = _compute_kinds(instance)
    if not kinds:
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
    return max(kinds, key=lambda kind: (kind.sliceCount, kind.multiprocessorCount))


def _compute_instances(instance: Any, kind: Any) -> list[Any]:
    call = pynvml.nvmlGpuInstanceGetComputeInstances
    return _listed(call, pynvml.c_nvmlComputeInstance_t, instance, kind.id)


def _instances(handle: Any, kinds: dict[str, Any]) -> Iterator[Instance]:
    devices = {}
    for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
        if device := _if_any(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, index):
            devices[pynvml.nvmlDeviceGetGpuInstanceId(device)] = index, device
    for piece, number, instance in _gpu_instances(handle, kinds):
        slices = kinds[piece.profile].sliceCount
        whole = (kind for kind in _compute_kinds(instance) if kind.sliceCount == slices)
        if number in devices and any(_compute_instances(instance, kind) for kind in whole):
            index, device = devices[number]
            yield Instance(
                piece=piece,
                gpu_instance=number,
                uuid=pynvml.nvmlDeviceGetUUID(device),
                compute_instance=pynvml.nvmlDeviceGetComputeInstanceId(device),
                index=index,
                memory_mib=kinds[piece.profile].memorySizeMB,
            )
        else:
            yield Instance(piece=piece, gpu_instance=number)
