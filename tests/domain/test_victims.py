import random
from itertools import combinations

import pytest

from gpuslice.domain import names
from gpuslice.domain.refusal import Refusal
from gpuslice.domain.steps import finish
from gpuslice.domain.victims import Candidate, choose_victims, least_harm
from tests.build import book, demand, ledger_with
from tests.stack import cards


def crowded(*candidates, gpus=2):
    """Each candidate is (card, percent, priority), and perhaps more fields for `Candidate`."""
    ledger, placed = ledger_with(n=cards("n", *[16] * gpus)), []
    for index, (card, percent, priority, *more) in enumerate(candidates):
        wanted = demand(gpu=percent, annotations={names.INCLUDE_UUIDS: f"GPU-n-{card}"})
        if not isinstance(book(ledger, str(index), wanted, "n"), Refusal):
            shares = ledger.footprints_on("n")[str(index)].shares
            placed.append(
                Candidate(uid=str(index), order=(priority,), shares=shares, **dict(*more))
            )
    return ledger, placed


def victims(ledger, candidates, percent, **limits):
    wanted, placer = demand(gpu=percent), ledger.placer
    steps = choose_victims(placer.node("n"), wanted, placer.card_cost(wanted), candidates, **limits)
    eviction = finish(steps)
    return eviction and sorted(int(victim.uid) for victim in eviction.victims)


def test_low_priority_counts_before_few():
    assert victims(*crowded((0, 100, 5), (1, 50, 1), (1, 50, 1)), 100) == [1, 2]
    assert victims(*crowded((0, 100, 1), (1, 50, 1), (1, 50, 1)), 100) == [0]


def test_the_least_cost_counts_before_few():
    cheap, dear = {"cost": 2}, {"cost": 5}
    assert victims(*crowded((0, 100, 1, dear), (1, 50, 1, cheap), (1, 50, 1, cheap)), 100) == [1, 2]


def test_a_budget_counts_all_of_its_victims():
    web = {"draws": {"web": 1}}
    node = crowded((0, 50, 1, web), (0, 50, 1, web), (1, 100, 5))
    assert victims(*node, 100, allowances={"web": 2}) == [0, 1]
    assert victims(*node, 100, allowances={"web": 1}) == [2]


def test_the_nodes_totals_must_be_met_too():
    node = crowded((0, 100, 1), (1, 100, 1, {"requests": {"cpu": 8}}))
    assert victims(*node, 100, shortfall={"cpu": 4}) == [1]
    assert victims(*node, 100, shortfall={"cpu": 9}) is None


def test_a_required_victim_is_kept_and_its_budget_checked():
    node = crowded((0, 100, 1), (1, 10, 1, {"required": True, "draws": {"web": 1}}), (1, 90, 5))
    assert victims(*node, 100, allowances={"web": 1}) == [0, 1]
    assert victims(*node, 10, allowances={"web": 0}) is None


def test_whole_cards_come_from_those_with_the_fewest_pods():
    many = [(card, 10, 1) for card in range(6) for _ in range(10)]
    assert victims(*crowded(*many, (6, 100, 1), (7, 50, 1), (7, 50, 1), gpus=8), 200) == [
        60,
        61,
        62,
    ]


@pytest.mark.parametrize("seed", range(15))
def test_the_choice_is_as_good_as_trying_every_set(seed):
    rng = random.Random(seed)
    draws = [(rng.randrange(2), rng.randint(15, 60), rng.randint(1, 3)) for _ in range(9)]
    ledger, candidates = crowded(*draws)
    percent = rng.choice([60, 80, 100])

    def harm(uids):
        return sorted((draws[uid][2] for uid in uids), reverse=True)

    def makes_room(gone):
        staying = [draws[uid] for uid in present if uid not in gone]
        return any(sum(p for c, p, _ in staying if c == card) + percent <= 100 for card in (0, 1))

    present = [int(candidate.uid) for candidate in candidates]
    sets = (some for size in range(len(present) + 1) for some in combinations(present, size))
    chosen = victims(ledger, candidates, percent)
    assert makes_room(chosen)
    assert harm(chosen) == min(map(harm, filter(makes_room, sets)))


def test_the_quick_bound_is_never_above_the_harm_and_often_equals_it():
    rng, exact = random.Random(0), 0
    for _ in range(60):
        pods = [
            (rng.randrange(4), rng.choice([30, 50, 100]), 0, {"cost": rng.randint(1, 9)})
            for _ in range(6)
        ]
        ledger, candidates = crowded(*pods, gpus=4)
        wanted, node = demand(gpu=rng.choice([60, 200, 400])), ledger.placer.node("n")
        eviction = finish(choose_victims(node, wanted, ledger.placer.card_cost(wanted), candidates))
        bound = least_harm(node, wanted, candidates)
        assert bound <= eviction.harm
        exact += bool(eviction.victims) and bound == eviction.harm
    assert exact >= 5
