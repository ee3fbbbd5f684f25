"""Whether a device meets a DRA selector. This reads the part of CEL that selectors mostly use.

That is comparisons, `in`, `has`, `!`, `&&`, `||`, some tests of strings, and quantities. Of the
rest, such as regular expressions and versions, the answer is unknown.
"""

import ast
import operator
import re
from collections.abc import Callable, Mapping
from fractions import Fraction
from functools import lru_cache
from typing import Any

from gpuslice.domain.quantity import parse_quantity

# The API server's own limit.
MAX_LENGTH = 10 * 1024
# The value of an attribute whose type is not read.
OPAQUE = object()

# With these replaced, that part of CEL has Python's grammar. The tree is never run as Python.
_SPELLINGS = {"&&": " and ", "||": " or ", "!": "~", "\n": " "}
_TOKEN = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|!=|&&|\|\||[!\n]|//[^\n]*""")
_COMPARISONS: dict[type[ast.cmpop], Callable[[Any, Any], bool]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda item, items: item in items,
}
_METHODS: dict[tuple[type, str], Callable[..., object]] = {
    (str, "startsWith"): str.startswith,
    (str, "endsWith"): str.endswith,
    (str, "contains"): operator.contains,
    (str, "lowerAscii"): str.lower,
    (str, "upperAscii"): str.upper,
    (Fraction, "compareTo"): lambda one, other: (one > other) - (one < other),
    (Fraction, "isGreaterThan"): operator.gt,
    (Fraction, "isLessThan"): operator.lt,
}


class _UnknownError(Exception):
    """This reader cannot tell."""


class _ByDomain(dict[str, dict[str, object]]):
    def __missing__(self, domain: str) -> dict[str, object]:
        return {}


def device_value(
    driver: str, attributes: Mapping[str, object], capacity: Mapping[str, object]
) -> dict[str, object]:
    """What a selector knows as `device`. A name with no domain is in the driver's."""

    def by_domain(values: Mapping[str, object]) -> _ByDomain:
        domains = _ByDomain()
        for key, value in values.items():
            domain, _, name = key.rpartition("/")
            domains.setdefault(domain or driver, {})[name] = value
        return domains

    return {"driver": driver, "attributes": by_domain(attributes), "capacity": by_domain(capacity)}


def selects(expression: str, device: Mapping[str, object]) -> bool | None:
    """None if that is unknown. A selector that reads an attribute which is not there fails."""
    try:
        return _truth(_parsed(expression), device)
    except KeyError:
        return False
    except (_UnknownError, TypeError, ValueError, RecursionError):
        return None


@lru_cache(maxsize=256)
def _parsed(expression: str) -> ast.expr | None:
    def respell(token: re.Match[str]) -> str:
        return "" if token[0].startswith("//") else _SPELLINGS.get(token[0], token[0])

    if len(expression) > MAX_LENGTH:
        return None
    try:
        return ast.parse(_TOKEN.sub(respell, expression).strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def _truth(node: ast.expr | None, device: Mapping[str, object]) -> bool:
    if not isinstance(value := _value(node, device), bool):
        raise _UnknownError
    return value


def _value(node: ast.expr | None, device: Mapping[str, object]) -> Any:
    match node:
        case ast.Constant(value=str() | int() as constant):
            return constant
        case ast.Name(id="true" | "false" as word):
            return word == "true"
        case ast.Name(id="device"):
            return device
        case ast.List(elts=items):
            return [_value(item, device) for item in items]
        case ast.Attribute(value=whole, attr=name) | ast.Subscript(whole, ast.Constant(str(name))):
            fields = _value(whole, device)
            if (fields is device and name not in device) or fields[name] is OPAQUE:
                raise _UnknownError
            return fields[name]
        case ast.UnaryOp(ast.Invert(), operand):
            return not _truth(operand, device)
        case ast.BoolOp(op, operands):
            return _junction(operands, device, decisive=isinstance(op, ast.Or))
        case ast.Compare(left, [op], [right]) if type(op) in _COMPARISONS:
            return _COMPARISONS[type(op)](_value(left, device), _value(right, device))
        case ast.Call(ast.Name("has"), [ast.Attribute(value=whole, attr=name)]):
            return name in _value(whole, device)
        case ast.Call(ast.Name("quantity"), [ast.Constant(str(text))]):
            return parse_quantity(text)
        case ast.Call(ast.Attribute(value=subject, attr=name), arguments):
            receiver = _value(subject, device)
            if method := _METHODS.get((type(receiver), name)):
                return method(receiver, *(_value(each, device) for each in arguments))
    raise _UnknownError


def _junction(operands: list[ast.expr], device: Mapping[str, object], *, decisive: bool) -> bool:
    """As in CEL, a decisive operand outweighs another's failure, in any order."""
    failure: Exception | None = None
    for operand in operands:
        try:
            if _truth(operand, device) is decisive:
                return decisive
        except _UnknownError as error:
            failure = error
        except KeyError as error:
            failure = failure or error
    if failure:
        raise failure
    return not decisive
