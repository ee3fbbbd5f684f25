"""The ConfigMap in which the leader keeps what teams have borrowed lately."""

from collections.abc import Iterable
from typing import Annotated

import msgspec
from msgspec import Meta

from gpuslice.domain.past_use import PastUse
from gpuslice.kube.api import Api
from gpuslice.kube.objects import ConfigMap, Fields
from gpuslice.kube.resources import CONFIG_MAPS
from gpuslice.kube.salvage import UNREADABLE, cause_of

NAME = "gpuslice-past-use"
KEY = "record"
VERSION = 1
# A ConfigMap holds 1 MiB. This is room for 10,000 names of the most that a label allows.
MAX_BYTES = 800 << 10
_FRESH_SECONDS = 600

_Number = Annotated[float, Meta(ge=0, le=1e12)]


class _Versioned(Fields):
    version: int


class Record(_Versioned):
    # In seconds since 1970.
    at: _Number
    # The extender's flag, so that a reader lets it fade as the extender does.
    half_life: _Number
    # By team, in percent of a card.
    borrowed: dict[str, _Number]

    def as_of(self, now: float) -> PastUse:
        """Its writer's clock may have been ahead."""
        return PastUse(min(self.at, now), self.borrowed)


def encode_record(past: PastUse, half_life: float) -> str:
    """Those that borrowed the least are left out, if not all fit."""
    borrowed, left = dict[str, float](), MAX_BYTES
    for name, amount in sorted(past.borrowed.items(), key=lambda it: -it[1]):
        if (left := left - len(msgspec.json.encode([name, round(amount, 2)]))) < 0:
            break
        borrowed[name] = round(amount, 2)
    record = Record(version=VERSION, at=round(past.at, 1), half_life=half_life, borrowed=borrowed)
    return msgspec.json.encode(record).decode()


def decode_record(stored: ConfigMap) -> Record | str:
    """Text says why it cannot be read."""
    text = stored.data.get(KEY, "")
    try:
        if (version := msgspec.json.decode(text, type=_Versioned).version) == VERSION:
            return msgspec.json.decode(text, type=Record)
        cause = f"it has version {version}, and this program reads {VERSION}"
    except UNREADABLE as error:
        cause = stored.metadata.unreadable or cause_of(error)
    return f"ConfigMap {stored.metadata.key} cannot be read: {cause}"


def record_among(found: Iterable[ConfigMap], now: float) -> Record | str | None:
    """Anybody can make one of that name. The extender's is the first of those that are current."""

    def rank(it: tuple[ConfigMap, Record | str]) -> tuple[bool, str]:
        stored, record = it
        is_stale = isinstance(record, str) or abs(now - record.at) > _FRESH_SECONDS
        return is_stale, stored.metadata.creation_timestamp or ""

    best = min(((it, decode_record(it)) for it in found), key=rank, default=None)
    return best[1] if best else None


async def store_record(api: Api, namespace: str, text: str) -> None:
    """By server-side apply, which RBAC can confine to one name."""
    await api.request(
        "PATCH",
        CONFIG_MAPS.path(NAME, namespace),
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": NAME}, "data": {KEY: text}},
        query={"fieldManager": NAME, "force": "true"},
        content_type="application/apply-patch+yaml",
    )
