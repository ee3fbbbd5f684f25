"""`doctor`'s check for cards that a DRA driver has too."""

from collections.abc import Iterable, Iterator

from gpuslice.kube import dra
from gpuslice.kube.api import Api
from gpuslice.kube.resources import Resource
from gpuslice.reports.base import listed
from gpuslice.reports.doctor.cluster_checks import check_listed
from gpuslice.reports.doctor.findings import Finding, fault, warning
from gpuslice.reports.snapshot import Snapshot, list_optional

_FIX = (
    "Keep the driver's GPU plugin or gpuslice's agent off that node. To use NVIDIA's driver only "
    "for ComputeDomains, set its chart's resources.gpus.enabled=false."
)


async def check_dra(api: Api, snapshot: Snapshot) -> list[Finding]:
    slices = []
    if prefix := await dra.served_prefix(api):
        slices = await list_optional(api, Resource(prefix, dra.SLICES), dra.ResourceSlice, snapshot)
    return [*clashes(snapshot, slices), *check_listed(snapshot, dra.SLICES)]


def clashes(snapshot: Snapshot, slices: Iterable[dra.ResourceSlice]) -> Iterator[Finding]:
    drivers = {uuid: device.driver for each in slices for device, uuid in each.cards()}
    for name in sorted(snapshot.devices):
        gpus = snapshot.state(name).gpus
        held = {card for it in snapshot.view.footprints_on(name).values() for card, _ in it.shares}
        for driver in sorted({drivers[gpu.uuid] for gpu in gpus if gpu.uuid in drivers}):
            theirs = [gpu for gpu in gpus if drivers.get(gpu.uuid) == driver]
            outcome = "so gpuslice has stopped selling there"
            if any(gpu.healthy for gpu in theirs):
                outcome = "and gpuslice sells there too"
            elif any(gpu.uuid in held for gpu in theirs):
                outcome = "where pods still hold slices. Those run on, and no more are sold"
            cards = listed([f"gpu-{gpu.minor}" for gpu in theirs], 8)
            yield fault(f"The DRA driver {driver} publishes {cards} of {name}, {outcome}.", _FIX)
        left = [gpu for gpu in gpus if dra.LEFT_TO_DRIVER in gpu.note and gpu.uuid not in drivers]
        if left:
            cards = listed([f"gpu-{gpu.minor}" for gpu in left], 8)
            yield warning(
                f"The agent of {name} has left {cards} to a DRA driver.",
                "A card returns once its ResourceSlice has been gone for a minute, and no "
                "ResourceClaim holds it.",
            )
