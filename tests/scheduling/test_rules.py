"""Who may evict whom: each of the manual's rules, by the smallest cluster that shows it."""

import pytest

from gpuslice.domain import names
from gpuslice.domain.marks import SYSTEM_CRITICAL
from gpuslice.domain.reasons import Reason
from gpuslice.domain.steps import finish
from gpuslice.scheduling.patience import Patience
from gpuslice.scheduling.plan import Budgets, Protection, Remedy
from gpuslice.scheduling.pods import JobTerms
from tests.scheduling.play import Play, quota

HOSTNAME = "kubernetes.io/hostname"
PROTECTED = {names.PREEMPTIBLE: "false"}


def cluster(*quotas, patience=None, **sizes):
    play = Play(patience, **(sizes or {"a": [80] * 4, "b": [80] * 4}))
    play.quotas(*quotas)
    return play


def on(node):
    return {"nodeSelector": {HOSTNAME: node}}


def protected_from(play, uid, remedy):
    return set(finish(play.scheduler.room.find(uid, remedy, play.now)).protected.values())


# Evictions end.


@pytest.mark.parametrize("exempt", [False, True])
@pytest.mark.parametrize("order", ["brn", "bnr", "rbn", "rnb", "nbr", "nrb"])
def test_three_pods_do_not_evict_each_other_in_a_circle(order, exempt):
    play = cluster(quota("b", 100), quota("r", 0), a=[80] * 2)
    play.scheduler.namespace_changed("n", exempt=exempt)
    play.replaces = True
    for team in order:
        priority = {"b": 0, "r": 1_000, "n": 10}[team]
        play.pods(team, 1, team=team, gpu=100, priority=priority, owner=team)
    bound = play.run(300)
    assert (bound["b"], bound.total()) == (1, 2)
    assert len(play.evicted) <= 2


def test_wide_urgent_pods_and_small_ones_inside_the_mins_do_not_take_turns_for_ever():
    play = cluster(quota("red", 300), quota("blue", 300), a=[80] * 4)
    play.replaces = True
    for team in ("red", "blue"):
        play.submit(f"{team}small", team=team, gpu=300, owner=f"{team}small")
        play.run()
        play.submit(f"{team}wide", team=team, gpu=400, priority=9, owner=f"{team}wide")
    play.run(300)
    evicted = len(play.evicted)
    play.run(600)
    assert len(play.evicted) == evicted <= 6


# A min is a guarantee.


@pytest.mark.parametrize("as_gang", [False, True])
def test_what_does_not_fit_wholly_inside_a_min_is_taken_back(as_gang):
    play = cluster(quota("red", 300), quota("blue", 500))
    play.replaces = True
    if as_gang:
        play.gang("wide", 4, team="red", gpu=100, owner="wide")
    else:
        play.submit("wide", team="red", gpu=400, owner="wide")
    play.run(), play.pods("one", 1, team="blue", gpu=100)
    play.submit("four", team="blue", gpu=400)
    assert play.run(200) == {"one": 1, "four": 1}
    assert set(play.reasons.values()) == {Reason.RECLAIMED}
    assert len(play.evicted) == 1 + 3 * as_gang


def test_one_gang_cannot_keep_the_whole_cluster():
    play = cluster(quota("red", 100, 800), quota("blue", 700))
    play.gang("job", 8, team="red", gpu=100), play.run()
    play.submit("blue", team="blue", gpu=100)
    assert play.run() == {"blue": 1}


@pytest.mark.parametrize("as_gang", [False, True])
def test_a_reservation_does_not_spend_its_teams_min(as_gang):
    play = cluster(quota("red", 0), quota("blue", 400, 800), patience=Patience(reserve_after=3))
    play.pods("red", 7, team="red", gpu=100)
    play.gang("big", 8, team="blue", gpu=100), play.run(10)
    assert play.scheduler.view.counts().reservations == 1
    play.gang("small", 2 if as_gang else 1, team="blue", gpu=100)
    assert play.run() == {"red": 7 - as_gang, "small": 1 + as_gang}


def test_a_reservation_does_not_block_another_teams_min():
    quotas = quota("green", 400), quota("red", 200), quota("blue", 200)
    play = cluster(*quotas, patience=Patience(reserve_after=3))
    play.pods("green", 4, team="green", gpu=100, spec=on("a"))
    play.pods("red", 4, team="red", gpu=100)
    play.submit("big", team="green", gpu=400, spec=on("b")), play.run(10)
    assert play.specs["big"].reserved
    play.submit("blue", team="blue", gpu=100)
    assert play.run() == {"green": 4, "red": 3, "blue": 1}


def test_the_namespaces_with_no_quota_are_one_team_with_no_min():
    play = cluster(quota("red", 400))
    play.pods("one", 4, team="one", gpu=100, priority=50), play.pods("two", 4, team="two", gpu=100)
    play.pods("red", 4, team="red", gpu=100)
    assert play.run() == {"one": 4, "red": 4}
    play.submit("urgent", team="two", gpu=100, priority=99)
    assert play.run() == {"one": 3, "red": 4, "urgent": 1}


def test_a_critical_pod_is_outside_every_team():
    play = cluster(quota("red", 100), a=[80])
    play.pods("red", 1, team="red", gpu=100)
    play.submit("critical", gpu=100, priority=SYSTEM_CRITICAL)
    assert play.run() == {"critical": 1}
    play.submit("again", team="red", gpu=100)
    assert play.run(40) == {"critical": 1}


def test_an_exempt_pod_takes_only_what_teams_have_borrowed():
    play = cluster(quota("red", 600))
    play.exempt(), play.pods("red", 8, team="red", gpu=100)
    play.pods("urgent", 4, gpu=100, priority=9)
    assert play.run(40) == {"red": 6, "urgent": 2}


def test_a_pod_with_no_gpu_evicts_no_member_of_another_teams_gang():
    play = cluster(quota("blue", 200), quota("red", 0), a=[80] * 2)
    play.gang("job", 2, size=3, team="blue", gpu=100)
    play.gang("job", 1, size=3, start=2, team="blue", cpu=60), play.run()
    play.offers = lambda spec, node: spec.uid != "cpu"
    play.submit("cpu", team="red", cpu=60, priority=100)
    assert play.scheduler.preempt(play.specs["cpu"], {"a": frozenset({"job-2"})}, play.now) == []
    assert (play.run(40), play.evicted) == ({"job": 3}, [])


def test_pods_of_one_level_stand_in_for_each_other_when_a_whole_node_is_owed():
    play = cluster(quota("red", 400), quota("blue", 400))
    for index in range(8):
        play.pods(f"blue-{index}", 1, team="blue", gpu=100, spec=on("ab"[index % 2]))
    play.submit("node", team="red", gpu=400)
    assert play.run() == {"blue": 4, "node": 1}


def test_an_urgent_pod_gets_inside_the_min_at_the_cost_of_its_teams_lower_priorities():
    play = cluster(quota("red", 400), quota("blue", 400))
    play.pods("low", 2, team="red", gpu=100), play.pods("blue", 6, team="blue", gpu=100)
    play.submit("urgent", team="red", gpu=400, priority=9)
    assert play.run() == {"blue": 4, "urgent": 1}


def test_an_urgent_gang_beyond_the_min_still_evicts_its_teams_lower_priorities():
    play = cluster(quota("red", 200, 800))
    play.pods("low", 8, team="red", gpu=100)
    play.gang("urgent", 8, team="red", gpu=100, priority=9)
    assert play.run() == {"urgent": 8}


def test_a_borrowers_replacement_does_not_take_the_cpus_that_were_taken_back():
    play = cluster(quota("red", 100), quota("blue"), a=[80] * 2)
    play.replaces = True
    play.pods("blue", 1, team="blue", gpu=100, cpu=60, priority=9, owner="blue")
    play.submit("red", team="red", gpu=100, cpu=60)
    play.offers = lambda spec, node: not play.nodes
    play.scheduler.pod_pending(play.specs["red"], True, play.now), play._queue.clear()
    assert (play.run(), play.evicted) == ({"red": 1}, ["blue-0"])


def test_no_pod_takes_the_cpus_of_a_member_that_kube_scheduler_has_yet_to_try():
    play = cluster(a=[80] * 4)
    play.gang("job", 2, gpu=100, cpu=30), play.scheduler.tick(play.now)
    play.submit("other", gpu=100, cpu=30), play._queue.reverse()
    assert play.run() == {"job": 2}
    assert "keep the CPU or RAM" in play.refusals["other"]


# The cheapest victims go.


def test_a_teams_lowest_priority_goes_first_even_if_it_is_the_oldest():
    play = cluster(quota("serve", 400), quota("nlp", 400))
    play.replaces = True
    play.pods("batch", 4, team="serve", gpu=100, priority=10), play.run(500)
    play.pods("inference", 4, team="serve", gpu=100, priority=1_000)
    play.pods("nlp", 2, team="nlp", gpu=100)
    play.run(40)
    assert sorted(play.evicted) == ["batch-2", "batch-3"]


def test_what_is_inside_the_min_is_not_traded_for_a_lower_priority():
    play = cluster(quota("serve", 400), quota("nlp", 400))
    play.pods("inference", 4, team="serve", gpu=100, priority=1_000, spec=on("a"))
    play.pods("batch", 4, team="serve", gpu=100)
    play.submit("nlp", team="nlp", gpu=100, spec=on("a"))
    assert (play.run(40)["nlp"], play.evicted) == (0, [])
    assert protected_from(play, "nlp", Remedy.RECLAIM) == {Protection.MIN}


@pytest.mark.parametrize("claim", [{"priority": 9, "team": "red"}, {"team": "blue"}])
def test_an_elastic_gang_shrinks_to_its_minimum_and_grows_back(claim):
    play = cluster(quota("red", 200), quota("blue", 200), a=[80] * 4)
    play.replaces = True
    play.gang("job", 4, size=2, team="red", gpu=100, owner="job"), play.run()
    play.pods("other", 2, gpu=100, **claim)
    assert (play.run(), len(play.evicted)) == ({"job": 2, "other": 2}, 2)
    play.end_all("other")
    assert play.run() == {"job": 4}


def test_an_elastic_gang_that_would_fall_below_its_minimum_goes_whole():
    play = cluster(a=[80] * 4)
    play.gang("job", 4, size=2, gpu=100), play.run()
    play.submit("urgent", gpu=300, priority=9)
    assert play.run() == {"urgent": 1}


def test_spare_members_go_before_a_whole_gang_and_workers_before_their_leader():
    play = cluster(a=[80] * 2, b=[80] * 2)
    play.gang("elastic", 1, size=1, gpu=100, spec=on("a")), play.run(500)
    head = {"ray.io/node-type": "head"}
    play.gang("elastic", 1, size=1, start=1, gpu=100, labels=head, spec=on("a"))
    play.gang("rigid", 2, gpu=100), play.run()
    play.submit("urgent", gpu=100, priority=9), play.run()
    assert play.evicted == ["elastic-0"]


def test_the_least_work_is_lost_even_if_that_takes_more_pods():
    play = cluster(a=[80], b=[80])
    play.pods("old", 1, gpu=100), play.run(5_000), play.pods("new", 2, gpu=50)
    play.submit("urgent", gpu=100, priority=9)
    assert play.run() == {"old": 1, "urgent": 1}


def test_a_job_with_its_own_terms_is_the_last_choice():
    play = cluster(a=[80] * 2)
    play.scheduler.job_changed("strict", JobTerms(own=True))
    play.pods("other", 1, gpu=100, priority=5), play.pods("strict", 1, gpu=100, owner="strict")
    play.pods("urgent", 2, gpu=100, priority=9), play.run()
    assert play.evicted == ["other-0", "strict-0"]


def test_no_replacement_binds_beside_members_that_are_about_to_be_evicted():
    play = cluster(a=[80] * 4, spare=[80])
    play.gang("job", 4, gpu=100, owner="job"), play.run()
    play.submit("urgent", gpu=400, priority=9), play._attempt("urgent")
    plan = play.scheduler.room.make("urgent", play.now)
    play.replaces = True
    for victim in plan.victims:  # The evictions take their time, and the controller is quick.
        play._evict([victim]), play.run(1)
    assert play.run() == {"urgent": 1}


# Pods can be protected.


def test_a_protected_pod_starts_only_inside_the_min_and_is_never_a_victim():
    play = cluster(quota("red", 200), quota("blue", 600))
    play.pods("batch", 2, team="red", gpu=100)
    play.pods("server", 3, team="red", gpu=100, labels=PROTECTED)
    assert play.run() == {"batch": 2, "server": 2}
    assert "must fit inside team red's min (cards: 2)" in play.refusals["server-2"]
    play.end("server-0")
    assert play.run() == {"batch": 2, "server": 2}
    play.quotas(quota("red", 0), quota("blue", 800))
    play.pods("urgent", 6, team="red", gpu=100, priority=9), play.run()
    play.pods("blue", 8, team="blue", gpu=100)
    assert play.run(40) == {"server": 2, "blue": 6}
    assert protected_from(play, "blue-7", Remedy.RECLAIM) == {Protection.LABEL}


@pytest.mark.parametrize("quotas", [(), (quota("other", 100),)])
def test_the_label_does_nothing_without_a_quota(quotas):
    play = cluster(*quotas, a=[80])
    play.pods("server", 1, gpu=100, labels=PROTECTED)
    assert play.bound() == {"server": 1}
    play.submit("urgent", gpu=100, priority=9)
    assert play.run() == {"urgent": 1}


def test_a_label_that_is_added_to_running_pods_protects_only_what_fits_inside_the_min():
    play = cluster(quota("red", 200), quota("blue", 600))
    play.pods("red", 8, team="red", gpu=100)
    for uid in play.nodes:
        play.mark(uid, protected=True)
    play.pods("blue", 8, team="blue", gpu=100)
    assert play.run(40) == {"red": 2, "blue": 6}


def test_a_protected_launcher_does_not_keep_what_its_gang_has_borrowed():
    play = cluster(quota("red", 100), quota("blue", 700))
    play.gang("job", 8, size=9, team="red", gpu=100)
    play.gang("job", 1, size=9, start=8, team="red", cpu=1, labels=PROTECTED), play.run()
    play.submit("blue", team="blue", gpu=100)
    assert play.run() == {"job": 1, "blue": 1}


@pytest.mark.parametrize(("flag", "own", "waits"), [(100, None, 100), (0, 200, 200), (500, 0, 0)])
@pytest.mark.parametrize("claim", [{"priority": 9, "team": "red"}, {"team": "blue"}])
def test_a_pod_has_its_minimum_run_time_first(flag, own, waits, claim):
    quotas = quota("red", min_runtime=own), quota("blue", 100)
    play = cluster(*quotas, patience=Patience(min_runtime=flag), a=[80])
    play.pods("young", 1, team="red", gpu=100), play.submit("claim", gpu=100, **claim)
    if waits:
        assert play.run(waits - 5) == {"young": 1}
    assert play.run(25) == {"claim": 1}


def test_a_gang_is_not_released_while_a_member_is_protected_or_a_budget_forbids_it():
    play = cluster(patience=Patience(release_after=10, min_runtime=100), a=[80] * 2)
    play.gang("job", 2, gpu=100), play.run(), play.end("job-1")
    play.pods("other", 1, gpu=100), play.gang("job", 1, size=2, start=2, gpu=100)
    assert play.run(90)["job"] == 1
    play.budgets = Budgets({"job-0": "job"}, {"job": 0})
    assert play.run(90)["job"] == 1
    play.budgets = Budgets()
    play.run(20)
    assert play.reasons == {"job-0": Reason.RELEASED}


# Every plan has a deadline.


@pytest.mark.parametrize(
    "claim", [{"priority": 9, "team": "red"}, {"team": "blue"}], ids=["preempt", "reclaim"]
)
@pytest.mark.parametrize("members", [1, 2])
def test_if_a_victim_does_not_end_another_node_is_tried(claim, members):
    play = cluster(quota("red"), quota("blue", 100), a=[80], b=[80])
    play.pods("low", 2, team="red", gpu=100)
    play.hangs = lambda uid: uid == "low-1"
    if members > 1:
        play.gang("claim", 2, gpu=50, **claim)
    else:
        play.submit("claim", gpu=100, **claim)
    assert (play.run(85), play.evicted) == ({"low": 2}, ["low-1"])
    assert play.run(10) == {"low": 1, "claim": members}
    assert play.scheduler.view.overdue(play.now) == ["low-1"]
    assert play.scheduler.view.node(play.nodes["low-1"]).free(0).core == 0
