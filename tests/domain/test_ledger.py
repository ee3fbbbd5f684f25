"""Random histories of holds, binds and late watch events, against a plain model of the cluster."""

import random
from collections import Counter

import pytest
from msgspec.structs import replace

from gpuslice.domain.allocation import peak_shares
from gpuslice.domain.demand import Role
from gpuslice.domain.inventory import NOTHING, Inventory, Share
from gpuslice.domain.refusal import Cause, Refusal
from gpuslice.scheduling.ledger import AlreadyBoundError, Footprint, footprint_of
from tests.build import demand, ledger_with
from tests.stack import cards, container

GPUS = {"a": cards("a", 16, 16, 80), "b": cards("b", 14.56), "c": cards("c", 24, 24, 24, 24)}


def random_demand(rng):
    def amounts():
        return rng.choice(
            [
                {"gpu": rng.choice([10, 33, 50, 100, 200])},
                {"ratio": rng.randint(1, 100)},
                {"core": rng.randint(1, 100), "memory": f"{rng.randint(1, 20_000)}Mi"},
                {"shared": 2, "memory": f"{rng.randint(2, 30)}Gi"},
                {},
            ]
        )

    inits = [container(f"i{n}", rng.random() < 0.5, **amounts()) for n in range(rng.choice([0, 2]))]
    apps = [container(f"a{n}", **amounts()) for n in range(rng.choice([1, 1, 3]))]
    return demand(*apps, spec={"initContainers": inits})


def moments(grants):
    """Each set of containers that runs at one time, worked out without `peak_shares`."""
    for index, grant in enumerate(grants):
        if grant.role is Role.INIT:
            yield [grant, *(each for each in grants[:index] if each.role is Role.SIDECAR)]
    yield [grant for grant in grants if grant.role is not Role.INIT]


def assert_not_oversold(placements):
    for field, limit in (("memory_bytes", lambda g: g.memory_bytes), ("core", lambda g: 100)):
        total = Counter()
        for grants in placements:
            worst = Counter()
            for running in moments(grants):
                now = Counter()
                for piece in (piece for grant in running for piece in grant.slices):
                    now[piece.uuid] += getattr(piece, field)
                worst |= now
            total += worst
        assert all(total[gpu.uuid] <= limit(gpu) for gpus in GPUS.values() for gpu in gpus)


@pytest.mark.parametrize("seed", range(25))
def test_no_history_oversells_a_card_or_leaks_a_slice(seed):
    rng, ledger = random.Random(seed), ledger_with(**GPUS)
    pending, in_flight, bound, watch = {}, {}, {}, []
    placed = 0
    for now in range(500):
        step, node = rng.random(), rng.choice("abc")
        if step < 0.15:
            pending[f"pod-{now}"] = random_demand(rng)
        elif step < 0.25 and pending:
            uid = rng.choice(list(pending))
            ledger.hold(uid, pending[uid], node, now + 20)
        elif step < 0.5 and pending:
            uid = rng.choice(list(pending))
            outcome = ledger.book(uid, pending[uid], node)
            if not isinstance(outcome, Refusal):
                in_flight[uid] = node, pending.pop(uid), outcome
        elif step < 0.65 and in_flight:
            uid = rng.choice(list(in_flight))
            node, wanted, grants = in_flight.pop(uid)
            if rng.random() < 0.25:
                ledger.unbook(uid)
                pending[uid] = wanted
            else:
                bound[uid] = grants
                placed += 1
                watch += [(uid, footprint_of(node, wanted, peak_shares(grants)))] * rng.randint(
                    1, 2
                )
        elif step < 0.75 and (pods := rng.choice([bound, pending])):
            uid = rng.choice(list(pods))
            del pods[uid]
            watch.append((uid, None))
        elif step < 0.8:
            some = [
                replace(g, healthy=rng.random() < 0.9) for g in GPUS[node] if rng.random() < 0.9
            ]
            rng.shuffle(some)
            inventory = Inventory(gpus=tuple(some), served_by_agent=False)
            ledger.set_inventory(node, inventory if some else None)
        elif watch:
            uid, claim = watch.pop(0)
            ledger.observe(uid, claim) if claim else ledger.forget(uid)
        ledger.expire_holds(now)
        assert_not_oversold([*bound.values(), *(grants for *_, grants in in_flight.values())])

    assert placed > 5
    for uid, claim in [*watch, *((uid, None) for uid in bound)]:
        ledger.observe(uid, claim) if claim else ledger.forget(uid)
    for uid in in_flight:
        ledger.unbook(uid)
    ledger.expire_holds(1000)
    for node, gpus in GPUS.items():
        ledger.set_inventory(node, Inventory(gpus=gpus, served_by_agent=False))
        assert not ledger.footprints_on(node)
        assert ledger.placer.node(node).used == (NOTHING,) * len(gpus)


def test_r06_an_edited_allocation_changes_no_accounting():
    ledger = ledger_with(n=cards("n", 16, 16))
    ledger.observe("pod", Footprint(node="n", shares=(("GPU-n-0", Share(50, 8, 1)),)))
    ledger.observe("pod", Footprint(node="n", shares=(("GPU-n-1", Share(1, 1, 1)),)))
    ledger.observe("pod", Footprint(node="n", fault="unreadable"))
    node = ledger.placer.node("n")
    assert (node.used, node.allocation_fault) == ((Share(50, 8, 1), NOTHING), "")


def test_an_unreadable_allocation_closes_only_its_node_and_only_while_the_pod_lives():
    ledger = ledger_with(m=cards("m", 16), n=cards("n", 16))
    ledger.observe("pod", Footprint(node="n", fault="unreadable"))
    refused = {Refusal(Cause.ALLOCATION_UNREADABLE): ["n"]}
    assert ledger.placer.filter(demand(gpu=1), ["m", "n"]) == (["m"], refused)
    assert ledger.placer.filter(demand(), ["n"]) == (["n"], {})
    ledger.forget("pod")
    assert ledger.placer.filter(demand(gpu=100), ["n"]) == (["n"], {})


def test_a_booking_outlives_holds_and_cannot_be_made_twice():
    ledger = ledger_with(n=cards("n", 16))
    ledger.hold("pod", demand(gpu=100), "n", until=1)
    ledger.book("pod", demand(gpu=100), "n")
    ledger.release_hold("pod")
    ledger.expire_holds(2)
    assert list(ledger.footprints_on("n")) == ["pod"]
    with pytest.raises(AlreadyBoundError):
        ledger.book("pod", demand(gpu=100), "n")
