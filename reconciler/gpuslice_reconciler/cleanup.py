"""Take back everything that gpuslice wrote on nodes, once its components are gone.

A kubelet keeps restoring a departed plugin's resource for five minutes, so this repeats until the
nodes stay clean.
"""

import asyncio
import time

import structlog

from gpuslice.domain import names
from gpuslice.domain.errors import UserError
from gpuslice.kube.api import Api, Json, unless_gone
from gpuslice.kube.autoscalers import READY_RESOURCE, keep_node
from gpuslice.kube.devices import AGENT_LABEL
from gpuslice.kube.informer import list_all
from gpuslice.kube.objects import Device, Node
from gpuslice.kube.resources import DEVICES, NODES
from gpuslice_reconciler.autoscaler_plugin import OWNED_ANNOTATION
from gpuslice_reconciler.framework import NodeView
from gpuslice_reconciler.gpu_plugin import RECORD_ANNOTATION, GpuPlugin

ROUND_SECONDS = 5.0
GIVE_UP_SECONDS = 600.0
_OUR_ANNOTATIONS = ("gpuslice.io/", "cordon.gpuslice.io/")
_PLAN_ANNOTATIONS = ("nos.nebuly.com/spec-", "nos.nebuly.com/status-")

log = structlog.get_logger()


async def clean_up(api: Api, quiet_seconds: float, token_resource: str) -> None:
    started = changed = time.monotonic()
    while True:
        devices = await list_all(api, DEVICES, Device)
        # They go last, so that an interrupted run still knows which nodes were the agent's.
        ours = {each.metadata.name for each in devices if AGENT_LABEL in each.metadata.labels}
        for node in await list_all(api, NODES, Node):
            if await _clean_node(api, node, token_resource, had_agent=node.metadata.name in ours):
                changed = time.monotonic()
        if time.monotonic() - changed >= quiet_seconds:
            break
        if changed - started > GIVE_UP_SECONDS:
            raise UserError("node resources keep coming back; is gpuslice still running?")
        await asyncio.sleep(min(ROUND_SECONDS, quiet_seconds))
    for name in sorted(ours):
        await unless_gone(api.delete(DEVICES, name))
    log.info("cleaned up", devices=len(ours))


async def _clean_node(api: Api, node: Node, token_resource: str, *, had_agent: bool) -> bool:
    resources, metadata = leftovers(node, token_resource, had_agent=had_agent)
    name = node.metadata.name
    if resources:
        gone = dict.fromkeys(resources)
        status = {"status": {"capacity": gone, "allocatable": gone}}
        await unless_gone(api.patch(NODES, name, status, subresource="status"))
    if metadata:
        await unless_gone(api.patch(NODES, name, {"metadata": metadata}))
    return bool(resources or metadata)


def leftovers(node: Node, token_resource: str, *, had_agent: bool) -> tuple[list[str], Json]:
    """The resources to remove from a node, and the patch that clears its metadata."""
    labels, annotations = node.metadata.labels, node.metadata.annotations
    reset = GpuPlugin().reset(NodeView(labels=labels, annotations=annotations))
    reconciled = had_agent or RECORD_ANNOTATION in annotations

    def is_ours(resource: str) -> bool:
        if resource in reset.resources:
            return reconciled
        if resource == READY_RESOURCE:
            return OWNED_ANNOTATION in annotations
        # A plugin that still runs has something allocatable.
        tokens = resource == token_resource or resource.endswith("/token")
        shared = tokens or resource.startswith("nvidia.com/")
        departed = shared and node.status.allocatable.get(resource, "0") == "0"
        return had_agent and (resource == names.GPU_SHARED or departed)

    prefixes = _OUR_ANNOTATIONS + (_PLAN_ANNOTATIONS if had_agent else ())
    metadata = {
        "labels": dict(reset.labels),
        "annotations": dict.fromkeys(key for key in annotations if key.startswith(prefixes))
        | keep_node(annotations, busy=False),
    }
    return [*filter(is_ours, node.status.capacity)], {k: v for k, v in metadata.items() if v}
