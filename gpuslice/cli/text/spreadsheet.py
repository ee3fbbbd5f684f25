"""CSV in which a spreadsheet takes no name for a formula, a number, a date or a truth value."""

import csv
import io
import re
from collections.abc import Iterable

import msgspec

from gpuslice.domain.text import printable
from gpuslice.reports.base import Report

_NOT_TEXT = re.compile(
    r"[^a-z].*"
    # A month or a currency in some language, and then figures: mar-1, dez2024, usd5.
    r"|(r|kr|[a-z]{3,})\W*[0-9][0-9\W]*([ap]m?)?"
    r"|true|false|wahr|falsch|vrai|faux|verdadei?ro|vero|falso|(on)?waar|nan|inf(inity)?",
    re.IGNORECASE,
)


def csv_of(kind: type[Report], rows: Iterable[Report], **same: str) -> str:
    """A column for each field, named as in JSON, and then for each of `same`, which is our text."""
    out = io.StringIO()
    writer = csv.writer(out, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow([*(field.encode_name for field in msgspec.structs.fields(kind)), *same])
    for row in rows:
        cells = (_as_text(it) if isinstance(it, str) else it for it in msgspec.structs.astuple(row))
        writer.writerow([*cells, *same.values()])
    return out.getvalue()


def _as_text(name: str) -> str:
    # Where the separator is a semicolon, one would start a new cell in spite of the quotes.
    name = printable(name).replace(";", r"\x3b").encode("ascii", "backslashreplace").decode()
    return f"'{name}" if _NOT_TEXT.fullmatch(name.rstrip()) else name
