"""Takes a reading every few seconds, and puts what lasts on the Device."""

import asyncio
import contextlib
import time
from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace
from prometheus_client import REGISTRY

from gpuslice.domain import names
from gpuslice.domain.inventory import Control, Enforcement, Gpu, Inventory, Mode
from gpuslice_nodeagent.hardware.processes import Activity, ProcessSource
from gpuslice_nodeagent.inventory.monitor import Monitor
from gpuslice_nodeagent.kubelet.checkpoint import CheckpointEntry, CheckpointError, read_checkpoint
from gpuslice_nodeagent.kubelet.paths import KubeletPaths
from gpuslice_nodeagent.metering.audit import audit_hand_overs, audit_processes
from gpuslice_nodeagent.metering.cgroups import container_of, is_mps_server
from gpuslice_nodeagent.metering.debounce import DebouncedBytes, Debouncer
from gpuslice_nodeagent.metering.excess import DampedExcess, ExcessByCard, with_excess
from gpuslice_nodeagent.metering.metrics import UseCollector
from gpuslice_nodeagent.metering.reading import Reading, attribute, metered_containers
from gpuslice_nodeagent.node.latest import Latest
from gpuslice_nodeagent.node.state import StateFile
from gpuslice_nodeagent.pods.watch import NodePods
from gpuslice_nodeagent.settings.agent import AgentSettings


class Meter:
    def __init__(
        self,
        settings: AgentSettings,
        paths: KubeletPaths,
        monitor: Monitor,
        pods: NodePods,
        source: ProcessSource,
    ) -> None:
        self.readings = Latest(Reading())
        self.checkpoint: Sequence[CheckpointEntry] = ()
        """The slices' entries, as of the last reading."""
        self.watching = Enforcement()
        """What measuring alone does for a limit on this node."""
        self._entries: Sequence[CheckpointEntry] = ()
        self._node = settings.node_name
        self._settings = settings.metering
        self._pod_labels = settings.metrics.pod_labels
        self._paths = paths
        self._monitor = monitor
        self._pods = pods
        self._source = source
        self._file = StateFile(settings.state_path, "unmanaged.json", self._node, dict[str, int])
        grace = self._settings.grace_seconds
        self._unmanaged = DebouncedBytes(grace, self._file.load() or {})
        self._excess_file = StateFile(settings.state_path, "excess.json", self._node, ExcessByCard)
        self._excess = DampedExcess(grace, self._excess_file.load() or {})
        self._findings = Debouncer[str](grace)
        self._blind = Debouncer[str](grace)

    async def prepare(self) -> None:
        """Before the Device is first written, so that a restart does not change it."""
        activity = await self._monitor.watchdog.call(partial(self._source.read, self._metered()))
        self._update_enforcement(list(activity.values()))
        self._monitor.amend("unmanaged", self._with_unmanaged)

    async def run(self) -> None:
        collector = UseCollector(
            self._node,
            self._pods,
            lambda: (self._monitor.inventory, self.readings.value),
            self._pod_labels,
        )
        REGISTRY.register(collector)
        try:
            await self._pods.synced.wait()
            while True:
                await self._measure()
                collector.record(self._settings.interval_seconds)
                await asyncio.sleep(self._settings.interval_seconds)
        finally:
            REGISTRY.unregister(collector)

    async def _measure(self) -> None:
        read = partial(self._read, self._metered())
        activity, container_ids, servers = await self._monitor.watchdog.call(read)
        # The watch for plugin conflicts reports a checkpoint that cannot be read.
        with contextlib.suppress(CheckpointError):
            self._entries = read_checkpoint(self._paths.checkpoint)
        self.checkpoint = [entry for entry in self._entries if entry.resource == names.GPU_SHARED]
        pods, now = self._pods.live.value, time.monotonic()
        containers = metered_containers(pods, self._entries, self._monitor.inventory)
        cards = attribute(activity, container_ids, list(containers.values()), servers)
        reading = Reading(now, containers, cards)

        blind = self._blind.settled(
            (uuid for uuid, card in reading.cards.items() if card.unseen), now
        )
        self._update_enforcement([seen for uuid, seen in activity.items() if uuid not in blind])
        kept = self._unmanaged.shown
        measured = dict.fromkeys(kept, 0) | {
            uuid: reading.kept_from_new_pods(uuid, kept.get(uuid, 0)) for uuid in reading.cards
        }
        self._unmanaged.update(measured, now)
        self._file.save(self._unmanaged.shown)
        before = self._excess.shown
        self._excess.update(reading)
        if before or self._excess.shown:
            self._excess_file.save(self._excess.shown)
        findings = (*audit_hand_overs(pods, self.checkpoint), *audit_processes(reading))
        self._monitor.report("audit", self._findings.settled(findings, now))
        self.readings.set(reading)

    def _metered(self) -> list[Gpu]:
        # A replica has no size to keep to, and the hardware holds a MIG instance to its own.
        modes = (Mode.SLICES, Mode.DRAINING, Mode.MPS)
        return [gpu for gpu in self._monitor.inventory.gpus if gpu.mode in modes]

    def _read(
        self, gpus: Sequence[Gpu]
    ) -> tuple[dict[str, Activity], dict[int, str | None], set[int]]:
        activity = self._source.read(gpus)
        pids = {process.pid for seen in activity.values() for process in seen.processes}
        proc = self._settings.proc_root
        container_ids = {pid: container_of(proc, pid) for pid in pids}
        return activity, container_ids, {pid for pid in pids if is_mps_server(proc, pid)}

    def _update_enforcement(self, cards: Sequence[Activity]) -> None:
        memory = len(cards) >= max(1, sum(gpu.healthy for gpu in self._metered()))
        compute = memory and all(card.core_known for card in cards)
        self.watching = Enforcement(
            memory=Control.WATCHED if memory else Control.COUNTED,
            compute=Control.WATCHED if compute else Control.COUNTED,
        )

    def _with_unmanaged(self, inventory: Inventory) -> Inventory:
        shown = self._unmanaged.shown
        gpus = (replace(gpu, unmanaged_bytes=shown.get(gpu.uuid, 0)) for gpu in inventory.gpus)
        return replace(inventory, gpus=with_excess(gpus, self._excess.shown))
