"""What a pod has been promised on a node. A pod has at most one promise."""

from enum import Enum, auto
from math import inf

from msgspec import Struct

from gpuslice.domain.footprint import Footprint
from gpuslice.domain.marks import NO_MARKS, Marks


class State(Enum):
    # Kept for a waiting pod until it is tried again. Its victims, if any, are still counted too.
    NOMINATED = auto()
    # kube-scheduler is expected to ask for a bind here.
    HELD = auto()
    # A request about its Binding is in flight.
    BINDING = auto()
    # A Binding may have landed, and the watch has not shown it.
    UNKNOWN = auto()
    # The API server shows it bound. That is a fact, and counts even where it does not fit.
    BOUND = auto()
    # The pod is gone, and its room is kept for the member that will replace it in its gang.
    VACATED = auto()
    # Kept for the replacement of a pod that is being moved. That does not exist yet.
    AWAITED = auto()
    # No pod's. In a trial it keeps pods off some cards.
    CLOSED = auto()

    # Enum's own is written in Python, and the ledger is looked up by state all the time.
    __hash__ = object.__hash__


# None is the lack of a promise. From BINDING on, it takes proof that the pod is not on the node.
MOVES: dict[State | None, set[State | None]] = {
    None: {it for it in State if it is not State.UNKNOWN},
    State.NOMINATED: {None, State.NOMINATED, State.BOUND},
    State.HELD: {None, State.HELD, State.BINDING, State.BOUND},
    State.BINDING: {None, State.UNKNOWN, State.BOUND},
    State.UNKNOWN: {None, State.BINDING, State.BOUND},
    State.BOUND: {None, State.BOUND, State.VACATED},
    State.VACATED: {None, State.BOUND},
    State.AWAITED: {None, State.AWAITED},
    State.CLOSED: {None},
}

_NOT_BOUND = State.NOMINATED, State.HELD


class Promise(Struct, frozen=True, kw_only=True, gc=False):
    state: State
    footprint: Footprint
    priority: int = 0
    namespace: str = ""
    # The newer pod has the larger one.
    serial: int = 0
    marks: Marks = NO_MARKS
    # When it was bound.
    started: float = 0.0
    # When a nomination or hold ends, or an unknown Binding is asked about.
    deadline: float = inf
    # The pods that a nomination waits for.
    victims: frozenset[str] = frozenset()
    # Whether it had any, or is a gang's. Only a higher priority can then take it.
    preempted: bool = False
    # Whether it is on room that is left to drain. Those who have that now are still counted too.
    reserved: bool = False
    # Whether its victims had what the books do not count, such as a port or a label that it shuns.
    # No footprint keeps their replacements from that, so the node takes no newcomer until it binds.
    closes_node: bool = False
    # Whether it counts against its team's max.
    charged: bool = True
    # For a pod that is terminating, or about to be evicted: until when plans count on its going.
    leaves_by: float | None = None
    terminating: bool = False
    # What a bound pod's spec asks of our resources, which a resize does not change. In thousandths.
    gpu_requests: tuple[tuple[str, int], ...] = ()

    @property
    def node(self) -> str:
        return self.footprint.node

    @property
    def requests(self) -> dict[str, int]:
        """As far as it tells them, in thousandths."""
        return self.footprint.requests | dict(self.gpu_requests)

    @property
    def may_be_bound(self) -> bool:
        return self.state not in _NOT_BOUND
