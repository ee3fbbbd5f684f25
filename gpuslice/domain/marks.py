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
    # Its own, in seconds. Zero for none.
    idle_timeout: int = 0
    # The pod that it replaces was evicted for being idle.
    replaces_idle: bool = False
    # Unless it is zero, the pod is opportunistic and needs this percent of each card's compute.
    spare_core: int = 0

    @property
    def goes_last(self) -> bool:
        """While it waits, it takes no room from a pod that is not opportunistic."""
        return bool(self.spare_core or self.replaces_idle)


NO_MARKS = Marks()
