"""Read what pods' resource claims depend on."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from gpuslice.kube import dra
from gpuslice.kube.api import Api
from gpuslice.kube.fit.device_claims import DeviceClaims
from gpuslice.kube.objects import KubeObject
from gpuslice.kube.resources import Resource
from gpuslice.reports.snapshot import Snapshot, list_optional

T = TypeVar("T", bound=KubeObject)


async def read_device_claims(
    api: Api,
    snapshot: Snapshot,
    declared: Callable[[str, type[Any]], Iterable[Any]] = lambda kind, shape: (),
) -> DeviceClaims | None:
    """None if we may not know, or if DRA is off: the API server then drops a pod's claims.

    `declared` gives a file's objects of a kind, which count as applied.
    """
    if (prefix := await dra.served_prefix(api)) is None:
        return None

    async def read(plural: str, kind: str, shape: type[T]) -> list[T]:
        stored = await list_optional(api, Resource(prefix, plural), shape, snapshot)
        new = declared(kind, shape)
        # Applying a claim again leaves its allocation.
        both = (*new, *stored) if plural == dra.CLAIMS else (*stored, *new)
        return list({it.metadata.key: it for it in both}.values())

    claims = DeviceClaims(
        await read(dra.SLICES, "ResourceSlice", dra.ResourceSlice),
        await read(dra.CLASSES, "DeviceClass", dra.DeviceClass),
        await read(dra.CLAIMS, "ResourceClaim", dra.ResourceClaim),
        await read(dra.TEMPLATES, "ResourceClaimTemplate", dra.ClaimTemplate),
    )
    return None if snapshot.forbidden & dra.KINDS else claims
