"""What the scheduler asks of the world."""

from msgspec import Struct

from gpuslice.domain.placement import Placement
from gpuslice.domain.sharing.clearance import Clearance
from gpuslice.domain.site import Site
from gpuslice.scheduling.plan import Plan
from gpuslice.scheduling.pods import UnboundPod
from gpuslice.scheduling.promise import Promise


class Wake(Struct, frozen=True):
    """Have kube-scheduler try the pod again. If that fails, ask for it again."""

    pod: UnboundPod
    # Its new status.nominatedNodeName, or None to leave that alone.
    nominated_node: str | None = None


class Settle(Struct, frozen=True):
    """Find out whether the pod's Binding landed, and answer as for a bind."""

    pod: UnboundPod


class Bind(Struct, frozen=True):
    """Write the Binding of a member that has waited for its gang, and answer as for a bind."""

    pod: UnboundPod
    node: str
    placement: Placement


class Overtake(Struct, frozen=True):
    """The same for a pod that is held up in kube-scheduler's queue."""

    pod: UnboundPod
    node: str
    placement: Placement


class Dismiss(Struct, frozen=True):
    """Fail the bind of a member that has waited for its gang."""

    pod: UnboundPod
    reason: str


class MakeRoom(Struct, frozen=True):
    """Search by each of `Room.remedies`, carry out the first plan, and then tell `Room.done`."""

    # A pod, or one member of a gang.
    pod: UnboundPod


class Evict(Struct, frozen=True):
    """Check a plan that needed no search, and carry it out."""

    plan: Plan


class StopExcess(Struct, frozen=True):
    """Check and carry out each plan that `Room.find_offender` has for the node."""

    node: str


class WarnIdle(Struct, frozen=True):
    """Tell a pod's owner that it may soon be stopped, or tell `Room.not_warned`."""

    uid: str
    promise: Promise
    quiet_seconds: int
    timeout: int
    in_seconds: int


class MarkReplacement(Struct, frozen=True):
    """Annotate a pod as the replacement of an idle one, for people and for the next leader."""

    pod: UnboundPod


class Keep(Struct, frozen=True):
    """Show `Room.kept_on` in the node's annotation, or tell `Room.not_shown_on`."""

    node: str


class Report(Struct, frozen=True):
    """Tell how a gang's turn ended."""

    pod: UnboundPod
    bound: int
    failure: str = ""
    # What else to say of a gang that binds.
    note: str = ""


class Announce(Struct, frozen=True):
    """Show in a pod's status what is reserved for it, for people and for the next leader."""

    pod: UnboundPod
    reserved: Site | None


class Clear(Struct, frozen=True):
    """Show in a pod's status whether a card may be partitioned for it."""

    pod: UnboundPod
    clearance: Clearance


class RefuseMove(Struct, frozen=True):
    """End a pod's request to be moved."""

    uid: str
    namespace: str
    name: str
    reason: str


Action = (
    Wake
    | Settle
    | Bind
    | Overtake
    | Dismiss
    | MakeRoom
    | Evict
    | StopExcess
    | WarnIdle
    | MarkReplacement
    | Keep
    | Report
    | Announce
    | Clear
    | RefuseMove
)
