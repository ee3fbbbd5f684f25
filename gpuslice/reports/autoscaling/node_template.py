"""The resources and labels of a node that an autoscaler has yet to start."""

from dataclasses import dataclass

from msgspec.structs import replace

from gpuslice.domain import names
from gpuslice.domain.card_models import MODELS
from gpuslice.domain.errors import UserError
from gpuslice.domain.inventory import Inventory, Mode
from gpuslice.domain.quantity import exact_bytes
from gpuslice.kube.api import Api
from gpuslice.kube.devices import DeviceError, inventory_of
from gpuslice.kube.objects import Device, Node
from gpuslice.kube.resources import DEVICES, NODES
from gpuslice.kube.salvage import decode_object
from gpuslice.reports.autoscaling.new_nodes import fresh_cards, parse_node_type, reconciled
from gpuslice_nodeagent.hardware.simulated import SimulatedBackend

AGENT_SELECTOR = {names.AGENT_NODE_LABEL: "true"}
# Those that stay true when the driver is upgraded.
_LABELS = (
    names.VENDOR_LABEL,
    names.MODEL_LABEL,
    names.CARD_COUNT_LABEL,
    names.CARD_MEMORY_LABEL,
    "nvidia.com/gpu.product",
    "nvidia.com/gpu.family",
    "nvidia.com/gpu.compute.major",
    "nvidia.com/gpu.compute.minor",
)


@dataclass(frozen=True)
class NodeTemplate:
    resources: dict[str, str]
    labels: dict[str, str]


def template_of_type(text: str) -> NodeTemplate:
    """`text` is MODEL:COUNT."""
    model, cards = parse_node_type(text, "node-template")
    if model not in MODELS:
        raise UserError(
            f"node-template: {model[:40]!r} is none of {', '.join(MODELS)}; "
            "read another model from a live node, with --node"
        )
    scan = SimulatedBackend("", f"{model}:{cards}").scan()
    return _template(Inventory(gpus=scan.gpus, traits=scan.traits), Node())


async def template_of_node(api: Api, name: str) -> NodeTemplate:
    if (node := await api.find(NODES, name)) is None:
        raise UserError(f"no node is called {name}")
    if (device := await api.find(DEVICES, name)) is None:
        raise UserError(f"node {name} has no Device; check that the agent runs there")
    try:
        inventory = inventory_of(decode_object(device, Device))
    except DeviceError as error:
        raise UserError(f"the Device of node {name} cannot be read: {error}") from None
    # A new node's cards are healthy, but a sharing config would apply to it too.
    slices = [it for it in inventory.gpus if it.mode in (Mode.SLICES, Mode.DRAINING)]
    if not slices:
        raise UserError(f"node {name} has no card that is sold in slices")
    inventory = replace(inventory, gpus=fresh_cards(name, slices, len(slices)), offers=())
    return _template(inventory, decode_object(node, Node))


def _template(inventory: Inventory, live: Node) -> NodeTemplate:
    node = reconciled("", Node(), inventory)
    # Another program, such as NVIDIA's feature discovery, may have the say over a label.
    labels = node.metadata.labels | live.metadata.labels
    resources = node.status.allocatable
    resources[names.GPU_MEMORY] = exact_bytes(int(resources[names.GPU_MEMORY]))
    return NodeTemplate(
        resources=dict(sorted(resources.items())),
        labels=AGENT_SELECTOR | {key: labels[key] for key in _LABELS if key in labels},
    )
