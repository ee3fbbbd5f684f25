"""A running slice's new size: as its owner asks for it, and as the extender records it.

The allocation stays as it was bound. The record has what the pod holds in its place.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from gpuslice.domain import names
from gpuslice.domain.allocation import Allocation, Grant, RecordError, Slice, peak_shares
from gpuslice.domain.demand import Role
from gpuslice.domain.memory_limit import parse_size
from gpuslice.domain.quantity import exact_bytes
from gpuslice.domain.request import MAX_MEMORY_BYTES, RequestError

RECORD_VERSION = 1
_MAX_WISH_LENGTH = 256
_EXAMPLE = "memory=12Gi,core=30,container=main"


class Wish(Struct, frozen=True, kw_only=True):
    """Of each of the container's cards. Zero leaves that amount alone."""

    container: str = ""
    memory_bytes: int = 0
    core: int = 0

    def __str__(self) -> str:
        size = self.memory_bytes and exact_bytes(self.memory_bytes)
        parts = {"memory": size, "core": self.core, "container": self.container}
        return ",".join(f"{key}={value}" for key, value in parts.items() if value)


class Pending(Struct, frozen=True, rename="camel"):
    """A change that the agent has yet to confirm."""

    container: str
    # The new size, unless only compute changes. Until then the container holds the larger one.
    memory_bytes: int = 0


class Resize(Struct, frozen=True, kw_only=True, rename="camel"):
    version: int = RECORD_VERSION
    pod_uid: str
    # Goes up with every write, so that a late event cannot bring an older size back.
    revision: int
    grants: tuple[Grant, ...]
    pending: Pending | None = None

    def wanted(self, grant: Grant) -> tuple[Slice, ...]:
        """The slices of one of its grants, once nothing is pending."""
        pending = self.pending
        size = pending.memory_bytes if pending and pending.container == grant.container else 0
        return tuple(replace(it, memory_bytes=size or it.memory_bytes) for it in grant.slices)

    def confirmed(self) -> "Resize":
        grants = tuple(replace(it, slices=self.wanted(it)) for it in self.grants)
        return replace(self, revision=self.revision + 1, grants=grants, pending=None)

    def granting(self, wish: Wish) -> "Resize":
        """Raises RequestError."""
        grant, earlier = self.grant_for(wish), self.pending
        if earlier and earlier.container != grant.container:
            raise RequestError(f"container {earlier.container} is still being resized")
        slices = tuple(
            replace(
                it, core=wish.core or it.core, memory_bytes=max(it.memory_bytes, wish.memory_bytes)
            )
            for it in grant.slices
        )
        size = wish.memory_bytes or (earlier.memory_bytes if earlier else 0)
        return replace(
            self,
            revision=self.revision + 1,
            grants=tuple(replace(it, slices=slices) if it is grant else it for it in self.grants),
            pending=Pending(grant.container, size),
        )

    def grant_for(self, wish: Wish) -> Grant:
        """Raises RequestError."""
        lasting = [it for it in self.grants if it.role is not Role.INIT]
        meant = [it for it in lasting if wish.container in ("", it.container)]
        if len(meant) != 1:
            known = ", ".join(it.container for it in lasting[:8])
            raise RequestError(
                f"name one of the containers that run with a slice: {known}"
                if lasting
                else "only its init containers have slices"
            )
        if wish.memory_bytes and not all(it.memory_bytes for it in meant[0].slices):
            raise RequestError("its card's size is unknown, so the card can only be had whole")
        return meant[0]


def as_bound(allocation: Allocation) -> Resize:
    return Resize(pod_uid=allocation.pod_uid, revision=0, grants=allocation.grants)


def amounts_of(grants: Iterable[Grant], sizes: Mapping[str, int]) -> Counter[str]:
    """As resources state them, with memory in both units. `sizes` are the cards', by UUID."""
    amounts = Counter[str]()
    for uuid, share in peak_shares(tuple(grants)).items():
        size = sizes.get(uuid)
        amounts[names.GPU_CORE] += share.core
        amounts[names.GPU_MEMORY] += share.memory_bytes
        amounts[names.GPU_MEMORY_RATIO] += -(-100 * share.memory_bytes // size) if size else 0
    return amounts


def parse_wish(text: str) -> Wish:
    """Raises RequestError."""
    entries = [it.partition("=") for it in re.split("[,\n]", text[:_MAX_WISH_LENGTH]) if it.strip()]
    parts = {key.strip().lower(): value.strip() for key, _, value in entries}
    is_sound = len(text) <= _MAX_WISH_LENGTH and len(parts) == len(entries)
    if not (is_sound and {*parts} <= {"memory", "core", "container"} and {*parts} - {"container"}):
        raise RequestError(f"{text[:80]!r} is not a new size such as {_EXAMPLE}")
    return Wish(
        container=parts.get("container", ""),
        memory_bytes=parse_size(parts["memory"]) if "memory" in parts else 0,
        core=parse_core(parts["core"]) if "core" in parts else 0,
    )


def parse_core(text: str) -> int:
    match = re.fullmatch(r"\s*([0-9]{1,3})\s*%?\s*", text)
    if not (match and 1 <= int(match[1]) <= 100):
        raise RequestError(f"{text[:40]!r} is not a percentage of a card's compute, from 1 to 100")
    return int(match[1])


def encode_resize(resize: Resize) -> str:
    return msgspec.json.encode(resize).decode()


class _Versioned(Struct):
    version: int


def decode_resize(text: str, allocation: Allocation) -> Resize:
    """Only amounts may differ from the allocation. Raises RecordError."""
    try:
        if (version := msgspec.json.decode(text, type=_Versioned).version) != RECORD_VERSION:
            raise RecordError(f"its format version is {version}, not {RECORD_VERSION}")
        resize = msgspec.json.decode(text, type=Resize)
    except (msgspec.DecodeError, RecursionError) as error:
        raise RecordError(f"it is malformed: {error}") from None
    if (resize.pod_uid, _shape(resize.grants)) != (allocation.pod_uid, _shape(allocation.grants)):
        raise RecordError("it was made for another pod, or for other cards")
    if resize.revision < 1 or not all(
        0 <= held.core <= 100 and 0 <= wanted.memory_bytes <= held.memory_bytes <= MAX_MEMORY_BYTES
        for grant in resize.grants
        for held, wanted in zip(grant.slices, resize.wanted(grant), strict=True)
    ):
        raise RecordError("it has an absurd amount")
    return resize


def _shape(grants: tuple[Grant, ...]) -> list[object]:
    return [
        (grant.container, grant.role, it.uuid, it.exclusive, it.memory_bytes > 0)
        for grant in grants
        for it in grant.slices
    ]
