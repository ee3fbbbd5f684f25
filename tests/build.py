"""Domain values from the same short spellings as `stack`, with no cluster."""

import msgspec

from gpuslice.domain.inventory import Inventory
from gpuslice.domain.quantity import GI
from gpuslice.kube.objects import Pod
from gpuslice.kube.pods import demand_of
from gpuslice.scheduling.ledger import Ledger
from gpuslice.scheduling.placer import Placer
from tests.stack import pod_manifest


def decode(manifest, kind=Pod):
    return msgspec.json.decode(msgspec.json.encode(manifest), type=kind)


def demand(*containers, **details):
    return demand_of(decode(pod_manifest("pod", *containers, **details)))


def ledger_with(**gpus_by_node):
    ledger = Ledger(Placer())
    for node, gpus in gpus_by_node.items():
        ledger.set_inventory(node, Inventory(gpus=tuple(gpus), served_by_agent=False))
        ledger.set_allocatable(node, (64_000, 512 * GI))
    return ledger
