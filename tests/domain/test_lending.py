"""Limits as spare memory is lent and called in, the words for sizes, and a resize's record."""

import random

import pytest

from gpuslice.domain import names
from gpuslice.domain.allocation import Allocation, Grant, RecordError, Slice
from gpuslice.domain.demand import Role
from gpuslice.domain.lending import Borrower, is_covered, next_limits
from gpuslice.domain.memory_limit import MemoryLimit, parse_limits
from gpuslice.domain.quantity import GI, MI
from gpuslice.domain.request import RequestError
from gpuslice.domain.resize import Wish, as_bound, decode_resize, encode_resize, parse_wish

MAIN = Grant("main", Role.APP, (Slice("GPU-a", 30, 20 * GI),))
BOUND = Allocation(pod_uid="u", node="n", grants=(MAIN,))
VERSION_1 = (
    '{"version":1,"podUid":"u","revision":1,"grants":[{"container":"main","role":"app","slices":'
    '[{"uuid":"GPU-a","core":50,"memoryBytes":21474836480}]}],'
    '"pending":{"container":"main","memoryBytes":12884901888}}'
)


@pytest.mark.parametrize(
    ("unsold", "outsiders", "borrowers", "limits"),
    [
        (60, 0, [(20, 50, 20, 5)], [50]),
        (20, 5, [(20, 50, 20, 5)], [35]),
        (40, 0, [(20, 80, 20, 5), (20, 25, 20, 5)], [55, 25]),
        # What one gives up is lent only at the next reading.
        (40, 0, [(20, 80, 60, 30), (20, 80, 20, 5)], [45, 20]),
        (40, 0, [(20, 80, 45, 30), (20, 80, 20, 5)], [45, 35]),
        # A newcomer has been granted the memory: the limit follows the use down.
        (0, 0, [(20, 80, 60, 30)], [30]),
        (0, 0, [(20, 80, 30, 5)], [20]),
        # A grant that has grown waits for the burst beside it.
        (0, 0, [(40, 40, 20, 5), (20, 80, 60, 30)], [20, 30]),
        (0, 0, [(40, 40, 20, 5), (20, 80, 20, 5)], [40, 20]),
        (0, 0, [(40, 12, 40, 25)], [25]),
        (60, 0, [(20, 80, 20, None)], [20]),
    ],
)
def test_limits_follow_what_is_free(unsold, outsiders, borrowers, limits):
    assert next_limits(unsold, outsiders, [Borrower(*it) for it in borrowers]) == limits


@pytest.mark.parametrize("seed", range(5))
def test_no_started_container_can_be_refused_its_request(seed):
    """Containers take all that their limits allow, at any moment, and start once it is covered."""
    rng, pods, started, waited = random.Random(seed), {}, set(), 0
    for name in range(2_000):
        unsold = 80 - sum(it.granted for it in pods.values())
        if unsold and rng.random() < 0.3:
            size = rng.randint(1, min(unsold, 30))
            pods[name] = Borrower(size, rng.choice([size, size + 10, 80]), size, 0)
            unsold -= size
        covered = is_covered(unsold, [*pods.values()])
        started, waited = pods.keys() & (pods if covered else started), waited + (not covered)
        for key, limit in zip([*pods], next_limits(unsold, 0, [*pods.values()]), strict=True):
            most = max(limit, pods[key].limit) if key in started else 0
            used = rng.choice([most, min(pods[key].used, most), rng.randint(0, most)])
            pods[key] = pods[key]._replace(limit=limit, used=used)
        running = [pods[it] for it in started]
        assert sum(max(it.granted, it.limit, it.used) for it in running) <= 80
        if pods and rng.random() < 0.2:
            del pods[rng.choice([*pods])]
    assert waited > 50


@pytest.mark.parametrize(
    ("text", "limits"),
    [
        (" 30Gi\n", {"a": MemoryLimit(30 * GI), "b": MemoryLimit(30 * GI)}),
        ("a=30 GiB, b = 80 %,", {"a": MemoryLimit(30 * GI), "b": MemoryLimit(0, 80)}),
        ("a=1.5gi\r\nb=40GB", {"a": MemoryLimit(1536 * MI), "b": MemoryLimit(40 * 10**9)}),
        ("", {}),
    ],
)
def test_a_limit_as_people_type_it(text, limits):
    assert parse_limits({names.MEMORY_LIMIT: text}, ["a", "b"]) == limits


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("30", "did you mean 30Gi"),
        ("512m", "did you mean 512Mi"),
        ("0.8", "not a size"),
        ("-1Gi", "not a size"),
        ("1e99999", "not a size"),
        ("101%", "from 1% to 100%"),
        ("c=1Gi", "no app container or sidecar 'c'"),
        ("a=1Gi,a=2Gi", "twice"),
        ("1" * 9_000, "longer than"),
    ],
)
def test_a_bad_limit_names_its_cause(text, cause):
    with pytest.raises(RequestError, match=cause):
        parse_limits({names.MEMORY_LIMIT: text}, ["a", "b"])


def test_a_request_to_resize():
    wish = Wish(container="main", memory_bytes=12 * GI, core=50)
    assert parse_wish(str(wish)) == parse_wish(" Core = 50%\ncontainer=main, memory=12GiB") == wish
    for text in ("", "12Gi", "container=main", "core=0", "core=1,core=2", "core=1," + " " * 300):
        with pytest.raises(RequestError):
            parse_wish(text)


def test_memory_is_held_until_a_shrink_is_confirmed():
    shrinking = as_bound(BOUND).granting(Wish(memory_bytes=12 * GI, core=50))
    assert encode_resize(shrinking) == VERSION_1 and decode_resize(VERSION_1, BOUND) == shrinking
    done = shrinking.granting(Wish(core=10)).confirmed()
    assert (done.revision, done.grants[0].slices) == (3, (Slice("GPU-a", 10, 12 * GI),))
    assert shrinking.granting(Wish(memory_bytes=20 * GI)).confirmed().grants == shrinking.grants


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"version":1', '"version":2'),
        ('"u"', '"v"'),
        ("GPU-a", "GPU-b"),
        (":50", ":-1"),
        ("}}", ""),
    ],
)
def test_a_record_for_anything_else_is_refused(old, new):
    with pytest.raises(RecordError):
        decode_resize(VERSION_1.replace(old, new), BOUND)
