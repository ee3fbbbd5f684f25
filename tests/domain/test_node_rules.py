import pytest

from gpuslice.domain.node_rules import NodeRules, NodeTraits, Taint, Toleration


@pytest.mark.parametrize(
    ("on_the_node", "operator", "value", "tolerated"),
    [
        ("950", "Gt", "900", True),
        ("1000", "Gt", "900", True),
        ("900", "Gt", "900", False),
        ("900", "Lt", "900", False),
        ("950", "Lt", "900", False),
        ("0", "Gt", "-1", True),
        ("850", "Lt", "900", True),
        ("900", "Equal", "900", True),
        ("900", "", "900", True),
        ("900", "Equal", "950", False),
        ("900", "Exists", "", True),
        *((it, "Gt", "0", False) for it in ("", "high", "0950", "9_50", "9.5", str(1 << 63))),
        ("950", "Gt", "+1", False),
    ],
)
def test_a_toleration_compares_as_kubernetes_does(on_the_node, operator, value, tolerated):
    node = NodeTraits(name="n", taints=(Taint(key="sla", value=on_the_node, effect="NoSchedule"),))
    rules = NodeRules(tolerations=(Toleration(key="sla", operator=operator, value=value),))
    assert (rules.objection(node) is None) == tolerated
