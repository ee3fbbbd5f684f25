"""What is in use on the node, by the API server's, the kubelet's and our own account."""

from collections.abc import Iterator

from cachetools import TTLCache

from gpuslice.domain import names
from gpuslice.domain.allocation import peak_shares
from gpuslice.domain.inventory import Gpu
from gpuslice.domain.koordinator_record import minor_key
from gpuslice.domain.sharing.geometry import Layout
from gpuslice.kube.pods import containers_of, footprint_on_node, resources_of
from gpuslice_nodeagent.kubelet.checkpoint import CheckpointEntry, read_checkpoint
from gpuslice_nodeagent.kubelet.device_ids import device_of
from gpuslice_nodeagent.kubelet.paths import KubeletPaths
from gpuslice_nodeagent.kubelet.pod_resources import held_devices
from gpuslice_nodeagent.pods.receipts import handed_out
from gpuslice_nodeagent.pods.watch import NodePods
from gpuslice_nodeagent.sharing.modes import CardState
from gpuslice_nodeagent.sharing.units import Key

# Longer than the kubelet takes to checkpoint a container once Allocate has answered.
_HANDING_SECONDS = 5
_EVERY_CARD = "*"


class DeviceUsage:
    """The queries never wait, so nothing can be handed out between one and what it decides."""

    def __init__(self, paths: KubeletPaths, pods: NodePods) -> None:
        self._paths = paths
        self._pods = pods
        self._listed: set[Key] = set()
        self._entries: list[CheckpointEntry] = []
        self._handed: TTLCache[Key, bool] = TTLCache(65_536, _HANDING_SECONDS)

    async def refresh(self) -> None:
        """Raises PodResourcesError and CheckpointError."""
        socket = self._paths.pod_resources
        self._listed = await held_devices(socket) if socket.exists() else set()
        # Only the checkpoint has what init containers hold.
        self._entries = read_checkpoint(self._paths.checkpoint)

    async def confirm(self) -> None:
        """Refresh with a consistent pod list too, before a step that cannot be taken back."""
        await self.refresh()
        await self._pods.read()

    def hand_out(self, key: Key) -> None:
        self._handed[key] = True

    def held(self) -> set[Key]:
        stored = {(it.resource, device) for it in self._live() for device in it.device_ids}
        return self._listed | stored | set(self._handed)

    def holders(self, state: CardState) -> set[str]:
        """The UIDs of the pods that hold the card's units."""
        keys = {unit.key for unit in state.units}
        return {
            entry.pod_uid
            for entry in self._live()
            if any((entry.resource, device) in keys for device in entry.device_ids)
        }

    def has_run(self, key: Key) -> bool:
        """Whether a container that holds the unit has ever been started."""
        live = self._pods.live.value
        return any(
            entry.container in live[entry.pod_uid].stored.container_ids
            for entry in self._entries
            if entry.pod_uid in live and entry.resource == key[0] and key[1] in entry.device_ids
        )

    def arriving(self) -> set[str]:
        """The resources of pods that are bound here and not yet admitted."""
        return {
            resource
            for record in self._pods.live.value.values()
            if not record.pod.started
            for container, _ in containers_of(record.stored)
            for resource in resources_of(container)
        }

    def used(self, state: CardState) -> Layout:
        held = self.held()
        devices = {device_of(device) for _, device in held}
        return Layout(
            [unit.piece for unit in state.units if unit.piece and unit.key in held]
            + [instance.piece for instance in state.instances if instance.uuid in devices]
        )

    def is_busy(self, gpu: Gpu, state: CardState) -> bool:
        # A slot's ID says nothing of the card that its container was given.
        devices = {device_of(it) for resource, it in self.held() if resource != names.GPU_SHARED}
        if devices & {gpu.uuid, *(instance.uuid for instance in state.instances)}:
            return True
        return not {gpu.uuid, minor_key(gpu.minor), _EVERY_CARD}.isdisjoint(self._sliced_cards())

    def _live(self) -> Iterator[CheckpointEntry]:
        for entry in self._entries:
            listed = any((entry.resource, device) in self._listed for device in entry.device_ids)
            if listed or self._pods.may_be_live(entry.pod_uid):
                yield entry

    def _sliced_cards(self) -> Iterator[str]:
        for record in self._pods.live.value.values():
            if not isinstance(record.allocation, str):
                yield from peak_shares(record.allocation.grants)
                continue
            footprint = footprint_on_node(record.stored)
            yield from [_EVERY_CARD] if footprint.fault else (card for card, _ in footprint.shares)
        for entry in self._live():
            if allocation := handed_out(entry):
                yield from peak_shares(allocation.grants)
