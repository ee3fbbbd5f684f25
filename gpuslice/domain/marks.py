"""What a pod's metadata says about charging and evicting it."""

from msgspec import Struct

# Kubernetes keeps the priorities from here on for system-cluster-critical and its like.
SYSTEM_CRITICAL = 2_000_000_000


class Marks(Struct, frozen=True, kw_only=True, gc=False):
    # The same for the pod and its replacements.
    workload: str = ""
    # It is labelled as not preemptible.
    protected: bool = False
    # It had that label when it was bound, inside its team's min. Anyone can add the label later.
    admitted: bool = False
    # It has an autoscaler's do-not-disrupt mark.
    pinned: bool = False
    # The other pods of its job depend on it.
    leader: bool = False
    # The team that it names, and whether its Binding says that this was charged.
    team: str = ""
    charged: bool = False
    # Its labels, among which a quota looks for its user.
    labels: tuple[tuple[str, str], ...] = ()


NO_MARKS = Marks()
