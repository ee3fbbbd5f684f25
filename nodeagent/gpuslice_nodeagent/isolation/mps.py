"""Slices as clients of one MPS daemon, since a container can reach only one."""

from collections.abc import Iterable
from pathlib import Path

from gpuslice.domain.inventory import Mode
from gpuslice_nodeagent.inventory.monitor import Monitor
from gpuslice_nodeagent.isolation.manager import provider_of
from gpuslice_nodeagent.isolation.provider import IsolatedContainer, Provider
from gpuslice_nodeagent.kubelet.edits import ContainerEdits
from gpuslice_nodeagent.kubelet.plugin import Refused
from gpuslice_nodeagent.metering.meter import Meter
from gpuslice_nodeagent.mps.daemon import MpsDaemon
from gpuslice_nodeagent.mps.files import DaemonFiles, DaemonRequest, MpsError, load, mps_root
from gpuslice_nodeagent.pods.watch import NodePods
from gpuslice_nodeagent.settings.isolation import MPS

_NAME = "slices"


class MpsSlices(Provider):
    name = MPS
    variables = ("CUDA_MPS_",)
    paths = ("/var/run/nvidia-mps", "/run/nvidia-mps")

    def __init__(self, state: Path) -> None:
        self._daemon = MpsDaemon(state, _NAME)
        self._request = DaemonFiles(mps_root(state) / _NAME).request
        self._cards: tuple[str, ...] = ()

    async def run(self, monitor: Monitor, meter: Meter, pods: NodePods, *, in_use: bool) -> None:
        """Runs under every provider, to stop a daemon that an earlier agent asked for."""
        async for reading in meter.readings.follow():
            if not reading.at:
                continue
            sliced = {gpu.uuid for gpu in monitor.inventory.gpus if gpu.mode is Mode.SLICES}
            wanted = sliced & monitor.faultless if in_use else set()
            has_clients = any(
                provider_of(entry) == MPS and pods.may_be_live(entry.pod_uid)
                for entry in meter.checkpoint
            )
            try:
                held = set(self._sync(wanted, has_clients=has_clients))
            except MpsError as error:
                monitor.report("mps-slices", [f"{error}; mend or remove that file"])
                continue
            monitor.report("mps-slices", [])
            # The daemon has its cards to itself, so one of ours must be in it and no other may.
            unusable = wanted - held if in_use else held
            reason = "the MPS daemon must restart, which waits for this node's MPS pods to end"
            monitor.withhold("mps-slices", dict.fromkeys(unusable, reason))

    def _sync(self, wanted: Iterable[str], *, has_clients: bool) -> tuple[str, ...]:
        """The cards that the daemon has. A change restarts it, so that waits for its clients."""
        request = load(self._request, DaemonRequest)
        cards = request.cards if request and has_clients else tuple(sorted(wanted))
        if cards:
            self._daemon.request(cards)
        elif request:
            self._daemon.release()
        self._cards = cards
        return cards

    async def container_edits(self, target: IsolatedContainer) -> ContainerEdits:
        sizes = [piece.memory_bytes for piece in target.slices]
        return self._daemon.client_edits(sizes, target.slices[0].core)

    async def check(self, target: IsolatedContainer) -> None:
        for piece in target.slices:
            if piece.uuid not in self._cards:
                raise Refused(f"the MPS daemon does not have {piece.uuid} yet")
        if reason := await self._daemon.objection():
            raise Refused(reason)
