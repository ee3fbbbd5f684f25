"""Which cards a pod accepts: those that it has alone, and those that labels describe."""

import json

import pytest
from msgspec.structs import replace

from gpuslice.domain import names
from gpuslice.domain.allocation import Allocation, decode_allocation, encode_allocation, peak_shares
from gpuslice.domain.inventory import SLOTS_PER_GPU, Inventory
from gpuslice.domain.node_rules import NodeTraits
from gpuslice.domain.request import RequestError
from gpuslice.kube.devices import device_manifest, inventory_of
from gpuslice.kube.objects import Device
from tests.build import decode, demand, scheduler_with, unbound
from tests.scheduling.calls import run, wait, woken
from tests.stack import cards, container

ALONE = {names.EXCLUSIVE: "true"}


def refusals(scheduler, pod):
    return [*map(str, scheduler.filter(pod, ["n"], 0).refused)]


@pytest.mark.parametrize("percent", [100, 300])
def test_nobody_joins_it_and_it_joins_nobody_even_with_overcommit(percent):
    gpus = [replace(gpu, core=percent, memory_percent=percent) for gpu in cards("n", 16)]
    scheduler = scheduler_with(n=gpus)
    alone, small = unbound("alone", memory="1Gi", annotations=ALONE), unbound("small", memory="1Gi")
    run(scheduler, small, "n")
    assert refusals(scheduler, alone) == ["node(s) had no GPU wholly free"]
    run(scheduler, unbound("other", memory="1Gi"), "n")
    wait(scheduler, alone)
    scheduler.pod_gone("small", 0)
    assert woken(scheduler, 1) == []
    scheduler.pod_gone("other", 1)
    assert woken(scheduler, 2) == ["alone"]
    run(scheduler, alone, "n")
    late = unbound("late", memory="1Gi")
    assert refusals(scheduler, late) == ["node(s) had no GPU with room for another container"]


def test_the_record_keeps_it_for_the_named_containers_alone():
    containers = [container(name, memory="1Gi") for name in "abc"]
    wanted = demand(*containers, annotations={names.EXCLUSIVE: "b"})
    grants = scheduler_with(n=cards("n", 16, 16))._ledger.placer.place(wanted, "n")
    text = encode_allocation(Allocation(pod_uid="u", node="n", grants=grants))
    assert text.count("exclusive") == 1
    shares = peak_shares(decode_allocation(text).grants).values()
    assert sorted(share.slots for share in shares) == [2, SLOTS_PER_GPU]
    with pytest.raises(RequestError, match="no container 'd' asks for a GPU"):
        demand(*containers, annotations={names.EXCLUSIVE: "a, d"})


def test_the_isolation_label_of_a_node_counts_unless_our_agent_knows_better():
    scheduler, label = scheduler_with(n=cards("n", 16)), {names.ISOLATION_PROVIDER: "HAMi-core"}
    pod = unbound("p", gpu=10, labels=label)
    assert "isolation provider" in refusals(scheduler, pod)[0]
    scheduler.node_changed(NodeTraits(name="n", labels=label), (0, 0))
    assert refusals(scheduler, pod) == []
    scheduler.device_changed("n", Inventory(gpus=cards("n", 16), served_by_agent=True))
    ours = unbound("q", shared=1, ratio=10, labels=label)
    assert "isolation provider" in refusals(scheduler, ours)[0]


def test_a_hints_selector_chooses_by_the_labels_in_the_device():
    manifest = device_manifest("n", "u", Inventory(gpus=cards("n", 16, 16, 16)), "")
    for card, pool in zip(manifest["spec"]["devices"], "abc", strict=True):
        card["labels"]["pool"] = pool
    scheduler = scheduler_with(n=inventory_of(decode(manifest, Device)).gpus)

    def chosen(**selector):
        hint = {names.ALLOCATE_HINT: json.dumps({"gpu": {"selector": selector}})}
        wanted = demand(gpu=10, annotations=hint)
        if scheduler._ledger.placer.filter(wanted, ["n"])[0]:
            return [*peak_shares(scheduler._ledger.placer.place(wanted, "n"))]
        return []

    assert chosen(matchLabels={"pool": "b", "gpuslice.io/model": "A100"}) == ["GPU-n-1"]
    rule = {"key": "pool", "operator": "NotIn", "values": ["a", "b"]}
    assert chosen(matchExpressions=[rule]) == ["GPU-n-2"]
    assert chosen(matchLabels={"pool": "z"}) == []
    with pytest.raises(RequestError, match="'Near' is not one of"):
        chosen(matchExpressions=[rule | {"operator": "Near"}])
