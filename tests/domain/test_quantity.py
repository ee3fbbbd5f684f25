from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuslice.domain.quantity import QuantityError, exact_bytes, parse_quantity, readable_bytes


@pytest.mark.parametrize(
    ("text", "amount"),
    [
        ("16Gi", 16 * 2**30),
        ("16G", 16 * 10**9),
        ("16384Mi", 16 * 2**30),
        ("1.5Gi", 3 * 2**29),
        ("500m", Fraction(1, 2)),
        ("1e3", 1000),
        ("1E", 10**18),
        ("+.5k", 500),
        ("9007199254740993", 2**53 + 1),
        (30, 30),
    ],
)
def test_quantities_are_exact(text, amount):
    assert parse_quantity(text) == amount


@pytest.mark.parametrize(
    "text",
    ["", "Gi", "8GB", "8gi", "1e", "1e999999999", "9" * 5000, "\u0663", "1_0", "nan", "1 Gi"],
)
def test_anything_else_is_an_error(text):
    with pytest.raises(QuantityError):
        parse_quantity(text)


@settings(derandomize=True)
@given(st.integers(0, 2**60))
def test_written_sizes_never_overstate(amount):
    assert parse_quantity(exact_bytes(amount)) == amount
    assert 0.9 * amount <= parse_quantity(readable_bytes(amount)) <= amount
