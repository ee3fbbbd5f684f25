"""vgpu-manager's `vgpu.config`, layout 1. The library maps it, and so sees each change."""

import os
import struct
from collections.abc import Sequence
from pathlib import Path

from gpuslice.domain.allocation import Slice
from gpuslice.kube.objects import Metadata

_MAGIC, _LAYOUT, _FILE_SIZE, _CARDS = 0x56474346, 1, 8192, 16
# Magic, layout, size and card count; pod UID, name, namespace and container; compatibility mode.
_HEADER = struct.Struct("=4I112x48s64s64s64s48xi92x")
# Sequence; UUID; memory shown and real; hard and soft compute; whether compute is limited, the
# hard figure is the limit, memory is limited, memory is oversold, and the entry is in use.
_CARD = struct.Struct("=I4x48s2Q2i5i28x")
_WORD = struct.Struct("=I")
_MEMORY_AT, _COMPUTE_AT = 56, 72


def config_path(directory: Path) -> Path:
    return directory / "config" / "vgpu.config"


def encode(pod: Metadata, container: str, slices: Sequence[Slice], mode: int) -> bytes:
    texts = (pod.uid[:47], pod.name[:63], pod.namespace[:63], container[:63])
    size = _HEADER.size + _CARDS * _CARD.size
    header = _HEADER.pack(_MAGIC, _LAYOUT, size, _CARDS, *map(str.encode, texts), mode)
    return b"".join((header, *map(_card, slices))).ljust(_FILE_SIZE, b"\0")


def _card(piece: Slice) -> bytes:
    core, memory = piece.core, piece.memory_bytes
    flags = (core > 0, core > 0, memory > 0, False, True)
    return _CARD.pack(0, piece.uuid.encode()[:47], memory, memory, core, core, *flags)


def set_compute(path: Path, cards: int, percent: int) -> None:
    _set(path, _COMPUTE_AT, [_WORD.pack(percent) * 2] * cards)


def set_memory(path: Path, sizes: Sequence[int]) -> None:
    _set(path, _MEMORY_AT, [struct.pack("=2Q", size, size) for size in sizes])


def _set(path: Path, offset: int, by_card: Sequence[bytes]) -> None:
    """In place. The sequence number is odd meanwhile, which makes a reader try again."""
    with path.open("r+b", buffering=0) as file:
        for card, content in enumerate(by_card):
            start = _HEADER.size + card * _CARD.size
            (sequence,) = _WORD.unpack(os.pread(file.fileno(), _WORD.size, start))
            os.pwrite(file.fileno(), _WORD.pack(sequence | 1), start)
            os.pwrite(file.fileno(), content, start + offset)
            os.pwrite(file.fileno(), _WORD.pack(((sequence | 1) + 1) % 2**32), start)
