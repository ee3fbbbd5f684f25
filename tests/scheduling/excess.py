"""What an agent publishes of pods that are over their grants."""

from msgspec.structs import replace

from gpuslice.domain.inventory import Excess, Inventory
from gpuslice.domain.quantity import GI


def excess(uid, size, **details):
    named = {"pod_uid": uid, "namespace": "default", "pod": uid, "container": "main"}
    return Excess(**named, granted_bytes=GI, excess_bytes=size, **details)


def publish(play, node, by_card, strict=False):
    """`by_card` has the fields to change, by UUID."""
    gpus = (replace(it, **by_card.get(it.uuid, {})) for it in play.scheduler.view.node(node).gpus)
    inventory = Inventory(gpus=tuple(gpus), served_by_agent=False, evict_over_grant=strict)
    play.scheduler.device_changed(node, inventory)
