"""The page's files and its data, behind one gate."""

from collections.abc import Awaitable, Callable
from importlib.resources import files

import structlog
from fastapi import FastAPI, Request, Response
from fastapi.middleware.gzip import GZipMiddleware
from fastapi.responses import PlainTextResponse

from gpuslice.domain.errors import UserError
from gpuslice.runtime.http import BadRequestError, json_response
from gpuslice.ui.access import Access
from gpuslice.ui.people.door import OWN_PAGE_HEADER, Door, StrangerError
from gpuslice.ui.people.viewers import Viewers

# Not the system's table of types, in which a script may be text/plain.
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    *(f"{use} 'none'" for use in ("base-uri", "form-action", "frame-ancestors", "trusted-types")),
    # With no trusted type allowed, the browser refuses every way of turning text into markup.
    "require-trusted-types-for 'script'",
)
# How many seconds ago the news was last known to be true.
_AGE = "X-Gpuslice-Age"
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


log = structlog.get_logger()


def page_app(viewers: Viewers, access: Access, door: Door | None = None) -> FastAPI:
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

    @app.exception_handler(StrangerError)
    @app.exception_handler(BadRequestError)
    @app.exception_handler(UserError)
    @app.exception_handler(TimeoutError)
    async def refuse(request: Request, error: Exception) -> Response:
        if isinstance(error, StrangerError):
            return json_response({"refusal": str(error)}, 401)
        if isinstance(error, BadRequestError):
            return json_response({"refusal": str(error)}, error.status)
        why = str(error) or "the API server did not answer in time"
        if door:  # Perhaps to a stranger, who is not to learn of the cluster's insides.
            log.warning("cannot answer", path=request.url.path, error=why)
            why = "the API server does not answer the page; the page's log says why"
        return json_response({"refusal": why}, 503)

    @app.get(access.root + "news")
    async def news(request: Request, known: str = "", namespace: str = "") -> Response:
        view = await viewers.view_for(request, namespace)
        body = view.board.news(known.split(","), view.viewer, view.instead)
        age = {} if view.board.age is None else {_AGE: f"{view.board.age:.1f}"}
        return Response(body, headers=age, media_type="application/json")

    @app.get(access.root + "explain")
    async def explain(request: Request, pod: str = "") -> Response:
        namespace, _, name = pod.partition("/")
        view = await viewers.view_for(request, namespace)
        return json_response(await view.explain(namespace, name))

    if door:
        app.post("/session")(door.sign_in)
        app.delete("/session")(door.sign_out)

        # The page is of use even while the cluster is away, since it says so.
        @app.get("/healthz")
        @app.get("/readyz")
        async def probe() -> Response:
            return PlainTextResponse("ok\n")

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
        if OWN_PAGE_HEADER in request.headers and "authorization" in request.headers:
            # A challenge would hold the open page's request, and the page could not say why.
            return PlainTextResponse("The password has changed.\n", 401)
        challenge = {"WWW-Authenticate": 'Basic realm="gpuslice", charset="UTF-8"'}
        return PlainTextResponse("Give the password, with any user name.\n", 401, challenge)
    return None
