"""Requests to the API server: bytes out, a timeout on each, and two kinds of failure."""

import asyncio
import errno
import json
import os
from collections.abc import AsyncIterator, Awaitable, Iterator, Mapping
from contextlib import aclosing, asynccontextmanager, contextmanager
from pathlib import Path
from typing import Any, Literal

import aiohttp

from gpuslice.domain.errors import UserError
from gpuslice.kube.connection import NO_ANSWER, Connection
from gpuslice.kube.credentials import CredentialError
from gpuslice.kube.kubeconfig import find_target
from gpuslice.kube.resources import Resource

TIMEOUT_SECONDS = 10.0
LIST_TIMEOUT_SECONDS = 60.0
# As many as kubectl makes.
RETRIES = 10
MAX_RETRY_AFTER_SECONDS = 60.0
RECONNECT_SECONDS = 1.0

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

    def __init__(self, status: int, message: str, retry_after: float | None = None) -> None:
        super().__init__(f"the API server answered {status}: {message}")
        self.status = status
        self.message = message
        self.retry_after = retry_after


class UnreachableError(KubeError):
    """No answer came, so a write may or may not have happened."""


class Api:
    def __init__(
        self, connection: Connection, namespace: str = "default", retries: int = 0
    ) -> None:
        self._connection = connection
        self._retries = retries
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
        headers: Mapping[str, str] | None = None,
    ) -> bytes:
        """`timeout` bounds each attempt."""
        retries = self._retries
        while True:
            try:
                with self._reaching():
                    async with asyncio.timeout(timeout):
                        send = self._connection.send(
                            method, path, query, body, content_type, timeout, headers
                        )
                        async with await send as response:
                            await _raise_for_status(response)
                            return await response.read()
            except KubeError as error:
                if not retries or (delay := retry_delay(method, path, error)) is None:
                    raise
            retries -= 1
            await asyncio.sleep(delay)

    async def stream(
        self, path: str, query: Mapping[str, str], timeout: float
    ) -> AsyncIterator[list[bytes]]:
        """The lines of a long response, in batches. An empty one comes once it has begun."""
        with self._reaching():
            async with asyncio.timeout(TIMEOUT_SECONDS):
                response = await self._connection.send(
                    "GET", path, query, None, "application/json", timeout
                )
            async with response:
                await _raise_for_status(response)
                yield []
                unfinished = b""
                async for chunk in response.content.iter_any():
                    *lines, unfinished = (unfinished + chunk).split(b"\n")
                    yield lines

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except CredentialError as error:
            raise KubeError(str(error)) from error
        except NO_ANSWER as error:
            server = self._connection.server
            message = f"no answer from the API server at {server}: {_cause(error)}"
            raise UnreachableError(message) from error


async def unless_gone(request: Awaitable[bytes]) -> None:
    try:
        await request
    except ApiError as error:
        if error.status != 404:
            raise


def retry_delay(method: str, path: str, error: KubeError) -> float | None:
    """How long to wait before sending a failed request again, or None to give up.

    kubectl also repeats a write that got a 5xx with Retry-After, which may have landed.
    """
    if not isinstance(error, ApiError):
        cause = error.__cause__
        hung_up = isinstance(cause, aiohttp.ServerDisconnectedError | aiohttp.ClientPayloadError)
        reset = isinstance(cause, OSError) and cause.errno == errno.ECONNRESET
        return RECONNECT_SECONDS if method == "GET" and (hung_up or reset) else None
    if error.retry_after is None or error.retry_after > MAX_RETRY_AFTER_SECONDS:
        return None
    if method == "GET":
        return error.retry_after if error.status == 429 or error.status >= 500 else None
    # A busy server sends 429 before it does anything. To an eviction it is a budget's answer.
    evicts = method == "POST" and path.endswith("/eviction")
    return error.retry_after if error.status == 429 and not evicts else None


def _cause(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientHttpProxyError):
        # Its own text has the proxy's URL, password and all.
        return f"the proxy answered {error.status} {error.message}"
    return str(error) or ("timed out" if isinstance(error, TimeoutError) else repr(error))


async def _raise_for_status(response: aiohttp.ClientResponse) -> None:
    if response.status < 300:
        return
    text = (await response.read()).decode(errors="replace")
    try:
        message = str(json.loads(text)["message"])
    except (ValueError, KeyError, TypeError):
        message = text.strip()[:200]
    delay = response.headers.get("Retry-After", "")
    raise ApiError(response.status, message, float(delay) if delay.isdecimal() else None)


@asynccontextmanager
async def connect(
    kubeconfig: Path | None = None, context: str | None = None, *, retries: int = RETRIES
) -> AsyncIterator[Api]:
    """Use `kubeconfig`, else KUBECONFIG, else ~/.kube/config, else in-cluster credentials."""
    target = find_target(kubeconfig, context, os.environ)
    async with aclosing(Connection(target)) as connection:
        # Before any request's timeout runs, since a plugin may wait for the user to log in.
        await connection.sign_in()
        yield Api(connection, target.namespace, retries)
