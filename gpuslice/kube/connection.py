"""The way to one API server: TLS, a proxy, and credentials that are renewed.

The official client is only the transport. Its generated models are fifty times slower to decode
than the slim structs in `objects`.
"""

import asyncio
import os
import ssl
import tempfile
import time
from collections.abc import Mapping
from contextlib import AsyncExitStack
from typing import Any

import aiohttp
import aiohttp_socks
from kubernetes.aio.client import ApiClient, Configuration
from multidict import CIMultiDict
from yarl import URL

from gpuslice.domain.errors import UserError
from gpuslice.kube.credentials import (
    Credential,
    CredentialError,
    impersonation,
    load_credential,
    pem,
)
from gpuslice.kube.kubeconfig import Target, User
from gpuslice.kube.proxy import proxy_for

# What `send` raises when no answer came.
NO_ANSWER = (
    aiohttp.ClientError,
    OSError,
    EOFError,
    aiohttp_socks.ProxyError,
    aiohttp_socks.ProxyConnectionError,
    aiohttp_socks.ProxyTimeoutError,
)
# Of each reply. The official client would let a busy watch pile up 4 MB.
_BUFFER_BYTES = 1 << 16


class Connection:
    def __init__(self, target: Target) -> None:
        self._target = target
        try:
            server = URL(target.cluster.server)
        except ValueError as error:
            raise UserError(f"the kubeconfig's server is not a URL: {error}") from None
        self.server = str(server).rstrip("/")
        self._proxy = proxy_for(server, target.cluster.proxy_url, os.environ)
        self._headers = [("Accept", "application/json"), *impersonation(target.user)]
        if not all(value.isprintable() for _, value in self._headers):
            raise UserError("the kubeconfig's user to act as has a control character")
        if target.cluster.disable_compression:
            self._headers.append(("Accept-Encoding", "identity"))
        self._credential = Credential()
        self._renewal: asyncio.Task[None] | None = None
        self._client: ApiClient = None
        # One for each client certificate. Requests in flight may still use the last but one.
        self._pools: list[AsyncExitStack] = []

    async def sign_in(self) -> None:
        credential = await load_credential(self._target)
        if self._client is None or credential.key_pair != self._credential.key_pair:
            self._open(credential.key_pair)
        self._credential = credential
        while len(self._pools) > 2:
            await self._pools.pop(0).aclose()

    async def aclose(self) -> None:
        if self._renewal:
            self._renewal.cancel()
            await asyncio.wait([self._renewal])
        for pool in self._pools:
            await pool.aclose()

    async def send(
        self,
        method: str,
        path: str,
        query: Mapping[str, str] | None,
        body: object,
        content_type: str,
        timeout: float,
        more_headers: Mapping[str, str] | None = None,
    ) -> aiohttp.ClientResponse:
        async def attempt(credential: Credential) -> aiohttp.ClientResponse:
            _, url, own, _, _ = await self._client.param_serialize(
                method, path, query_params=list((query or {}).items())
            )
            headers = CIMultiDict([*own.items(), *self._headers, ("Content-Type", content_type)])
            headers.update(more_headers or {})
            if credential.authorization:
                headers["Authorization"] = credential.authorization
            reply = await self._client.call_api(
                method, url, headers, body, _request_timeout=aiohttp.ClientTimeout(total=timeout)
            )
            response: aiohttp.ClientResponse = reply.response
            return response

        if time.time() >= self._credential.expires_at:
            await self._renew()
        used = self._credential
        response = await attempt(used)
        if response.status != 401:
            return response
        # The server did nothing with the request, so even a write can be sent again.
        await response.read()
        if self._credential is used:
            await self._renew()
        return response if self._credential == used else await attempt(self._credential)

    async def _renew(self) -> None:
        """All who wait share one run of a plugin, and a login outlasts their timeouts."""
        if self._renewal is None or self._renewal.done():
            self._renewal = asyncio.create_task(self.sign_in())
        await asyncio.shield(self._renewal)

    def _open(self, key_pair: bytes) -> None:
        cluster, proxy, pool = self._target.cluster, self._proxy, AsyncExitStack()
        authority = pem(
            "certificate-authority",
            cluster.certificate_authority,
            cluster.certificate_authority_data,
        )
        configuration = Configuration(self.server)
        configuration.ca_cert_data = authority.decode("ascii", "ignore") or None
        configuration.verify_ssl = not cluster.insecure_skip_tls_verify
        configuration.tls_server_name = cluster.tls_server_name or None
        configuration.disable_strict_ssl_verification = True
        try:
            client = ApiClient(configuration)
        except (ssl.SSLError, ValueError):
            raise CredentialError("the certificate-authority holds no PEM certificate") from None
        client.user_agent = "gpuslice"
        tls: ssl.SSLContext = client.rest_client.ssl_context
        # As in Go, the authority need not be a root.
        tls.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        if key_pair:
            _load_key_pair(tls, self._target.user, key_pair)
        # Left to aiohttp, the proxy and ~/.netrc are looked up on two threads for every request.
        session: dict[str, Any] = {"trust_env": False, "middlewares": [_never_resend_a_write]}
        session["read_bufsize"] = _BUFFER_BYTES
        if proxy and proxy.scheme == "socks5":
            session["connector"] = _socks_connector(proxy, tls, cluster.tls_server_name)
            pool.push_async_callback(session["connector"].close)
        elif proxy:
            client.rest_client.proxy = str(proxy)
        configuration.client_session_kwargs = session
        pool.push_async_callback(client.close)
        self._pools.append(pool)
        self._client = client


def _load_key_pair(tls: ssl.SSLContext, user: User, key_pair: bytes) -> None:
    try:
        if user.client_certificate and user.client_key:
            tls.load_cert_chain(user.client_certificate, user.client_key, password="")
            return
        # Python takes a key only from a file.
        with tempfile.NamedTemporaryFile(buffering=0) as file:
            file.write(key_pair)
            tls.load_cert_chain(file.name, password="")
    except OSError as error:
        raise CredentialError(f"cannot use the client certificate and its key: {error}") from None


def _socks_connector(proxy: URL, tls: ssl.SSLContext, server_name: str) -> aiohttp.BaseConnector:
    if server_name:
        # This connector drops the name that a request asks TLS to check.
        wrap = tls.wrap_bio
        tls.wrap_bio = lambda incoming, outgoing, **_: wrap(  # type: ignore[method-assign]
            incoming, outgoing, server_hostname=server_name
        )
    return aiohttp_socks.ProxyConnector.from_url(str(proxy), ssl=tls, rdns=True)


async def _never_resend_a_write(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """On these two errors aiohttp sends a PUT or a DELETE again, though it may have landed."""
    try:
        return await send(request)
    except (aiohttp.ClientOSError, aiohttp.ServerDisconnectedError) as error:
        if request.method == "GET":
            raise
        raise aiohttp.ClientConnectionError(str(error)) from error
