"""Domain values from the same short spellings as `stack`, with no cluster."""

import msgspec
from msgspec.structs import replace

from gpuslice.domain.inventory import Inventory
from gpuslice.domain.node_rules import NodeTraits
from gpuslice.domain.quantity import GI
from gpuslice.kube.feed import unbound_pod
from gpuslice.kube.full_pod import FullPod
from gpuslice.kube.objects import Pod
from gpuslice.kube.pods import demand_of
from gpuslice.scheduling.placer import Placer
from gpuslice.scheduling.promise import State
from gpuslice.scheduling.scheduler import Scheduler
from tests.stack import pod_manifest


def decode(manifest, kind=Pod):
    return msgspec.json.decode(msgspec.json.encode(manifest), type=kind)


def demand(*containers, **details):
    return demand_of(decode(pod_manifest("pod", *containers, **details)))


def book(ledger, uid, wanted, node):
    return ledger.grant(uid, wanted, node, State.BINDING)


def unbound(name, *containers, age=0, **details):
    """A pod whose UID is its name, made `age` seconds before the others."""
    manifest = pod_manifest(name, *containers, **details)
    manifest["metadata"] |= {"uid": name, "namespace": "default"}
    return replace(unbound_pod(decode(manifest, FullPod)), created=1_000 - age)


def scheduler_with(**gpus_by_node):
    scheduler = Scheduler(Placer())
    for node, gpus in gpus_by_node.items():
        scheduler.device_changed(node, Inventory(gpus=tuple(gpus), served_by_agent=False))
        scheduler.node_changed(NodeTraits(name=node, labels={"name": node}), (64_000, 512 * GI))
    return scheduler


def ledger_with(**gpus_by_node):
    return scheduler_with(**gpus_by_node)._ledger
