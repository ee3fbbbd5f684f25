"""`doctor`'s checks of Karpenter's NodePools and NodeOverlays."""

from collections.abc import Iterator, Sequence

import msgspec

from gpuslice.domain import names
from gpuslice.domain.node_rules import Taint
from gpuslice.domain.quantity import Quantity
from gpuslice.domain.selectors import Requirement
from gpuslice.kube.autoscalers import NEVER_EXPIRES, NODE_POOL_LABEL
from gpuslice.kube.objects import Condition, Fields, KubeObject
from gpuslice.kube.resources import Resource
from gpuslice.reports.base import listed
from gpuslice.reports.doctor.findings import Finding, fault, warning
from gpuslice.reports.snapshot import Snapshot

NODE_POOLS = Resource("/apis/karpenter.sh/v1", "nodepools")
NODE_OVERLAYS = Resource("/apis/karpenter.sh/v1alpha1", "nodeoverlays")
_ASKED_FOR = (names.GPU, names.GPU_MEMORY, names.GPU_SHARED)
_SELECTED_BY = (names.MODEL_LABEL, names.CARD_COUNT_LABEL, names.CARD_MEMORY_LABEL)
_PRINT = "gpuslice node-template MODEL:COUNT --for karpenter"


class _ClaimSpec(Fields):
    taints: list[Taint] = []
    startup_taints: list[Taint] = []
    expire_after: str = "720h"


class _Template(KubeObject):
    spec: _ClaimSpec = msgspec.field(default_factory=_ClaimSpec)


class _PoolSpec(Fields):
    template: _Template = msgspec.field(default_factory=_Template)


class NodePool(KubeObject):
    spec: _PoolSpec = msgspec.field(default_factory=_PoolSpec)


class _OverlaySpec(Fields):
    requirements: list[Requirement] = []
    capacity: dict[str, Quantity] = {}


class _OverlayStatus(Fields):
    conditions: list[Condition] = []


class NodeOverlay(KubeObject):
    spec: _OverlaySpec = msgspec.field(default_factory=_OverlaySpec)
    status: _OverlayStatus = msgspec.field(default_factory=_OverlayStatus)

    def may_apply_to(self, pool: NodePool) -> bool:
        """Karpenter's own labels and the clouds' belong to instance types, which we cannot see."""
        labels = pool.spec.template.metadata.labels | {NODE_POOL_LABEL: pool.metadata.name}
        rules = (it for it in self.spec.requirements if it.key in (*labels, *_SELECTED_BY))
        return all(it.matches(labels) or it.operator in ("Gte", "Lte") for it in rules)


def check_karpenter(
    snapshot: Snapshot, pools: Sequence[NodePool], overlays: Sequence[NodeOverlay]
) -> Iterator[Finding]:
    for kind, objects in (("NodePool", pools), ("NodeOverlay", overlays)):
        for metadata in (it.metadata for it in objects if it.metadata.unreadable):
            problem = f"{kind} {metadata.name} cannot be read: {metadata.unreadable}."
            yield fault(problem, "Edit or delete it.")
    nodes = (snapshot.nodes[name] for name in snapshot.devices.keys() & snapshot.nodes.keys())
    with_cards = {node.metadata.labels.get(NODE_POOL_LABEL) for node in nodes}
    ours = [
        pool
        for pool in pools
        if pool.metadata.name in with_cards
        or pool.spec.template.metadata.labels.get(names.AGENT_NODE_LABEL) == "true"
    ]
    if not ours:
        problem = f"No NodePool gives its nodes the label {names.AGENT_NODE_LABEL}=true."
        yield warning(problem, f"Set one up as this prints: {_PRINT}")
    for pool in ours:
        yield from _check_template(pool)
        yield from _check_overlays(pool, [it for it in overlays if it.may_apply_to(pool)])


def _check_template(pool: NodePool) -> Iterator[Finding]:
    template, title = pool.spec.template, f"NodePool {pool.metadata.name}"
    if not any(it.key == names.STARTUP_TAINT for it in template.spec.taints):
        misplaced = any(it.key == names.STARTUP_TAINT for it in template.spec.startup_taints)
        yield fault(
            f"{title} lacks the taint {names.STARTUP_TAINT} in its taints, so Karpenter counts "
            "waiting pods beside their stand-ins, and launches too many nodes.",
            "Move it there from startupTaints." if misplaced else "Add it, with effect NoSchedule.",
        )
    if template.spec.expire_after != NEVER_EXPIRES:
        yield warning(
            f"{title} has expireAfter {template.spec.expire_after[:40]}, so Karpenter drains each "
            "of its nodes at that age, whatever runs there.",
            f"Set spec.template.spec.expireAfter to {NEVER_EXPIRES}. That reaches only new nodes.",
        )
    if missing := [it for it in _SELECTED_BY if it not in template.metadata.labels]:
        yield warning(
            f"{title} lacks the labels {listed(missing, 3)}, so it may get no node for a pod that "
            "names a model, a size or several cards.",
            f"Add the labels that this prints: {_PRINT}",
        )


def _check_overlays(pool: NodePool, overlays: Sequence[NodeOverlay]) -> Iterator[Finding]:
    ours = [it for it in overlays if it.spec.capacity.keys() & _ASKED_FOR]
    if missing := [it for it in _ASKED_FOR if not any(it in each.spec.capacity for each in ours)]:
        yield fault(
            f"No NodeOverlay gives NodePool {pool.metadata.name} {listed(missing, 3)}, so "
            "Karpenter launches no node for a slice.",
            f"Run: {_PRINT} | kubectl apply -f -",
        )
    for overlay in ours:
        ready = next((it for it in overlay.status.conditions if it.type == "Ready"), None)
        title = f"NodeOverlay {overlay.metadata.name}"
        if ready and ready.status == "False":
            yield fault(f"Karpenter refuses {title}: {ready.message}", "Edit or delete it.")
        elif not (ready and ready.status == "True"):
            fix = "Turn on Karpenter's feature gate NodeOverlay."
            yield fault(f"Karpenter has not taken up {title}.", fix)
