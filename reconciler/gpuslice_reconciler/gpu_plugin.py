"""Sum a node's cards into its resources and labels."""

import hashlib

import msgspec

from gpuslice.domain import names
from gpuslice.domain.inventory import SLOTS_PER_GPU, Inventory
from gpuslice.domain.sharing.labels import PREFIXES, discovery_labels
from gpuslice.kube.devices import label_value
from gpuslice_reconciler.framework import Hardware, NodeResources, NodeView, changes
from gpuslice_reconciler.settings import ClusterSettings

RECORD_ANNOTATION = "gpuslice.io/reconciled"
RECORD_VERSION = 1

_TOTALS = (names.GPU, names.GPU_CORE, names.GPU_MEMORY, names.GPU_MEMORY_RATIO)
_FEATURE_DISCOVERY_LABEL = "nvidia.com/gfd.timestamp"


class _Record(msgspec.Struct, kw_only=True, rename="camel"):
    """What we wrote on a node, so that we take back only our own."""

    version: int = RECORD_VERSION
    labels: dict[str, str] = {}
    # Whether gpu.shared is ours; otherwise the kubelet writes it.
    slots: bool = False
    # A digest of the UUIDs in service, which shows a swapped card that the totals would hide.
    cards: str = ""
    # By resized pods. However little, a pod may be waiting for it.
    given_back: dict[str, int] = {}


def _record_on(node: NodeView) -> _Record:
    try:
        return msgspec.json.decode(node.annotations.get(RECORD_ANNOTATION, "{}"), type=_Record)
    except (msgspec.DecodeError, RecursionError):
        return _Record()


class GpuPlugin:
    def __init__(self) -> None:
        self._settings = ClusterSettings()

    def setup(self, settings: ClusterSettings) -> None:
        self._settings = settings

    def calculate(self, node: NodeView, hardware: Hardware) -> NodeResources:
        inventory = hardware.inventory
        if not inventory.gpus and not hardware.held:
            return self.reset(node)
        resources = _totals(hardware)
        if inventory.served_by_agent:
            del resources[names.GPU_SHARED]
        previous = _record_on(node)
        nvidias = _unclaimed(_legal(discovery_labels(inventory)), node, previous)
        labels = _our_labels(inventory) | nvidias
        uuids = sorted(gpu.uuid for gpu in inventory.gpus if gpu.in_service)
        record = _Record(
            labels=labels,
            slots=not inventory.served_by_agent,
            cards=hashlib.sha256(" ".join(uuids).encode()).hexdigest()[:12],
            given_back=inventory.resized.given_back,
        )
        return NodeResources(
            resources=resources,
            labels={**_taken_back(node, previous), **labels},
            annotations={RECORD_ANNOTATION: msgspec.json.encode(record).decode()},
        )

    def reset(self, node: NodeView) -> NodeResources:
        record = _record_on(node)
        # The kubelet zeroes a departed plugin's resource, but never removes it.
        abandoned = record.slots or node.capacity.get(names.GPU_SHARED) == 0
        return NodeResources(
            resources=dict.fromkeys((*_TOTALS, names.GPU_SHARED) if abandoned else _TOTALS),
            labels=_taken_back(node, record),
            annotations={RECORD_ANNOTATION: None},
        )

    def prepare(self, node: NodeView, wanted: NodeResources) -> NodeView:
        return wanted.applied_to(node)

    def need_sync(self, old: NodeView, new: NodeView) -> str | None:
        if _record_on(old).cards != _record_on(new).cards:
            return "a GPU came or went"
        if _record_on(old).given_back != _record_on(new).given_back:
            return "a slice was resized"
        threshold = self._settings.for_node(old.labels, old.annotations).resource_diff_threshold
        for before, after in ((old.capacity, new.capacity), (old.allocatable, new.allocatable)):
            for name, amount in changes(before, after).items():
                if name not in (*_TOTALS, names.GPU_SHARED):
                    continue
                if amount is None or name not in before:
                    return f"{name} appears or disappears"
                if name in (names.GPU_MEMORY_RATIO, names.GPU_SHARED):
                    return f"{name} no longer counts the node's cards"
                if abs(amount - before[name]) > before[name] * threshold:
                    return f"{name} changed by more than the threshold"
        return None

    def need_sync_meta(self, old: NodeView, new: NodeView) -> str | None:
        record = _record_on(old).labels.keys() | _record_on(new).labels.keys()
        if record & changes(old.labels, new.labels).keys():
            return "a GPU label differs"
        if old.annotations.get(RECORD_ANNOTATION) != new.annotations.get(RECORD_ANNOTATION):
            return "our record differs"
        return None


def _totals(hardware: Hardware) -> dict[str, int | None]:
    """The cards in service, plus what pods still hold on the others.

    Those pods' requests keep counting against the node. Leaving them out would hide free slices
    from kube-scheduler, and a restarted kubelet would reject pods on healthy cards.
    """
    gpus = {gpu.uuid: gpu for gpu in hardware.inventory.gpus}
    serving = [gpu for gpu in gpus.values() if gpu.in_service]
    core = sum(gpu.capacity.core for gpu in serving)
    memory = sum(gpu.capacity.memory_bytes for gpu in serving)
    ratio = sum(
        100 * gpu.capacity.memory_bytes // gpu.memory_bytes if gpu.memory_bytes else 100
        for gpu in serving
    )
    slots = SLOTS_PER_GPU * len(serving)
    for uuid, share in hardware.held.items():
        gpu = gpus.get(uuid)
        if gpu is None or not gpu.in_service:
            size = gpu.memory_bytes if gpu else 0
            core += share.core
            memory += share.memory_bytes
            ratio += -(-100 * share.memory_bytes // size) if size else 100
            slots += share.slots
    # kube-scheduler and the kubelet go on counting a resized pod at its first size.
    back = hardware.inventory.resized.given_back
    core += back.get(names.GPU_CORE, 0)
    memory += back.get(names.GPU_MEMORY, 0)
    ratio += back.get(names.GPU_MEMORY_RATIO, 0)
    totals = {
        names.GPU: core if hardware.inventory.vendor in ("", "nvidia") else None,
        names.GPU_CORE: core,
        names.GPU_MEMORY: memory,
        names.GPU_MEMORY_RATIO: ratio,
        names.GPU_SHARED: slots,
    }
    return totals if slots else dict.fromkeys(totals)


def _our_labels(inventory: Inventory) -> dict[str, str]:
    return _legal(
        {
            names.VENDOR_LABEL: inventory.vendor,
            names.MODEL_LABEL: inventory.model or "",
            names.DRIVER_LABEL: inventory.driver_version,
        }
    )


def _legal(labels: dict[str, str]) -> dict[str, str]:
    return {key: value for key, text in labels.items() if (value := label_value(text))}


def _unclaimed(labels: dict[str, str], node: NodeView, record: _Record) -> dict[str, str]:
    if _FEATURE_DISCOVERY_LABEL in node.labels:
        return {}
    return {
        key: value
        for key, value in labels.items()
        if node.labels.get(key) in (None, record.labels.get(key))
    }


def _taken_back(node: NodeView, record: _Record) -> dict[str, None]:
    """Our earlier labels, but for those that someone else has since made theirs."""
    discovered = _FEATURE_DISCOVERY_LABEL in node.labels
    # The node's kubelet can edit the record, so it must not be able to name just any label.
    ours = ("node.koordinator.sh/gpu-", *(() if discovered else PREFIXES))
    return dict.fromkeys(
        key
        for key, value in record.labels.items()
        if key.startswith(ours) and node.labels.get(key) == value
    )
