"""Processes on a node's simulated cards, for pods that no kubelet runs.

The real agent meters them. It finds their containers in a stand-in for /proc, and in a status that
is written here as a kubelet would write it.
"""

import hashlib
import json
from collections.abc import Sequence

from gpuslice.domain import names
from gpuslice.domain.allocation import decode_allocation
from gpuslice.domain.quantity import GI
from gpuslice.kube.resources import DEVICES, PODS
from gpuslice.sim.cluster import ControlPlane
from gpuslice.sim.cluster.admin import Object


class SeemingUse:
    def __init__(self, plane: ControlPlane, node: str) -> None:
        self._admin, self._node = plane.admin, node
        self._proc = plane.directory / f"{node}-proc"
        self._conditions = plane.directory / f"{node}-conditions.json"

    def agent_flags(self) -> list[str]:
        """For an agent that is about to start, with nothing on its cards."""
        self._proc.mkdir(exist_ok=True)
        self._write([])
        files = f"--proc-root={self._proc}", f"--simulate-conditions={self._conditions}"
        return [*files, "--meter-seconds=0.5", "--report-seconds=2"]

    def show(self, uses: Sequence[tuple[Object, int, float]]) -> None:
        """Each is a bound pod, and the percent and GiB that it uses of each of its slices."""
        cards = self._admin.get(DEVICES.path(self._node))["spec"]["devices"]
        processes: dict[str, list[Object]] = {it["id"]: [] for it in cards}
        pid = 0
        for pod, core, gibibytes in uses:
            metadata, statuses = pod["metadata"], []
            for grant in decode_allocation(metadata["annotations"][names.ALLOCATION]).grants:
                pid += 1
                identity = hashlib.sha256(
                    f"{metadata['uid']}/{grant.container}".encode()
                ).hexdigest()
                (self._proc / str(pid)).mkdir(exist_ok=True)
                (self._proc / str(pid) / "cgroup").write_text(f"0::/kubepods/{identity}\n")
                statuses.append({"name": grant.container, "containerID": f"simulated://{identity}"})
                process = {"pid": pid, "corePercent": core, "memoryBytes": int(gibibytes * GI)}
                for piece in grant.slices:
                    processes[piece.uuid].append(process)
            status = {"status": {"phase": "Running", "containerStatuses": statuses}}
            self._admin.patch(PODS.path(metadata["name"], metadata["namespace"], "status"), status)
        self._write([{"minor": it["minor"], "processes": processes[it["id"]]} for it in cards])

    def _write(self, cards: Sequence[Object]) -> None:
        draft = self._conditions.with_suffix(".new")
        draft.write_text(json.dumps({"version": 1, "cards": cards}))
        draft.replace(self._conditions)
