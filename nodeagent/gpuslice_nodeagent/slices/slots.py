"""The IDs that the kubelet counts: a fixed number a card, whatever its memory.

A slot only makes the kubelet call Allocate. The grant decides which card a container gets.
"""

from collections.abc import Collection, Iterable, Sequence

from gpuslice.domain.inventory import Gpu, Mode
from gpuslice_nodeagent.kubelet.device_ids import device_of, slot_ids


def slot_health(gpus: Iterable[Gpu], held: Collection[str]) -> dict[str, bool]:
    """The slots of healthy sliced cards are healthy, and so is every slot that a pod holds.

    Those pods count against the node wherever their slots are. Without their slots, free ones
    would be hidden from kube-scheduler, and a restarted kubelet could reject running pods.
    """
    sliced = (gpu for gpu in gpus if gpu.mode in (Mode.SLICES, Mode.DRAINING))
    offered = {slot: gpu.healthy for gpu in sliced for slot in slot_ids(gpu.uuid)}
    return offered | dict.fromkeys(held, True)


def preferred_slots(
    cards: Sequence[str], available: Sequence[str], required: Sequence[str], count: int
) -> list[str]:
    """`required`, then a slot on each of `cards` not yet covered, as far as `count` allows.

    The kubelet makes up any shortfall by itself.
    """
    covered = {device_of(slot) for slot in required}
    free = {device_of(slot): slot for slot in sorted(available, reverse=True)}
    extra = [free[card] for card in cards if card in free and card not in covered]
    return [*required, *extra[: max(0, count - len(required))]]
