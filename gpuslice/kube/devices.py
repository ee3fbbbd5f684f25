"""An `Inventory` as a Koordinator Device, and back.

The CRD may be Koordinator's own, which prunes unknown fields. So each card's model and mode are
in its labels, and the rest is in one versioned annotation.
"""

import re
from typing import Annotated

import msgspec
from msgspec.structs import replace

from gpuslice.domain import names
from gpuslice.domain.attachment import Attachment
from gpuslice.domain.inventory import (
    MAX_GPUS_PER_NODE,
    Enforcement,
    Excess,
    Gpu,
    Inventory,
    Mode,
    Offer,
    Part,
    Resized,
    ResizeReport,
    Traits,
)
from gpuslice.domain.quantity import Quantity, exact_bytes, parse_quantity
from gpuslice.domain.sharing.profiles import is_profile
from gpuslice.domain.text import printable
from gpuslice.kube.api import Json
from gpuslice.kube.objects import Condition, Device, Fields, Metadata
from gpuslice.kube.salvage import UNREADABLE, cause_of

FORMAT_VERSION = 1
# Marks a Device as our agent's. Its value is the format's version.
AGENT_LABEL = "gpuslice.io/agent"
DETAILS_ANNOTATION = "gpuslice.io/cards"

_MAX_AMOUNT = 1 << 50


class DeviceError(ValueError):
    """A Device that cannot be trusted."""


class _Topology(Fields):
    node_id: int = msgspec.field(default=-1, name="nodeID")
    pcie_id: str = msgspec.field(default="", name="pcieID")
    bus_id: str = msgspec.field(default="", name="busID")


class _Card(Fields):
    type: str = ""
    id: str = ""
    minor: int = 0
    health: bool = False
    labels: dict[str, str] = {}
    resources: dict[str, Quantity] = {}
    topology: _Topology = msgspec.field(default_factory=_Topology)
    conditions: list[Condition] = []


class _Spec(Fields):
    devices: list[_Card] | None = None


class _CardDetails(Fields, omit_defaults=True):
    nvlinks: dict[str, int] = {}
    nvswitch_links: int = 0
    memory_percent: Annotated[int, msgspec.Meta(ge=1, le=1000)] = 100
    # It includes the excess, so a reader that knows nothing of `over_grant` holds that back too.
    unmanaged_bytes: Annotated[int, msgspec.Meta(ge=0, le=_MAX_AMOUNT)] = 0
    over_grant: tuple[Excess, ...] = ()


class _Details(Fields, omit_defaults=True):
    version: int
    cards: dict[str, _CardDetails] = {}
    enforcement: Enforcement = Enforcement()
    attachment: Attachment = Attachment()
    findings: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    offers: Annotated[tuple[Offer, ...], msgspec.Meta(max_length=8 * MAX_GPUS_PER_NODE)] = ()
    parts: Annotated[tuple[Part, ...], msgspec.Meta(max_length=8 * MAX_GPUS_PER_NODE)] = ()
    traits: Traits = Traits()
    evict_over_grant: bool = False
    resizes: tuple[ResizeReport, ...] = ()
    resized: Resized = msgspec.field(default_factory=Resized)


def label_value(text: str) -> str:
    """The nearest legal label value."""
    return re.sub(r"[^A-Za-z0-9_.-]", "", "-".join(text.split()))[:63].strip("-_.")


def model_name(product: str) -> str:
    """Koordinator's spelling of the name that NVML gives."""
    return label_value(product.removeprefix("NVIDIA "))


def differs_only_in_use(old: Metadata, new: Metadata) -> bool:
    """Of two versions of a Device. A change to its spec raises its generation."""
    key, use = names.MEASURED_USE, new.annotations.get(names.MEASURED_USE)
    if use is None or use == old.annotations.get(key):
        return False
    annotations = old.annotations | {key: use}
    return new == replace(old, annotations=annotations, resource_version=new.resource_version)


def inventory_of(device: Device) -> Inventory:
    labels = device.metadata.labels
    if device.metadata.unreadable:
        raise DeviceError(f"it is malformed: {device.metadata.unreadable}")
    if labels.get(AGENT_LABEL, str(FORMAT_VERSION)) != str(FORMAT_VERSION):
        raise DeviceError(f"its format version is {labels[AGENT_LABEL]!r}, not {FORMAT_VERSION}")
    try:
        cards = msgspec.json.decode(device.spec, type=_Spec).devices or []
        details = _details(device)
        gpus = tuple(
            _gpu(
                card, details.cards.get(card.id, _CardDetails()), labels.get(names.MODEL_LABEL, "")
            )
            for card in cards
            if card.type == "gpu"
        )
    except DeviceError:
        raise
    except UNREADABLE as error:
        raise DeviceError(f"it is malformed: {cause_of(error)}") from None
    if len(gpus) > MAX_GPUS_PER_NODE:
        raise DeviceError(f"it lists {len(gpus)} GPUs, and the limit is {MAX_GPUS_PER_NODE}")
    if len({gpu.uuid for gpu in gpus}) < len(gpus):
        raise DeviceError("it lists one GPU id twice")
    return Inventory(
        gpus=gpus,
        vendor=labels.get(names.VENDOR_LABEL, ""),
        driver_version=labels.get(names.DRIVER_LABEL, ""),
        served_by_agent=AGENT_LABEL in labels,
        enforcement=details.enforcement if AGENT_LABEL in labels else _declared(labels),
        attachment=details.attachment,
        findings=details.findings,
        warnings=details.warnings,
        offers=details.offers,
        parts=tuple(it for it in details.parts if not it.profile or is_profile(it.profile)),
        traits=details.traits,
        evict_over_grant=details.evict_over_grant,
        resizes=details.resizes,
        resized=details.resized,
    )


def _declared(labels: dict[str, str]) -> Enforcement:
    """Another publisher's provider, from a label on its Device. We cannot vouch for it."""
    provider = labels.get(names.ISOLATION_PROVIDER, "").lower()
    return Enforcement(provider=provider) if provider else Enforcement()


def _details(device: Device) -> _Details:
    text = device.metadata.annotations.get(DETAILS_ANNOTATION)
    if text is None:
        return _Details(version=FORMAT_VERSION)
    details = msgspec.json.decode(text, type=_Details)
    if details.version != FORMAT_VERSION:
        raise DeviceError(f"{DETAILS_ANNOTATION} has version {details.version}")
    return details


def _gpu(card: _Card, details: _CardDetails, node_model: str) -> Gpu:
    if not card.id:
        raise DeviceError(f"its GPU with minor {card.minor} has no id")
    if sum(it.excess_bytes for it in details.over_grant) > details.unmanaged_bytes:
        raise DeviceError(f"overGrant of GPU {card.id[:80]!r} exceeds its unmanagedBytes")
    labels = dict(card.labels)
    model = labels.pop(names.CARD_MODEL_LABEL, node_model)
    mode = labels.pop(names.CARD_MODE_LABEL, Mode.SLICES)
    healthy = next((each for each in card.conditions if each.type == "Healthy"), Condition())
    return Gpu(
        uuid=card.id,
        minor=card.minor,
        model=model,
        labels=tuple(sorted(labels.items())),
        memory_bytes=_amount(card, names.GPU_MEMORY, least=0),
        core=_amount(card, names.GPU_CORE, least=1) or 100,
        healthy=card.health,
        note=healthy.message,
        mode=Mode(mode) if mode in tuple(Mode) else Mode.UNKNOWN,
        numa_node=card.topology.node_id if card.topology.node_id >= 0 else None,
        pcie_id=card.topology.pcie_id,
        bus_id=card.topology.bus_id,
        nvlinks=tuple(sorted(details.nvlinks.items())),
        nvswitch_links=details.nvswitch_links,
        memory_percent=details.memory_percent,
        unmanaged_bytes=details.unmanaged_bytes,
        over_grant=details.over_grant,
    )


def _amount(card: _Card, resource: str, least: int) -> int:
    for name, quantity in card.resources.items():
        if names.RESOURCE_ALIASES.get(name, name) == resource:
            amount = parse_quantity(quantity)
            if not least <= amount <= _MAX_AMOUNT:
                raise DeviceError(f"{resource} of GPU {card.id[:80]!r} is {quantity}")
            return int(amount)
    return 0


def device_manifest(node_name: str, node_uid: str, inventory: Inventory, timestamp: str) -> Json:
    """The Device for an inventory. `inventory_of` gives the same inventory back.

    `timestamp` dates the cards' conditions.
    """
    labels = {
        AGENT_LABEL: str(FORMAT_VERSION) if inventory.served_by_agent else "",
        names.VENDOR_LABEL: inventory.vendor,
        names.MODEL_LABEL: label_value(inventory.model or ""),
        names.DRIVER_LABEL: label_value(inventory.driver_version),
    }
    details = {
        gpu.uuid: card for gpu in inventory.gpus if (card := _card_details(gpu)) != _CardDetails()
    }
    annotation = msgspec.json.encode(
        _Details(
            version=FORMAT_VERSION,
            cards=details,
            enforcement=inventory.enforcement,
            attachment=inventory.attachment,
            findings=tuple(map(printable, inventory.findings)),
            warnings=tuple(map(printable, inventory.warnings)),
            offers=inventory.offers,
            parts=inventory.parts,
            traits=inventory.traits,
            evict_over_grant=inventory.evict_over_grant,
            resizes=inventory.resizes,
            resized=inventory.resized,
        )
    ).decode()
    owner = {"apiVersion": "v1", "kind": "Node", "name": node_name, "uid": node_uid}
    return {
        "apiVersion": "scheduling.koordinator.sh/v1alpha1",
        "kind": "Device",
        "metadata": {
            "name": node_name,
            "labels": {key: value for key, value in labels.items() if value},
            "annotations": {DETAILS_ANNOTATION: annotation},
            "ownerReferences": [owner | {"controller": True}],
        },
        "spec": {"devices": [_card_manifest(gpu, timestamp) for gpu in inventory.gpus]},
    }


def _card_details(gpu: Gpu) -> _CardDetails:
    return _CardDetails(
        nvlinks=dict(gpu.nvlinks),
        nvswitch_links=gpu.nvswitch_links,
        memory_percent=gpu.memory_percent,
        unmanaged_bytes=gpu.unmanaged_bytes,
        over_grant=gpu.over_grant,
    )


def _card_manifest(gpu: Gpu, timestamp: str) -> Json:
    card: Json = {
        "type": "gpu",
        "id": gpu.uuid,
        "minor": gpu.minor,
        "health": gpu.healthy,
        "labels": gpu.all_labels,
        "resources": {
            names.GPU_CORE: str(gpu.core),
            names.GPU_MEMORY_RATIO: "100",
            names.GPU_MEMORY: exact_bytes(gpu.memory_bytes),
        },
    }
    if gpu.numa_node is not None or gpu.pcie_id or gpu.bus_id:
        card["topology"] = {
            "socketID": -1,
            "nodeID": -1 if gpu.numa_node is None else gpu.numa_node,
            "pcieID": gpu.pcie_id,
            "busID": gpu.bus_id,
        }
    if gpu.note:
        card["conditions"] = [
            {
                "type": "Healthy",
                "status": str(gpu.healthy),
                "reason": "Limited" if gpu.healthy else "Unhealthy",
                "message": printable(gpu.note),
                "lastTransitionTime": timestamp,
            }
        ]
    return card
