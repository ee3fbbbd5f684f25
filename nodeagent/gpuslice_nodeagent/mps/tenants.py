"""Warn when MPS clients of several namespaces meet on a node.

A client reaches its server through files in /dev/shm, and CUDA has no setting for another place.
So each can read, and fill, the shared memory of the others.
"""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from gpuslice.domain.inventory import Inventory
from gpuslice.kube.events import EventRecorder
from gpuslice.kube.objects import Metadata
from gpuslice_nodeagent.inventory.monitor import Monitor
from gpuslice_nodeagent.kubelet.checkpoint import CheckpointEntry, CheckpointError, read_checkpoint
from gpuslice_nodeagent.mps.commands import PIPE_ENV
from gpuslice_nodeagent.mps.files import mps_root
from gpuslice_nodeagent.pods.watch import NodePods

_FIX = "give each namespace its own MPS nodes, or use slices without MPS, or MIG"
_MOST_NAMED = 5


def mixed_clients(
    checkpoint: Iterable[CheckpointEntry], pods: Mapping[str, Metadata]
) -> list[Metadata]:
    """The MPS clients among the live `pods`, which are by UID, unless they have one namespace."""
    uids = {entry.pod_uid for entry in checkpoint if PIPE_ENV in entry.envs}
    clients = [pods[uid] for uid in sorted(uids & pods.keys())]
    return clients if len({pod.namespace for pod in clients}) > 1 else []


async def warn_of_mixed_clients(
    state_dir: Path, checkpoint: Path, monitor: Monitor, pods: NodePods, events: EventRecorder
) -> None:
    told: set[str] = set()
    async for live in pods.live.follow():
        if not mps_root(state_dir).exists():
            continue
        with suppress(CheckpointError):  # The search for other plugins reports that.
            known = {uid: record.stored.metadata for uid, record in live.items()}
            clients = mixed_clients(read_checkpoint(checkpoint), known)
            # A tenant is not told who the others are.
            message = f"Under MPS, this pod shares /dev/shm with another namespace's pods; {_FIX}"
            for pod in (it for it in clients if it.uid not in told):
                events.warn("Pod", pod, "SharedMemoryExposed", message)
            if told != (told := {pod.uid for pod in clients}):
                namespaces = sorted({pod.namespace for pod in clients})
                monitor.amend("mps-tenants", partial(_with_warning, namespaces))


def _with_warning(namespaces: list[str], inventory: Inventory) -> Inventory:
    if not namespaces:
        return inventory
    named = ", ".join(namespaces[:_MOST_NAMED]) + " and more" * (len(namespaces) > _MOST_NAMED)
    warning = f"MPS containers of the namespaces {named} share one /dev/shm; {_FIX}"
    return replace(inventory, warnings=(*inventory.warnings, warning))
