"""Whether a moved pod would really run again, by what only the API server knows."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from gpuslice.kube.fit.inspection import Inspector, Sited
from gpuslice.kube.fit.reader import Reader
from gpuslice.kube.full_pod import FullPod
from gpuslice.kube.jobs import replacement_delay, why_job_would_fail
from gpuslice.kube.moves import replacing_controller
from gpuslice.scheduling.patience import REPLACEMENT_SECONDS
from gpuslice.scheduling.view import View


class Unfit(NamedTuple):
    # Those on which the replacement could not run.
    nodes: Collection[str]
    reason: str


async def unfit_moves(
    reader: Reader, view: View, destinations: Mapping[str, str], arriving: Sequence[Sited] = ()
) -> dict[str, Unfit]:
    """By UID. `destinations` are nodes, and the `arriving` pods are placed first."""
    promises = {uid: it for uid in destinations if (it := view.promise(uid))}
    pods = await reader.bound(promises)
    moved = [(pods[uid], node) for uid, node in destinations.items() if uid in pods]
    refusals = await Inspector(reader, view).refusals([*arriving, *moved], destinations.keys())
    unfit = {}
    for (pod, node), nodes in zip(moved, refusals[len(arriving) :], strict=True):
        if reason := await _why_not_replaced(reader, pod, pods.values()):
            unfit[pod.metadata.uid] = Unfit(set(view.node_names), reason)
        elif nodes:
            reason = f"its volumes, ports, affinity or other requests rule out node {node}"
            unfit[pod.metadata.uid] = Unfit(nodes, reason)
    return unfit


async def _why_not_replaced(reader: Reader, pod: FullPod, moved: Collection[FullPod]) -> str | None:
    if replacing_controller(pod.metadata) is None:
        return "no controller would replace it"
    if reason := await why_job_would_fail(reader.api, pod, moved):
        return reason
    too_late = await replacement_delay(reader.api, pod, moved) >= REPLACEMENT_SECONDS
    return "its Job would wait too long to replace it" if too_late else None
