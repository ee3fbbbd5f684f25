"""What every part of the scheduler reads."""

from gpuslice.scheduling.placer import Placer
from gpuslice.scheduling.pods import PendingPod
from gpuslice.scheduling.state.fitter import Fitter
from gpuslice.scheduling.state.ledger import Ledger
from gpuslice.scheduling.state.nodes import Nodes
from gpuslice.scheduling.state.replicas import Replicas
from gpuslice.scheduling.state.roster import Roster
from gpuslice.scheduling.teams.usage import Teams


class Books:
    def __init__(self, placer: Placer) -> None:
        self.ledger = Ledger(placer)
        self.nodes = Nodes()
        # By UID.
        self.pods: dict[str, PendingPod] = {}
        self.roster = Roster(self.ledger)
        self.teams = Teams(self.ledger)
        self.replicas = Replicas(self.ledger)
        self.fitter = Fitter(self.ledger, self.teams, self.replicas)
