"""A refusal in Allocate fails the pod for good, so identifying a container is tried for a while."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

import msgspec

from gpuslice.kube.api import KubeError
from gpuslice_nodeagent.kubelet.checkpoint import CheckpointError
from gpuslice_nodeagent.kubelet.plugin import Refused
from gpuslice_nodeagent.kubelet.pod_resources import PodResourcesError
from gpuslice_nodeagent.pods.identify import Unidentified

T = TypeVar("T")

_RETRY_SECONDS = 0.1
# One hung request must not use up all the patience.
_ATTEMPT_SECONDS = 5


async def patiently(look: Callable[[], Awaitable[T | Unidentified]], seconds: float) -> T:
    deadline = time.monotonic() + seconds
    reason = "the kubelet or the API server did not answer in time"
    while (left := deadline - time.monotonic()) > 0:
        try:
            async with asyncio.timeout(min(left, _ATTEMPT_SECONDS)):
                found = await look()
            if not isinstance(found, Unidentified):
                return found
            reason = found.reason
        except (KubeError, PodResourcesError, CheckpointError, msgspec.DecodeError) as error:
            reason = str(error)
        except TimeoutError:
            continue
        await asyncio.sleep(_RETRY_SECONDS)
    raise Refused(f"cannot tell which container this is, and will not guess: {reason}")
