"""The record of measured use, and idle timeouts as people type them."""

import pytest

from gpuslice.domain import names
from gpuslice.domain.errors import UserError
from gpuslice.domain.measured_use import PodUse, UseRecord, decode_use, encode_use
from gpuslice.domain.offers import idle_timeout_in, parse_idle_timeout

VERSION_1 = (
    '{"version":1,"time":1700000000,"periodSeconds":120,"pods":{'
    '"a":{"quietSeconds":7300,"slices":{"main":[[0,2048]]}},'
    '"b":{"core":9,"starved":true},"c":{"core":80,"yieldsTo":"b"}}}'
)


def test_version_1_of_the_record_is_read_and_written():
    pods = {
        "a": PodUse(quiet_seconds=7_300, slices={"main": ((0, 2_048),)}),
        "b": PodUse(core=9, starved=True),
        "c": PodUse(core=80, yields_to="b"),
    }
    record = UseRecord(version=1, time=1_700_000_000, period_seconds=120, pods=pods)
    assert (decode_use(VERSION_1), encode_use(record)) == (record, VERSION_1)


@pytest.mark.parametrize(
    "change",
    [
        ('"version":1', '"version":2'),
        ('"version":1,', ""),
        (":120", ":999999"),
        (":80", ":101"),
        ("7300", "-1"),
        ("}}}", ""),
        ('"pods"', '"x":' + "[" * 50_000),
        ('"pods"', f'"x":"{"a" * 200_000}","pods"'),
    ],
    ids=lambda it: it[1][:12],
)
def test_a_record_that_cannot_be_trusted_is_none(change):
    assert decode_use(VERSION_1.replace(*change)) is None


@pytest.mark.parametrize("text", ["1h30m", " 1h 30m\n", "90 m", "1H30M", "5400s", "1h\u00a030m"])
def test_a_timeout_is_read_as_it_is_typed(text):
    assert idle_timeout_in({names.IDLE_TIMEOUT: text}) == 5_400


@pytest.mark.parametrize(
    "text", ["", "120", "0", "0s", "-1h", "1.5h", "2 hours", "never", "9" * 5_000]
)
def test_a_timeout_that_could_be_misread_offers_nothing_and_says_why(text):
    assert idle_timeout_in({names.IDLE_TIMEOUT: text}) == 0
    with pytest.raises(UserError, match=names.IDLE_TIMEOUT):
        parse_idle_timeout(text)
