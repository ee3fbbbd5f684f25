"""Smaller requests, and the cards that they free."""

import pytest

from gpuslice.domain.quantity import GI
from gpuslice.reports.usage.rightsizing import cards_freed, suggestions_of
from gpuslice.reports.usage.tallies import SliceInfo
from gpuslice.reports.usage.tenures import Tenure

NOW = 100_000


def tenure(pod, grant, peak, *, measured=7200, end=NOW, untraced=0, **details):
    """Two hours of a slice. `grant` and `peak` are a percent of compute and GiB."""
    names = dict.fromkeys(("slice", "pod", "pod_uid", "uuid"), pod)
    place = {"run": "0", "node": "a", "namespace": "ml", "workload": "Job/x", "model": "H100"}
    sizes = {"core": grant[0], "bytes": grant[1] * GI, "card_bytes": 80 * GI}
    usual = {"container": "main", "role": "app", "gpus": max(grant[0] / 100, grant[1] / 80)}
    return Tenure(
        info=SliceInfo(**names | place | sizes | usual | details, start=end - 7200),
        end=end,
        seconds=7200,
        measured_seconds=measured,
        idle_seconds=0,
        compute_gpu_seconds=0,
        memory_gpu_seconds=0,
        peak_core=peak[0],
        peak_memory_bytes=peak[1] * GI,
        peak_untraced_bytes=untraced,
    )


def advice(*tenures):
    found, _ = suggestions_of(tenures, NOW, {})
    freed = cards_freed((it.info for it in tenures if it.end == NOW), found)
    return [(it.suggested_core, it.suggested_memory_bytes // GI) for it in found], freed


@pytest.mark.parametrize(
    ("only", "suggested"),
    [
        (tenure("p", (100, 80), (25, 10)), [(30, 12)]),
        (tenure("p", (0, 40), (90, 10)), [(0, 12)]),
        (tenure("p", (100, 80), (90, 10)), []),
        (tenure("p", (100, 20), (10, 30)), []),
        (tenure("p", (100, 80), (0, 0), measured=3000), []),
        (tenure("p", (50, 40), (0, 0), gpus=1), []),
        (tenure("p", (100, 0), (0, 0), card_bytes=0), []),
    ],
    ids=["small", "no-compute", "busy", "over-grant", "barely-measured", "exclusive", "no-size"],
)
def test_a_suggestion_needs_evidence_and_never_raises_a_request(only, suggested):
    assert advice(only) == (suggested, {})


def test_the_peak_is_of_every_pod_and_the_request_of_the_newest():
    old = tenure("old", (100, 80), (10, 30), end=50_000)
    assert advice(old, tenure("new", (100, 80), (10, 5)))[0] == [(15, 36)]
    assert advice(old, tenure("new", (15, 36), (10, 5)))[0] == []


def test_nothing_is_advised_from_a_peak_that_may_leave_memory_out():
    def outcome(*untraced):
        pods = [tenure(str(it), (100, 80), (25, 1), untraced=it) for it in untraced]
        found, doubted = suggestions_of(pods, NOW, {})
        return len(found), doubted

    assert outcome(0, 60 * GI) == outcome(None) == (0, ["ml/Job/x"])
    assert outcome(0, None) == (1, [])


def test_only_slices_that_can_share_a_card_free_one():
    def ten(peak):
        return [tenure(str(number), (100, 80), peak) for number in range(10)]

    assert advice(*ten((50, 10))) == ([(60, 12)], {})
    assert advice(*ten((25, 10))) == ([(30, 12)], {"H100": 6})
    loaders = [
        tenure(str(number), (100, 80), (10, 70), container="load", role="init", gpus=0)
        for number in range(10)
    ]
    assert advice(*ten((25, 10)), *loaders)[1] == {}
