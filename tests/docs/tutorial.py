"""The tutorial's files, commands and output, as the page has them."""

import re
from typing import NamedTuple

from tests.docs.pages import CHECKOUT, PAGES, blocks

_PAGE = PAGES[CHECKOUT / "docs" / "tutorial.md"]


class Step(NamedTuple):
    command: str
    shown: str

    @property
    def only_reads(self):
        return self.command.startswith("gpuslice")

    def shows(self, output):
        """Spaces and line breaks may differ, and `...` stands for any text."""
        parts = (re.escape(" ".join(it.split())) for it in self.shown.split("..."))
        return re.fullmatch(".*".join(parts), " ".join(output.split())) is not None


# Each manifest has its file's name in its first line.
FILES = {text.split()[1]: text for text in blocks("yaml", _PAGE)}
STEPS = [
    Step(*text.split("\n", 1))
    for block in blocks("console", _PAGE)
    for text in re.split(r"(?m)^\$ ", block)[1:]
]
