"""Node plugins, with Koordinator's steps, and the pure decision of what to write."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol, TypeVar

from gpuslice.domain.inventory import Inventory, Share
from gpuslice_reconciler.settings import ClusterSettings

V = TypeVar("V")


@dataclass(frozen=True, kw_only=True)
class NodeView:
    """The parts of a Node that plugins read and write."""

    labels: Mapping[str, str] = field(default_factory=dict)
    annotations: Mapping[str, str] = field(default_factory=dict)
    capacity: Mapping[str, int] = field(default_factory=dict)
    allocatable: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Hardware:
    inventory: Inventory
    # What pods hold of each card. It is looked up only when a card has left service.
    held: Mapping[str, Share] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class NodeResources:
    """What a plugin wants on a node. None removes a key, and a key left out is left alone."""

    resources: Mapping[str, int | None] = field(default_factory=dict)
    labels: Mapping[str, str | None] = field(default_factory=dict)
    annotations: Mapping[str, str | None] = field(default_factory=dict)

    def applied_to(self, node: NodeView) -> NodeView:
        return replace(
            node,
            labels=_merged(node.labels, self.labels),
            annotations=_merged(node.annotations, self.annotations),
            capacity=_merged(node.capacity, self.resources),
            allocatable=_merged(node.allocatable, self.resources),
        )


class NodePlugin(Protocol):
    def setup(self, settings: ClusterSettings) -> None:
        """Called at the start, and again whenever the settings change."""

    def calculate(self, node: NodeView, hardware: Hardware) -> NodeResources: ...

    def reset(self, node: NodeView) -> NodeResources:
        """What to remove from a node that has no Device."""

    def prepare(self, node: NodeView, wanted: NodeResources) -> NodeView:
        """The node as it should be. Safe to repeat."""

    def need_sync(self, old: NodeView, new: NodeView) -> str | None:
        """Why the status must be written now rather than on the timer."""

    def need_sync_meta(self, old: NodeView, new: NodeView) -> str | None:
        """Why labels or annotations must be written."""


@dataclass(frozen=True, kw_only=True)
class NodeUpdate:
    node: NodeView
    status_reason: str | None
    meta_reason: str | None
    # A difference too small to write before the timer.
    deferred: bool


def plan(
    plugins: Sequence[NodePlugin], old: NodeView, hardware: Hardware | None, *, timer_due: bool
) -> NodeUpdate:
    new = old
    for plugin in plugins:
        wanted = plugin.reset(old) if hardware is None else plugin.calculate(old, hardware)
        new = plugin.prepare(new, wanted)
    differs = (old.capacity, old.allocatable) != (new.capacity, new.allocatable)
    urgent = next(filter(None, (plugin.need_sync(old, new) for plugin in plugins)), None)
    status_reason = (urgent or ("the timer is due" if timer_due else None)) if differs else None
    return NodeUpdate(
        node=new,
        status_reason=status_reason,
        meta_reason=next(filter(None, (each.need_sync_meta(old, new) for each in plugins)), None),
        deferred=differs and status_reason is None,
    )


def changes(old: Mapping[str, V], new: Mapping[str, V]) -> dict[str, V | None]:
    return {key: new.get(key) for key in old.keys() | new.keys() if old.get(key) != new.get(key)}


def _merged(current: Mapping[str, V], wanted: Mapping[str, V | None]) -> dict[str, V]:
    return {key: value for key, value in {**current, **wanted}.items() if value is not None}
