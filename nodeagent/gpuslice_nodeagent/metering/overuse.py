"""Names, and may evict, a container that stays over its memory grant."""

from collections.abc import Iterator

from cachetools import TTLCache
from prometheus_client import Counter

from gpuslice.domain.allocation import Slice
from gpuslice.domain.quantity import readable_bytes
from gpuslice.domain.reasons import Reason
from gpuslice.kube.api import Api, KubeError
from gpuslice.kube.events import EventRecorder
from gpuslice.kube.evictions import Cause, Evictor
from gpuslice.kube.objects import Pod
from gpuslice_nodeagent.metering.debounce import Debouncer
from gpuslice_nodeagent.metering.reading import ContainerKey, Reading
from gpuslice_nodeagent.node.latest import Latest
from gpuslice_nodeagent.settings.metering import MeterSettings

_RETRY_SECONDS = 30
_EVICTIONS = Counter("gpuslice_agent_evictions", "Pods evicted for using too much GPU memory.")


def over_grant(reading: Reading) -> Iterator[tuple[ContainerKey, Slice]]:
    for key, container in reading.containers.items():
        for piece in container.granted:
            use = reading.use(container, piece.uuid)
            # A grant of no bytes is the whole of a card of unknown size.
            if use is not None and 0 < piece.memory_bytes < use.memory_bytes:
                yield key, piece


async def watch_overuse(
    api: Api, readings: Latest[Reading], events: EventRecorder, settings: MeterSettings
) -> None:
    debouncer = Debouncer[tuple[ContainerKey, Slice]](settings.grace_seconds)
    evictor = Evictor(api, events)
    told: set[tuple[ContainerKey, Slice]] = set()
    tried: TTLCache[str, bool] = TTLCache(4096, _RETRY_SECONDS)
    async for reading in readings.follow():
        overusing = debouncer.settled(over_grant(reading), reading.at)
        for key, piece in overusing:
            container = reading.containers[key]
            pod = container.pod.metadata
            if (key, piece) not in told:
                used = readable_bytes(reading.cards[piece.uuid].granted[key].memory_bytes)
                message = (
                    f"container {container.name} uses {used} of {piece.uuid}, "
                    f"and was granted {readable_bytes(piece.memory_bytes)}"
                )
                events.warn("Pod", pod, "GpuMemoryOverGrant", message)
            if settings.evict and not pod.deletion_timestamp and pod.uid not in tried:
                tried[pod.uid] = True
                await _evict(evictor, container.pod, events)
        told = overusing


async def _evict(evictor: Evictor, pod: Pod, events: EventRecorder) -> None:
    try:
        await evictor.evict([(pod, Cause(reason=Reason.OVER_GRANT))], lambda _: _EVICTIONS.inc())
    except KubeError as error:
        events.warn("Pod", pod.metadata, "GpuEvictionFailed", f"not evicted yet: {error}")
