"""Tells each pod, once, that its card has left service."""

from gpuslice.domain.allocation import peak_shares
from gpuslice.kube.events import EventRecorder
from gpuslice_nodeagent.inventory.monitor import Monitor
from gpuslice_nodeagent.node.latest import follow_any
from gpuslice_nodeagent.pods.watch import NodePods


async def warn_affected_pods(monitor: Monitor, pods: NodePods, events: EventRecorder) -> None:
    told: set[tuple[str, str]] = set()
    async for _ in follow_any(monitor.latest, pods.live):
        failed = {gpu.uuid: gpu.note for gpu in monitor.inventory.gpus if not gpu.healthy}
        due = {
            (uid, f"GPU {uuid} is out of service: {failed[uuid]}")
            for uid, record in pods.live.value.items()
            if not isinstance(record.allocation, str)
            for uuid in peak_shares(record.allocation.grants).keys() & failed.keys()
        }
        for uid, message in due - told:
            events.warn("Pod", pods.live.value[uid].stored.metadata, "GpuUnhealthy", message)
        told = due
