"""Read what can be read of an object that does not decode whole.

msgspec gives up on a whole text for one bad value, even in a field that it only skips. So the
text is cut up here, without recursion, and each field of the shape is decoded alone.
"""

import re
from collections.abc import Iterator
from itertools import pairwise
from types import UnionType
from typing import Any, TypeVar, get_args, get_origin

import msgspec

from gpuslice.kube.objects import Fields, KubeObject

# All that decoding raises for a bad text. Its own errors are ValueErrors.
UNREADABLE = (ValueError, RecursionError)

_KEY = re.compile(rb'("(?:[^"\\]++|\\.)*+")\s*:', re.DOTALL)
_IS_MARK = bytes(byte in b'"[]{},' for byte in range(256))

F = TypeVar("F", bound=Fields)
T = TypeVar("T", bound=KubeObject)


def decode_object(text: bytes | msgspec.Raw, kind: type[T]) -> T:
    """If a field of `kind` is lost, `metadata.unreadable` says why. Other fields do not matter."""
    try:
        return msgspec.json.decode(text, type=kind)
    except UNREADABLE:
        faults: list[str] = []
        item = _struct(bytes(text), kind, "", faults)
        item.metadata.unreadable = faults[0] if faults else ""
        return item


def cause_of(error: Exception) -> str:
    return "it is nested too deeply" if isinstance(error, RecursionError) else str(error)


def members(text: bytes) -> dict[str, bytes]:
    """The values of a JSON object, still as text."""
    found = {}
    for part in _parts(text, b"{"):
        if key := _KEY.match(part):
            try:
                name = msgspec.json.decode(key[1])
            except UNREADABLE:
                name = key[1][1:-1].decode(errors="replace")
            found[name] = part[key.end() :].strip()
    return found


def elements(text: bytes) -> list[bytes]:
    """The values of a JSON array, still as text."""
    return list(filter(None, _parts(text, b"[")))


def _parts(text: bytes, opening: bytes) -> list[bytes]:
    """Cut at the outermost commas. A loop over a megabyte of brackets would take seconds."""
    import numpy as np  # Most processes never need it.

    text = text.strip()
    unescaped = text.replace(b"\\\\", b"__").replace(b'\\"', b"__")
    places = np.flatnonzero(np.frombuffer(unescaped.translate(_IS_MARK), bool))
    marks = np.frombuffer(unescaped, np.uint8)[places]
    outside_strings = ~np.logical_xor.accumulate(marks == ord('"'))
    places, marks = places[outside_strings], marks[outside_strings]
    opens, closes = (
        (marks == ord("[")) | (marks == ord("{")),
        (marks == ord("]")) | (marks == ord("}")),
    )
    depths = np.cumsum(opens.astype(np.int8) - closes, dtype=np.int32)
    if not (text.startswith(opening) and places[depths == 0].tolist() == [len(text) - 1]):
        raise msgspec.DecodeError(f"{text[:20]!r} does not begin a whole JSON value of its type")
    cuts = [0, *places[(depths == 1) & (marks == ord(","))].tolist(), len(text) - 1]
    return [text[start + 1 : end].strip() for start, end in pairwise(cuts)]


def _struct(text: bytes, kind: type[F], path: str, faults: list[str]) -> F:
    item, written = kind(), members(text)
    for field in msgspec.structs.fields(kind):
        if field.encode_name in written:
            where = f"{path}.{field.encode_name}".lstrip(".")
            for value in _value(written[field.encode_name], field.type, where, faults):
                setattr(item, field.name, value)
    return item


def _value(text: bytes, kind: Any, path: str, faults: list[str]) -> Iterator[Any]:
    """The value, the readable part of it, or nothing."""
    try:
        yield msgspec.json.decode(text, type=kind)
    except UNREADABLE as error:
        has_parts = text.startswith(b"{")
        shape = get_args(kind)[0] if get_origin(kind) is UnionType else kind
        if has_parts and isinstance(shape, type) and issubclass(shape, Fields):
            yield _struct(text, shape, path, faults)
        elif has_parts and shape is msgspec.Raw:
            yield msgspec.Raw(msgspec.json.encode(_entries(text, kind, path, faults)))
        elif has_parts and get_origin(shape) is dict:
            yield _entries(text, get_args(shape)[1], path, faults)
        else:
            faults.append(f"{path}: {cause_of(error)}")


def _entries(text: bytes, kind: Any, path: str, faults: list[str]) -> dict[str, Any]:
    # No deeper, so that the shape bounds the work and the object does not.
    entries = {}
    for key, value in members(text).items():
        try:
            entries[key] = msgspec.json.decode(value, type=kind)
        except UNREADABLE as error:
            faults.append(f"{path}.{key[:80]}: {cause_of(error)}")
    return entries
