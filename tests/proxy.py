"""A loopback proxy in front of the real API server, which delays, cuts and loses on request."""

import asyncio
import contextlib
import json
import socket
import ssl
import threading
import time
from dataclasses import dataclass

import aiohttp
import yaml
from aiohttp import web


@dataclass
class Fault:
    """What happens to the next `times` requests whose "METHOD path?query" contains `matching`."""

    matching: str
    times: int = 1
    # Answer with this status and forward nothing.
    status: int | None = None
    retry_after: int | None = None
    # Forward, then close the connection instead of answering.
    lose_reply: bool = False
    # Close the connection, and forward this many seconds later.
    deliver_late: float | None = None


class Proxy:
    def __init__(self, plane, directory):
        self.latency = 0.0
        self.watch_delay = 0.0
        self.lists_held = False
        self.watches_cut = False
        self.faults: list[Fault] = []
        self.requests: list[str] = []
        self.late_statuses: list[int] = []
        self._plane = plane
        # Listening from now, so that an early client waits and nobody else takes the port.
        self._listener = socket.create_server(("127.0.0.1", 0))
        port = self._listener.getsockname()[1]
        config = yaml.safe_load(plane.kubeconfig.read_text())
        config["clusters"][0]["cluster"]["server"] = f"https://127.0.0.1:{port}"
        self.kubeconfig = directory / f"kubeconfig-proxy-{port}"
        self.kubeconfig.write_text(yaml.safe_dump(config))
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve()), daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stopped.set()
        self._thread.join()

    def writes(self, containing=""):
        return [each for each in self.requests if containing in each and not each.startswith("GET")]

    async def _serve(self):
        tls = ssl.create_default_context(cafile=self._plane.ca_file)
        connector = aiohttp.TCPConnector(ssl=tls, limit=0)
        # Clients send credentials only over TLS, so we borrow the server's certificate.
        own = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        own.load_cert_chain(self._plane.ca_file, self._plane.ca_file.with_suffix(".key"))
        runner = web.ServerRunner(web.Server(self._handle), shutdown_timeout=0.05)
        async with aiohttp.ClientSession(connector=connector) as self._session:
            await runner.setup()
            await web.SockSite(runner, self._listener, ssl_context=own).start()
            await asyncio.to_thread(self._stopped.wait)
            await runner.cleanup()

    async def _handle(self, request):
        line = f"{request.method} {request.path_qs}"
        self.requests.append(line)
        body = await request.read()
        watching = request.query.get("watch") == "true"
        if watching and self.watches_cut:
            return _hang_up(request)
        fault = next((f for f in self.faults if f.times and f.matching in line), Fault(""))
        fault.times -= 1
        if fault.status:
            status = {"kind": "Status", "code": fault.status, "message": "injected"}
            headers = {} if fault.retry_after is None else {"Retry-After": str(fault.retry_after)}
            return web.Response(status=fault.status, text=json.dumps(status), headers=headers)
        while self.lists_held and "limit" in request.query:  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        if fault.deliver_late is not None:
            _hang_up(request)
        await asyncio.sleep(self.latency + (fault.deliver_late or 0))
        with contextlib.suppress(aiohttp.ClientError, ConnectionError):
            async with self._forward(request, body) as upstream:
                if watching and upstream.status == 200:
                    return await self._relay(request, upstream)
                reply = await upstream.read()
                if fault.deliver_late is not None:
                    self.late_statuses.append(upstream.status)
                elif not fault.lose_reply:
                    passed = ("Content-Type", "Retry-After")
                    headers = {k: v for k, v in upstream.headers.items() if k in passed}
                    return web.Response(status=upstream.status, body=reply, headers=headers)
        return _hang_up(request)

    def _forward(self, request, body):
        headers = {
            k: v for k, v in request.headers.items() if k in ("Authorization", "Content-Type")
        }
        url = self._plane.url + request.path_qs
        return self._session.request(request.method, url, data=body or None, headers=headers)

    async def _relay(self, request, upstream):
        response = web.StreamResponse()
        await response.prepare(request)
        arrived = []

        async def receive():
            with contextlib.suppress(aiohttp.ClientError):
                async for chunk in upstream.content.iter_any():
                    arrived.append((time.monotonic(), chunk))

        receiving = asyncio.create_task(receive())
        try:
            while not self.watches_cut and request.transport and (arrived or not receiving.done()):
                if arrived and arrived[0][0] + self.watch_delay <= time.monotonic():
                    await response.write(arrived.pop(0)[1])
                else:
                    await asyncio.sleep(0.01)
        finally:
            receiving.cancel()
        if self.watches_cut:
            _hang_up(request)
        return response


def _hang_up(request):
    if request.transport:
        request.transport.abort()
    return web.Response()
