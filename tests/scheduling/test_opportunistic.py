"""An opportunistic pod is placed by measured use, costs no min, and goes first."""

import pytest

from gpuslice.domain import names
from gpuslice.domain.measured_use import PodUse
from gpuslice.domain.reasons import Reason
from gpuslice.scheduling.patience import Patience
from tests.scheduling.play import Play, quota


def guest(play, name, core=25, gi=4, **details):
    play.submit(
        name,
        memory=f"{gi}Gi",
        labels={names.OPPORTUNISTIC: "true"} | details.pop("labels", {}),
        annotations={names.OPPORTUNISTIC_CORE: str(core)},
        **details,
    )


def with_an_owner(core=100):
    play = Play(n=[80])
    play.submit("owner", memory="40Gi", **({"core": core} if core else {}))
    play.run()
    return play


@pytest.mark.parametrize(
    ("granted", "use", "fit"),
    [
        (100, PodUse(), 3),
        (100, PodUse(core=40), 2),
        (100, PodUse(core=66), 0),
        (100, PodUse(core=5, starved=True), 0),
        # Of an owner whose use is unknown, all of the grant is taken to be in use.
        (100, None, 0),
        (60, None, 1),
        (0, None, 0),
    ],
)
def test_it_gets_only_compute_that_is_known_to_be_unused(granted, use, fit):
    play = with_an_owner(granted)
    for index in range(5):
        guest(play, f"guest-{index}")
    play.run()
    play.measure(**({"owner": use} if use else {}))
    assert play.run()["guest"] == fit
    assert "too little compute known to be unused" in play.refusals["guest-4"]


def test_its_memory_is_real_and_a_stale_record_lets_no_more_in():
    play = with_an_owner()
    play.measure(owner=PodUse())
    guest(play, "big", gi=41)
    guest(play, "first")
    assert play.run(160) == {"owner": 1, "first": 1}
    guest(play, "late")
    assert play.run() == {"owner": 1, "first": 1}


def test_it_takes_the_quiet_card_and_one_that_uses_more_than_it_said_counts_so():
    play = Play(n=[80, 80])
    play.pods("owner", 2, core=100, memory="40Gi")
    play.measure(**{"owner-0": PodUse(core=80), "owner-1": PodUse()})
    guest(play, "first")
    play.run()
    cards = (play.scheduler.view.promise(it).footprint.shares[0][0] for it in ("first", "owner-1"))
    assert len(set(cards)) == 1
    play.measure(**{"owner-0": PodUse(core=80), "owner-1": PodUse(), "first": PodUse(core=70)})
    guest(play, "second")
    assert "second" not in play.run()


def test_it_is_anybodys_first_victim_and_evicts_nobody():
    play = Play(Patience(min_runtime=3_600), n=[80])
    play.quotas(quota("lab", 100, 100))
    play.replaces = True
    protected = {names.PREEMPTIBLE: "false"}
    guest(play, "guest", gi=60, team="lab", priority=1_000, labels=protected, owner="jobs")
    play.run()
    play.submit("plain", gpu=50, priority=-5)
    assert play.run(2_000) == {"plain": 1}
    assert play.reasons == {"guest": Reason.DISPLACED}


def test_it_costs_its_team_no_min_and_counts_against_its_max():
    play = Play(n=[80, 80])
    play.quotas(quota("lab", 100, 200), quota("other", 0, 200))
    guest(play, "guest", gi=80, team="lab")
    play.run()
    play.submit("kept", gpu=100, team="lab", labels={names.PREEMPTIBLE: "false"})
    assert play.run() == {"guest": 1, "kept": 1}
    play.add_node("m", play.scheduler.view.node("n").gpus)
    guest(play, "more", team="lab")
    assert "more" not in play.run()
    assert "is at its max" in play.refusals["more"]


def test_a_team_with_opportunistic_pods_still_reclaims_all_of_its_min():
    play = Play(n=[80], m=[80])
    play.quotas(quota("lab", 100, 200), quota("other", 0, 200))
    on = {it: {"nodeSelector": {"kubernetes.io/hostname": it}} for it in "nm"}
    guest(play, "guest", gi=80, team="lab", spec=on["m"])
    play.submit("borrower", gpu=100, team="other")
    play.run()
    play.submit("own", gpu=100, team="lab", spec=on["n"])
    assert play.run() == {"guest": 1, "own": 1}


def test_freed_room_goes_to_any_other_pod_first():
    play = Play(n=[80])
    play.quotas(quota("lab", 100, 100), quota("other", 0, 100))
    play.submit("first", gpu=100, team="lab")
    guest(play, "guest", gi=50, team="lab", priority=1_000)
    play.run()
    play.submit("plain", gpu=50, team="other")
    play.run()
    play.end("first")
    assert (play.run(), play.evicted) == ({"plain": 1}, [])


def test_it_yields_when_its_agent_says_and_its_replacement_keeps_off_the_starved_owner():
    play = with_an_owner()
    play.replaces = True
    play.measure(owner=PodUse())
    guest(play, "guest", owner="jobs")
    play.run()
    play.measure(owner=PodUse(core=9, starved=True), guest=PodUse(core=60, yields_to="owner"))
    assert play.run(60) == {"owner": 1}
    assert play.reasons == {"guest": Reason.YIELDED}


def test_a_device_cannot_have_any_other_pod_evicted():
    play = Play(n=[80], m=[80])
    on = {it: {"nodeSelector": {"kubernetes.io/hostname": it}} for it in "nm"}
    play.pods("owner", 2, gpu=40, spec=on["n"])
    guest(play, "far", spec=on["m"])
    play.run()
    named = PodUse(yields_to="owner-0")
    play.measure(**{"owner-1": named, "far": named, "nobody": named})
    assert play.run() == {"owner": 2, "far": 1}
