"""Pods bound with an allocation of the test's choosing, in place of the extender's."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from gpuslice.domain import names
from gpuslice.domain.allocation import Allocation, Grant, Slice, encode_allocation
from gpuslice.domain.quantity import MI
from gpuslice.kube.objects import Pod
from gpuslice.kube.pods import demand_of
from gpuslice.sim.cluster import Admin
from tests.support.cluster import DEVICES, PODS
from tests.support.wait import eventually


def slice_limits(mebibytes: int, core: int = 10, cards: int = 1) -> dict[str, object]:
    """A request in the webhook's normal form, for this much of each card."""
    return {
        names.GPU_SHARED: cards,
        names.GPU_CORE: core * cards,
        names.GPU_MEMORY: mebibytes * MI * cards,
    }


def published_uuids(admin: Admin, node: str) -> list[str]:
    cards = eventually(lambda: admin.get(f"{DEVICES}/{node}")["spec"]["devices"])
    return [card["id"] for card in cards]


def allocation_on(pod: Mapping[str, Any], node: str, cards: Sequence[str]) -> Allocation:
    """Gives each of a stored pod's containers what it asks for, on the first of `cards`."""
    grants = tuple(
        Grant(
            each.name,
            each.role,
            tuple(
                Slice(uuid, each.request.core, each.request.memory_bytes)
                for uuid in cards[: each.request.count]
            ),
        )
        for each in demand_of(msgspec.convert(pod, Pod)).containers
    )
    return Allocation(pod_uid=pod["metadata"]["uid"], node=node, grants=grants)


def bind(admin: Admin, pod: Mapping[str, Any], node: str, cards: Sequence[str]) -> None:
    name = pod["metadata"]["name"]
    annotations = {names.ALLOCATION: encode_allocation(allocation_on(pod, node, cards))}
    binding = {"metadata": {"name": name, "annotations": annotations}, "target": {"name": node}}
    admin.create(f"{PODS}/{name}/binding", binding)
