"""One daemon's directory. Containers can write to `pipe`, so no record is kept in it."""

from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import msgspec

from gpuslice.domain.errors import UserError
from gpuslice_nodeagent.node.state import flush_to_disk, make_directory, write_atomically

FORMAT_VERSION = 1


class MpsError(UserError):
    """A daemon cannot be started, reached or stopped."""


class DaemonRequest(msgspec.Struct, frozen=True, kw_only=True):
    """Written by the agent."""

    version: int = FORMAT_VERSION
    cards: tuple[str, ...]


class Takeover(msgspec.Struct, frozen=True, kw_only=True):
    """Written by the supervisor before it touches a card, and removed once all is as it was."""

    version: int = FORMAT_VERSION
    # The compute mode that each card had.
    modes: dict[str, str] = {}
    error: str = ""


R = TypeVar("R", DaemonRequest, Takeover)


@dataclass(frozen=True)
class DaemonFiles:
    directory: Path

    @property
    def request(self) -> Path:
        return self.directory / "request.json"

    @property
    def takeover(self) -> Path:
        return self.directory / "takeover.json"

    @property
    def pipe(self) -> Path:
        return self.directory / "pipe"

    @property
    def log(self) -> Path:
        return self.directory / "log"


def mps_root(state_dir: Path) -> Path:
    return state_dir / "mps"


def load(path: Path, kind: type[R]) -> R | None:
    try:
        record = msgspec.json.decode(path.read_bytes(), type=kind)
    except FileNotFoundError:
        return None
    except (OSError, ValueError, msgspec.DecodeError, RecursionError) as error:
        raise MpsError(f"cannot read {path}: {error}") from None
    if record.version != FORMAT_VERSION:
        raise MpsError(f"{path} has version {record.version}, not {FORMAT_VERSION}")
    return record


def store(path: Path, record: DaemonRequest | Takeover | None) -> None:
    try:
        if record is None:
            if path.exists():
                path.unlink()
                flush_to_disk(path.parent)
            return
        content = msgspec.json.encode(record)
        if not path.exists() or path.read_bytes() != content:
            for directory in reversed(path.parents):
                make_directory(directory)
            write_atomically(path, content)
    except OSError as error:
        raise MpsError(f"cannot write {path}: {error.strerror}") from None
