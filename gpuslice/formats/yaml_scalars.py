"""What a YAML scalar means to kubectl, which is neither YAML 1.1 nor 1.2.

`y` is true, `010` is eight and `1e3` is a thousand. `1:30`, `=` and dates are text.
"""

import base64
import binascii
import math
import re

TAG = "tag:yaml.org,2002:"

Scalar = str | int | float | bool | None

_WORDS: dict[str, Scalar] = {
    spelling: value
    for value, words in (
        (True, ("y", "yes", "true", "on")),
        (False, ("n", "no", "false", "off")),
        (None, ("", "~", "null")),
    )
    for word in words
    for spelling in (word, word.title(), word.upper())
}
_NOT_FINITE = re.compile(r"[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)")
_OCTAL = re.compile(r"[-+]?0[0-7]{1,64}")
_INTEGER = re.compile(r"[-+]?(0x[0-9a-f]{1,64}|0o[0-7]{1,64}|0b[01]{1,64}|[1-9][0-9]{0,19})", re.I)
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_TYPES: dict[str | None, tuple[type, ...]] = {
    TAG + "bool": (bool,),
    TAG + "int": (int,),
    TAG + "float": (int, float),
    TAG + "null": (type(None),),
}


def scalar_value(text: str, tag: str | None, *, plain: bool) -> Scalar:
    """Raises ValueError for what JSON cannot hold. Tags that YAML does not define are ignored."""
    if tag in _TYPES:
        if type(value := _unquoted(text)) not in _TYPES[tag]:
            raise ValueError(f"{text[:40]!r} is no !!{str(tag).removeprefix(TAG)}")
        return value
    if tag == TAG + "binary":
        try:
            return base64.b64decode("".join(text.split()), validate=True).decode(errors="replace")
        except (binascii.Error, ValueError):
            raise ValueError(f"{text[:40]!r} is not base64, as !!binary must be") from None
    return _unquoted(text) if plain and tag is None else text


def number(text: str) -> Scalar:
    """`2.0` reaches the API server as `2`. What is too large for a float stays text."""
    digits = text.replace("_", "")
    if _OCTAL.fullmatch(digits):
        return int(digits, 8)
    if _INTEGER.fullmatch(digits):
        return int(digits, 0)
    if _FLOAT.fullmatch(digits) and math.isfinite(value := float(digits)):
        return int(value) if value.is_integer() and abs(value) < 1 << 63 else value
    return text


def _unquoted(text: str) -> Scalar:
    if text in _WORDS:
        return _WORDS[text]
    if _NOT_FINITE.fullmatch(text):
        raise ValueError(f"JSON has no number {text}; put it in quotes")
    return number(text) if text[0] in "+-.0123456789" else text
