"""Processes on a node's simulated cards, for pods that no kubelet runs.

The real agent meters them. It finds their containers in a stand-in for /proc, and in a status and a
checkpoint that are written here as a kubelet would write them.
"""

import hashlib
import json
from collections.abc import Container, Sequence
from pathlib import Path

from gpuslice.domain import names
from gpuslice.domain.allocation import Allocation, Grant, decode_allocation
from gpuslice.domain.quantity import GI
from gpuslice.kube.resources import DEVICES, PODS
from gpuslice.sim.cluster import ControlPlane
from gpuslice.sim.cluster.admin import Object
from gpuslice_nodeagent.kubelet.checkpoint import CheckpointEntry, encode_checkpoint
from gpuslice_nodeagent.kubelet.device_ids import slot_ids
from gpuslice_nodeagent.kubelet.paths import KubeletPaths
from gpuslice_nodeagent.pods.receipts import receipt


class SeemingUse:
    def __init__(self, plane: ControlPlane, node: str) -> None:
        self._admin, self._node = plane.admin, node
        self._proc = plane.directory / f"{node}-proc"
        self._conditions = plane.directory / f"{node}-conditions.json"
        self._kubelet = KubeletPaths(plane.directory / node)

    def agent_flags(self) -> list[str]:
        """For an agent that is about to start, with nothing on its cards."""
        self._proc.mkdir(exist_ok=True)
        self._kubelet.plugins.mkdir(parents=True, exist_ok=True)
        self._write([])
        files = f"--proc-root={self._proc}", f"--simulate-conditions={self._conditions}"
        times = "--meter-seconds=0.5", "--grace-seconds=1", "--report-seconds=2"
        return [f"--kubelet-dir={self._kubelet.root}", *files, *times]

    def show(self, uses: Sequence[tuple[Object, int, float]]) -> None:
        """Each is a bound pod, and the percent and GiB that it uses of each of its slices."""
        cards = self._admin.get(DEVICES.path(self._node))["spec"]["devices"]
        processes: dict[str, list[Object]] = {it["id"]: [] for it in cards}
        pid, entries = 0, []
        for pod, core, gibibytes in uses:
            metadata, statuses = pod["metadata"], []
            allocation = decode_allocation(metadata["annotations"][names.ALLOCATION])
            for grant in allocation.grants:
                entries.append(_checkpoint_entry(allocation, grant, pid))
                pid += 1
                identity = hashlib.sha256(
                    f"{metadata['uid']}/{grant.container}".encode()
                ).hexdigest()
                (self._proc / str(pid)).mkdir(exist_ok=True)
                (self._proc / str(pid) / "cgroup").write_text(f"0::/kubepods/{identity}\n")
                (self._proc / str(pid) / "pod").write_text(metadata["uid"])
                statuses.append({"name": grant.container, "containerID": f"simulated://{identity}"})
                process = {"pid": pid, "corePercent": core, "memoryBytes": int(gibibytes * GI)}
                for piece in grant.slices:
                    processes[piece.uuid].append(process)
            status = {"status": {"phase": "Running", "containerStatuses": statuses}}
            self._admin.patch(PODS.path(metadata["name"], metadata["namespace"], "status"), status)
        _replace(self._kubelet.checkpoint, encode_checkpoint(entries))
        self._write([{"minor": it["minor"], "processes": processes[it["id"]]} for it in cards])

    def end_all_but(self, uids: Container[str]) -> None:
        """End the processes of the other pods, as a kubelet does when a pod is deleted."""
        cards = json.loads(self._conditions.read_bytes())["cards"]
        pids = {int(it.name) for it in self._proc.iterdir() if (it / "pod").read_text() in uids}
        for card in cards:
            card["processes"] = [it for it in card["processes"] if it["pid"] in pids]
        self._write(cards)

    def _write(self, cards: Sequence[Object]) -> None:
        _replace(self._conditions, json.dumps({"version": 1, "cards": cards}).encode())


def _checkpoint_entry(allocation: Allocation, grant: Grant, slot: int) -> CheckpointEntry:
    """Only a container that the kubelet has been handed may burst, or be resized."""
    slots = frozenset(slot_ids(it.uuid)[slot] for it in grant.slices)
    note = receipt(allocation, grant.container)
    return CheckpointEntry(allocation.pod_uid, grant.container, slots, note, names.GPU_SHARED)


def _replace(path: Path, content: bytes) -> None:
    draft = path.with_suffix(".new")
    draft.write_bytes(content)
    draft.replace(path)
