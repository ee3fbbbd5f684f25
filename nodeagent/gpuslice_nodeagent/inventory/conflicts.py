"""Cards that another device plugin offers too. We leave those to it.

The kubelet's checkpoint lists every plugin's IDs, and keeps a departed plugin's for five minutes.
So a plugin that merely restarts does not make its cards change hands.
"""

import asyncio
import re
import time
from collections.abc import Collection, Iterable, Mapping

from gpuslice.domain.inventory import Gpu
from gpuslice.domain.names import GPU_SHARED
from gpuslice_nodeagent.inventory.monitor import Monitor
from gpuslice_nodeagent.kubelet.checkpoint import CheckpointError, read_device_ids
from gpuslice_nodeagent.kubelet.device_ids import slot_ids
from gpuslice_nodeagent.kubelet.manager import PluginManager
from gpuslice_nodeagent.pods.watch import NodePods

_POLL_SECONDS = 1
# A restarted kubelet lists no IDs for a plugin until that has registered again.
_LINGER_SECONDS = 60
# NVIDIA's plugin, HAMi and vgpu-manager put the UUID in each ID. GKE's names the device node.
_UUID = re.compile(r"GPU-[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_DEVICE_NODE = re.compile(r"nvidia([0-9]{1,3})(?:/vgpu[0-9]+)?")


def find_conflicts(
    gpus: Iterable[Gpu], offered: Mapping[str, Collection[str]], ours: Mapping[str, frozenset[str]]
) -> set[tuple[str, str]]:
    """(UUID, resource) for each card behind an ID that we never offered."""
    uuids = {name: gpu.uuid for gpu in gpus for name in (gpu.uuid, str(gpu.minor))}
    return {
        (uuids[card], resource)
        for resource, ids in offered.items()
        for device in set(ids) - ours.get(resource, frozenset())
        if (card := _card_behind(device)) in uuids
    }


def _card_behind(device: str) -> str:
    if device.startswith("MIG-"):
        return ""
    if node := _DEVICE_NODE.fullmatch(device):
        return node[1]
    uuid = _UUID.search(device)
    return uuid[0] if uuid else ""


class PluginConflicts:
    def __init__(self, monitor: Monitor, plugins: PluginManager, pods: NodePods) -> None:
        self._monitor = monitor
        self._plugins = plugins
        self._pods = pods
        self._seen: dict[tuple[str, str], float] = {}

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            self.refresh()

    def refresh(self) -> None:
        try:
            offered = read_device_ids(self._plugins.paths.checkpoint, self._pods.may_be_live)
        except CheckpointError as error:
            self._monitor.report("checkpoint", [f"{error}; restart the kubelet"])
            return
        self._monitor.report("checkpoint", [])
        now, before = time.monotonic(), set(self._seen)
        gpus = self._monitor.inventory.gpus
        # Slots are known without the record of offers, which may have been deleted.
        slots = frozenset(slot for gpu in gpus for slot in slot_ids(gpu.uuid))
        found = find_conflicts(gpus, offered, self._plugins.ids | {GPU_SHARED: slots})
        self._seen = {
            conflict: seen for conflict, seen in self._seen.items() if now - seen < _LINGER_SECONDS
        } | dict.fromkeys(found, now)
        if self._seen.keys() == before:
            return
        reasons = {
            uuid: f"another device plugin offers it as {resource}"
            for uuid, resource in sorted(self._seen)
        }
        self._monitor.withhold("plugin-conflicts", reasons)
        self._monitor.report(
            "plugin-conflicts",
            (
                f"another device plugin offers {uuid} as {resource}, so gpuslice does not sell it; "
                "remove that plugin from this node and let its pods end"
                for uuid, resource in self._seen
            ),
        )
