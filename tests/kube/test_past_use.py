"""The stored record of what teams have borrowed."""

import pytest

from gpuslice.domain.past_use import PastUse
from gpuslice.kube.objects import ConfigMap, Metadata
from gpuslice.kube.past_use import KEY, MAX_BYTES, NAME, decode_record, encode_record, record_among

NOW = 1_800_000_000.0
# As it is in running clusters.
SAMPLE = '{"version":1,"at":1800000000.0,"halfLife":86400.0,"borrowed":{"lab":400.0,"red":12.35}}'


def stored(text, namespace="gpuslice", created="2026-01-01T00:00:00Z"):
    metadata = Metadata(name=NAME, namespace=namespace, creation_timestamp=created)
    return ConfigMap(metadata=metadata, data={KEY: text})


def test_the_record_keeps_its_format():
    assert encode_record(PastUse(NOW, {"red": 12.3456, "lab": 400.0}), 86_400.0) == SAMPLE
    record = decode_record(stored(SAMPLE))
    assert record.as_of(NOW + 5) == PastUse(NOW, {"lab": 400.0, "red": 12.35})
    assert (record.half_life, record.as_of(NOW - 5).at) == (86_400, NOW - 5)


@pytest.mark.parametrize(("teams", "length", "all_fit"), [(10_000, 63, True), (5_000, 253, False)])
def test_the_largest_borrowers_fit_one_object(teams, length, all_fit):
    borrowed = {f"{it:0{length}}": 100_000.25 + it for it in range(teams)}
    text = encode_record(PastUse(NOW, borrowed), 60)
    kept = decode_record(stored(text)).borrowed
    assert len(text) < MAX_BYTES + 100 and (kept == borrowed) == all_fit
    assert sorted(kept) == sorted(borrowed)[-len(kept) :]


@pytest.mark.parametrize(
    "text",
    [
        *("", "[]", '{"a":' * 5000, SAMPLE[:-9], SAMPLE.replace('"version":1', '"version":2')),
        *(SAMPLE.replace("400.0", it) for it in ("-1", "1e999", '"a"')),
    ],
    ids=range(8),
)
def test_a_record_that_cannot_be_read_is_named(text):
    assert decode_record(stored(text)).startswith(f"ConfigMap gpuslice/{NAME} cannot be read: ")


def test_neither_a_later_namesake_nor_a_forsaken_one_is_taken_for_the_extenders():
    later = stored(SAMPLE.replace("400", "0"), "red", "2026-02-01T00:00:00Z")
    forsaken = stored(SAMPLE.replace("18000", "17000"), "old", "2025-01-01T00:00:00Z")
    found = [later, forsaken, stored("", "a", "2024-01-01T00:00:00Z"), stored(SAMPLE)]
    assert record_among(found, NOW) == decode_record(stored(SAMPLE))
