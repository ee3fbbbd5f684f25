"""The extender's HTTP routes. Each decodes, makes one call and encodes."""

from collections.abc import Callable
from typing import TypeVar

import structlog
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response

from gpuslice.runtime import clock
from gpuslice.runtime.http import decode_json, json_response, read_body
from gpuslice.scheduling.pods import UnboundPod
from gpuslice.scheduling.scheduler import Scheduler
from gpuslice_extender import metrics
from gpuslice_extender.binder import Binder, BindError
from gpuslice_extender.cluster_view import ClusterView
from gpuslice_extender.wire import (
    MAX_BODY_BYTES,
    BindArgs,
    BindResult,
    ExtenderArgs,
    FilterResult,
    HostPriority,
    PreemptArgs,
    PreemptResult,
    for_an_event,
)

T = TypeVar("T")
log = structlog.get_logger()


async def _read(request: Request, kind: type[T]) -> T:
    return decode_json(await read_body(request, MAX_BODY_BYTES), kind)


def add_routes(
    app: Starlette,
    scheduler: Scheduler,
    view: ClusterView,
    binder: Binder,
    why_closed: Callable[[], str | None],
) -> None:
    # An Error in a 200 reply reaches the pod's events; a status code arrives without its reason.

    async def filter_nodes(request: Request) -> Response:
        args = await _read(request, ExtenderArgs)
        if reason := why_closed():
            return json_response(FilterResult(error=reason))
        with metrics.FILTER_SECONDS.time():
            pick = request.query_params.get("pick") == "best"
            return json_response(_filter(scheduler, view.asked_about(args.pod), args, pick=pick))

    async def prioritize(request: Request) -> Response:
        args = await _read(request, ExtenderArgs)
        if reason := why_closed():
            return json_response({"Error": reason}, 503)
        with metrics.PRIORITIZE_SECONDS.time():
            pod, names = view.asked_about(args.pod), args.names()
            if pod.asks_for_gpu and request.query_params.get("pods") == "without-gpu":
                return json_response([])
            scores = [0] * len(names)
            if not pod.request_error:
                scores = scheduler.prioritize(pod, names, clock.now())
            return json_response(list(map(HostPriority, names, scores)))

    async def preempt(request: Request) -> Response:
        args = await _read(request, PreemptArgs)
        if reason := why_closed():
            return json_response({"Error": reason}, 503)
        with metrics.PREEMPT_SECONDS.time():
            proposals = args.proposals()
            victims = {
                node: frozenset(it.uid for it in each.pods or ())
                for node, each in proposals.items()
            }
            nodes = scheduler.preempt(view.asked_about(args.pod), victims, clock.now())
            return json_response(PreemptResult({node: proposals[node] for node in nodes}))

    async def bind(request: Request) -> Response:
        args = await _read(request, BindArgs)
        if reason := why_closed():
            return json_response(BindResult(reason))
        pod = f"{args.pod_namespace}/{args.pod_name}"
        try:
            with metrics.BIND_SECONDS.time():
                await binder.bind(args, request.receive)
        except BindError as error:
            metrics.FAILED_BINDS.inc()
            log.warning("bind failed", pod=pod, node=args.node, error=str(error))
            return json_response(BindResult(str(error)))
        metrics.BINDS.inc()
        log.debug("bound", pod=pod, node=args.node)
        return json_response(BindResult())

    routes = {
        "/filter": filter_nodes,
        "/bind": bind,
        "/prioritize": prioritize,
        "/preempt": preempt,
    }
    for path, endpoint in routes.items():
        app.add_route(path, endpoint, ["POST"])


def _filter(
    scheduler: Scheduler, pod: UnboundPod, args: ExtenderArgs, *, pick: bool
) -> FilterResult:
    names = args.names()
    if pod.request_error:
        reason = f"node(s) cannot meet an invalid GPU request: {pod.request_error}"
        result = args.passing(names, [])
        result.failed_and_unresolvable_nodes = dict.fromkeys(names, for_an_event(reason))
        return result
    sampled = scheduler.view.may_be_a_sample(names)
    fitting, refused = scheduler.filter(pod, names, clock.now(), pick=pick, sampled=sampled)
    result = args.passing(names, fitting)
    for refusal, nodes in refused.items():
        failed = (
            result.failed_nodes
            if refusal.eviction_may_help
            else result.failed_and_unresolvable_nodes
        )
        failed.update(dict.fromkeys(nodes, for_an_event(str(refusal))))
    return result
