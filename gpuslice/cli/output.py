"""Writing to a terminal or a pipe."""

import json
import textwrap
from collections.abc import Callable, Iterable
from typing import TypeVar

import msgspec
import typer
import yaml
from rich.console import Console

from gpuslice.cli.options import Format
from gpuslice.domain.text import printable

T = TypeVar("T")


class Screen:
    """Every piece of text passes through `text` or `wrap`, which disarm terminal codes."""

    def __init__(self) -> None:
        console = Console()
        self.width = max(console.width, 40)
        self.ascii_only = console.options.ascii_only
        self._colour = console.color_system and not console.no_color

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
        text, encoding = "\n".join(lines(report, Screen())), Console().encoding
        typer.echo(text.encode(encoding, "backslashreplace").decode(encoding))
    else:
        show_data(report, output)


def show_data(report: object, output: Format) -> None:
    """Both forms escape whatever is not ASCII."""
    plain = msgspec.json.decode(msgspec.json.encode(report))
    if output is Format.JSON:
        typer.echo(json.dumps(plain, indent=2))
    else:
        dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
        typer.echo(yaml.dump(plain, Dumper=dumper, sort_keys=False), nl=False)
