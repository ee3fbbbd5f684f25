"""The page's files and its data, behind one gate."""

from collections.abc import Awaitable, Callable
from importlib.resources import files

from fastapi import FastAPI, Request, Response
from fastapi.middleware.gzip import GZipMiddleware
from fastapi.responses import PlainTextResponse

from gpuslice.ui.access import Access
from gpuslice.ui.board import Board

# Not the system's table of types, in which a script may be text/plain.
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    *(f"{use} 'none'" for use in ("base-uri", "form-action", "frame-ancestors", "trusted-types")),
    # With no trusted type allowed, the browser refuses every way of turning text into markup.
    "require-trusted-types-for 'script'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


def page_app(board: Board, access: Access) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    static = {
        file.name: (file.read_bytes(), kind)
        for file in (files(__package__) / "static").iterdir()
        if (kind := _TYPES.get(file.name.rpartition(".")[2]))
    }
    app.add_middleware(GZipMiddleware, minimum_size=50_000, compresslevel=1)

    @app.middleware("http")
    async def gate(request: Request, route: Callable[[Request], Awaitable[Response]]) -> Response:
        response = _refusal(request, access) or await route(request)
        response.headers.update(_HEADERS)
        return response

    @app.get(access.root + "news")
    async def news(known: str = "") -> Response:
        return Response(board.news(known.split(",")), media_type="application/json")

    @app.get(access.root + "{name:path}")
    async def file(name: str) -> Response:
        if found := static.get(name or "index.html"):
            return Response(found[0], media_type=found[1])
        return PlainTextResponse("There is no such page.\n", 404)

    return app


def _refusal(request: Request, access: Access) -> Response | None:
    if not access.knows_host(request.headers.get("host", ""), request.scope["server"][0]):
        return PlainTextResponse("gpuslice ui does not go by this name. See --allow-host.\n", 421)
    if not access.knows_path(request.scope["path"]):
        return PlainTextResponse("Open the whole address that gpuslice ui printed.\n", 403)
    if not access.admits(request.headers.get("authorization", "")):
        challenge = {"WWW-Authenticate": 'Basic realm="gpuslice", charset="UTF-8"'}
        return PlainTextResponse("Give the password, with any user name.\n", 401, challenge)
    return None
