"""What is happening on simulated cards, from a file that can change while the agent runs."""

from pathlib import Path
from typing import Annotated, Literal

import msgspec
import structlog
from msgspec import Meta, Struct

from gpuslice.domain.errors import UserError
from gpuslice.formats.yaml_reader import YamlError, load_document

_Count = Annotated[int, Meta(ge=0, lt=1 << 50)]


class _Strict(Struct, frozen=True, rename="camel", forbid_unknown_fields=True):
    pass


class SimulatedProcess(_Strict, frozen=True):
    pid: _Count
    memory_bytes: _Count = 0
    core_percent: Annotated[int, Meta(ge=0, le=100)] = 0


class SimulatedCard(_Strict, frozen=True):
    minor: _Count
    lost: bool = False
    # Each is raised once, when it is appended.
    xids: tuple[_Count, ...] = ()
    ecc_errors: _Count = 0
    processes: tuple[SimulatedProcess, ...] = ()
    # In use besides the processes' own, as managed memory is.
    untraced_bytes: _Count = 0


class _File(_Strict, frozen=True):
    version: Literal[1]
    cards: tuple[SimulatedCard, ...] = ()


class ConditionsFile:
    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._problem = ""
        self._last = self._load()

    def read(self) -> dict[int, SimulatedCard]:
        """By minor. After a bad edit, the last good content stays."""
        try:
            self._last, self._problem = self._load(), ""
        except UserError as error:
            if str(error) != self._problem:
                structlog.get_logger().warning(str(error))
            self._problem = str(error)
        return self._last

    def _load(self) -> dict[int, SimulatedCard]:
        if self._path is None:
            return {}
        try:
            found = msgspec.convert(load_document(self._path.read_bytes()), _File)
        except (OSError, YamlError, msgspec.MsgspecError) as error:
            cause = " ".join(str(error).split())
            raise UserError(f"--simulate-conditions {self._path}: {cause}") from None
        return {card.minor: card for card in found.cards}
