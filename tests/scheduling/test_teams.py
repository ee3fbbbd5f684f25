"""Teams borrow up to their max, and take back their min."""

import pytest

from gpuslice.domain import names
from gpuslice.domain.refusal import Cause
from gpuslice.scheduling.patience import Patience
from gpuslice.scheduling.plan import Budgets
from tests.scheduling.play import Play, quota
from tests.stack import cards, container

A100S = "a100.model.gpuslice.io/gpu"


def eight_cards(*quotas):
    play = Play(a=[80] * 4, b=[80] * 4)
    play.quotas(*quotas)
    return play


@pytest.mark.parametrize(
    "most",
    [
        {names.GPU: 200},
        {names.NVIDIA_GPU: 2},
        {names.GPU_MEMORY: "160Gi"},
        {"nos.nebuly.com/gpu-memory": 160},
        {names.GPU_MEMORY_RATIO: 200},
    ],
)
def test_one_budget_counts_every_spelling(most):
    play = eight_cards(quota("red", most=most))
    for index, amounts in enumerate([{"gpu": 100}, {"memory": "40Gi"}, {"ratio": 25}, {"gpu": 25}]):
        play.submit(f"red-{index}", team="red", **amounts)
    play.submit("more", team="red", memory="1Mi")
    play.submit("free", gpu=100)
    assert play.run() == {"red": 4, "free": 1}
    assert "team red is at its max" in play.refusals["more"]


def test_slices_that_fill_a_card_cost_exactly_one():
    play = Play(a=[14.56] * 2)
    play.quotas(quota("red", most=100))
    for index, percent in enumerate((33, 33, 33, 1, 1)):
        play.submit(f"red-{index}", team="red", gpu=percent)
    assert play.run() == {"red": 4}


def test_a_pod_goes_to_a_card_that_its_team_can_afford():
    for small, large in ("ab", "ba"):
        play = Play(**{small: [16], large: [16, 80]})
        play.quotas(quota("red", most=25), quota("blue", most={names.GPU_MEMORY: "20Gi"}))
        play.pods("red", 3, team="red", memory="8Gi")
        play.pods("blue", 3, team="blue", gpu=50)
        assert play.run() == {"red": 2, "blue": 2}
        assert play.scheduler.view.promise("red-0").footprint.shares[0][0] == f"GPU-{large}-1"


def test_a_card_that_nobody_else_may_use_is_charged_whole():
    play = eight_cards(quota("red", most=150))
    play.pods("red", 2, team="red", gpu=10, annotations={names.EXCLUSIVE: "true"})
    assert play.run() == {"red": 1}


def test_an_init_container_is_charged_at_the_pods_peak():
    play = eight_cards(quota("red", most=150))
    spec = {"initContainers": [container("init", gpu=100)]}
    play.pods("red", 2, team="red", gpu=10, spec=spec)
    assert play.run() == {"red": 1}


def test_a_team_can_have_a_separate_share_of_a_model():
    play = Play(big=[80] * 4)
    play.add_node("small", cards("small", 16, 16, model="T4"))
    play.quotas(quota("red", most={names.GPU: 500, A100S: 100}))
    play.pods("red", 5, team="red", gpu=100)
    assert play.nodes_of("red") == {"big": 1, "small": 2}


def test_holds_count_and_bind_checks_again():
    play = eight_cards(quota("red", most=100))
    play.submit("one", team="red", gpu=100), play.submit("two", team="red", gpu=100)
    scheduler, (one, two) = play.scheduler, play.specs.values()
    assert scheduler.filter(one, ["a"], 0).nodes == ["a"]
    assert scheduler.filter(two, ["b"], 0).nodes == []
    assert scheduler.bind(two, "b", 0).cause is Cause.TEAM_MAX
    play.quotas(quota("red", most=50))
    assert scheduler.bind(one, "a", 0).cause is Cause.TEAM_MAX


def test_a_pod_at_the_max_starts_when_its_team_has_less_or_may_have_more():
    play = eight_cards(quota("red", most=100))
    play.submit(
        "first", team="red", gpu=100, spec={"nodeSelector": {"kubernetes.io/hostname": "a"}}
    )
    play.pods("red", 40, team="red", gpu=10, spec={"nodeSelector": {"kubernetes.io/hostname": "b"}})
    play.end("first")
    assert play.run() == {"red": 10}
    play.quotas(quota("red", most=300))
    assert play.run() == {"red": 30}
    play.quotas()
    assert play.run() == {"red": 40}


def test_a_gang_is_within_the_max_as_a_whole():
    play = eight_cards(quota("red", most=300))
    play.gang("job", 4, team="red", gpu=100)
    assert play.run() == {}
    assert "with all of it, team red is at its max" in play.refusals["job-0"]
    play.quotas(quota("red", most=400))
    assert play.run() == {"job": 4}


def lent(red=400, blue=400):
    play = eight_cards(quota("red", red), quota("blue", blue))
    play.pods("blue", 8, team="blue", gpu=100, priority=100)
    return play


def test_borrowers_go_newest_first_whatever_their_priority_and_never_below_their_min():
    play = lent(red=600)
    play.pods("red", 6, team="red", gpu=100)
    assert play.run(40) == {"red": 4, "blue": 4}
    assert play.evicted == ["blue-7", "blue-6", "blue-5", "blue-4"]


def test_a_team_takes_back_no_more_than_its_min():
    play = lent(red=250, blue=0)
    play.pods("red", 4, team="red", gpu=100, priority=1_000)
    assert play.run(40) == {"red": 2, "blue": 6}


def test_a_pod_that_never_preempts_takes_nothing_back():
    play = lent()
    play.submit("red", team="red", gpu=100, spec={"preemptionPolicy": "Never"})
    assert play.run(40) == {"blue": 8}


def test_nobody_is_evicted_in_vain():
    play = lent(red=500, blue=500)
    play.submit("node", team="red", gpu=400)
    play.gang("gang", 4, team="red", gpu=100)
    assert play.run(40) == {"blue": 8}
    play.quotas(quota("red", 400), quota("blue", 400))
    assert play.run() in ({"blue": 4, "node": 1}, {"blue": 4, "gang": 4})
    assert len(play.evicted) == 4


def test_a_gang_that_would_pass_its_min_takes_nothing_back():
    play = lent(red=300, blue=0)
    play.end("blue-0", "blue-1")
    play.gang("gang", 4, team="red", gpu=100)
    assert play.run(40) == {"blue": 6}


def test_a_disruption_budget_shields_the_newest_borrower():
    play = lent()
    play.budgets = Budgets({"blue-7": "web"}, {"web": 0})
    play.submit("red", team="red", gpu=100)
    play.run()
    assert play.evicted == ["blue-6"]


@pytest.mark.parametrize(
    ("least", "left"),
    [(400, {"old": 4, "red": 1}), (700, {"old": 4, "red": 1}), (800, {"old": 4, "gang": 4})],
)
def test_a_gang_that_does_not_fit_wholly_inside_the_min_goes_whole(least, left):
    play = eight_cards(quota("red", 100), quota("blue", least))
    play.pods("old", 4, team="blue", gpu=100)
    play.gang("gang", 4, team="blue", gpu=100)
    play.run()
    play.budgets = Budgets({f"old-{index}": "web" for index in range(4)})
    play.submit("red", team="red", gpu=100)
    assert play.run() == left


def test_a_share_of_a_model_is_taken_back_on_that_model_alone():
    play = Play(big=[80] * 2)
    play.add_node("small", cards("small", 16, 16, model="T4"))
    play.quotas(quota("red", {A100S: 200}), quota("blue", {A100S: 100}))
    play.pods("blue", 4, team="blue", gpu=100)
    play.pods("red", 2, team="red", gpu=100)
    play.run(40)
    assert (play.nodes_of("red"), play.nodes_of("blue")) == ({"big": 1}, {"big": 1, "small": 2})


def test_an_exempt_namespace_is_neither_limited_nor_reclaimed_from():
    play = eight_cards(quota("red", 400))
    play.exempt()
    play.pods("free", 8, gpu=100)
    play.submit("red", team="red", gpu=100)
    assert play.run(40) == {"free": 8}
    play.submit("urgent", team="red", gpu=100, priority=1)
    assert play.run() == {"free": 7, "urgent": 1}


def test_an_urgent_pod_at_the_max_evicts_a_teammate():
    play = eight_cards(quota("red", most=200))
    play.pods("red", 2, team="red", gpu=100)
    play.pods("free", 2, gpu=100)
    play.submit("urgent", team="red", gpu=100, priority=1)
    assert play.run() == {"red": 1, "free": 2, "urgent": 1}
    assert play.evicted == ["red-1"]


@pytest.mark.parametrize("first", ["red", "blue"])
def test_teams_that_wait_share_spare_room_in_proportion_to_their_mins(first):
    play = eight_cards(quota("red", 100), quota("blue", 300), quota("green"))
    play.exempt(), play.pods("filler", 2, gpu=400)
    play.pods("green", 8, team="green", gpu=100)
    for team in sorted(("red", "blue"), key=lambda it: it != first):
        play.pods(team, 8, team=team, gpu=100, priority=0)
    play.end_all("filler")
    # kube-scheduler tries every waiting pod when one ends, oldest first.
    play._queue += list(play.specs)
    assert play.run() == {"red": 2, "blue": 6}


def test_gangs_of_the_emptiest_team_go_first():
    play = eight_cards(quota("red", 100), quota("blue", 300))
    play.exempt(), play.pods("filler", 2, gpu=400)
    for team in ("red", "blue"):
        for index in range(4):
            play.gang(f"{team}-{index}", 2, team=team, gpu=100)
    play.run()
    play.end_all("filler")
    assert play.run() == {"red": 2, "blue": 6}


def test_a_gang_does_not_starve_behind_its_teammates_at_the_max():
    play = Play(Patience(reserve_after=10), a=[80] * 4, b=[80] * 4)
    play.quotas(quota("red", most=200))
    play.pods("small", 2, team="red", gpu=100)
    play.gang("job", 2, team="red", gpu=100)
    play.run(15)
    play.end("small-0")
    play.submit("later", team="red", gpu=100)
    assert play.run() == {"small": 1}
    # The reservation keeps no room under the max from an urgent teammate, on any node.
    for node in "ab":
        selector = {"nodeSelector": {"kubernetes.io/hostname": node}}
        play.submit("urgent", team="red", gpu=100, priority=1, spec=selector)
        assert play.run() == {"small": 1, "urgent": 1}
        play.end("urgent")
    play.end("small-1")
    assert play.run() == {"job": 2}
