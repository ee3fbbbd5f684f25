"""HTTP for every component: probes and metrics, bounded JSON bodies, and a draining server."""

import asyncio
import contextlib
import socket
import ssl
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from typing import TypeVar

import msgspec
import structlog
import uvicorn
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from gpuslice.domain.errors import UserError
from gpuslice.runtime.address import Address

DRAIN_SECONDS = 15
# Longer than the 90 s for which Go clients keep an idle connection, so that they close first.
KEEP_ALIVE_SECONDS = 120

T = TypeVar("T")
# Says what is wrong, if anything is.
Check = Callable[[], str | None]
# Given a request's headers, the status and the reason with which it is refused, if it is.
Guard = Callable[[Mapping[str, str]], Awaitable[tuple[int, str] | None]]
log = structlog.get_logger()


class BadRequestError(Exception):
    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


def json_response(body: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(body), status, media_type="application/json")


def create_app(
    ready: Sequence[Check] = (), live: Sequence[Check] = (), metrics_guard: Guard | None = None
) -> Starlette:
    """An app with /healthz, /readyz and /metrics. `live` checks for what a restart may mend.

    FastAPI, which serves the page, would add 14 MB to each process and nothing to these routes.
    """

    async def healthz(request: Request) -> Response:
        return _verdict(live)

    async def readyz(request: Request) -> Response:
        return _verdict((*live, *ready))

    async def metrics(request: Request) -> Response:
        if metrics_guard and (refusal := await metrics_guard(request.headers)):
            return Response(f"{refusal[1]}\n", refusal[0], media_type="text/plain")
        return Response(generate_latest(), media_type=CONTENT_TYPE_LATEST)

    async def bad_request(request: Request, error: Exception) -> Response:
        assert isinstance(error, BadRequestError)
        log.warning("bad request", path=request.url.path, error=str(error))
        return json_response({"Error": str(error)}, error.status)

    routes = [Route("/healthz", healthz), Route("/readyz", readyz), Route("/metrics", metrics)]
    return Starlette(routes=routes, exception_handlers={BadRequestError: bad_request})


def is_guarded(address: Address, chosen: bool | None) -> bool:
    """Whether metrics that tell of tenants need a token there."""
    return not address.is_loopback if chosen is None else chosen


def _verdict(checks: Sequence[Check]) -> Response:
    problems = "".join(f"{problem}\n" for check in checks if (problem := check()))
    return Response(problems or "ok\n", 503 if problems else 200, media_type="text/plain")


async def read_body(request: Request, max_bytes: int) -> bytes:
    too_large = BadRequestError(f"the body is over the limit of {max_bytes >> 20} MiB", 413)
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise too_large
    chunks, size = [], 0
    try:
        async for chunk in request.stream():
            size += len(chunk)
            if size > max_bytes:
                raise too_large
            chunks.append(chunk)
    except ClientDisconnect:
        raise BadRequestError("the client left before the end of the body") from None
    return b"".join(chunks)


def decode_json(body: bytes | msgspec.Raw, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(body, type=kind)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise BadRequestError(f"bad request body: {str(error)[:300]}") from None
    except RecursionError:
        raise BadRequestError("bad request body: it is nested too deeply") from None


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals belong to the process, which cancels `serve`."""
        yield


async def serve(
    app: Starlette,
    address: Address,
    tls: ssl.SSLContext | None = None,
    announce: Callable[[Address], object] = lambda at: log.info("listening", address=str(at)),
) -> None:
    """Serve until cancelled, then finish the requests in flight."""
    dual_stack = not address.host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if dual_stack or ":" in address.host else socket.AF_INET
    try:
        listener = socket.create_server(
            (address.host, address.port), family=family, backlog=2048, dualstack_ipv6=dual_stack
        )
    except OSError as error:
        raise UserError(f"cannot listen on {address}: {error.strerror}") from None
    config = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,
        lifespan="off",
        ws="none",
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=DRAIN_SECONDS,
    )
    config.load()
    config.ssl = tls
    server = _Server(config)
    announce(Address(address.host, listener.getsockname()[1]))
    serving = asyncio.create_task(server.serve([listener]))
    try:
        await asyncio.shield(serving)
    finally:
        server.should_exit = True
        await serving
        listener.close()
