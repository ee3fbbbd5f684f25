"""The extender's HTTP routes. Each decodes, makes one call and encodes."""

from collections.abc import Callable
from typing import TypeVar

import structlog
from fastapi import FastAPI, Request, Response

from gpuslice.runtime.http import decode_json, json_response, read_body
from gpuslice_extender import metrics
from gpuslice_extender.binder import Binder, BindError
from gpuslice_extender.preemption.preemptor import Preemptor
from gpuslice_extender.verbs import Verbs
from gpuslice_extender.wire import (
    MAX_BODY_BYTES,
    BindArgs,
    BindResult,
    ExtenderArgs,
    FilterResult,
    PreemptArgs,
)

T = TypeVar("T")
log = structlog.get_logger()


async def _read(request: Request, kind: type[T]) -> T:
    return decode_json(await read_body(request, MAX_BODY_BYTES), kind)


def add_routes(
    app: FastAPI,
    verbs: Verbs,
    binder: Binder,
    preemptor: Preemptor,
    why_closed: Callable[[], str | None],
) -> None:
    # An Error in a 200 reply reaches the pod's events; a status code arrives without its reason.

    @app.post("/filter")
    async def filter_nodes(request: Request) -> Response:
        args = await _read(request, ExtenderArgs)
        if reason := why_closed():
            return json_response(FilterResult(error=reason))
        with metrics.FILTER_SECONDS.time():
            return json_response(verbs.filter(args))

    @app.post("/prioritize")
    async def prioritize(request: Request) -> Response:
        args = await _read(request, ExtenderArgs)
        if reason := why_closed():
            return json_response({"Error": reason}, 503)
        with metrics.PRIORITIZE_SECONDS.time():
            return json_response(verbs.prioritize(args))

    @app.post("/preempt")
    async def preempt(request: Request) -> Response:
        args = await _read(request, PreemptArgs)
        if reason := why_closed():
            return json_response({"Error": reason}, 503)
        with metrics.PREEMPT_SECONDS.time():
            return json_response(await preemptor.revise(args))

    @app.post("/bind")
    async def bind(request: Request) -> Response:
        args = await _read(request, BindArgs)
        if reason := why_closed():
            return json_response(BindResult(reason))
        pod = f"{args.pod_namespace}/{args.pod_name}"
        try:
            with metrics.BIND_SECONDS.time():
                await binder.bind(args)
        except BindError as error:
            metrics.FAILED_BINDS.inc()
            log.warning("bind failed", pod=pod, node=args.node, error=str(error))
            return json_response(BindResult(str(error)))
        metrics.BINDS.inc()
        log.debug("bound", pod=pod, node=args.node)
        return json_response(BindResult())
