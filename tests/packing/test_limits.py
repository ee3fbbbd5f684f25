"""Unmanaged memory, overcommit and isolation providers in placement."""

import msgspec
from msgspec.structs import replace

from gpuslice.domain import names
from gpuslice.domain.demand import ContainerDemand, Demand, Role
from gpuslice.domain.inventory import Enforcement, Inventory
from gpuslice.domain.quantity import GI
from gpuslice.domain.refusal import Cause, Refusal
from gpuslice.domain.request import GpuRequest
from gpuslice.kube.devices import device_manifest, inventory_of
from gpuslice.kube.objects import Device, Pod
from gpuslice.kube.pods import demand_of
from gpuslice.scheduling.placer import Placer
from gpuslice.scheduling.state.ledger import Ledger
from gpuslice_nodeagent.settings.isolation import Overcommit
from tests.build import book
from tests.stack import pod_manifest
from tests.support.packing import card


def ledger_of(**inventories: Inventory) -> Ledger:
    """Each inventory reaches the ledger through its Device."""
    ledger = Ledger(Placer())
    for name, inventory in inventories.items():
        manifest = msgspec.json.encode(device_manifest(name, "uid", inventory, "now"))
        ledger.set_inventory(name, inventory_of(msgspec.json.decode(manifest, type=Device)))
    return ledger


def asking(gibibytes: int, core: int = 0) -> Demand:
    request = GpuRequest(core=core, memory_bytes=gibibytes * GI)
    return Demand(containers=(ContainerDemand("main", Role.APP, request),))


def refusal(ledger: Ledger, demand: Demand) -> Refusal:
    (found,) = ledger.placer.filter(demand, ["n"])[1]
    assert found == ledger.placer.place(demand, "n")
    return found


def test_memory_held_by_outsiders_is_not_sold() -> None:
    gpus = card(0, memory_bytes=24 * GI, unmanaged_bytes=12 * GI), card(1, memory_bytes=24 * GI)
    ledger = ledger_of(n=Inventory(gpus=gpus))

    assert book(ledger, "first", asking(16), "n")[0].slices[0].uuid == "GPU-1"
    assert "16Gi of memory free, since unmanaged processes" in str(refusal(ledger, asking(16)))
    assert book(ledger, "small", asking(12), "n")[0].slices[0].uuid == "GPU-0"
    assert refusal(ledger, asking(16)).cause is Cause.MEMORY


def test_overcommit_sells_more_but_no_slice_exceeds_the_card() -> None:
    inventory = Inventory(gpus=(card(0, memory_bytes=16 * GI),))
    assert Overcommit().applied_to(inventory) == inventory
    ledger = ledger_of(n=Overcommit(core=2, memory=1.5).applied_to(inventory))

    assert refusal(ledger, asking(17)).cause is Cause.TOO_SMALL
    for uid in "ab":
        assert not isinstance(book(ledger, uid, asking(10, core=100), "n"), Refusal)
    assert refusal(ledger, asking(5)).cause is Cause.MEMORY
    assert refusal(ledger, asking(4, core=1)).cause is Cause.CORE


def test_a_labelled_pod_goes_only_to_its_provider() -> None:
    plain = Inventory(gpus=(card(0),))
    ledger = ledger_of(n=plain, hami=replace(plain, enforcement=Enforcement(provider="hami-core")))

    def demand(**labels: str) -> Demand:
        return demand_of(msgspec.convert(pod_manifest("p", labels=labels, gpu=30, shared=1), Pod))

    labelled = demand(**{names.ISOLATION_PROVIDER: "HAMi-core"})
    assert ledger.placer.filter(labelled, ["n", "hami"])[0] == ["hami"]
    assert "isolation provider" in str(refusal(ledger, labelled))
    assert ledger.placer.filter(demand(), ["n", "hami"])[0] == ["n", "hami"]
