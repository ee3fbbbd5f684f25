"""Writing to a terminal or a pipe."""

import json
import os
import shutil
import sys
import textwrap
from collections.abc import Callable, Iterable
from typing import TypeVar

import msgspec
import typer
import yaml

from gpuslice.cli.options import Format
from gpuslice.runtime.terminal import printable

T = TypeVar("T")


class Screen:
    """Every piece of text passes through `text` or `wrap`, which disarm terminal codes."""

    def __init__(self, width: int, *, colour: bool) -> None:
        self.width = max(width, 40)
        self._colour = colour

    @classmethod
    def detect(cls) -> "Screen":
        plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
        return cls(shutil.get_terminal_size().columns, colour=sys.stdout.isatty() and not plain)

    def text(
        self, text: str, colour: str | None = None, *, bold: bool = False, dim: bool = False
    ) -> str:
        text = printable(text)
        if self._colour and text and (colour or bold or dim):
            return typer.style(text, fg=colour, bold=bold or None, dim=dim or None)
        return text

    def wrap(self, text: str, first: str = "", colour: str | None = None) -> list[str]:
        """A paragraph whose later lines hang under the end of `first`."""
        lines = textwrap.wrap(
            printable(text),
            self.width,
            initial_indent=first,
            subsequent_indent=" " * len(first),
            break_long_words=False,
            break_on_hyphens=False,
        )
        return [self.text(line, colour) for line in lines]


def show(report: T, output: Format, lines: Callable[[T, Screen], Iterable[str]]) -> None:
    if output is Format.TEXT:
        _write("\n".join(lines(report, Screen.detect())))
    else:
        show_data(report, output)


def show_data(report: object, output: Format) -> None:
    plain = msgspec.json.decode(msgspec.json.encode(report))
    if output is Format.JSON:
        _write(json.dumps(plain, indent=2))
    else:
        dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
        _write(yaml.dump(plain, Dumper=dumper, sort_keys=False).rstrip("\n"))


def _write(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    typer.echo(text.encode(encoding, "backslashreplace").decode(encoding))
