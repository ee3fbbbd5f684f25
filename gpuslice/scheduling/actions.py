"""What the scheduler asks of the world."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from gpuslice.domain.placement import Placement
from gpuslice.domain.site import Site
from gpuslice.scheduling.pods import UnboundPod
from gpuslice.scheduling.state.promise import Promise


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


class Bind(Struct, frozen=True):
    """Write the Binding of a member that has waited for its gang, and answer as for a bind."""

    pod: UnboundPod
    node: str
    placement: Placement


class Dismiss(Struct, frozen=True):
    """Fail the bind of a member that has waited for its gang."""

    pod: UnboundPod
    reason: str


class Clear(Struct, frozen=True):
    """Search for a clearance, and then tell `Agenda.done`."""

    # A pod, or one member of a gang.
    pod: UnboundPod


class Release(Struct, frozen=True):
    """Evict the bound members of a gang that cannot be made whole."""

    # One of those that wait.
    pod: UnboundPod
    # By UID.
    bound: Mapping[str, Promise]


class Report(Struct, frozen=True):
    """Tell how a gang's turn ended."""

    pod: UnboundPod
    bound: int
    failure: str = ""


class Announce(Struct, frozen=True):
    """Show in a pod's status what is reserved for it, for people and for the next leader."""

    pod: UnboundPod
    reserved: Site | None


class Move(Struct, frozen=True):
    """Evict a pod that asked to move, or tell `Moves.cancel`."""

    uid: str
    namespace: str
    name: str
    # Where its new slice is kept. Empty if it was refused, for this reason.
    node: str = ""
    refusal: str = ""


Action = Wake | Settle | Preempt | Bind | Dismiss | Clear | Release | Report | Announce | Move
