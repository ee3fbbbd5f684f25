"""The extender's HTTP routes. Each decodes, makes one call and encodes."""

from collections.abc import Callable
from typing import TypeVar

import structlog
from fastapi import FastAPI, Request, Response

from gpuslice.runtime.http import decode_json, json_response, read_body
from gpuslice_extender.binder import Binder, BindError
from gpuslice_extender.verbs import Verbs
from gpuslice_extender.wire import MAX_BODY_BYTES, BindArgs, BindResult, ExtenderArgs, FilterResult

T = TypeVar("T")
log = structlog.get_logger()


async def _read(request: Request, kind: type[T]) -> T:
    return decode_json(await read_body(request, MAX_BODY_BYTES), kind)


def add_routes(
    app: FastAPI, verbs: Verbs, binder: Binder, why_closed: Callable[[], str | None]
) -> None:
    # An Error in a 200 reply reaches the pod's events; a status code arrives without its reason.

    @app.post("/filter")
    async def filter_nodes(request: Request) -> Response:
        args = await _read(request, ExtenderArgs)
        if reason := why_closed():
            return json_response(FilterResult(error=reason))
        return json_response(verbs.filter(args))

    @app.post("/prioritize")
    async def prioritize(request: Request) -> Response:
        args = await _read(request, ExtenderArgs)
        if reason := why_closed():
            return json_response({"Error": reason}, 503)
        return json_response(verbs.prioritize(args))

    @app.post("/bind")
    async def bind(request: Request) -> Response:
        args = await _read(request, BindArgs)
        if reason := why_closed():
            return json_response(BindResult(reason))
        pod = f"{args.pod_namespace}/{args.pod_name}"
        try:
            await binder.bind(args)
        except BindError as error:
            log.warning("bind failed", pod=pod, node=args.node, error=str(error))
            return json_response(BindResult(str(error)))
        log.debug("bound", pod=pod, node=args.node)
        return json_response(BindResult())
