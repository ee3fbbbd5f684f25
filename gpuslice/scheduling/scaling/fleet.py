"""The nodes that have cards: which are new, which are idle, and the kinds of their cards."""

from msgspec.structs import replace

from gpuslice.domain.inventory import Gpu
from gpuslice.domain.names import STARTUP_TAINT
from gpuslice.domain.node_rules import NodeRules, Toleration
from gpuslice.scheduling.state.books import Books

# Until kube-scheduler has tried the waiting pods on a node that has just come on sale.
NEW_SECONDS = 30.0
_MAX_KINDS = 64
_STARTING = Toleration(key=STARTUP_TAINT, operator="Exists")


class Fleet:
    def __init__(self, books: Books) -> None:
        self._ledger = books.ledger
        self._nodes = books.nodes
        self._new_until: dict[str, float] = {}
        self._surveyed = False
        # These two outlast the last node of a pool.
        self.kinds: set[Gpu] = set()
        self.has_agents = False
        # As of the last survey.
        self.new: list[str] = []
        self.idle: set[str] = set()

    def survey(self, now: float) -> None:
        placer, new_until = self._ledger.placer, {}
        if len(self.kinds) < _MAX_KINDS:
            self.kinds.update(map(_kind_of, placer.kinds()))
        for name in self._nodes.names:
            if inventory := placer.node(name).inventory:
                self.has_agents |= inventory.served_by_agent
                starting = any(it.key == STARTUP_TAINT for it in self._nodes.traits(name).taints)
                is_new = starting or (self._surveyed and name not in self._new_until)
                new_until[name] = now + NEW_SECONDS if is_new else self._new_until.get(name, now)
        self._new_until, self._surveyed = new_until, True
        self.new = [name for name, until in new_until.items() if now < until]
        self.idle = {name for name in new_until if not self._ledger.is_occupied(name)}

    def new_for(self, rules: NodeRules) -> list[str]:
        """Those that the rules allow, or will once the nodes have started."""
        started = replace(rules, tolerations=(*rules.tolerations, _STARTING))
        return [name for name in self.new if self._nodes.suits(name, started)]

    def idle_kinds(self, rules: NodeRules) -> set[Gpu]:
        nodes = map(self._ledger.placer.node, self._nodes.suitable(rules).keys() & self.idle)
        cards = {(it.model, it.memory_bytes): it for node in nodes for it in node.gpus}
        return set(map(_kind_of, cards.values()))


def _kind_of(gpu: Gpu) -> Gpu:
    return Gpu(
        uuid="",
        minor=0,
        model=gpu.model,
        memory_bytes=gpu.memory_bytes,
        core=gpu.core,
        memory_percent=gpu.memory_percent,
    )
