"""Choose among nodes. The extender, the simulator and the tools all decide through `Placer`."""

from collections.abc import Sequence

from gpuslice.domain.allocation import peak_shares
from gpuslice.domain.demand import Demand, Policy
from gpuslice.domain.inventory import NOTHING, Gpu, Share
from gpuslice.domain.node_state import NodeState
from gpuslice.domain.placement import Placement, place
from gpuslice.domain.refusal import Refusal

MAX_SCORE = 10


class Placer:
    def __init__(
        self, node_policy: Policy = Policy.BINPACK, card_policy: Policy = Policy.BINPACK
    ) -> None:
        self._node_policy = node_policy
        self._card_policy = card_policy
        self._nodes: dict[str, NodeState] = {}

    def update(self, node: NodeState) -> None:
        self._nodes[node.name] = node

    def remove(self, name: str) -> None:
        self._nodes.pop(name, None)

    def node(self, name: str) -> NodeState:
        return self._nodes.get(name) or NodeState(name=name)

    def place(self, demand: Demand, name: str) -> Placement | Refusal:
        packs = (demand.card_policy or self._card_policy) is Policy.BINPACK
        return place(self.node(name), demand, _tightest if packs else _roomiest)

    def filter(
        self, demand: Demand, names: Sequence[str]
    ) -> tuple[list[str], dict[Refusal, list[str]]]:
        """The nodes that fit, and the others by their refusal."""
        fitting: list[str] = []
        refused: dict[Refusal, list[str]] = {}
        for name in names:
            outcome = self.place(demand, name)
            if isinstance(outcome, Refusal):
                refused.setdefault(outcome, []).append(name)
            else:
                fitting.append(name)
        return fitting, refused

    def score(self, demand: Demand, names: Sequence[str]) -> list[int]:
        """Scores from 0 to `MAX_SCORE`, which the best node alone gets.

        kube-scheduler breaks ties at random, and the hold must be on the node that it picks.
        """
        costs = {
            index: cost
            for index, name in enumerate(names)
            if (cost := self._cost(demand, name)) is not None
        }
        scores = [0] * len(names)
        if costs:
            best = min(costs, key=lambda index: (costs[index], names[index]))
            span = max(costs.values()) - costs[best] or 1.0
            for index, cost in costs.items():
                scores[index] = round((MAX_SCORE - 1) * (1 - (cost - costs[best]) / span))
            scores[best] = MAX_SCORE
        return scores

    def _cost(self, demand: Demand, name: str) -> float | None:
        placement = self.place(demand, name)
        if isinstance(placement, Refusal):
            return None
        node, taken = self.node(name), peak_shares(placement)
        idle = [
            _fraction(gpu, node.free(card) - taken.get(gpu.uuid, NOTHING))
            for card, gpu in enumerate(node.gpus)
            if gpu.in_service
        ]
        idle_part = sum(idle) / len(idle) if idle else 0.0
        packs = (demand.node_policy or self._node_policy) is Policy.BINPACK
        return idle_part if packs or not placement else -idle_part


def _fraction(gpu: Gpu, share: Share) -> float:
    if not gpu.memory_bytes:
        return share.slots
    return (share.core / gpu.core + share.memory_bytes / gpu.memory_bytes) / 2


def _tightest(gpu: Gpu, free: Share, share: Share) -> float:
    return _fraction(gpu, free - share)


def _roomiest(gpu: Gpu, free: Share, share: Share) -> float:
    return -_fraction(gpu, free - share)
