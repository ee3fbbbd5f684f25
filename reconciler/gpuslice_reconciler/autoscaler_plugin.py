"""Show a node autoscaler when a node's cards are ready."""

from gpuslice.domain import names
from gpuslice.domain.inventory import Inventory
from gpuslice.kube.autoscalers import ACCELERATOR_LABELS, READY_RESOURCE
from gpuslice_reconciler.framework import Hardware, NodeResources, NodeView
from gpuslice_reconciler.settings import ClusterSettings

# Says that `READY_RESOURCE` is ours to take back.
OWNED_ANNOTATION = "gpuslice.io/ready-resource"


def is_on_sale(node: NodeView, inventory: Inventory) -> bool:
    """Whether kube-scheduler would find a card of the node: in slices, or in any other mode."""
    if any(gpu.in_service for gpu in inventory.gpus):
        return all(node.allocatable.get(it, 0) > 0 for it in (names.GPU_CORE, names.GPU_SHARED))
    return any(name.startswith("nvidia.com/") and it > 0 for name, it in node.allocatable.items())


class AutoscalerPlugin:
    """Keeps cluster-autoscaler from taking a node with an accelerator label for unready."""

    def __init__(self, *, enabled: bool) -> None:
        self._enabled = enabled

    def setup(self, settings: ClusterSettings) -> None:
        """It has none."""

    def calculate(self, node: NodeView, hardware: Hardware) -> NodeResources:
        gpus = hardware.inventory.gpus
        labelled = any(label in node.labels for label in ACCELERATOR_LABELS)
        known = node.allocatable.get(names.NVIDIA_GPU, 0) > 0
        if not (self._enabled and labelled and any(gpu.healthy for gpu in gpus)) or known:
            return self.reset(node)
        return NodeResources(
            resources={READY_RESOURCE: len(gpus)}, annotations={OWNED_ANNOTATION: READY_RESOURCE}
        )

    def reset(self, node: NodeView) -> NodeResources:
        if OWNED_ANNOTATION not in node.annotations:
            return NodeResources()
        return NodeResources(resources={READY_RESOURCE: None}, annotations={OWNED_ANNOTATION: None})

    def prepare(self, node: NodeView, wanted: NodeResources) -> NodeView:
        return wanted.applied_to(node)

    def need_sync(self, old: NodeView, new: NodeView) -> str | None:
        same = old.allocatable.get(READY_RESOURCE) == new.allocatable.get(READY_RESOURCE)
        return None if same else f"{READY_RESOURCE} differs"

    def need_sync_meta(self, old: NodeView, new: NodeView) -> str | None:
        same = old.annotations.get(OWNED_ANNOTATION) == new.annotations.get(OWNED_ANNOTATION)
        return None if same else "our record differs"
