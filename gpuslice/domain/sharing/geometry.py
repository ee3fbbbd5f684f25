"""Which partitions fit on one card together, and where."""

from collections import Counter
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Annotated

from msgspec import Meta, Struct

from gpuslice.domain.sharing.profiles import MAX_MPS_CLIENTS, mps_gibibytes

_Small = Annotated[int, Meta(ge=0, le=64)]
# Real cards need a few dozen. The table may come from a node's annotation.
_MAX_STEPS = 5_000


class Profile(Struct, frozen=True):
    """A kind of MIG instance, as NVML describes it. `size` and `starts` count memory slices."""

    name: str
    compute: _Small
    size: _Small
    starts: Annotated[tuple[_Small, ...], Meta(max_length=16)]
    most: _Small


class Piece(Struct, frozen=True, order=True, array_like=True):
    """One partition. Under MPS `start` only tells equal ones apart."""

    profile: str
    start: _Small


Layout = frozenset[Piece]


class Shape(Struct, frozen=True):
    """What a card can be cut into."""

    gibibytes: int = 0
    profiles: Annotated[tuple[Profile, ...], Meta(max_length=32)] = ()

    def profile(self, name: str) -> Profile | None:
        return next((profile for profile in self.profiles if profile.name == name), None)


def count(pieces: Iterable[Piece]) -> Counter[str]:
    return Counter(piece.profile for piece in pieces)


def arrange(
    shape: Shape,
    wanted: Mapping[str, int],
    used: Layout = frozenset(),
    present: Layout = frozenset(),
) -> Layout | None:
    """A legal layout with `used` where they are and at least `wanted`, or None if there is none.

    It keeps as many of the `present` pieces in place as it can.
    """
    missing = Counter(wanted) - count(used)
    if missing.total() + len(used) > MAX_MPS_CLIENTS:
        return None
    kinds = {bool(mps_gibibytes(profile)) for profile in (*missing, *count(used))}
    if len(kinds) > 1:
        return None
    place = _share_out if True in kinds else _place_instances
    return place(shape, tuple(sorted(missing.elements())), used, present)


def _share_out(
    shape: Shape, missing: tuple[str, ...], used: Layout, present: Layout
) -> Layout | None:
    layout = set(used)
    for profile in missing:
        spare = {Piece(profile, number) for number in range(MAX_MPS_CLIENTS)} - layout
        layout.add(min(spare & present or spare))
    fits = sum(mps_gibibytes(piece.profile) for piece in layout) <= shape.gibibytes
    return Layout(layout) if fits else None


@lru_cache(maxsize=4096)
def _place_instances(
    shape: Shape, missing: tuple[str, ...], used: Layout, present: Layout
) -> Layout | None:
    table = {profile.name: profile for profile in shape.profiles}
    totals = count(used) + Counter(missing)
    if any(name not in table or number > table[name].most for name, number in totals.items()):
        return None
    compute = sum(table[name].compute * number for name, number in totals.items())
    if compute > max((profile.compute for profile in shape.profiles), default=0):
        return None

    def span(piece: Piece) -> int:
        return ((1 << table[piece.profile].size) - 1) << piece.start

    def merit(option: tuple[int, tuple[Piece, ...]]) -> tuple[int, int]:
        """Pieces that stay in place, then the room left for large ones later."""
        taken, pieces = option
        room = sum(
            profile.compute
            for profile in shape.profiles
            for start in profile.starts
            if not span(Piece(profile.name, start)) & taken
        )
        return len(present.intersection(pieces)), room

    occupied = 0
    for piece in used:
        occupied |= span(piece)
    options: list[tuple[int, tuple[Piece, ...]]] = [(occupied, ())]
    for name in sorted(missing, key=lambda name: -table[name].size):
        options = [
            (taken | span(piece), (*pieces, piece))
            for taken, pieces in options
            for piece in (Piece(name, start) for start in table[name].starts)
            # Equal pieces go in rising order, so that each layout is met once.
            if not span(piece) & taken
            and not (pieces and pieces[-1].profile == name and pieces[-1] > piece)
        ][:_MAX_STEPS]
    return used.union(max(options, key=merit)[1]) if options else None
