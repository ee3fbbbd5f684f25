"""The node agents' metrics, read through the API server's proxy to their pods."""

import asyncio
from collections.abc import Collection, Iterable
from contextlib import suppress

from gpuslice.kube.api import Api, ApiError, KubeError
from gpuslice.kube.objects import Pod
from gpuslice.kube.resources import PODS

AT_ONCE = 32
SECONDS_EACH = 5.0
SECONDS_IN_ALL = 30.0

_LABELS = {"app.kubernetes.io/name": "gpuslice", "app.kubernetes.io/component": "agent"}


async def read_agents(
    api: Api, pods: Iterable[Pod], nodes: Collection[str]
) -> dict[str, str | KubeError]:
    """For each of `nodes`, the text of its agent's /metrics, or why there is none."""
    agents: dict[str, list[Pod]] = {}
    for pod in pods:
        if _LABELS.items() <= pod.metadata.labels.items() and pod.status.phase == "Running":
            agents.setdefault(pod.spec.node_name, []).append(pod)
    late = KubeError(f"it was not read within the {SECONDS_IN_ALL:g} s that all nodes have")
    answers: dict[str, str | KubeError] = dict.fromkeys(nodes, late)
    left = iter(nodes)

    async def work() -> None:
        for node in left:
            answers[node] = await _read(api, agents.get(node, []))

    with suppress(TimeoutError):
        async with asyncio.timeout(SECONDS_IN_ALL):
            await asyncio.gather(*(work() for _ in range(AT_ONCE)))
    return answers


async def _read(api: Api, agents: list[Pod]) -> str | KubeError:
    if not agents:
        return KubeError("no gpuslice-agent pod runs there")
    # Anyone can give a pod these labels, so neither of two is believed.
    if len(namespaces := sorted({pod.metadata.namespace for pod in agents})) > 1:
        return KubeError(f"pods in {' and '.join(namespaces[:2])} both claim to be its agent")
    pod = min((each.metadata for each in agents), key=lambda it: bool(it.deletion_timestamp))
    try:
        async with asyncio.timeout(SECONDS_EACH):
            # With no port named, the API server takes the pod's first.
            body = await api.request("GET", PODS.path(pod.name, pod.namespace, "proxy/metrics"))
    except TimeoutError:
        return KubeError(f"its agent did not answer within {SECONDS_EACH:g} s")
    except KubeError as error:
        if isinstance(error, ApiError) and error.status == 403:
            return KubeError(f"you may not get pods/proxy in namespace {pod.namespace}")
        return error
    return body.decode(errors="replace")
