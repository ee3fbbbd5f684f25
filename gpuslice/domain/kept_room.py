"""The room that is kept on one node, as its annotation shows it to the next leader."""

from collections.abc import Sequence
from enum import StrEnum
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from gpuslice.domain.gang_unit import OwnerKey

_VERSION = 1
# A node's annotations may have 256 KiB in all.
MAX_ENTRIES = 128

_Amount = Annotated[int, Meta(ge=0, le=1 << 52)]


class KeptFor(StrEnum):
    # A waiting pod, for which others were evicted or moved.
    POD = "pod"
    # The replacement of a pod that was moved.
    REPLACEMENT = "replacement"
    # The replacement of a gang's member that is gone.
    MEMBER = "member"


class KeptSlice(Struct, frozen=True, rename="camel"):
    uuid: str
    core: _Amount
    memory_bytes: _Amount
    slots: _Amount


class KeptMember(Struct, frozen=True, omit_defaults=True):
    """Which gang a lost member was in, and from which template of which owner."""

    gang: str
    owner: OwnerKey
    scope: str = ""
    stage: str = ""
    role: str = ""
    copy: str = ""


class Kept(Struct, frozen=True, kw_only=True, rename="camel", omit_defaults=True):
    kept_for: KeptFor
    # Of the waiting pod, or of the one that is replaced.
    uid: str
    namespace: str
    # The one that the pod names.
    team: str = ""
    priority: Annotated[int, Meta(ge=-(1 << 31), le=1 << 31)] = 0
    slices: tuple[KeptSlice, ...] = ()
    cpu_millis: _Amount = 0
    ram_bytes: _Amount = 0
    closes_node: bool = False
    controller: str = ""
    # Of a move: the node that the pod leaves, and the volumes by which its replacement is known.
    moved_from: str = ""
    volume_claims: tuple[str, ...] = ()
    member: KeptMember | None = None


class _Record(Struct):
    version: int
    kept: tuple[Kept, ...]


def encode_kept(kept: Sequence[Kept]) -> str | None:
    record = _Record(_VERSION, tuple(kept[:MAX_ENTRIES]))
    return msgspec.json.encode(record).decode() if kept else None


def decode_kept(text: str | None) -> tuple[Kept, ...]:
    """Nothing is kept by a record that cannot be read."""
    try:
        record = msgspec.json.decode(text, type=_Record) if text else None
    except (msgspec.DecodeError, RecursionError):
        return ()
    return record.kept[:MAX_ENTRIES] if record and record.version == _VERSION else ()
