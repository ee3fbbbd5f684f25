"""Requests to the API server: bytes out, a timeout on each, and two kinds of failure.

The official client is only the transport. Its generated models are fifty times slower to decode
than the slim structs in `objects`.
"""

import asyncio
import json
import os
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from typing import Any, Literal
from urllib.request import getproxies

import aiohttp
from kubernetes.aio import config
from kubernetes.aio.client import ApiClient, Configuration

from gpuslice.domain.errors import UserError
from gpuslice.kube.proxy import proxy_for
from gpuslice.kube.resources import Resource

TIMEOUT_SECONDS = 10.0
LIST_TIMEOUT_SECONDS = 60.0

Json = dict[str, Any]
_PATCH_TYPES = {
    "merge": "application/merge-patch+json",
    "strategic": "application/strategic-merge-patch+json",
    "json": "application/json-patch+json",
}


class KubeError(UserError):
    """A request failed. Catch this unless the difference below matters."""


class ApiError(KubeError):
    """The server answered, with an error."""

    def __init__(self, status: int, message: str, retry_after: float = 0.0) -> None:
        super().__init__(f"the API server answered {status}: {message}")
        self.status = status
        self.message = message
        self.retry_after = retry_after


class UnreachableError(KubeError):
    """No answer came, so a write may or may not have happened."""


class Api:
    def __init__(self, client: ApiClient, namespace: str = "default") -> None:
        self._client = client
        # The kubeconfig context's, for commands that follow kubectl.
        self.namespace = namespace

    async def get(self, resource: Resource, name: str, namespace: str = "") -> bytes:
        return await self.request("GET", resource.path(name, namespace))

    async def find(self, resource: Resource, name: str, namespace: str = "") -> bytes | None:
        try:
            return await self.get(resource, name, namespace)
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    async def list_page(
        self, resource: Resource, namespace: str = "", query: Mapping[str, str] | None = None
    ) -> bytes:
        path = resource.path(namespace=namespace)
        return await self.request("GET", path, query=query, timeout=LIST_TIMEOUT_SECONDS)

    async def create(self, resource: Resource, body: Json, namespace: str = "") -> bytes:
        return await self.request("POST", resource.path(namespace=namespace), body)

    async def replace(
        self, resource: Resource, name: str, body: Json, namespace: str = ""
    ) -> bytes:
        return await self.request("PUT", resource.path(name, namespace), body)

    async def patch(
        self,
        resource: Resource,
        name: str,
        body: Json | list[Json],
        namespace: str = "",
        *,
        subresource: str = "",
        kind: Literal["merge", "strategic", "json"] = "merge",
    ) -> bytes:
        path = resource.path(name, namespace, subresource)
        return await self.request("PATCH", path, body, content_type=_PATCH_TYPES[kind])

    async def delete(self, resource: Resource, name: str, namespace: str = "") -> bytes:
        return await self.request("DELETE", resource.path(name, namespace))

    async def request(
        self,
        method: str,
        path: str,
        body: Json | list[Json] | None = None,
        *,
        query: Mapping[str, str] | None = None,
        content_type: str = "application/json",
        timeout: float = TIMEOUT_SECONDS,
    ) -> bytes:
        with self._reaching():
            async with asyncio.timeout(timeout):
                response = await self._send(method, path, query, body, content_type, timeout)
                async with response:
                    await _raise_for_status(response)
                    return await response.read()

    async def stream(
        self, path: str, query: Mapping[str, str], timeout: float
    ) -> AsyncIterator[list[bytes]]:
        """The lines of a long response, in batches. An empty one comes once it has begun."""
        with self._reaching():
            async with asyncio.timeout(TIMEOUT_SECONDS):
                response = await self._send("GET", path, query, None, "application/json", timeout)
            async with response:
                await _raise_for_status(response)
                yield []
                unfinished = b""
                async for chunk in response.content.iter_any():
                    *lines, unfinished = (unfinished + chunk).split(b"\n")
                    yield lines

    async def _send(
        self,
        method: str,
        path: str,
        query: Mapping[str, str] | None,
        body: Json | list[Json] | None,
        content_type: str,
        timeout: float,
    ) -> aiohttp.ClientResponse:
        method, url, headers, _, _ = await self._client.param_serialize(
            method,
            path,
            query_params=list((query or {}).items()),
            header_params={"Accept": "application/json", "Content-Type": content_type},
            auth_settings=["BearerToken"],
        )
        reply = await self._client.call_api(
            method, url, headers, body, _request_timeout=aiohttp.ClientTimeout(total=timeout)
        )
        response: aiohttp.ClientResponse = reply.response
        return response

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except (aiohttp.ClientError, OSError) as error:
            cause = str(error) or ("timed out" if isinstance(error, TimeoutError) else repr(error))
            host = self._client.configuration.host
            raise UnreachableError(f"no answer from the API server at {host}: {cause}") from error


async def _raise_for_status(response: aiohttp.ClientResponse) -> None:
    if response.status < 300:
        return
    text = (await response.read()).decode(errors="replace")
    try:
        message = str(json.loads(text)["message"])
    except (ValueError, KeyError, TypeError):
        message = text.strip()[:200]
    delay = response.headers.get("Retry-After", "")
    raise ApiError(response.status, message, float(delay) if delay.isdecimal() else 0.0)


@asynccontextmanager
async def connect(kubeconfig: Path | None = None, context: str | None = None) -> AsyncIterator[Api]:
    """Use `kubeconfig`, else KUBECONFIG, else in-cluster credentials, else ~/.kube/config."""
    configuration, namespace = Configuration(), "default"
    source = str(kubeconfig or os.environ.get("KUBECONFIG", ""))
    in_cluster = not source and "KUBERNETES_SERVICE_HOST" in os.environ
    source = source or "~/.kube/config"
    try:
        if in_cluster:
            config.load_incluster_config(client_configuration=configuration)
        else:
            loader = await config.load_kube_config(
                source, context, client_configuration=configuration, persist_config=False
            )
            namespace = loader.current_context["context"].get("namespace") or namespace
        # Left to aiohttp, the proxy and ~/.netrc are looked up on two threads for every request.
        configuration.client_session_kwargs = {"trust_env": False}
        configuration.proxy = configuration.proxy or proxy_for(configuration.host, getproxies())
        client = ApiClient(configuration)
    except Exception as error:  # The loaders raise whatever a malformed file trips over.
        what = "the in-cluster credentials" if in_cluster else f"the kubeconfig {source}"
        cause = " ".join(str(error).split())
        if isinstance(error, TypeError):
            cause = f"its context needs a cluster and a user that the file defines ({cause})"
        raise UserError(f"cannot use {what}: {cause}") from error
    client.user_agent = "gpuslice"
    async with client:
        yield Api(client, namespace)
