"""Limits at every level of the tree, and which team a pod is charged to."""

import pytest
from msgspec.structs import replace

from gpuslice.domain import names
from gpuslice.domain.reasons import Reason
from tests.scheduling.play import Play, branch, quota

NAME = names.TEAM_LABELS[0]


def cluster(*quotas):
    play = Play(a=[80] * 4, b=[80] * 4)
    play.quotas(*quotas)
    return play


def named(team, least=None, most=None, **fields):
    return branch(team, least, most, nameable=True, **fields)


def test_a_parents_max_bounds_its_teams_together_and_freed_room_under_it_is_taken_up():
    red, blue = (quota(it, 100, parent="lab") for it in ("red", "blue"))
    play = cluster(branch("lab", most=300), red, blue)
    play.pods("red", 2, team="red", gpu=100), play.pods("blue", 3, team="blue", gpu=100)
    assert play.run() == {"red": 2, "blue": 1}
    assert "team lab is at its max (cards: 3)" in play.refusals["blue-1"]
    play.end("red-0")
    assert play.run() == {"red": 1, "blue": 2}


def test_a_min_is_taken_back_under_a_parents_max_from_siblings_alone():
    one, two = quota("one", 0, 300, parent="lab"), quota("two", 200, parent="lab")
    play = cluster(branch("lab", 200, 400), one, two, quota("far", 0))
    play.pods("one", 4, team="one", gpu=100), play.pods("far", 2, team="far", gpu=100)
    play.submit("two", team="two", gpu=200)
    assert play.run(40) == {"one": 2, "two": 1, "far": 2}
    assert play.reasons == {"one-2": Reason.RECLAIMED}


def test_a_reclaim_spares_what_is_inside_another_departments_min():
    teams = [quota("red", 100, parent="one"), quota("blue", 100, parent="one")]
    teams += [quota("green", 200, parent="two")]
    play = cluster(branch("one", 200), branch("two", 600), *teams)
    play.pods("blue", 2, team="blue", gpu=100), play.pods("green", 6, team="green", gpu=100)
    play.submit("red", team="red", gpu=100), play.run(40)
    assert play.evicted == ["blue-1"]


@pytest.mark.parametrize("capped", ["red", "lab"])
def test_each_user_has_a_cap_and_pods_with_no_label_share_one(capped):
    cap = {"user_label": "user", "user_max": quota("", most=200).max}
    quotas = [branch("lab"), quota("red", parent="lab")]
    play = cluster(*(replace(it, **cap) if it.name == capped else it for it in quotas))
    for user in ("ann", "bob", ""):
        play.pods(user or "anon", 3, team="red", gpu=100, labels={"user": user} if user else {})
    assert play.run() == {"ann": 2, "bob": 2, "anon": 2}
    assert f"user ann of team {capped} is at its max (cards: 2)" in play.refusals["ann-2"]
    play.end("bob-0"), play.run()
    assert "bob-2" in play.nodes
    play.submit("urgent", team="red", gpu=100, labels={"user": "ann"}, priority=1), play.run(40)
    assert (play.evicted, "urgent" in play.nodes) == (["ann-1"], True)


@pytest.mark.parametrize(
    ("namespace", "label", "outcome"),
    [
        ("free", "open", "open"),
        ("red", "", "red"),
        ("red", "guests", "guests"),
        ("red", "open", "team open is not open to namespace red"),
        ("free", "red", "team red is not open to namespace free"),
        ("free", "guests", "team guests is not open to namespace free"),
        ("free", "opne", "it names team opne, which has no quota"),
        ("free", "(no quota)", "team (no quota) is not open"),
        ("free", "lab", "team lab has teams below it"),
    ],
)
def test_a_pod_charges_only_a_team_that_is_open_to_its_namespace(namespace, label, outcome):
    guests = named("guests", open_to=frozenset({"red"}))
    play = cluster(named("lab"), named("open", parent="lab"), guests, quota("red", 100))
    play.submit("pod", team=namespace, gpu=100, labels={NAME: label}, priority=5), play.run(20)
    charged = [it.quota.name for it in play.scheduler.view.teams() if it.used]
    assert charged[-1] == outcome if play.nodes else outcome in play.refusals["pod"]
    assert bool(play.nodes) == (" " not in outcome)


def test_the_label_does_nothing_while_no_team_can_be_named():
    play = cluster(quota("red", most=100))
    play.pods("red", 2, team="red", gpu=100, labels={NAME: "other"})
    assert play.run() == {"red": 1}


@pytest.mark.parametrize("members", [1, 2])
def test_a_pod_starts_once_the_team_that_it_names_exists(members):
    play = cluster(named("other"))
    (play.gang if members > 1 else play.pods)("job", members, gpu=100, labels={NAME: "late"})
    assert play.run() == {}
    assert "it names team late" in play.refusals["job-0"]
    play.quotas(named("other"), named("late"))
    assert play.run() == {"job": members}


def test_a_waiting_pod_follows_its_label_and_a_running_one_stays_with_its_team():
    play = cluster(named("full", most=100), named("roomy"))
    play.pods("pod", 2, gpu=100, labels={NAME: "full"})
    moved = replace(play.specs["pod-1"].marks, team="roomy")
    play.create(replace(play.specs["pod-1"], marks=moved))
    assert play.run() == {"pod": 2}
    play.mark("pod-0", charged=True)
    play.quotas(named("full", most=100, open_to=frozenset()), named("roomy"))
    assert [sum(it.used.values()) for it in play.scheduler.view.teams()] == [100, 100]


def test_a_team_that_is_moved_takes_its_use_to_its_new_parent():
    play = cluster(branch("one"), branch("two"), quota("red", parent="one"))
    play.pods("red", 2, team="red", gpu=100)
    play.quotas(
        branch("one"), branch("two", most={names.GPU_MEMORY: "160Gi"}), quota("red", parent="two")
    )
    play.submit("more", team="red", gpu=10)
    assert play.run() == {"red": 2}
    assert not any(play.scheduler.view.team("one").used.values())
