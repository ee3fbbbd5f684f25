"""What the scheduler asks of the world."""

from collections.abc import Sequence

from msgspec import Struct

from gpuslice.scheduling.pods import UnboundPod


class Wake(Struct, frozen=True):
    """Have kube-scheduler try the pod again. If that fails, ask for it again."""

    pod: UnboundPod
    # Its new status.nominatedNodeName, or None to leave that alone.
    nominated_node: str | None = None


class Settle(Struct, frozen=True):
    """Find out whether the pod's Binding landed, and answer as for a bind."""

    pod: UnboundPod


class Preempt(Struct, frozen=True):
    """Look for victims on these nodes."""

    pod: UnboundPod
    nodes: Sequence[str]


Action = Wake | Settle | Preempt
