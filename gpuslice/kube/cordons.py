"""An operator's orders about single cards: one Node annotation a card.

They are on the Node so that they outlast the Device and the agent's files.
"""

from collections.abc import Mapping

import msgspec

from gpuslice.kube.objects import Fields

_PREFIX = "cordon.gpuslice.io/"
_VERSION = 1
MAX_REASON_LENGTH = 200


class Order(Fields, omit_defaults=True):
    version: int
    cordoned: bool = False
    reason: str = ""
    # Each new value tells the agent, once, to forget the card's faults.
    cleared: str = ""


def order_annotation(uuid: str, cordoned: bool, reason: str, cleared: str) -> dict[str, str | None]:
    """The merge patch of annotations that gives this order."""
    order = Order(version=_VERSION, cordoned=cordoned, reason=reason, cleared=cleared)
    return {_PREFIX + uuid: msgspec.json.encode(order).decode() if cordoned or cleared else None}


def orders_in(annotations: Mapping[str, str]) -> dict[str, Order]:
    """By UUID."""
    return {
        key.removeprefix(_PREFIX): _order(text)
        for key, text in annotations.items()
        if key.startswith(_PREFIX)
    }


def _order(text: str) -> Order:
    try:
        order = msgspec.json.decode(text, type=Order)
        if order.version == _VERSION:
            return order
    except (msgspec.DecodeError, RecursionError):
        pass
    # Whoever wrote it most likely wanted the card left alone.
    return Order(version=_VERSION, cordoned=True, reason=text)
