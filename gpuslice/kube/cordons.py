"""Cordons of single cards: one Node annotation a card.

They are on the Node so that they outlast the Device and the agent's files.
"""

from collections.abc import Mapping

import msgspec

from gpuslice.kube.objects import Fields

_PREFIX = "cordon.gpuslice.io/"
_VERSION = 1
MAX_REASON_LENGTH = 200


class Cordon(Fields, omit_defaults=True):
    version: int
    cordoned: bool = False
    reason: str = ""
    # Each new value tells the agent, once, to forget the card's faults.
    cleared: str = ""


def cordon_patch(uuid: str, cordoned: bool, reason: str, cleared: str) -> dict[str, str | None]:
    """The merge patch of annotations that sets or lifts a card's cordon."""
    cordon = Cordon(version=_VERSION, cordoned=cordoned, reason=reason, cleared=cleared)
    return {_PREFIX + uuid: msgspec.json.encode(cordon).decode() if cordoned or cleared else None}


def cordons_in(annotations: Mapping[str, str]) -> dict[str, Cordon]:
    """By UUID."""
    return {
        key.removeprefix(_PREFIX): _decode(text)
        for key, text in annotations.items()
        if key.startswith(_PREFIX)
    }


def _decode(text: str) -> Cordon:
    try:
        cordon = msgspec.json.decode(text, type=Cordon)
        if cordon.version == _VERSION:
            return cordon
    except (msgspec.DecodeError, RecursionError):
        pass
    # Whoever wrote it most likely wanted the card left alone.
    return Cordon(version=_VERSION, cordoned=True, reason=text)
