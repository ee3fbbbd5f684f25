"""kube-scheduler's checks that need only a pod's spec and a node's labels and taints."""

import re
from collections.abc import Mapping

from msgspec import Struct

from gpuslice.domain.names import STARTUP_TAINT
from gpuslice.domain.selectors import Requirement

# With no plus sign, and no leading zero.
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,18}")


class Taint(Struct, frozen=True, kw_only=True, gc=False):
    key: str = ""
    value: str = ""
    effect: str = ""


class Toleration(Struct, frozen=True, kw_only=True, gc=False):
    key: str = ""
    operator: str = "Equal"
    value: str = ""
    effect: str = ""

    def tolerates(self, taint: Taint) -> bool:
        return (
            self.effect in ("", taint.effect)
            and self.key in ("", taint.key)
            and self._accepts(taint.value)
        )

    def _accepts(self, value: str) -> bool:
        if self.operator not in ("Gt", "Lt"):
            return self.operator == "Exists" or self.value == value
        if not (_is_int64(value) and _is_int64(self.value)):
            return False
        difference = int(value) - int(self.value)
        return difference > 0 if self.operator == "Gt" else difference < 0


def _is_int64(text: str) -> bool:
    return bool(_INTEGER.fullmatch(text)) and -(1 << 63) <= int(text) < 1 << 63


_CORDON = Taint(key="node.kubernetes.io/unschedulable", effect="NoSchedule")
PREFER_NO_SCHEDULE = "PreferNoSchedule"
STILL_STARTING = "is still starting, until its cards are on sale"


class NodeTraits(Struct, frozen=True, kw_only=True, gc=False):
    name: str
    labels: Mapping[str, str] = {}
    taints: tuple[Taint, ...] = ()
    unschedulable: bool = False
    # How many it has of each of NVIDIA's resources.
    partitions: tuple[tuple[str, int], ...] = ()
    # In thousandths: its CPU, RAM, pods and our own resources.
    allocatable: tuple[tuple[str, int], ...] = ()


class NodeSelectorTerm(Struct, frozen=True, rename="camel", gc=False):
    match_expressions: tuple[Requirement, ...] | None = None
    match_fields: tuple[Requirement, ...] | None = None

    def matches(self, node: NodeTraits) -> bool:
        return (
            bool(self.match_expressions or self.match_fields)
            and all(rule.matches(node.labels) for rule in self.match_expressions or ())
            and all(rule.matches({"metadata.name": node.name}) for rule in self.match_fields or ())
        )


class PreferredTerm(Struct, frozen=True, gc=False):
    weight: int = 0
    preference: NodeSelectorTerm = NodeSelectorTerm()


class NodeRules(Struct, frozen=True, kw_only=True, cache_hash=True):
    node_selector: frozenset[tuple[str, str]] = frozenset()
    # None where the pod has no required node affinity.
    required: tuple[NodeSelectorTerm, ...] | None = None
    preferred: tuple[PreferredTerm, ...] = ()
    tolerations: tuple[Toleration, ...] = ()

    def objection(self, node: NodeTraits) -> str | None:
        """What to say after "the node", if it rules the pod out."""
        if node.unschedulable and not self.tolerates(_CORDON):
            return "is cordoned"
        for taint in node.taints:
            if taint.effect != PREFER_NO_SCHEDULE and not self.tolerates(taint):
                if taint.key == STARTUP_TAINT:
                    return STILL_STARTING
                return f"has the taint {taint.key}, which the pod does not tolerate"
        if not self.node_selector <= node.labels.items():
            return "does not match the pod's nodeSelector"
        if self.required is not None and not any(term.matches(node) for term in self.required):
            return "does not match the pod's node affinity"
        return None

    def preference(self, node: NodeTraits) -> tuple[int, int]:
        """Larger is better. kube-scheduler too gives soft taints more weight than affinity."""
        return (
            -sum(not self.tolerates(taint) for taint in node.taints),
            sum(term.weight for term in self.preferred if term.preference.matches(node)),
        )

    def tolerates(self, taint: Taint) -> bool:
        return any(each.tolerates(taint) for each in self.tolerations)


NO_RULES = NodeRules()
