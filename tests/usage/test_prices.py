"""Prices as people type them, and as spreadsheets save them."""

import pytest

from gpuslice.domain.errors import UserError
from gpuslice.formats.price_list import read_prices


@pytest.mark.parametrize(
    ("text", "prices"),
    [
        *((it, {"": 2.5}) for it in ("2.5", "2,50", "$2.50", "2,50 €", "usd 2.50", " 2.50/h ")),
        *((it, {"": 1234.5}) for it in ("1,234.50", "1.234,50", "1 234,5 kr", "1'234.50")),
        ("H100: $3.673 per GPU-hour", {"H100": 3.673}),
        ("0,526", {"": 0.526}),
        ("h100=2,50,T4=0,60; *=1", {"H100": 2.5, "T4": 0.6, "": 1}),
    ],
)
def test_a_typed_price_is_read(text, prices):
    assert read_prices([text]) == prices


@pytest.mark.parametrize(
    ("texts", "cause"),
    [
        (["H100=.50"], "put a price with a \\$ in single quotes"),
        (["1800/month"], "not a price for one hour"),
        (["1,23,4"], "not a price"),
        (["H100=2 T4=1"], "not a price"),
        (["H100=$3", "T4=1 EUR"], "in EUR and USD"),
        (["9" * 2000], "longer than 1000"),
    ],
)
def test_a_price_that_could_be_misread_is_refused(texts, cause):
    with pytest.raises(UserError, match=cause):
        read_prices(texts)


@pytest.fixture
def from_file(tmp_path):
    def read(content, *flags):
        (path := tmp_path / "prices.csv").write_bytes(content)
        return read_prices(flags, path)

    return read


@pytest.mark.parametrize(
    "content",
    [
        b"model,price\nH100,2.50\n*,0.6\n",
        b'GPU,Notes,Price per hour (USD)\nh100,new,"$2.50"\n\nOther,,$0.60\n',
        "Prices 2026\r\nModel;Cost/h\r\nH100;2,50 €\r\ndefault;0,60 €\r\n".encode("cp1252"),
        "price\tmodel\n2.50E+00\tH100\n0.6\t*\n".encode("utf-16"),
    ],
)
def test_a_file_is_read_and_a_flag_wins_over_it(from_file, content):
    assert from_file(content) == {"H100": 2.5, "": 0.6}
    assert from_file(content, "h100=3") == {"H100": 3, "": 0.6}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"H100=2.50\n", "should name the columns model, price"),
        (b"model,price\n", "has no price"),
        (b"model,price per month\nH100,1800\n", "column price: the header lacks"),
        (b"model,price\nH100,2,50\n", "row 2, column 3"),
        (b"model,price\nH100,\n", "row 2, column price: '' is not a price"),
        (b"model,price\nH100,2\n,2\n", "row 3, column model"),
        (b"model;price\nH100;1.234\n", "could be 1234 or 1.2340"),
        (b"model,price\nH100,2\nh100,3\n", "two prices for H100"),
    ],
)
def test_a_fault_in_a_file_is_named(from_file, content, cause):
    with pytest.raises(UserError, match=cause):
        from_file(content)
