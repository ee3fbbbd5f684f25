"""What a bound pod may grow into, and when the ledger follows its record."""

import pytest
from msgspec.structs import replace

from gpuslice.domain import names
from gpuslice.domain.inventory import Share
from gpuslice.domain.quantity import GI
from tests.scheduling.play import Play, quota
from tests.scheduling.test_bursts import report, run

CARD = "GPU-n-0"


def sized(size, core=0):
    return {CARD: Share(core, size * GI, 1)}


def shown(play, uid, size, revision):
    footprint = play.scheduler.view.promise(uid).footprint
    return replace(footprint, shares=tuple(sized(size).items()), revision=revision)


def held(play, uid="a"):
    return dict(play.scheduler.view.promise(uid).footprint.shares)[CARD].memory_bytes // GI


@pytest.fixture
def play():
    play = Play(n=[80])
    run(play, "a", 20, team="red")
    run(play, "b", 30, core=70)
    return play


def test_growth_needs_room_on_its_own_card(play):
    play.add_node("idle", (replace(play.scheduler.view.node("n").gpus[0], uuid="other"),))
    objection = play.scheduler.resizes.objection
    assert objection("a", sized(50, 30)) == ""
    assert objection("a", sized(51)) == "gpu-0 of node n has 30Gi free"
    assert objection("a", sized(20, 31)) == "gpu-0 of node n has 30% of its compute free"
    report(play, a=25, b=5)
    assert objection("a", sized(45)) == ""
    assert "has 25Gi free, beside 5Gi that is in use beyond grants" in objection("a", sized(46))
    play.terminate("a")
    assert "about to stop" in objection("a", sized(10))


def test_booked_growth_is_nobody_elses_until_its_write_is_known_to_have_failed(play):
    before = shown(play, "a", 20, 0)
    assert play.scheduler.resizes.book("a", sized(50)) == ""
    play.see_bound("a", before)
    run(play, "new", 20)
    assert (held(play), "new" in play.nodes) == (50, False)
    play.scheduler.resizes.settle("a", before)
    assert (play.run()["new"], held(play)) == (1, 20)


def test_only_a_later_record_changes_what_a_pod_holds(play):
    run(play, "new", 40)
    assert play.scheduler.resizes.book("a", sized(10)) == "" and held(play) == 20
    play.see_bound("a", shown(play, "a", 10, 2))
    play.scheduler.resizes.settle("a", shown(play, "a", 20, 1))
    play.see_bound("a", shown(play, "a", 20, 1))
    play.see_bound("a", shown(play, "a", 5, 2))
    play.fail_over()
    assert (held(play), play.run()["new"]) == (10, 1)


def test_growth_takes_no_room_that_pods_were_evicted_for(play):
    play.hangs = lambda uid: True
    run(play, "urgent", 60, priority=10)
    play.end("b")
    assert play.scheduler.resizes.book("a", sized(21)) == "gpu-0 of node n has no memory free"


def test_growth_stays_under_the_max_and_a_protected_pods_inside_the_min(play):
    objection = play.scheduler.resizes.objection
    play.quotas(quota("red", {names.GPU_MEMORY: "25Gi"}, {names.GPU_MEMORY: "30Gi"}))
    assert objection("a", sized(30)) == ""
    assert objection("a", sized(31)).startswith("team red would pass its max")
    play.mark("a", protected=True)
    assert "must fit inside team red's min" in objection("a", sized(26))
    play.quotas(quota("red", None, {names.GPU_MEMORY: "5Gi"}))
    assert objection("a", sized(15)) == "" and held(play) == 20
