"""Every resource that this agent serves or once served, with the IDs that it offered.

That tells our IDs from another plugin's, and says which names to take out of the Node's status:
the kubelet sets a departed plugin's resource to zero, but never removes it.
"""

import asyncio
import time
from collections.abc import Collection, Iterable
from functools import partial

import structlog

from gpuslice.kube.api import Api, KubeError
from gpuslice.kube.resources import NODES
from gpuslice.runtime.process import Job
from gpuslice_nodeagent.kubelet.paths import KubeletPaths
from gpuslice_nodeagent.kubelet.plugin import DevicePlugin
from gpuslice_nodeagent.kubelet.registration import Registration
from gpuslice_nodeagent.node.own_node import OwnNode
from gpuslice_nodeagent.node.state import StateFile
from gpuslice_nodeagent.settings.agent import AgentSettings

# For pods that are already on their way to the node.
_SHUTDOWN_SECONDS = 2
_PATCH_SECONDS = 2
log = structlog.get_logger()


class PluginManager:
    def __init__(self, settings: AgentSettings, paths: KubeletPaths) -> None:
        self.paths = paths
        self._settings = settings
        self._file = StateFile(
            settings.state_path, "offers.json", settings.node_name, dict[str, frozenset[str]]
        )
        self.ids = self._file.load() or {}
        self._serving: dict[str, Registration] = {}
        self._retired = dict.fromkeys(self.ids, time.monotonic())

    def why_unregistered(self) -> str | None:
        if self._serving and all(each.settled for each in self._serving.values()):
            return None
        return "the device plugin is not registered with the kubelet"

    async def serve(self, plugin: DevicePlugin, socket_name: str) -> None:
        """Keep `plugin` registered until cancelled."""
        resource = plugin.resource
        registration = Registration(plugin, self.paths, socket_name, partial(self._note, resource))
        self._serving[resource] = registration
        self._retired.pop(resource, None)
        try:
            await registration.run()
        finally:
            if self._serving.get(resource) is registration:
                del self._serving[resource]
                self._retired[resource] = time.monotonic()

    async def with_graceful_shutdown(self, api: Api, node: OwnNode, agent: Job) -> None:
        """Run `agent`. When cancelled, first turn the scheduler away.

        The kubelet would do so only with its next status report, and fail pods that come sooner.
        """
        task = asyncio.create_task(agent)
        try:
            await asyncio.shield(task)
        except asyncio.CancelledError:
            offered = node.value.status.allocatable if node.value else {}
            resources = [name for name in self._serving if offered.get(name, "0") != "0"]
            if resources:
                await _show_none_free(api, node.name, resources)
                await asyncio.sleep(_SHUTDOWN_SECONDS)
            task.cancel()
            await asyncio.wait([task])
            if resources:
                # The kubelet may have put the amounts back while we still served.
                await _show_none_free(api, node.name, resources)
            raise

    async def remove_stale_resources(self, api: Api, node: OwnNode) -> None:
        while True:
            await asyncio.sleep(self._settings.scan_seconds)
            for resource, since in list(self._retired.items()):
                if time.monotonic() - since >= self._settings.retire_seconds:
                    try:
                        await self._forget(api, node, resource)
                    except KubeError as error:
                        log.warning("resource not removed", resource=resource, error=str(error))

    async def _forget(self, api: Api, node: OwnNode, resource: str) -> None:
        if node.value is None:
            return
        # Any other amount is now another plugin's.
        if node.value.status.capacity.get(resource) == "0":
            gone = {resource: None}
            patch = {
                "metadata": {"resourceVersion": node.value.metadata.resource_version},
                "status": {"capacity": gone, "allocatable": gone},
            }
            await api.patch(NODES, node.name, patch, subresource="status")
            log.info("resource removed from the Node", resource=resource)
        if self._retired.pop(resource, None) is not None:
            self.ids = {name: ids for name, ids in self.ids.items() if name != resource}
            self._file.save(self.ids)

    def _note(self, resource: str, ids: Iterable[str]) -> None:
        self.ids = self.ids | {resource: self.ids.get(resource, frozenset()).union(ids)}
        self._file.save(self.ids)


async def _show_none_free(api: Api, node_name: str, resources: Collection[str]) -> None:
    patch = {"status": {"allocatable": dict.fromkeys(resources, "0")}}
    try:
        async with asyncio.timeout(_PATCH_SECONDS):
            await api.patch(NODES, node_name, patch, subresource="status")
    except (KubeError, TimeoutError) as error:
        log.warning("the scheduler was not told that the agent stops", error=str(error))
