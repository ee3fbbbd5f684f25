"""Keeps the node's Device equal to its inventory, and writes only when they differ."""

from typing import Any

import msgspec
import structlog

from gpuslice.domain import names
from gpuslice.kube.api import Api, Json, KubeError
from gpuslice.kube.cordons import cordons_in
from gpuslice.kube.devices import (
    AGENT_LABEL,
    DETAILS_ANNOTATION,
    device_manifest,
    differs_only_in_use,
)
from gpuslice.kube.events import timestamp
from gpuslice.kube.informer import Informer, field_equals
from gpuslice.kube.objects import KubeObject, Metadata
from gpuslice.kube.resources import DEVICES
from gpuslice.kube.salvage import decode_object
from gpuslice.runtime.process import run_together
from gpuslice.runtime.workqueue import WorkQueue
from gpuslice_nodeagent.inventory.monitor import Monitor
from gpuslice_nodeagent.node.latest import follow_any
from gpuslice_nodeagent.node.own_node import OwnNode

_OUR_LABELS = (AGENT_LABEL, names.VENDOR_LABEL, names.MODEL_LABEL, names.DRIVER_LABEL)


class _Metadata(Metadata):
    owner_references: Any = None


class _Published(KubeObject):
    """What we compare of a Device. A part that cannot be read differs, and so is written anew."""

    metadata: _Metadata = msgspec.field(default_factory=_Metadata)
    spec: Json = {}


def is_ours(device: Json) -> bool:
    metadata = device["metadata"]
    return AGENT_LABEL in metadata.get("labels", {}) or (
        DETAILS_ANNOTATION in metadata.get("annotations", {})
    )


def device_patch(current: Json, wanted: Json) -> Json | None:
    """The merge patch that makes our part of `current` as wanted, or None if it already is."""
    if _our_part(current, dated=False) == _our_part(wanted, dated=False):
        return None
    return _our_part(wanted, dated=True)


def _our_part(device: Json, dated: bool) -> Json:
    metadata = device["metadata"]
    cards = device.get("spec", {}).get("devices", [])
    return {
        "metadata": {
            "labels": {key: metadata.get("labels", {}).get(key) for key in _OUR_LABELS},
            "annotations": {
                DETAILS_ANNOTATION: metadata.get("annotations", {}).get(DETAILS_ANNOTATION)
            },
            "ownerReferences": metadata.get("ownerReferences"),
        },
        "spec": {"devices": cards if dated else [_undated(card) for card in cards]},
    }


def _undated(card: Json) -> Json:
    conditions = card.get("conditions", [])
    return card | {"conditions": [each | {"lastTransitionTime": ""} for each in conditions]}


class Publisher:
    def __init__(self, api: Api, node: OwnNode, monitor: Monitor) -> None:
        self._problem: str | None = "the Device is not published yet"
        self._api = api
        self._node = node
        self._node_name = node.name
        self._monitor = monitor
        self._node_uid = ""
        self._seen = Metadata()
        self._queue = WorkQueue(self._reconcile)
        self._log = structlog.get_logger().bind(node=node.name)

    def why_unpublished(self) -> str | None:
        return self._problem

    async def run(self) -> None:
        devices = Informer(
            self._api,
            DEVICES,
            KubeObject,
            self._device_changed,
            lambda key, uid: self._queue.add(self._node_name),
            field_selector=field_equals("metadata.name", self._node_name),
        )
        await run_together(devices.run(), self._queue.run(), self._follow())

    def _device_changed(self, device: KubeObject) -> None:
        before, self._seen = self._seen, device.metadata
        if not differs_only_in_use(before, device.metadata):
            self._queue.add(self._node_name)

    async def _follow(self) -> None:
        wanted = None
        async for _ in follow_any(self._node, self._monitor.latest):
            node = self._node.value
            if node is not None:
                # Here, so that a starting agent never shows a cordoned card as in service.
                self._monitor.apply_cordons(cordons_in(node.metadata.annotations))
            self._node_uid = node.metadata.uid if node else ""
            if wanted != (wanted := (self._node_uid, self._monitor.inventory)):
                self._queue.add(self._node_name)

    async def _reconcile(self, name: str) -> None:
        try:
            self._problem = await self._publish(name)
        except KubeError as error:
            self._problem = f"cannot write the Device: {error}"
            raise

    async def _publish(self, name: str) -> str | None:
        if not self._node_uid:
            return f"there is no Node {name}"
        # Read afresh: the watch may not yet show our own last write.
        found = await self._api.find(DEVICES, name)
        wanted = device_manifest(name, self._node_uid, self._monitor.inventory, timestamp())
        if found is None:
            await self._api.create(DEVICES, wanted)
            self._log.info("Device created")
        elif not is_ours(current := msgspec.to_builtins(decode_object(found, _Published))):
            # Two writers would undo each other for ever.
            problem = "another program publishes this Device; stop it and delete the Device"
            self._log.error(problem)
            return problem
        elif patch := device_patch(current, wanted):
            await self._api.patch(DEVICES, name, patch)
            self._log.info("Device updated")
        return None
