"""Names a container that stays over its memory grant, in an event and for the extender."""

from collections.abc import Callable, Iterator

from prometheus_client import Counter

from gpuslice.domain import names
from gpuslice.domain.allocation import Slice
from gpuslice.domain.quantity import readable_bytes
from gpuslice.kube.events import EventRecorder
from gpuslice.runtime.process import run_together
from gpuslice_nodeagent.inventory.monitor import Monitor
from gpuslice_nodeagent.kubelet.checkpoint import CheckpointEntry
from gpuslice_nodeagent.metering.debounce import Debouncer
from gpuslice_nodeagent.metering.lasting import NO_BURSTS, Bursts, LastingExcess
from gpuslice_nodeagent.metering.meter import Meter
from gpuslice_nodeagent.metering.reading import ContainerKey, Reading
from gpuslice_nodeagent.pods.watch import NodePods
from gpuslice_nodeagent.settings.metering import MeterSettings

_EVICTIONS = Counter("gpuslice_agent_evictions", "Pods evicted while they stayed over their grant.")


def over_grant(
    reading: Reading, bursts: Bursts = NO_BURSTS
) -> Iterator[tuple[ContainerKey, Slice]]:
    """A burst is no fault while it is within its limit."""
    for key, container in reading.containers.items():
        for piece in container.granted:
            use = reading.use(container, piece.uuid)
            # A grant of no bytes is the whole of a card of unknown size.
            burst = bursts.get((key, piece.uuid))
            if (
                use is not None
                and 0 < (burst.limit_bytes if burst else piece.memory_bytes) < use.memory_bytes
            ):
                yield key, piece


class OveruseWatch:
    def __init__(
        self,
        monitor: Monitor,
        events: EventRecorder,
        settings: MeterSettings,
        bursts: Callable[[], Bursts],
    ) -> None:
        """After `Meter.prepare`, to whose list of excesses it adds."""
        self._monitor = monitor
        self._events = events
        self._bursts = bursts
        self._debouncer = Debouncer[tuple[ContainerKey, Slice]](settings.grace_seconds)
        self._lasting = LastingExcess(settings)
        monitor.amend("lasting", self._lasting.added_to)

    async def run(
        self, meter: Meter, pods: NodePods, is_limited: Callable[[CheckpointEntry], bool]
    ) -> None:
        await run_together(self._follow(meter, is_limited), self._count_evictions(pods))

    async def _follow(self, meter: Meter, is_limited: Callable[[CheckpointEntry], bool]) -> None:
        told: set[tuple[ContainerKey, Slice]] = set()
        async for reading in meter.readings.follow():
            limited = {(it.pod_uid, it.container) for it in meter.checkpoint if is_limited(it)}
            self._lasting.update(reading, limited, self._bursts())
            self._monitor.amend("lasting", self._lasting.added_to)
            overusing = self._debouncer.settled(over_grant(reading, self._bursts()), reading.at)
            for key, piece in overusing - told:
                self._warn(reading, key, piece)
            told = overusing

    def _warn(self, reading: Reading, key: ContainerKey, piece: Slice) -> None:
        container = reading.containers[key]
        used = readable_bytes(reading.cards[piece.uuid].granted[key].memory_bytes)
        message = (
            f"container {container.name} uses {used} of {piece.uuid}, "
            f"and was granted {readable_bytes(piece.memory_bytes)}"
        )
        self._events.warn("Pod", container.pod.metadata, "GpuMemoryOverGrant", message)

    async def _count_evictions(self, pods: NodePods) -> None:
        """When a pod has gone with the extender's stamp: it may never be seen terminating."""
        going: set[str] = set()
        async for live in pods.live.follow():
            _EVICTIONS.inc(len(going - live.keys()))
            going = {
                uid
                for uid in (going | self._lasting.pods) & live.keys()
                if names.EVICTING in live[uid].stored.metadata.annotations
            }
