"""Bring each node into line with its Device. Every event only queues the node's name."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import structlog
from prometheus_client import Counter

from gpuslice.domain import names
from gpuslice.domain.footprint import held_by_card
from gpuslice.domain.inventory import Inventory, Share
from gpuslice.domain.quantity import QuantityError, exact_bytes, parse_quantity
from gpuslice.kube.api import Api, ApiError, Json
from gpuslice.kube.devices import DeviceError, inventory_of
from gpuslice.kube.events import EventRecorder
from gpuslice.kube.informer import Store, field_equals, list_all
from gpuslice.kube.objects import ConfigMap, Device, Node, Pod
from gpuslice.kube.pods import UNFINISHED, footprint_on_node
from gpuslice.kube.resources import CONFIG_MAPS, DEVICES, NODES, PODS
from gpuslice.kube.salvage import decode_object
from gpuslice.runtime.process import run_together
from gpuslice.runtime.workqueue import WorkQueue
from gpuslice_reconciler.autoscaler_plugin import is_on_sale
from gpuslice_reconciler.framework import Hardware, NodePlugin, NodeUpdate, NodeView, changes, plan
from gpuslice_reconciler.settings import (
    CONFIG_KEY,
    NODE_ANNOTATION,
    ClusterSettings,
    SettingsError,
    own_settings,
    parse_cluster_settings,
)
from gpuslice_reconciler.startup import Startup

WORKERS = 8
# Few nodes have pods on a failed card, so polling those is cheaper than watching every pod.
HELD_POLL_SECONDS = 3.0

_WRITES = Counter("gpuslice_reconciler_node_writes", "Writes of node resources and labels.")

log = structlog.get_logger()


class NodeController:
    def __init__(
        self,
        api: Api,
        plugins: Sequence[NodePlugin],
        events: EventRecorder,
        config_map: tuple[str, str],
        on_node: Callable[[str, Node | None], None] = lambda name, node: None,
    ) -> None:
        self._on_node = on_node
        self._api = api
        self._plugins = plugins
        self._events = events
        self._startup = Startup(api)
        self._queue = WorkQueue(self._reconcile, WORKERS)
        self._nodes = Store(api, NODES, Node, self._node_changed)
        self._devices = Store(api, DEVICES, Device, self._queue.add)
        self._config = Store(
            api,
            CONFIG_MAPS,
            ConfigMap,
            self._config_changed,
            namespace=config_map[0],
            field_selector=field_equals("metadata.name", config_map[1]),
        )
        # Our own latest writes, until the watch shows them. A stale node would be written twice.
        self._written: dict[str, Node] = {}
        self._in_sync_at: dict[str, float] = {}
        self._use(ClusterSettings())

    def why_stale(self) -> str | None:
        return self._nodes.why_stale() or self._devices.why_stale() or self._config.why_stale()

    async def watch(self) -> None:
        await run_together(self._nodes.run(), self._devices.run(), self._config.run())

    async def work(self) -> None:
        for store in (self._nodes, self._devices, self._config):
            await store.synced.wait()
        for name in self._nodes.objects:
            self._queue.add(name)
        await self._queue.run()

    def _node_changed(self, name: str) -> None:
        self._queue.add(name)
        self._on_node(name, self._nodes.objects.get(name))

    def _config_changed(self, key: str) -> None:
        config = self._config.objects.get(key, ConfigMap())
        try:
            self._use(parse_cluster_settings(config.data.get(CONFIG_KEY, "")))
        except SettingsError as error:
            message = f"keeping the last good settings, as {CONFIG_KEY} is invalid: {error}"
            self._events.warn("ConfigMap", config.metadata, "InvalidSettings", message)

    def _use(self, settings: ClusterSettings) -> None:
        self._settings = settings
        for plugin in self._plugins:
            plugin.setup(settings)
        for name in self._nodes.objects:
            self._queue.add(name)

    async def _reconcile(self, name: str) -> float | None:
        node = self._newest(name)
        if node is None:
            self._in_sync_at.pop(name, None)
            self._startup.forget(name)
            return None
        old = _view_of(node)
        try:
            hardware = self._hardware(node)
        except DeviceError as error:
            message = f"node resources stay as they are, as the Device cannot be read: {error}"
            self._events.warn("Node", node.metadata, "UnreadableDevice", message)
            return None

        due_in = self._seconds_to_timer(node)
        decision = plan(self._plugins, old, hardware, timer_due=due_in <= 0)
        if hardware and _may_be_held(hardware.inventory, old, decision.node):
            hardware = replace(hardware, held=await self._held(name, hardware.inventory))
            decision = plan(self._plugins, old, hardware, timer_due=due_in <= 0)
        try:
            await self._write(node, old, decision)
        except ApiError as error:
            if error.status != 404:
                raise
        if decision.status_reason:
            self._in_sync_at[name] = time.monotonic()
        delays = [due_in] if decision.deferred else []
        if hardware and hardware.held:
            delays.append(HELD_POLL_SECONDS)
        on_sale = bool(hardware and is_on_sale(decision.node, hardware.inventory))
        if wait := await self._startup.reconcile(node, on_sale=on_sale):
            delays.append(wait)
        return min(delays, default=None)

    def _newest(self, name: str) -> Node | None:
        seen, written = self._nodes.objects.get(name), self._written.get(name)
        if seen and written and _version(written) > _version(seen):
            return written
        self._written.pop(name, None)
        return seen

    def _seconds_to_timer(self, node: Node) -> float:
        metadata = node.metadata
        try:
            own_settings(metadata.annotations)
        except SettingsError as error:
            message = f"using the cluster's settings, as {NODE_ANNOTATION} is invalid: {error}"
            self._events.warn("Node", metadata, "InvalidSettings", message)
        settings = self._settings.for_node(metadata.labels, metadata.annotations)
        since = self._in_sync_at.setdefault(metadata.name, time.monotonic())
        return since + settings.update_time_threshold_seconds - time.monotonic()

    def _hardware(self, node: Node) -> Hardware | None:
        device = self._devices.objects.get(node.metadata.name)
        if device is None or _left_by_an_earlier_node(device, node):
            return None
        return Hardware(inventory=inventory_of(device))

    async def _held(self, node: str, inventory: Inventory) -> dict[str, Share]:
        """What pods hold of cards that are out of service or gone."""
        selector = f"{field_equals('spec.nodeName', node)},{UNFINISHED}"
        pods = await list_all(self._api, PODS, Pod, field_selector=selector)
        held = held_by_card(map(footprint_on_node, pods), inventory)
        serving = {gpu.uuid for gpu in inventory.gpus if gpu.in_service}
        return {uuid: share for uuid, share in held.items() if uuid not in serving}

    async def _write(self, node: Node, old: NodeView, decision: NodeUpdate) -> None:
        # The status goes first: until the record is written too, a crash repeats the whole plan.
        new = decision.node
        if decision.status_reason:
            status = {
                "capacity": _quantities(changes(old.capacity, new.capacity)),
                "allocatable": _quantities(changes(old.allocatable, new.allocatable)),
            }
            await self._patch(node, {}, {"status": status}, decision.status_reason)
        if decision.meta_reason:
            metadata = {
                "labels": changes(old.labels, new.labels),
                "annotations": changes(old.annotations, new.annotations),
            }
            await self._patch(node, metadata, {}, decision.meta_reason)

    async def _patch(self, node: Node, metadata: Json, status: Json, reason: str) -> None:
        name = node.metadata.name
        body = {"metadata": {"uid": node.metadata.uid, **metadata}, **status}
        reply = await self._api.patch(NODES, name, body, subresource="status" if status else "")
        _WRITES.inc()
        self._written[name] = decode_object(reply, Node)
        log.info("node status written" if status else "node labelled", node=name, reason=reason)


def _may_be_held(inventory: Inventory, old: NodeView, new: NodeView) -> bool:
    """Whether pods may hold a card that is out of service or gone. `new` counts none of them."""
    ratio = names.GPU_MEMORY_RATIO
    if old.capacity.get(ratio, 0) > new.capacity.get(ratio, 0):
        return True
    # A card stays in another mode for long, and its last slices end before it gets there.
    settled = old == new
    return not all(
        gpu.in_service or (settled and gpu.healthy and not gpu.serves_slices)
        for gpu in inventory.gpus
    )


def _version(node: Node) -> int:
    return int(node.metadata.resource_version)


def _left_by_an_earlier_node(device: Device, node: Node) -> bool:
    owners = device.metadata.owner_references
    return any(owner.kind == "Node" and owner.uid != node.metadata.uid for owner in owners)


def _view_of(node: Node) -> NodeView:
    return NodeView(
        labels=node.metadata.labels,
        annotations=node.metadata.annotations,
        capacity=_amounts(node.status.capacity),
        allocatable=_amounts(node.status.allocatable),
    )


def _amounts(quantities: dict[str, str]) -> dict[str, int]:
    """Extended resources only. They are whole numbers; -1 marks one too absurd to read."""
    amounts = {}
    for name, quantity in quantities.items():
        if "/" in name:
            try:
                amounts[name] = int(parse_quantity(quantity))
            except QuantityError:
                amounts[name] = -1
    return amounts


def _quantities(amounts: dict[str, int | None]) -> dict[str, str | None]:
    def spell(name: str, amount: int) -> str:
        return exact_bytes(amount) if name == names.GPU_MEMORY else str(amount)

    return {name: None if n is None else spell(name, n) for name, n in amounts.items()}
