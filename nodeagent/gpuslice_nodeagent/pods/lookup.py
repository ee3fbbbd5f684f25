"""Finds the container behind a call of the kubelet's.

A refusal in Allocate fails the pod for good, so the search is retried for a while.
"""

import asyncio
import time
from collections.abc import Callable, Sequence

import msgspec

from gpuslice.kube.api import KubeError
from gpuslice_nodeagent.kubelet.checkpoint import CheckpointEntry, CheckpointError, read_checkpoint
from gpuslice_nodeagent.kubelet.paths import KubeletPaths
from gpuslice_nodeagent.kubelet.plugin import Refused
from gpuslice_nodeagent.kubelet.pod_resources import PodResourcesError, list_pods
from gpuslice_nodeagent.pods.identify import Identified, KnownPod, identify
from gpuslice_nodeagent.pods.watch import NodePods, PodRecord

_RETRY_SECONDS = 0.1
# One hung request must not use up all the time.
_ATTEMPT_SECONDS = 5


async def find_container(
    paths: KubeletPaths,
    pods: NodePods,
    resource: str,
    count: int,
    seconds: float,
    known: Callable[[PodRecord], KnownPod] = lambda record: record.pod,
) -> tuple[Identified, dict[str, PodRecord], list[CheckpointEntry]]:
    """The container being given `count` IDs, with the pods and the checkpoint that showed it."""
    deadline = time.monotonic() + seconds
    reason = "the kubelet or the API server did not answer in time"
    while (left := deadline - time.monotonic()) > 0:
        try:
            async with asyncio.timeout(min(left, _ATTEMPT_SECONDS)):
                # In this order, so that the API server's answer covers every pod the kubelet lists.
                listed = await list_pods(paths.pod_resources, resource)
                checkpoint = read_checkpoint(paths.checkpoint, resource)
                records = await pods.read()
            found = identify(count, listed, checkpoint, map(known, records.values()))
            if isinstance(found, Identified):
                return found, records, checkpoint
            reason = found.reason
        except (KubeError, PodResourcesError, CheckpointError, msgspec.DecodeError) as error:
            reason = str(error)
        except TimeoutError:
            continue
        await asyncio.sleep(_RETRY_SECONDS)
    raise Refused(f"cannot tell which container this is, and will not guess: {reason}")


def owners_of(paths: KubeletPaths, resource: str, ids: Sequence[str]) -> list[CheckpointEntry]:
    """Several containers of a pod hold the same IDs if the kubelet reuses an init container's."""
    try:
        checkpoint = read_checkpoint(paths.checkpoint, resource)
    except CheckpointError as error:
        raise Refused(str(error)) from error
    return [entry for entry in checkpoint if entry.device_ids == frozenset(ids)]
