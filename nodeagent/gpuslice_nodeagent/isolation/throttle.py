"""Holds opportunistic containers to the compute that their cards' owners leave, at each reading.

Only vgpu-manager's library takes a new limit while it runs. Under any other, such a pod is evicted.
"""

from contextlib import suppress
from pathlib import Path

from gpuslice_nodeagent.isolation import vgpu_config
from gpuslice_nodeagent.isolation.directories import ContainerDirectory
from gpuslice_nodeagent.metering.contention import loads_of
from gpuslice_nodeagent.metering.reading import ContainerKey, Reading
from gpuslice_nodeagent.node.latest import Latest


async def throttle_opportunists(readings: Latest[Reading], root: Path) -> None:
    async for reading in readings.follow():
        for key, percent in limits_for(reading).items():
            path = vgpu_config.config_path(ContainerDirectory(root, *key).path)
            # Without the file it is not throttled, and lasting contention has it evicted.
            with suppress(OSError):
                vgpu_config.set_compute(path, len(reading.containers[key].slices), percent)


def limits_for(reading: Reading) -> dict[ContainerKey, int]:
    """A container on several cards gets the limit of the busiest."""
    limits: dict[ContainerKey, int] = {}
    for load in loads_of(reading).values():
        for key, percent in load.limits().items():
            limits[key] = min(percent, limits.get(key, percent))
    return limits
