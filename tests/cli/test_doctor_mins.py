"""Mins that the cards cannot honour."""

import pytest
from msgspec.structs import replace

from gpuslice.domain import names
from gpuslice.domain.inventory import Mode
from gpuslice.domain.quota_entries import parse_quota
from gpuslice.reports.doctor.findings import Severity
from gpuslice.reports.doctor.quota_checks import check_mins
from tests.stack import cards

CARDS, MEMORY, CORE = names.NVIDIA_GPU, names.GPU_MEMORY, names.GPU_CORE
H100, L4 = "h100.model.gpuslice.io/gpu", "l4.model.gpuslice.io/gpu"
# Six cards, with 368Gi.
MIXED = [*cards("a", 80, 80, 80, 80, model="H100-80GB"), *cards("b", 24, 24, model="L4")]


def findings(red, blue, gpus=MIXED, may_grow=False):
    quotas = [parse_quota(team, [team], it, {}) for team, it in (("red", red), ("blue", blue))]
    return list(check_mins(quotas, gpus, may_grow=may_grow))


@pytest.mark.parametrize(
    ("red", "blue"),
    [
        ({CARDS: 4}, {names.GPU: 200}),
        ({CARDS: 2}, {MEMORY: "320Gi"}),
        ({CARDS: 6, H100: 400}, {}),
        ({H100: 400, L4: 100}, {CARDS: 1}),
        ({H100: 400, "h100-80gb.model.gpuslice.io/gpu": 400}, {L4: 200}),
        ({CORE: 600}, {MEMORY: "368Gi"}),
        ({CARDS: 3, MEMORY: "200Gi"}, {CARDS: 3}),
        ({"b200.model.gpuslice.io/gpu": 0}, {}),
    ],
)
def test_mins_that_just_fit(red, blue):
    assert findings(red, blue) == []


@pytest.mark.parametrize(
    ("red", "blue", "sum_", "supply"),
    [
        ({CARDS: 999}, {}, "cards add up to 999 (red 999)", "6"),
        ({names.GPU: 250}, {CARDS: 4}, "cards add up to 6.5 (blue 4 and red 2.5)", "6"),
        (
            {CARDS: 3},
            {MEMORY: "250Gi"},
            "memory add up to 378Gi (blue 250Gi and red 128Gi)",
            "368Gi",
        ),
        ({H100: 300}, {H100: 200}, "h100 cards add up to 5 (red 3 and blue 2)", "4"),
        ({H100: 400, L4: 100}, {CARDS: 2}, "cards add up to 7 (red 5 and blue 2)", "6"),
        ({CARDS: 1, H100: 400}, {CARDS: 3}, "cards add up to 7 (red 4 and blue 3)", "6"),
        ({CARDS: 4}, {CORE: 300}, "cards of compute add up to 7 (red 4 and blue 3)", "6"),
        ({names.GPU_SHARED: 601}, {}, "slices add up to 601 (red 601)", "600"),
        ({"b200.model.gpuslice.io/gpu": 100}, {}, "b200 cards add up to 1 (red 1)", "0"),
    ],
)
def test_mins_that_do_not_fit_are_named(red, blue, sum_, supply):
    (found,) = findings(red, blue)
    assert found.problem == f"The mins of {sum_}, and the cards in service give {supply}."
    assert found.severity is Severity.FAULT


def test_only_cards_in_service_count_and_they_count_as_they_are_sold():
    gpus = [replace(MIXED[0], healthy=False), replace(MIXED[1], mode=Mode.MIG), *MIXED[2:]]
    # A card's partitions are charged to teams, so it serves a min too.
    assert findings({CARDS: 6}, {}, gpus)[0].problem.endswith("give 5.")
    oversold = [replace(gpu, core=200, memory_percent=150) for gpu in MIXED]
    assert findings({CARDS: 9}, {CORE: 300}, oversold) == []
    assert findings({CARDS: 10}, {}, oversold)[0].problem.endswith("give 9.")


def test_it_is_a_warning_where_cards_may_yet_come():
    (growing,), (empty,) = findings({CARDS: 7}, {}, may_grow=True), findings({CARDS: 1}, {}, [])
    assert growing.severity is empty.severity is Severity.WARNING
    assert "autoscaler" in growing.fix and "No node reports a GPU" in empty.fix
