import pytest

from gpuslice.domain.footprint import Footprint
from gpuslice.domain.inventory import NOTHING, Share
from gpuslice.domain.refusal import Cause, Refusal
from gpuslice.scheduling.promise import State
from gpuslice.scheduling.scheduler import AlreadyBoundError
from tests.build import book, demand, ledger_with, scheduler_with, unbound
from tests.stack import cards


def test_an_edited_allocation_changes_no_accounting():
    scheduler = scheduler_with(n=cards("n", 16, 16))
    scheduler.pod_bound("pod", Footprint(node="n", shares=(("GPU-n-0", Share(50, 8, 1)),)))
    scheduler.pod_bound("pod", Footprint(node="n", shares=(("GPU-n-1", Share(1, 1, 1)),)))
    scheduler.pod_bound("pod", Footprint(node="n", fault="unreadable"))
    node = scheduler.view.node("n")
    assert (node.used, node.allocation_fault) == ((Share(50, 8, 1), NOTHING), "")


def test_an_unreadable_allocation_closes_only_its_node_and_only_while_the_pod_lives():
    scheduler = scheduler_with(m=cards("m", 16), n=cards("n", 16))
    ledger = scheduler._ledger
    scheduler.pod_bound("pod", Footprint(node="n", fault="unreadable"))
    refused = {Refusal(Cause.ALLOCATION_UNREADABLE): ["n"]}
    assert ledger.placer.filter(demand(gpu=1), ["m", "n"]) == (["m"], refused)
    assert ledger.placer.filter(demand(), ["n"]) == (["n"], {})
    assert ledger.placer.totals().closed_nodes == 1
    scheduler.pod_gone("pod", 0)
    assert ledger.placer.filter(demand(gpu=100), ["n"]) == (["n"], {})


def test_a_binding_outlives_holds_and_cannot_be_made_twice():
    scheduler, pod = scheduler_with(n=cards("n", 16)), unbound("pod", gpu=100)
    scheduler.filter(pod, ["n"], 0)
    scheduler.bind(pod, "n", 0)
    scheduler.filter(pod, ["n"], 1)
    scheduler.pod_withdrawn("pod")
    scheduler.tick(1_000)
    assert scheduler.view.promise("pod").state is State.BINDING
    with pytest.raises(AlreadyBoundError):
        scheduler.bind(pod, "n", 1_000)


def test_a_promise_cannot_make_an_illegal_move():
    ledger = ledger_with(n=cards("n", 16))
    book(ledger, "pod", demand(gpu=10), "n")
    with pytest.raises(AssertionError):
        ledger.amend("pod", state=State.HELD)


def test_what_if_undoes_all_but_what_is_committed():
    ledger = ledger_with(n=cards("n", 16))
    book(ledger, "old", demand(gpu=60), "n")
    ledger.roomier.clear()
    before = ledger.placer.node("n"), ledger.get("old")
    with pytest.raises(KeyError), ledger.what_if():
        with ledger.what_if() as inner:
            ledger.drop("old")
            inner.commit()
        assert not isinstance(book(ledger, "new", demand(gpu=100), "n"), Refusal)
        raise KeyError
    assert (ledger.placer.node("n"), ledger.get("old")) == before
    assert (ledger.get("new"), ledger.roomier) == (None, {})

    with ledger.what_if() as trial:
        ledger.drop("old")
        trial.commit()
    assert (ledger.placer.node("n").used, list(ledger.roomier)) == ((NOTHING,), ["n"])


def test_the_policy_learns_from_each_pod_once(monkeypatch):
    scheduler, taught = scheduler_with(n=cards("n", 16)), []
    monkeypatch.setattr(scheduler._ledger, "learn", lambda wanted, **_: taught.append(wanted))
    scheduler.pod_pending(unbound("untried", gpu=10), None, 0)
    scheduler.pod_bound("bound", Footprint(node="n"))
    for uid, percent in (("x", 20), ("x", 20), ("refused", 200), ("refused", 200), ("bound", 30)):
        scheduler.filter(unbound(uid, gpu=percent), ["n"], 0)
    assert taught == [demand(gpu=20), demand(gpu=200)]
    for percent, uid in enumerate(("x", "bound", "untried", "z"), start=1):
        scheduler.learn(uid, lambda percent=percent: demand(gpu=percent))
    assert taught[2:] == [demand(gpu=3), demand(gpu=4)]
