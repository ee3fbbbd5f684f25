"""Kubernetes quantities, read and written without rounding."""

import re
from fractions import Fraction
from functools import lru_cache

KI, MI, GI, TI = 1 << 10, 1 << 20, 1 << 30, 1 << 40

# Both limits keep a hostile "1e999999999" from costing time or memory.
MAX_LENGTH = 40
MAX_EXPONENT = 30

_BINARY = {"Ei": 1 << 60, "Pi": 1 << 50, "Ti": TI, "Gi": GI, "Mi": MI, "Ki": KI}
_DECIMAL = {"n": -9, "u": -6, "m": -3, "": 0, "k": 3, "M": 6, "G": 9, "T": 12, "P": 15, "E": 18}
_QUANTITY = re.compile(
    r"(?P<number>[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+))"
    r"(?:[eE](?P<exponent>[+-]?[0-9]+)|(?P<suffix>[KMGTPE]i|[numkMGTPE]?))"
)

Quantity = str | int | float


class QuantityError(ValueError):
    pass


def parse_quantity(quantity: Quantity) -> Fraction:
    text = str(quantity).strip()
    if len(text) > MAX_LENGTH:
        raise QuantityError(f"a quantity has at most {MAX_LENGTH} characters, not {len(text)}")
    return _parse(text)


@lru_cache(maxsize=4096)
def _parse(text: str) -> Fraction:
    match = _QUANTITY.fullmatch(text)
    if match is None:
        raise QuantityError(f"{text!r} is not a quantity such as 30, 512Mi or 8Gi")
    number, suffix = Fraction(match["number"]), match["suffix"]
    if suffix in _BINARY:
        return number * _BINARY[suffix]
    exponent = _DECIMAL[suffix] if match["exponent"] is None else int(match["exponent"])
    if abs(exponent) > MAX_EXPONENT:
        raise QuantityError(f"the exponent of {text!r} is beyond {MAX_EXPONENT}")
    return number * Fraction(10) ** exponent


def exact_bytes(amount: int) -> str:
    """The shortest binary quantity that means exactly this many bytes."""
    for suffix, unit in _BINARY.items():
        if amount and amount % unit == 0:
            return f"{amount // unit}{suffix}"
    return str(amount)


def readable_bytes(amount: int) -> str:
    """A size for people. It rounds down, so that a size shown as free can really be had."""
    for suffix, unit in _BINARY.items():
        if amount >= unit:
            whole, tenths = divmod(amount * 10 // unit, 10)
            return f"{whole}.{tenths}{suffix}" if tenths else f"{whole}{suffix}"
    return str(amount)
