"""Nodes' labels and taints: which nodes a pod may use, and whether it could prefer one."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from copy import copy

from cachetools import LRUCache

from gpuslice.domain.node_rules import PREFER_NO_SCHEDULE, NodeRules, NodeTraits, Taint
from gpuslice.domain.selectors import Selector
from gpuslice.scheduling.pods import UnboundPod
from gpuslice.scheduling.state.label_watch import LabelWatch

# kube-scheduler never stops looking before it has found this many nodes.
SMALLEST_SAMPLE = 100
_RULES_REMEMBERED = 64


class Nodes:
    def __init__(self) -> None:
        self._traits: dict[str, NodeTraits] = {}
        self._soft_taints = Counter[Taint]()
        self._suitable: LRUCache[NodeRules, dict[str, tuple[int, int]]] = LRUCache(
            _RULES_REMEMBERED
        )
        # The labels for which bound pods draw other pods to their node, or push them away.
        self._scored_labels = LabelWatch()

    def fork(self) -> "Nodes":
        """The two share what they work out, until a node changes."""
        other = copy(self)
        other._traits = self._traits.copy()
        return other

    def __len__(self) -> int:
        return len(self._traits)

    @property
    def are_sampled(self) -> bool:
        """Whether there are so many that kube-scheduler may look at only some."""
        return len(self._traits) > SMALLEST_SAMPLE

    @property
    def names(self) -> Collection[str]:
        return self._traits.keys()

    def set(self, name: str, node: NodeTraits | None) -> bool:
        """False if nothing changed."""
        old = self._traits.get(name)
        if old == node:
            return False
        self._soft_taints -= _soft_taints(old)
        self._soft_taints += _soft_taints(node)
        self._suitable = LRUCache(_RULES_REMEMBERED)
        if node:
            self._traits[name] = node
        else:
            del self._traits[name]
        return True

    def set_pod_affinity(self, uid: str, selectors: Iterable[Selector]) -> None:
        """`selectors` are those of a bound pod that kube-scheduler scores other pods by."""
        self._scored_labels.set(uid, selectors)

    def traits(self, name: str) -> NodeTraits:
        return self._traits[name]

    def labels(self, name: str) -> Mapping[str, str]:
        return self._traits[name].labels if name in self._traits else {}

    def matching(self, rules: NodeRules) -> list[str]:
        """By their labels alone."""
        terms, nodes = rules.required, self._traits.values()
        return [it.name for it in nodes if terms is None or any(term.matches(it) for term in terms)]

    def suits(self, name: str, rules: NodeRules) -> bool:
        return name in self._traits and not rules.objection(self._traits[name])

    def suitable(self, rules: NodeRules) -> dict[str, tuple[int, int]]:
        """Each node that the rules allow, and how much they prefer it."""
        if rules not in self._suitable:
            choosy = self.has_favourites(rules)
            self._suitable[rules] = {
                name: rules.preference(node) if choosy else (0, 0)
                for name, node in self._traits.items()
                if not rules.objection(node)
            }
        return self._suitable[rules]

    def most_preferred(self, rules: NodeRules, names: Sequence[str]) -> list[str]:
        """Of nodes that the rules allow."""
        preference = self.suitable(rules)
        most = max(map(preference.__getitem__, names), default=None)
        return [name for name in names if preference[name] == most]

    def has_favourites(self, rules: NodeRules) -> bool:
        return bool(rules.preferred) or not all(map(rules.tolerates, self._soft_taints))

    def scored_by_pods(self, pod: UnboundPod) -> bool:
        """Whether other pods may sway kube-scheduler's score. In doubt they do."""
        return pod.prefers_pods or self._scored_labels.may_select(pod.labels)


def _soft_taints(node: NodeTraits | None) -> Counter[Taint]:
    taints = node.taints if node else ()
    return Counter(taint for taint in taints if taint.effect == PREFER_NO_SCHEDULE)
