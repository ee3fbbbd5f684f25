"""What `status`, `explain` and `doctor` say of a tree of teams."""

import pytest

from gpuslice.cli.output import Screen
from gpuslice.cli.text.status import usage_lines
from gpuslice.domain import names
from gpuslice.domain.past_use import PastUse
from gpuslice.kube.elastic_quotas import DEFAULT_QUOTA, KOORDINATOR
from gpuslice.kube.feed import unbound_pod
from gpuslice.kube.full_pod import FullPod
from gpuslice.kube.objects import KubeObject, Metadata
from gpuslice.kube.past_use import encode_record
from gpuslice.reports.doctor.quota_checks import check_quotas
from gpuslice.reports.explain.teams import limit_advice, team_advice
from gpuslice.reports.status.cards import Selection, usage_of
from gpuslice.reports.status.teams import teams_of
from tests.build import decode
from tests.kube.test_past_use import NOW
from tests.kube.test_past_use import stored as record
from tests.stack import cards
from tests.support.fleet import Fleet
from tests.support.quotas import koordinators, queue, stored

TEAM = names.TEAM_LABELS[0]


@pytest.fixture
def fleet():
    """Eight cards. Red has six of them, blue two, and each waits for more."""
    fleet = Fleet()
    fleet.add_node("a", cards("a", *[80] * 8))
    fleet.quotas += [
        koordinators("lab", 2, 8, is_parent=True),
        koordinators("red", 1, 8, "lab", "red"),
        koordinators("blue", 2, 8, namespace="blue"),
    ]
    for minor, team in enumerate(["red"] * 6 + ["blue"] * 2):
        fleet.place(f"{team}/on-{minor}", "a", minor, 100, 80)
    for key in (f"{team}/waits-{it}" for team in ("red", "blue") for it in range(4)):
        fleet.submit(key, 100, 80)
    return fleet


def shares(snapshot):
    return {it.name: it.fair_share_cards for it in teams_of(snapshot)}


def advice(fleet, key, labels=None, records=()):
    manifest = fleet.submit(key, 100, 80)
    manifest["metadata"]["labels"] = labels or {}
    snapshot, pod = fleet.snapshot(records=records, now=NOW), unbound_pod(decode(manifest, FullPod))
    if refusal := snapshot.scheduler.at_limit(pod):
        return " ".join([f"{refusal.detail}.", *limit_advice(snapshot, pod, refusal)])
    return " ".join(team_advice(snapshot, pod, 1, exists=True))


def lately(**borrowed):
    return [record(encode_record(PastUse(NOW, borrowed), 86_400))]


def test_status_shows_the_tree(fleet):
    fleet.quotas += [
        queue("all", -1),
        stored(
            KOORDINATOR,
            "bytes",
            {"max": {names.GPU_MEMORY: "80Gi"}},
            "x",
            {names.QUOTA_PARENT: "lab"},
        ),
    ]
    snapshot = fleet.snapshot()
    usage = usage_of(snapshot, Selection())
    lines = usage_lines(usage, Screen(), every_card=False, wanted=Selection(), has_gpus=True)
    assert (
        "TEAM     COUNTS  USED  MIN   MAX  BORROWED  FAIR SHARE\n"
        "all      cards      0  all     -         0           0\n"
        "blue     cards      2    2     8         0           4\n"
        "lab      cards      6    2     8         4           4\n"
        "  bytes  cards      0    -     -         -           0\n"
        "  bytes  memory     0    0  80Gi         0           -\n"
        "  red    cards      6    1     8         5           4\n"
    ) in "\n".join(lines)
    assert usage.teams[0].limits[0].min is None
    assert [it.name for it in teams_of(snapshot, "red")] == ["lab", "red"]
    assert [it.name for it in teams_of(snapshot, "other")] == ["all", "lab", "bytes"]


def test_past_use_lowers_a_share_and_never_below_the_min(fleet):
    assert shares(fleet.snapshot(records=lately(lab=100), now=NOW)) == {
        "blue": 5,
        "lab": 3,
        "red": 3,
    }
    assert shares(fleet.snapshot(records=lately(lab=800), now=NOW))["lab"] == 2
    # Its four borrowed cards have counted for the day since the record was written.
    later = teams_of(fleet.snapshot(records=lately(lab=0, red=0), now=NOW + 86_400))
    assert [it.past_use_cards for it in later] == [0, 2, 2.5]


def test_koordinators_default_quota_has_the_namespaces_that_no_other_has(fleet):
    del fleet.quotas[-1]
    fleet.quotas.append(koordinators(DEFAULT_QUOTA, 0, 2))
    assert advice(fleet, "blue/new").startswith(f"team {DEFAULT_QUOTA} is at its max (cards: 2)")
    exempt = KubeObject(metadata=Metadata(name="blue", labels={names.QUOTA_EXEMPT: "true"}))
    assert shares(fleet.snapshot([exempt])) == {DEFAULT_QUOTA: 0, "lab": 6, "red": 6}


def test_explain_names_the_level_that_is_over_its_fair_share(fleet):
    assert advice(fleet, "red/new", records=lately(lab=100)).endswith(
        "Team lab, above red, has 6 of a fair share of 3 cards, and 1 more would pass that, so "
        "teams that are under theirs go first. Its past use, a mean of 1 borrowed cards, lowers "
        "that share."
    )
    assert "Team blue has 2 of a fair share of 4 cards, so it goes" in advice(fleet, "blue/new")


@pytest.mark.parametrize(
    ("change", "labels", "said"),
    [
        (koordinators("lab", 2, 6, is_parent=True), {}, "under lab, whose max counts every team"),
        (koordinators("red", 1, 6, "lab", "red"), {}, "starts when the team's other pods end"),
        (koordinators("red", 1, 8, "lob", "red"), {}, "has a fault: its parent 'lob' does not"),
        (
            koordinators(
                "red",
                1,
                8,
                "lab",
                "red",
                {names.USER_LABEL: "who", names.USER_MAX: "nvidia.com/gpu=6"},
            ),
            {},
            "user (no label who) of team red is at its max (cards: 6). It starts when that user's",
        ),
        (None, {TEAM: "redd"}, "which has no quota. Did you mean team red?"),
        (None, {TEAM: "blue"}, "open to namespace red: red. The annotation gpuslice.io/open-to"),
    ],
)
def test_explain_names_the_level_whose_limit_stops_a_pod(fleet, change, labels, said):
    fleet.quotas[:] = [
        change if change and it.metadata.name == change.metadata.name else it for it in fleet.quotas
    ]
    assert said in advice(fleet, "red/new", labels)


def test_doctor_counts_a_trees_mins_once_and_names_what_is_amiss(fleet):
    def problems(**details):
        return [it.problem for it in check_quotas(fleet.snapshot(**details), may_grow=False)]

    fleet.quotas[:2] = koordinators("lab", 6, 8, is_parent=True), koordinators("red", 6, 8, "lab")
    assert problems() == []
    fleet.quotas += [queue(name, -1, priority=1) for name in "ab"] + [
        queue("c", 1, parentQueue="c")
    ]
    cycle, unheeded, mins, boundless, past = problems(records=[record("{")])
    assert cycle.startswith("Queue c: its parents form a cycle: c -> c")
    assert unheeded == "Queue a and Queue b: gpuslice does not honour spec.priority."
    assert "add up to 9 (lab 6, blue 2 and c 1)" in mins
    assert "a and b may keep other teams from their mins" in boundless
    assert "gpuslice-past-use cannot be read" in past
