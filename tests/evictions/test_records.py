"""The stored form of the history, its cap, and its sentences."""

import json
from datetime import UTC, datetime, timedelta
from pathlib import Path

import msgspec
import pytest
from msgspec.structs import replace

from gpuslice.domain.cause import Cause, sentence_of
from gpuslice.domain.reasons import Reason
from gpuslice.kube.eviction_stamps import stamp_of
from gpuslice.kube.history_records import MAX_BYTES, MAX_RECORDS, changes_to_add, decode_record
from gpuslice.kube.objects import Metadata

SAMPLE = (Path(__file__).parent / "history-v1.json").read_text().strip()
NOW = datetime(2026, 3, 3, tzinfo=UTC)
RECORD = decode_record(SAMPLE, NOW)


def aged(**age):
    return msgspec.json.encode(replace(RECORD, time=NOW - timedelta(**age))).decode()


def edited(**fields):
    return json.dumps(json.loads(SAMPLE) | fields)


def test_version_1_stays_readable():
    assert msgspec.json.encode(RECORD).decode() == SAMPLE
    assert sentence_of(RECORD.cause) == (
        "evicted to make room for pod red/tune-0 of gang tune of team red on request; "
        "a slice on node gpu-5 is kept for its replacement"
    )
    text = '{"version":1,"attempt":"0a1b2c3d","untracked":true}'
    stamp = stamp_of(Metadata(annotations={"gpuslice.io/evicting": text}))
    assert (stamp.record_key(Metadata(uid="u")), stamp.untracked) == ("u.0a1b2c3d", True)


@pytest.mark.parametrize("reason", list(Reason)[:4])
def test_a_sentence_names_whom_it_was_for(reason):
    said = sentence_of(Cause(reason=reason, for_pod="x/a-0", for_gang="a", for_team="red"))
    assert all(it in said for it in ("evicted", "pod x/a-0", "gang a", "team red"))
    assert "  " not in sentence_of(Cause(reason=reason))


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[]",
        '{"x":' + "[" * 4000 + "]" * 4000 + "}",
        edited(version=2),
        edited(reason="Bored"),
        edited(time="2026-03-02T09:14:07"),
        edited(time="9999-12-31T23:59:59-23:00"),
        edited(victim=None),
        edited(detail="x" * 10_000),
    ],
    ids=range(9),
)
def test_what_cannot_be_read_is_kept_until_its_room_is_needed(text):
    assert isinstance(decode_record(text, NOW), str)
    assert changes_to_add({"odd": text}, {"new": RECORD}, NOW) == {"new": SAMPLE}
    full = {str(index): aged(minutes=index) for index in range(MAX_RECORDS - 1)} | {"odd": text}
    assert changes_to_add(full, {"new": RECORD}, NOW) == {"odd": None, "new": SAMPLE}


def test_the_expired_go_and_then_the_oldest():
    stored = {"stays": aged(days=29), "expired": aged(days=31)}
    assert changes_to_add(stored, {"new": RECORD}, NOW) == {"expired": None, "new": SAMPLE}
    full = {str(index): aged(minutes=index) for index in range(MAX_RECORDS)}
    changes = changes_to_add(full, {"a": RECORD, "b": RECORD}, NOW)
    assert changes == {"999": None, "998": None, "a": SAMPLE, "b": SAMPLE}


def test_long_records_stay_within_the_size_limit():
    long = replace(RECORD, detail="é" * 400)
    changes = changes_to_add({}, {str(index): long for index in range(MAX_RECORDS)}, NOW)
    size = sum(len(key) + len(text.encode()) for key, text in changes.items())
    assert MAX_BYTES - 2000 < size <= MAX_BYTES
