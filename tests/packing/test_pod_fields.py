"""Topology hints and model constraints, as they stand in a pod."""

from typing import Any

import msgspec
import pytest

from gpuslice.domain import names
from gpuslice.domain.demand import Demand, Scope
from gpuslice.domain.request import RequestError
from gpuslice.kube.objects import Pod
from gpuslice.kube.pods import demand_of


def demand(hint: str = "", **spec: Any) -> Demand:
    container = {"name": "main", "resources": {"limits": {names.GPU: "200"}}}
    manifest = {
        "metadata": {"annotations": {names.ALLOCATE_HINT: hint}},
        "spec": {"containers": [container], **spec},
    }
    return demand_of(msgspec.convert(manifest, Pod))


def affinity(*terms: list[tuple[str, str, list[str] | None]]) -> dict[str, Any]:
    listed = [
        {"matchExpressions": [{"key": k, "operator": op, "values": v} for k, op, v in term]}
        for term in terms
    ]
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": listed}}
    return {"affinity": {"nodeAffinity": required}}


@pytest.mark.parametrize(
    ("hint", "scope"),
    [
        ("", None),
        ('{"gpu":{"requiredTopologyScope":"PCIe"}}', Scope.PCIE),
        ('{"gpu":{"requiredTopologyScope":"NUMANode"},"rdma":{}}', Scope.NUMA),
        ('{"gpu":{"requiredTopologyScope":"Node"}}', None),
        ('{"rdma":{"requiredTopologyScope":"PCIe"}}', None),
    ],
)
def test_the_hint_is_read(hint: str, scope: Scope | None) -> None:
    assert demand(hint).scope is scope


@pytest.mark.parametrize(
    ("hint", "message"),
    [
        ("PCIe", "write JSON such as"),
        ('{"gpu":{"requiredTopologyScope":2}}', "Expected `str"),
        ('{"gpu":{"requiredTopologyScope":"pci"}}', "'pci' is not one of Device, PCIe, NUMANode"),
        ('{"x":' + "[" * 10_000, "device-allocate-hint"),
        ("[" * 20_000, "longer than"),
    ],
    ids=range(5),
)
def test_a_malformed_hint_is_refused(hint: str, message: str) -> None:
    with pytest.raises(RequestError, match=message):
        demand(hint)


MODEL = names.MODEL_LABEL


@pytest.mark.parametrize(
    ("spec", "accepted"),
    [
        ({}, "A10 L4 T4"),
        ({"nodeSelector": {MODEL: "T4", "zone": "a"}}, "T4"),
        ({"nodeSelector": {"nvidia.com/gpu.product": "NVIDIA-L4"}}, "L4"),
        (affinity([(MODEL, "In", ["T4", "L4"]), (MODEL, "NotIn", ["T4"])]), "L4"),
        (affinity([(MODEL, "NotIn", ["T4"])]), "A10 L4"),
        (affinity([(MODEL, "In", ["T4"])], [(MODEL, "In", ["A10"])]), "A10 T4"),
        (affinity([(MODEL, "In", ["T4"])], [("zone", "In", ["a"])]), "A10 L4 T4"),
        (affinity([(MODEL, "Exists", None)]), "A10 L4 T4"),
        (affinity([(MODEL, "In", ["T4", "L4"])]) | {"nodeSelector": {MODEL: "L4"}}, "L4"),
    ],
)
def test_model_constraints_are_read(spec: dict[str, Any], accepted: str) -> None:
    models = demand(**spec).node_models
    assert [model for model in ("A10", "L4", "T4") if model in models] == accepted.split()
