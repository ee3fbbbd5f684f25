"""Read a table from a CSV file as people and spreadsheets save it."""

import csv
import io
import re
import sys
import unicodedata
from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import dataclass
from decimal import Decimal
from itertools import islice
from pathlib import Path

import clevercsv
from bs4 import UnicodeDammit

from gpuslice.domain.errors import UserError
from gpuslice.domain.text import is_name

MAX_FILE_BYTES = 64 << 20
MAX_ROWS = 500_000
# The header may follow this many rows of titles and notes.
_MAX_TITLE_ROWS = 30
# The last takes any bytes, so nothing is ever guessed.
_ENCODINGS = ["utf-8", "windows-1252", "latin-1"]
_MAX_HEADER = 1 << 16
_DELIMITERS = ",;\t|"

_PLAIN = re.compile(r"\+?[0-9]{1,18}")
_GROUPED = re.compile(r"[1-9][0-9]{0,2}(?P<mark>[,.' \u2019])[0-9]{3}(?:(?P=mark)[0-9]{3}){0,4}")
_DECIMAL = re.compile(r"[+-]?[0-9]{1,18}(?:[.,][0-9]{0,18})?(?:[eE][+-]?[0-9]{1,2})?")
_TOTAL = re.compile(r"(grand |sub)?(totals?|sum):?", re.IGNORECASE)
_ZERO_FRACTION = re.compile(r"[.,]0{1,2}$")


@dataclass(frozen=True, slots=True)
class Row:
    path: Path
    line: int
    cells: dict[str, str]
    decimal_marks: str = "."

    def error(self, column: str, problem: str) -> UserError:
        return UserError(f"{self.path}, row {self.line}, column {column}: {problem}")

    def text(self, column: str) -> str:
        return self.cells.get(column, "")

    def number(self, column: str, most: int, default: int | None = None, *, least: int = 0) -> int:
        """A whole number within bounds. `default` stands for an empty cell or absent column."""
        text = self.text(column)
        if not text:
            if default is None:
                raise self.error(column, "the cell is empty; write a whole number")
            return default
        try:
            value = _whole_number(text, self.decimal_marks)
        except ValueError as error:
            raise self.error(column, f"{text[:40]!r} {error}") from None
        if not least <= value <= most:
            raise self.error(column, f"{text[:40]} is not between {least} and {most}")
        return value


def read_rows(
    path: Path,
    required: Sequence[str],
    optional: Sequence[str],
    also_required: Sequence[str] = (),
    respell: Callable[[str], str] = str,
) -> Iterator[Row]:
    """The rows below the header, but for blank ones. `required` columns hold numbers.

    Unknown columns are ignored. `respell` gives the column that another name stands for.
    """
    text, columns = _read_text(path), (*required, *also_required, *optional)
    header_line, heading = _find_header(text, set(columns), respell)
    # Only the header is sniffed: titles and lists in cells, such as T4|P100, mislead.
    delimiter = getattr(clevercsv.Sniffer().sniff(heading, _DELIMITERS), "delimiter", "") or ","
    titles = next(csv.reader([heading], delimiter=delimiter, skipinitialspace=True))
    header = [respell(_column_name(_clean(title))) for title in titles]
    known = {name: at for at, name in enumerate(header) if name in columns}
    if missing := [name for name in (*required, *also_required) if name not in known]:
        no_header = f"found no header; it should name the columns {', '.join(columns)}"
        problem = "the header lacks this column" if known else no_header
        raise Row(path, header_line, {}).error(missing[0], problem)
    for name in known:
        if header.count(name) > 1:
            raise Row(path, header_line, {}).error(name, "the header names it twice")
    # Nobody who separates cells with commas also marks decimals with them.
    decimal_marks = "." if delimiter == "," else ".,"
    above, sums = 0, dict.fromkeys(required, 0)
    for count, (line, cells) in enumerate(_records(path, text, delimiter, header_line), 1):
        if not any(cells):
            continue
        named = {name: cells[at] for name, at in known.items() if at < len(cells)}
        row = Row(path, line, named, decimal_marks)
        if (
            all(respell(_column_name(cell)) == name for name, cell in row.cells.items())
            and row.cells
        ):
            continue  # The header again, as in files that were joined.
        if count > MAX_ROWS:
            raise UserError(f"{path} has more than {MAX_ROWS} rows, which is the limit")
        # A pod or a node may be called "sum", so such a row counts as totals only if it adds up.
        if _TOTAL.fullmatch(cells[0]) and (
            not is_name(cells[0]) or (above > 1 and _numbers(row, required) == sums)
        ):
            raise row.error(header[0] or "1", "this is a row of totals; remove it")
        if any(cells[len(header) :]):
            raise row.error(
                str(len(header) + 1),
                f"the header has only {len(header)} columns; quote cells that hold {delimiter!r}",
            )
        yield row
        above += 1
        for name, number in _numbers(row, required).items():
            sums[name] += number


def _numbers(row: Row, columns: Sequence[str]) -> dict[str, int]:
    return {name: row.number(name, sys.maxsize) for name in columns}


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise UserError(f"{path} is larger than {MAX_FILE_BYTES >> 20} MiB, which is the limit")
    text = UnicodeDammit(data or b"\n", user_encodings=_ENCODINGS).unicode_markup or ""
    if "\0" in text:
        raise UserError(f"{path} is not a text file; save it as CSV in UTF-8")
    return text


def _find_header(text: str, columns: Set[str], respell: Callable[[str], str]) -> tuple[int, str]:
    """The number and text of the line that names the most columns."""

    def named(line: str) -> set[str]:
        return {respell(_column_name(_clean(cell))) for cell in re.split(f"[{_DELIMITERS}]", line)}

    lines = enumerate((line[:_MAX_HEADER] for line in io.StringIO(text, newline="")), 1)
    top = islice((each for each in lines if re.search(r"\w", each[1])), _MAX_TITLE_ROWS + 1)
    return max(top, key=lambda each: len(named(each[1]) & columns), default=(1, ""))


def _records(
    path: Path, text: str, delimiter: str, header_line: int
) -> Iterator[tuple[int, list[str]]]:
    lines = islice(io.StringIO(text, newline=""), header_line, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = header_line + 1
    try:
        for cells in reader:
            yield line, [_clean(cell) for cell in cells]
            line = header_line + reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}, row {line}: {error}; check the quotes") from None


def _clean(cell: str) -> str:
    if not cell.isascii():
        cell = re.sub("[\u200b\ufeff]", "", unicodedata.normalize("NFKC", cell))
    return cell.strip()


def _column_name(cell: str) -> str:
    words = re.sub("(?<=[a-z])(?=[A-Z][a-z]|GPU)", " ", cell[:80].replace("MiB", "Mib"))
    return "_".join(re.findall("[a-z0-9]+", words.lower()))


def _whole_number(text: str, decimal_marks: str) -> int:
    if _PLAIN.fullmatch(text):
        return int(text)
    digits = _ZERO_FRACTION.sub("", text)
    if grouped := _GROUPED.fullmatch(digits):
        plain = digits.replace(grouped["mark"], "")
        if any(text == f"{plain[:-3]}{mark}{plain[-3:]}" for mark in decimal_marks):
            raise ValueError(f"could be {plain} or a decimal; write it with no separator")
        return int(plain)
    if _DECIMAL.fullmatch(text) and (value := Decimal(text.replace(",", "."))) == int(value):
        return int(value)
    raise ValueError("is not a whole number")
