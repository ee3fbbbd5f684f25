"""The node agents' metrics, read through the API server's proxy to their pods."""

import asyncio
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress

from gpuslice.kube.api import Api, ApiError, KubeError
from gpuslice.kube.metrics_access import ACCOUNT, REFUSAL, TOKEN_HEADER, MetricsTokens
from gpuslice.kube.objects import Metadata, Pod
from gpuslice.kube.resources import PODS

AT_ONCE = 32
SECONDS_EACH = 5.0
SECONDS_IN_ALL = 30.0

_LABELS = {"app.kubernetes.io/name": "gpuslice", "app.kubernetes.io/component": "agent"}


class Agents:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._tokens = MetricsTokens(api)

    async def read(self, pods: Iterable[Pod], nodes: Collection[str]) -> dict[str, str | KubeError]:
        """For each of `nodes`, the text of its agent's /metrics, or why there is none."""
        claimants: dict[str, list[Metadata]] = {}
        for pod in pods:
            if _LABELS.items() <= pod.metadata.labels.items() and pod.status.phase == "Running":
                claimants.setdefault(pod.spec.node_name, []).append(pod.metadata)
        chosen = {node: _choose(claimants.get(node, [])) for node in nodes}
        agents = {node: it for node, it in chosen.items() if isinstance(it, Metadata)}
        late = KubeError(f"it was not read within the {SECONDS_IN_ALL:g} s that all nodes have")
        answers: dict[str, str | KubeError] = {
            node: it if isinstance(it, KubeError) else late for node, it in chosen.items()
        }
        left = iter(agents.items())

        async def work(tokens: Mapping[str, str | KubeError]) -> None:
            for node, agent in left:
                answers[node] = await self._read(agent, tokens[agent.namespace])

        with suppress(TimeoutError):
            async with asyncio.timeout(SECONDS_IN_ALL):
                # A pod that only poses as an agent gets no token but its own namespace's.
                namespaces = {it.namespace for it in agents.values()}
                tokens = {it: await self._token(it) for it in namespaces}
                await asyncio.gather(*(work(tokens) for _ in range(AT_ONCE)))
        return answers

    async def _token(self, namespace: str) -> str | KubeError:
        """A failure matters only if an agent asks for a token."""
        try:
            return await self._tokens.of(namespace)
        except KubeError as error:
            if isinstance(error, ApiError) and error.status == 403:
                right = f"create serviceaccounts/token for {ACCOUNT} in namespace {namespace}"
                return KubeError(f"you may not {right}")
            return KubeError(f"its agent needs a token of {namespace}/{ACCOUNT}, but {error}")

    async def _read(self, agent: Metadata, token: str | KubeError) -> str | KubeError:
        # With no port named, the API server takes the pod's first.
        path = PODS.path(agent.name, agent.namespace, "proxy/metrics")
        headers = {TOKEN_HEADER: token} if isinstance(token, str) else {}
        try:
            async with asyncio.timeout(SECONDS_EACH):
                body = await self._api.request("GET", path, headers=headers)
        except TimeoutError:
            return KubeError(f"its agent did not answer within {SECONDS_EACH:g} s")
        except KubeError as error:
            if not (isinstance(error, ApiError) and error.status == 403):
                return error
            if not error.message.startswith(REFUSAL):
                return KubeError(f"you may not get pods/proxy in namespace {agent.namespace}")
            refused = f"its agent refuses the token of {agent.namespace}/{ACCOUNT}"
            return token if isinstance(token, KubeError) else KubeError(refused)
        return body.decode(errors="replace")


def _choose(claimants: list[Metadata]) -> Metadata | KubeError:
    if not claimants:
        return KubeError("no gpuslice-agent pod runs there")
    # Anyone can give a pod these labels, so neither of two is believed.
    if len(namespaces := sorted({it.namespace for it in claimants})) > 1:
        return KubeError(f"pods in {' and '.join(namespaces[:2])} both claim to be its agent")
    return min(claimants, key=lambda it: bool(it.deletion_timestamp))
