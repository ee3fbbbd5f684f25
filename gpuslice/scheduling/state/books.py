"""What every part of the scheduler reads."""

from copy import copy

from cachetools import LRUCache

from gpuslice.scheduling.patience import Patience
from gpuslice.scheduling.placer import Placer
from gpuslice.scheduling.pods import PendingPod
from gpuslice.scheduling.state.fitter import Fitter
from gpuslice.scheduling.state.ledger import Ledger
from gpuslice.scheduling.state.measurements import Measurements
from gpuslice.scheduling.state.nodes import Nodes
from gpuslice.scheduling.state.offers import Offers
from gpuslice.scheduling.state.partitions import PartitionRoom
from gpuslice.scheduling.state.replicas import Replicas
from gpuslice.scheduling.state.roster import Roster
from gpuslice.scheduling.state.stock_filters import StockFilters
from gpuslice.scheduling.teams.fairness import Fairness
from gpuslice.scheduling.teams.places import Places
from gpuslice.scheduling.teams.usage import Teams

_WORKLOADS_REMEMBERED = 65_536


class Books:
    def __init__(self, placer: Placer, patience: Patience, *, dedicated: bool = False) -> None:
        self.patience = patience
        self.ledger = Ledger(placer)
        self.nodes = Nodes()
        # By UID.
        self.pods: dict[str, PendingPod] = {}
        # Grows whenever one of those comes, goes or may have been edited.
        self.pods_version = 0
        self.stock_filters = StockFilters(self.ledger, self.nodes, self.pods, are_all=dedicated)
        self.roster = Roster(self.ledger)
        self.teams = Teams(self.ledger)
        self.fairness = Fairness(self.teams, self.ledger, patience.half_life)
        self.places = Places(self.teams, self.fairness)
        self.replicas = Replicas(self.ledger)
        self.partitions = PartitionRoom(self.ledger, self.nodes)
        self.measurements = Measurements()
        self.offers = Offers(self.teams, self.roster, self.measurements)
        self.fitter = Fitter(
            self.ledger, self.teams, self.replicas, self.partitions, self.measurements
        )
        # The workloads that have lost a pod, or the room that was made for one, to another.
        self.evicted: LRUCache[str, bool] = LRUCache(_WORKLOADS_REMEMBERED)
        # The pods for which others were evicted, by UID. A new leader does not know them.
        self.claimants: set[str] = set()
        # By team: when cards were last given back to it, and its last start before that began.
        self.rebalanced: LRUCache[str, tuple[float, float]] = LRUCache(_WORKLOADS_REMEMBERED)

    @property
    def version(self) -> tuple[int, ...]:
        """It changes with any promise, node, quota or gang, outside a trial."""
        return self.ledger.version, self.ledger.room_version, self.roster.version

    @property
    def rebalances(self) -> bool:
        return bool(self.teams and self.patience.rebalance_after)

    def fork(self) -> "Books":
        """A copy in which a search may change promises, and pause while the cluster goes on."""
        self.teams.refresh()
        other = copy(self)
        other.ledger = ledger = self.ledger.fork()
        other.nodes, other.pods = self.nodes.fork(), self.pods.copy()
        other.roster, other.teams = self.roster.fork(ledger), self.teams.fork(ledger)
        other.fairness = self.fairness.fork(other.teams, ledger)
        other.places = Places(other.teams, other.fairness)
        other.replicas = self.replicas.fork(ledger)
        other.partitions = PartitionRoom(ledger, other.nodes)
        other.fitter = Fitter(
            ledger, other.teams, other.replicas, other.partitions, self.measurements
        )
        return other
