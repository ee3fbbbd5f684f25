"""An idle slice goes to whoever waits, after a warning, and only on current measurements."""

import pytest
from msgspec.structs import replace

from gpuslice.domain import names
from gpuslice.domain.measured_use import PodUse, UseRecord
from gpuslice.domain.reasons import Reason
from gpuslice.domain.steps import finish
from gpuslice.scheduling.plan import Budgets, Remedy, Stale
from tests.scheduling.play import Play, quota

HOUR = 3_600
TIMEOUT = {names.IDLE_TIMEOUT: "2h"}


def quiet(hours):
    return PodUse(quiet_seconds=int(hours * HOUR))


def with_a_notebook(**details):
    play = Play(n=[80])
    play.quotas(quota("lab", 100, 100), quota("batch", 0, 100))
    play.submit("book", gpu=100, team="lab", **({"annotations": TIMEOUT} | details))
    play.run()
    return play


def offer(play, *uids):
    play.measure(**dict.fromkeys(uids or ["book"], quiet(3)))
    play.run(61)


def test_an_idle_pod_stays_until_somebody_waits_and_then_goes_even_inside_its_min():
    play = with_a_notebook(priority=1_000)
    offer(play)
    assert (list(play.warned), play.evicted) == (["book"], [])
    play.submit("job", gpu=50, team="batch", spec={"preemptionPolicy": "Never"})
    assert play.run() == {"job": 1}
    assert play.reasons == {"book": Reason.IDLE}


def test_the_owner_is_warned_a_quarter_of_an_hour_before_and_work_ends_that():
    play = with_a_notebook()
    play.submit("job", gpu=50, team="batch")
    for hours, warned in ((1.7, False), (1.8, True), (1.99, True), (0, True), (1.7, True)):
        play.measure(book=quiet(hours))
        play.run(120)
        assert (bool(play.warned), play.evicted) == (warned, [])
    play.warned.clear()
    play.measure(book=quiet(2))
    play.run(59)
    assert (list(play.warned), play.evicted) == (["book"], [])
    assert play.run(3) == {"job": 1}


@pytest.mark.parametrize("doubt", ["stale", "unlisted", "unreadable", "future", "failover"])
def test_nothing_is_stopped_while_use_is_unknown(doubt):
    play = with_a_notebook()
    offer(play)
    if doubt == "stale":
        play.run(90)
    elif doubt == "unlisted":
        play.measure()
    elif doubt == "failover":
        play.fail_over()
    else:
        ahead = UseRecord(version=1, time=HOUR, period_seconds=120, pods={"book": quiet(4)})
        play.scheduler.use_measured("n", ahead if doubt == "future" else None, play.now)
    play.submit("job", gpu=50, team="batch")
    assert play.run(200) == {"book": 1}


def test_a_pod_that_wakes_during_the_search_stays():
    play = with_a_notebook()
    offer(play)
    play.submit("job", gpu=50, team="batch")
    plan = finish(play.scheduler.room.find("job", Remedy.TAKE_UNUSED, play.now))
    assert plan.victims[0].detail == "(it did no GPU compute for 3h)"
    play.measure(book=PodUse(core=1))
    assert isinstance(play.scheduler.room.commit(plan, play.now), Stale)


@pytest.mark.parametrize(
    ("own", "namespace", "team", "department", "goes"),
    [
        (0, 0, 0, 0, False),
        (4, 4, 4, 4, False),
        (9, 2, 0, 0, True),
        (9, 9, 2, 0, True),
        (0, 0, 9, 2, True),
    ],
)
def test_the_shortest_timeout_counts(own, namespace, team, department, goes):
    play = with_a_notebook(annotations={names.IDLE_TIMEOUT: f"{own}h"})
    play.scheduler.namespace_changed("lab", idle_timeout=namespace * HOUR)
    play.quotas(
        replace(quota("all", 100, 100), namespaces=(), idle_timeout=department * HOUR),
        replace(quota("lab", 100, 100), parent="all", idle_timeout=team * HOUR),
    )
    offer(play)
    play.submit("job", gpu=50, team="batch")
    assert play.run() == {"job" if goes else "book": 1}


def test_the_label_and_a_budget_protect_an_idle_pod():
    labelled, guarded = with_a_notebook(labels={names.PREEMPTIBLE: "false"}), with_a_notebook()
    guarded.budgets = Budgets({"book": "lab/budget"}, {"lab/budget": 0})
    for play in (labelled, guarded):
        offer(play)
        play.submit("job", gpu=50, team="batch")
        assert play.run() == {"book": 1}
    assert not labelled.warned


def test_an_idle_pod_goes_before_a_working_one_of_lower_priority_and_with_it_if_need_be():
    play = Play(n=[80])
    play.submit("book", gpu=50, priority=9, annotations=TIMEOUT)
    play.submit("low", gpu=50)
    play.run()
    offer(play)
    play.submit("half", gpu=50, priority=5)
    assert play.run() == {"half": 1, "low": 1}
    play.end("half")
    play.submit("book2", gpu=50, priority=9, annotations=TIMEOUT)
    play.run()
    offer(play, "book2")
    play.submit("whole", gpu=100, priority=5)
    assert play.run() == {"whole": 1}
    assert (play.reasons["book2"], play.reasons["low"]) == (Reason.IDLE, Reason.PREEMPTED)


def test_a_replacement_takes_nothing_back_even_under_a_new_leader_until_its_owner_says():
    play = with_a_notebook(owner="server", priority=1_000)
    play.replaces = True
    offer(play)
    play.submit("job", gpu=100, team="batch")
    assert play.run(1_000) == {"job": 1}
    play.fail_over()
    assert play.run(1_000) == {"job": 1}
    assert play.evicted == ["book"]
    play.annotate("book+", replaces_idle=False)
    assert play.run() == {"book+": 1}


def test_a_replacement_gets_free_room_after_the_others():
    play = with_a_notebook(owner="server", priority=1_000)
    play.replaces = True
    offer(play)
    play.submit("job", gpu=100, team="batch")
    play.run()
    play.submit("next", gpu=100, team="batch")
    play.run()
    play.end("job")
    assert play.run() == {"next": 1}
    play.end("next")
    assert play.run() == {"book+": 1}


def test_a_notebook_that_is_started_later_has_its_min_again():
    play = with_a_notebook(owner="notebook", kind="StatefulSet")
    offer(play)
    play.submit("job", gpu=100, team="batch")
    assert play.run(130) == {"job": 1}
    play.submit("again", gpu=100, team="lab", owner="notebook", kind="StatefulSet")
    assert play.run() == {"again": 1}


def test_a_gang_goes_only_if_all_of_it_is_idle():
    play = Play(n=[80, 80])
    play.gang("g", 2, size=3, gpu=100, annotations=TIMEOUT)
    play.gang("g", 1, size=3, start=2, cpu=1)
    assert play.run() == {"g": 3}
    offer(play, "g-0")
    play.submit("job", gpu=100)
    assert play.run() == {"g": 3}
    offer(play, "g-0", "g-1")
    assert play.run(16) == {"job": 1}
