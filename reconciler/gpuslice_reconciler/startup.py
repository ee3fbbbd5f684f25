"""Take the startup taint off a node once its cards are on sale."""

import time

import structlog

from gpuslice.domain.names import STARTUP_TAINT
from gpuslice.kube.api import Api, Json, unless_gone
from gpuslice.kube.autoscalers import STARTED
from gpuslice.kube.objects import Node
from gpuslice.kube.resources import NODES

# Time for the extender to withdraw its stand-ins. Once pods are bound, those would no longer fit
# the node, and the autoscaler would add another.
SETTLE_SECONDS = 3.0

log = structlog.get_logger()


class Startup:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._due_at: dict[str, float] = {}

    def forget(self, name: str) -> None:
        self._due_at.pop(name, None)

    async def reconcile(self, node: Node, *, on_sale: bool) -> float | None:
        """Returns the seconds after which to come back, if there is need."""
        name, now = node.metadata.name, time.monotonic()
        ours = [at for at, taint in enumerate(node.spec.taints) if taint.key == STARTUP_TAINT]
        if not (ours and on_sale):
            self.forget(name)
            return None
        if (left := self._due_at.setdefault(name, now + SETTLE_SECONDS) - now) > 0:
            return left
        patch: list[Json] = [
            {"op": "test", "path": f"/spec/taints/{ours[0]}/key", "value": STARTUP_TAINT},
            {"op": "remove", "path": f"/spec/taints/{ours[0]}"},
            {
                "op": "add",
                "path": f"/metadata/annotations/{STARTED.replace('/', '~1')}",
                "value": "true",
            },
        ]
        await unless_gone(self._api.patch(NODES, name, patch, kind="json"))
        log.info("startup taint removed", node=name)
        return None
