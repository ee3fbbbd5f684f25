"""Nodes that are imagined to be added to the cluster, or taken from it."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count

import msgspec
from msgspec.structs import replace

from gpuslice.domain import names
from gpuslice.domain.card_models import MODELS
from gpuslice.domain.demand import names_model
from gpuslice.domain.errors import UserError
from gpuslice.domain.inventory import Inventory
from gpuslice.kube.devices import DeviceError, device_manifest, inventory_of
from gpuslice.kube.nodes import host_allocatable
from gpuslice.kube.objects import Device, Metadata, Node, NodeSpec, NodeStatus
from gpuslice.kube.pod_status import FullStatus
from gpuslice.reports.autoscaling.new_nodes import fresh_cards, parse_node_type, reconciled
from gpuslice.reports.base import counted
from gpuslice.reports.explain.pods import ExplainedPod
from gpuslice_nodeagent.hardware.simulated import SimulatedBackend

MAX_NODES_ADDED = 100
# Taints of this prefix tell of a node's state, and not of its kind.
_STATE = "node.kubernetes.io/"
_PLENTY = {"cpu": "1M", "memory": "1Pi", "ephemeral-storage": "1Pi", "pods": "110"}
_ANY_LINUX = {"kubernetes.io/os": "linux"}


@dataclass
class Change:
    # Each is MODEL:COUNT.
    add: Sequence[str] = ()
    without: Sequence[str] = ()
    # What `apply` finds. By UID, the node that each pod would have to leave.
    displaced: dict[str, str] = field(default_factory=dict)
    assumptions: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        if len(self.add) > MAX_NODES_ADDED:
            raise UserError(f"--add-node can be given at most {MAX_NODES_ADDED} times")
        for text in self.add:
            parse_node_type(text, "--add-node")

    def __bool__(self) -> bool:
        return bool(self.add or self.without)

    def apply(self, nodes: list[Node], devices: list[Device], pods: list[ExplainedPod]) -> None:
        by_name = {node.metadata.name: node for node in nodes}
        for name in set(self.without) - by_name.keys():
            raise UserError(f"--without-node: no node is called {name[:253]!r}")
        live = [(by_name[name], it) for name, it in _inventories(devices) if name in by_name]
        free_names = (name for at in count(1) if (name := f"new-{at}") not in by_name)
        for text, name in zip(self.add, free_names, strict=False):
            node, inventory, twin = self._new_node(name, *parse_node_type(text, "--add-node"), live)
            nodes.append(node)
            devices.append(_device(name, inventory))
            daemons = [it for it in pods if it.spec.node_name == twin and it.metadata.is_daemon]
            pods += [
                _copy_on(name, it)
                for it in daemons
                if names.ALLOCATION not in it.metadata.annotations
            ]
        nodes[:] = [it for it in nodes if it.metadata.name not in self.without]
        devices[:] = [it for it in devices if it.metadata.name not in self.without]
        leaving = [pod for pod in pods if pod.spec.node_name in self.without]
        leaving = [
            it for it in leaving if not (it.metadata.is_daemon or it.metadata.deletion_timestamp)
        ]
        self.displaced = {pod.metadata.uid: pod.spec.node_name for pod in leaving}
        pods[:] = [it for it in pods if it.spec.node_name not in self.without]
        pods += map(_unbound, leaving)

    def _new_node(
        self, name: str, model: str, cards: int, live: Sequence[tuple[Node, Inventory]]
    ) -> tuple[Node, Inventory, str | None]:
        """Modelled on a node with such cards if there is one, whose name it returns too."""
        wanted = {model, *([MODELS[model].name] if model in MODELS else [])}
        alike = [it for it in live if it[1].model and names_model(wanted, it[1].model)]
        if alike:
            twin, theirs = min(
                alike, key=lambda it: (abs(len(it[1].gpus) - cards), it[0].metadata.name)
            )
            inventory = replace(theirs, gpus=fresh_cards(name, theirs.gpus, cards), findings=())
            node = _like(twin, cards / len(theirs.gpus))
            basis = (
                f"like {twin.metadata.name} in its labels, taints, and CPU and RAM for each card"
            )
        elif model in MODELS:
            twin, scan = None, SimulatedBackend(name, f"{model}:{cards}").scan()
            others = max(
                (it for _, it in live),
                key=lambda it: it.served_by_agent,
                default=Inventory(gpus=()),
            )
            inventory = Inventory(
                gpus=scan.gpus,
                traits=scan.traits,
                served_by_agent=others.served_by_agent,
                attachment=others.attachment,
                enforcement=others.enforcement,
            )
            node = Node(Metadata(labels=_ANY_LINUX), status=NodeStatus(allocatable=_PLENTY))
            basis = "with no taints, none of your labels, and as much CPU and RAM as it needs"
        else:
            raise UserError(
                f"--add-node: no node has the model {model[:40]!r}, "
                f"and it is none of {', '.join(MODELS)}"
            )
        self.assumptions.append(
            f"Node {name} has {counted(cards, 'card')} of {inventory.model}, {basis}."
        )
        return reconciled(name, node, inventory), inventory, twin.metadata.name if twin else None


def _inventories(devices: Sequence[Device]) -> Iterator[tuple[str, Inventory]]:
    for device in devices:
        with suppress(DeviceError):
            yield device.metadata.name, inventory_of(device)


def _like(twin: Node, scale: float) -> Node:
    cpu_millis, ram_bytes = (int(amount * scale) for amount in host_allocatable(twin))
    amounts = {"cpu": f"{cpu_millis}m", "memory": str(ram_bytes)}
    others = {
        key: it for key, it in twin.status.allocatable.items() if not key.startswith("nvidia.com/")
    }
    return Node(
        Metadata(labels=twin.metadata.labels),
        NodeSpec(taints=tuple(it for it in twin.spec.taints if not it.key.startswith(_STATE))),
        NodeStatus(allocatable=others | amounts),
    )


def _device(name: str, inventory: Inventory) -> Device:
    return msgspec.json.decode(
        msgspec.json.encode(device_manifest(name, "", inventory, "")), type=Device
    )


def _copy_on(node: str, pod: ExplainedPod) -> ExplainedPod:
    metadata = replace(pod.metadata, uid=f"{pod.metadata.uid} on {node}")
    return replace(pod, metadata=metadata, spec=replace(pod.spec, node_name=node))


def _unbound(pod: ExplainedPod) -> ExplainedPod:
    return replace(pod, spec=replace(pod.spec, node_name=""), status=FullStatus())
