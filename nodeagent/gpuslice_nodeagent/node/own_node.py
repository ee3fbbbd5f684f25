"""The agent's one watch on its Node."""

import structlog

from gpuslice.kube.api import Api
from gpuslice.kube.informer import Informer, field_equals
from gpuslice.kube.objects import Node
from gpuslice.kube.resources import NODES
from gpuslice.runtime.process import run_together
from gpuslice_nodeagent.node.latest import Latest


class OwnNode(Latest[Node | None]):
    def __init__(self, api: Api, name: str) -> None:
        super().__init__(None)
        self.name = name
        self._informer = Informer(
            api,
            NODES,
            Node,
            self.set,
            lambda key, uid: self.set(None),
            field_selector=field_equals("metadata.name", name),
        )

    async def run(self) -> None:
        await run_together(self._informer.run(), self._warn_if_absent())

    async def _warn_if_absent(self) -> None:
        await self._informer.synced.wait()
        if self.value is None:
            structlog.get_logger().warning(
                "waiting for the Node to exist; is --node-name right?", node=self.name
            )
