"""Prices as people type them after --price, or keep them in a spreadsheet."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from gpuslice.domain.errors import UserError
from gpuslice.formats.csv_table import read_rows

MAX_PRICES = 1_000
_MAX_LENGTH = 1_000
_OTHER_MODELS = ("*", "default", "other", "others")
_CODES = "USD|EUR|GBP|JPY|CNY|RMB|INR|KRW|CHF|CAD|AUD|NZD|SGD|HKD|TWD|SEK|NOK|DKK|PLN|CZK|BRL|ILS"
_SIGNS = {"$": "USD", "US$": "USD", "€": "EUR", "£": "GBP", "₹": "INR", "₩": "KRW", "R$": "BRL"}
_CURRENCY = rf"(?:US|R)?\$|[€£¥₹₩]|kr\.?|{_CODES}"
_PRICE = re.compile(
    rf"(?P<before>{_CURRENCY})? ?(?P<number>[0-9][0-9.,' \u2019]{{0,20}}?) ?(?P<after>{_CURRENCY})?"
    r"(?: ?(?:/|per|an) ?(?:(?:gpu|card)[-/ ]?)?(?:h|hr|hour))?",
    re.IGNORECASE,
)
_NUMBER = re.compile(
    r"(?P<whole>[0-9]{1,9}|[1-9][0-9]{0,2}(?P<group>[.,' \u2019])[0-9]{3}(?:(?P=group)[0-9]{3})?)"
    r"(?:(?!(?P=group))[.,](?P<fraction>[0-9]{1,18}))?"
)
_SCIENTIFIC = re.compile(r"[0-9]([.,][0-9]{1,18})?E[+-]0[0-9]")
_THOUSANDS_OR_NOT = re.compile(r"[1-9][0-9]{0,2}([.,])[0-9]{3}")
# Before the next MODEL=, as in H100=2,50,T4=0,60.
_NEXT_ENTRY = re.compile(r"[,;](?=[^,;=]*[A-Za-z*][^,;=]*[=:])")
_MODEL_COLUMN = re.compile(r"(gpu|card)(_(model|type|name))?")
_PRICE_COLUMN = re.compile(
    rf"(hourly_)?(price|cost|rate)(_(in|per|gpu|card|h|hr|hour|{_CODES.lower()}))*"
)


class _Price(NamedTuple):
    amount: float
    currency: str


def read_prices(texts: Iterable[str], path: Path | None = None) -> dict[str, float]:
    """By model, where "" is every other model. A flag wins over the file."""
    listed = _by_model(_rows(path), str(path)) if path else {}
    if path and not listed:
        raise UserError(f"{path} has no price below its header")
    prices = listed | _by_model(_flags(texts), "--price")
    if len(currencies := sorted({it.currency for it in prices.values()} - {""})) > 1:
        raise UserError(f"the prices are in {' and '.join(currencies)}; give all in one currency")
    return {model: it.amount for model, it in prices.items()}


def _by_model(entries: Iterable[tuple[str, _Price]], source: str) -> dict[str, _Price]:
    prices: dict[str, _Price] = {}
    for name, price in entries:
        model = "" if name.lower() in _OTHER_MODELS else name.upper()
        if prices.setdefault(model, price).amount != price.amount:
            raise UserError(f"{source}: there are two prices for {model[:80] or 'all models'}")
        if len(prices) > MAX_PRICES:
            raise UserError(f"{source}: there are more than {MAX_PRICES} prices, the limit")
    return prices


def _flags(texts: Iterable[str]) -> Iterator[tuple[str, _Price]]:
    for text in texts:
        if len(text) > _MAX_LENGTH:
            raise UserError(f"--price is longer than {_MAX_LENGTH} characters; use --prices FILE")
        for entry in _NEXT_ENTRY.split(unicodedata.normalize("NFKC", text)):
            *model, amount = (it.strip() for it in re.split("[=:]", entry, maxsplit=1))
            try:
                if model and not _is_model(model[0]):
                    raise ValueError("is not a price of a model, such as H100=2.50")
                # A shell makes .50 of $2.50, and so that is no price.
                yield "".join(model), _price(amount, doubted_marks=",")
            except ValueError as error:
                hint = "; put a price with a $ in single quotes" * bool(re.match(r"\D*\.", amount))
                raise UserError(f"--price: {entry[:80]!r} {error}{hint}") from None


def _rows(path: Path) -> Iterator[tuple[str, _Price]]:
    for row in read_rows(path, (), (), ("model", "price"), respell=_column):
        model, text = row.text("model"), row.text("price")
        if not _is_model(model):
            raise row.error("model", "write a model such as H100, or * for all the others")
        try:
            yield model, _price(text, ",." if "," in row.decimal_marks else ",")
        except ValueError as error:
            raise row.error("price", f"{text[:40]!r} {error}") from None


def _column(name: str) -> str:
    if _MODEL_COLUMN.fullmatch(name):
        return "model"
    return "price" if _PRICE_COLUMN.fullmatch(name) else name


def _is_model(text: str) -> bool:
    return text == "*" or (len(text) <= 80 and bool(re.search("[A-Za-z0-9]", text)))


def _price(text: str, doubted_marks: str) -> _Price:
    """Before three digits, each of `doubted_marks` could also mark thousands."""
    if _SCIENTIFIC.fullmatch(text):
        return _Price(float(text.replace(",", ".")), "")
    price = _PRICE.fullmatch(" ".join(text.split()))
    number = price and _NUMBER.fullmatch(price["number"])
    if not (price and number):
        raise ValueError("is not a price for one hour, such as 2.50")
    whole, fraction = re.sub(r"\D", "", number["whole"]), number["fraction"] or "0"
    if (doubt := _THOUSANDS_OR_NOT.fullmatch(number[0])) and doubt[1] in doubted_marks:
        raise ValueError(f"could be {whole}{fraction} or {whole}.{fraction}0; write one of those")
    currency = (price["after"] or price["before"] or "").upper()
    return _Price(float(f"{whole}.{fraction}"), _SIGNS.get(currency, currency))
