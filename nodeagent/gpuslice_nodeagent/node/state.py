"""The files that the agent keeps across restarts."""

import contextlib
import os
from pathlib import Path
from typing import Generic, TypeVar

import msgspec
import structlog

T = TypeVar("T")
log = structlog.get_logger()


def write_atomically(path: Path, content: bytes, mode: int = 0o644) -> None:
    """A reader sees the old content or the new, after a power cut too.

    One that has the file open keeps the old.
    """
    draft = path.with_name(f".{path.name}.new")
    draft.write_bytes(content)
    draft.chmod(mode)
    flush_to_disk(draft)
    draft.replace(path)
    flush_to_disk(path.parent)


def make_directory(path: Path) -> None:
    """So that it outlasts a power cut. Its parent must exist."""
    if not path.is_dir():
        path.mkdir(exist_ok=True)
        flush_to_disk(path.parent)


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class _Envelope(msgspec.Struct):
    version: int
    node: str
    state: msgspec.Raw


class StateFile(Generic[T]):
    """One versioned value. A full disk or a damaged file must not stop the node's cards."""

    def __init__(
        self, directory: Path | None, name: str, node: str, kind: type[T], version: int = 1
    ) -> None:
        self._path = None if directory is None else directory / name
        self._node = node
        self._kind = kind
        self._version = version
        self._stored: T | None = None
        self._failing = False

    def load(self) -> T | None:
        if self._path is None:
            return None
        try:
            found = msgspec.json.decode(self._path.read_bytes(), type=_Envelope)
            if (found.version, found.node) != (self._version, self._node):
                raise ValueError(f"it has version {found.version} and is for node {found.node}")
            self._stored = msgspec.json.decode(found.state, type=self._kind)
        except FileNotFoundError:
            pass
        except (OSError, ValueError, msgspec.DecodeError, RecursionError) as error:
            log.warning("saved state ignored", file=str(self._path), reason=str(error))
            with contextlib.suppress(OSError):
                self._path.replace(self._path.with_suffix(".ignored"))
        return self._stored

    def save(self, value: T) -> None:
        if self._path is None or value == self._stored:
            return
        envelope = _Envelope(self._version, self._node, msgspec.Raw(msgspec.json.encode(value)))
        try:
            make_directory(self._path.parent)
            write_atomically(self._path, msgspec.json.encode(envelope))
        except OSError as error:
            if not self._failing:
                log.warning("state not saved", file=str(self._path), reason=error.strerror)
            self._failing = True
        else:
            self._stored, self._failing = value, False
