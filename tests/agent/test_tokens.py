"""The division of token budgets."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuslice.domain.errors import UserError
from gpuslice.domain.tokens import FLOOR_PERCENT, Tariff
from gpuslice_nodeagent.tokens.budget import Consumer, Split, divide, opening

WEIGHT = 3


def settle(
    consumer: Consumer, cpu: float, gpu: float, others: int = 0, rounds: int = 20
) -> Consumer:
    """A workload that would use this much, and uses what its limits allow."""
    for _ in range(rounds):
        last = consumer.last or opening(consumer, WEIGHT)
        consumer = replace(
            consumer, last=last, cpu_use=min(cpu, last.cpu), gpu_use=min(gpu, last.gpu)
        )
        consumer = replace(consumer, last=divide({0: consumer}, {"a": others}, WEIGHT)[0])
    return consumer


def test_limits_follow_the_load_and_the_requested_share_comes_back_at_once() -> None:
    consumer = Consumer(250, ("a",), core=30)
    assert opening(consumer, WEIGHT) == Split(cpu=160, gpu=30)

    on_cpu = settle(consumer, cpu=1000, gpu=0)
    assert on_cpu.last == Split(cpu=220, gpu=10)
    assert settle(on_cpu, cpu=1000, gpu=100, rounds=1).last == Split(cpu=160, gpu=30)
    on_gpu = settle(on_cpu, cpu=0, gpu=100)
    assert on_gpu.last == Split(cpu=10, gpu=80)
    assert settle(on_gpu, cpu=1000, gpu=100).last == Split(cpu=85, gpu=55)


def test_only_idle_share_is_lent() -> None:
    borrower = settle(Consumer(1000, ("a",), core=30), cpu=0, gpu=100)
    assert borrower.last.gpu == 100
    assert settle(borrower, cpu=0, gpu=100, others=40, rounds=1).last.gpu == 45
    assert settle(borrower, cpu=0, gpu=100, others=90, rounds=1).last.gpu == 30

    owner = Consumer(400, ("a",), core=70, last=Split(370, 10), gpu_use=10)
    splits = divide({"borrower": borrower, "owner": owner}, {}, WEIGHT)
    assert (splits["borrower"].gpu, splits["owner"].gpu) == (30, 70)


def test_nothing_is_lent_or_taken_where_use_is_unknown() -> None:
    blind = Consumer(250, ("a",), core=30, cpu_use=500, gpu_use=None)
    assert divide({0: blind, 1: Consumer(50)}, {}, WEIGHT) == {0: Split(160, 30), 1: Split(50, 0)}


@st.composite
def consumers(draw: st.DrawFn) -> Consumer:
    cards = draw(st.sampled_from([("a",), ("b",), ("a", "b")]))
    core = draw(st.integers(0, 25))
    tokens = FLOOR_PERCENT + WEIGHT * len(cards) * (core or 10) + draw(st.integers(0, 600))
    last = Split(10, draw(st.integers(1, 100)))
    return Consumer(tokens, cards, core, last, draw(st.floats(0, 800)), draw(st.integers(0, 100)))


@settings(deadline=None)
@given(st.lists(consumers(), min_size=1, max_size=4), st.integers(0, 100))
def test_every_split_keeps_the_budget_the_floors_and_the_guarantee(group, others) -> None:
    splits = divide(dict(enumerate(group)), {"a": others}, WEIGHT)
    claimed = others
    for index, consumer in enumerate(group):
        split = splits[index]
        assert Tariff().shortfall(consumer.tokens, len(consumer.cards), consumer.core) is None
        assert split.cpu + WEIGHT * len(consumer.cards) * split.gpu <= consumer.tokens
        assert split.cpu >= FLOOR_PERCENT
        assert min(FLOOR_PERCENT, consumer.guarantee) <= split.gpu <= 100
        assert split.gpu >= min(consumer.gpu_use, consumer.guarantee)
        if "a" in consumer.cards:
            claimed += (
                split.gpu if split.gpu > consumer.guarantee else min(consumer.gpu_use, split.gpu)
            )
    if any(splits[n].gpu > each.guarantee for n, each in enumerate(group) if "a" in each.cards):
        assert claimed <= 100


def test_too_few_tokens_and_bad_tariffs_are_explained() -> None:
    assert "write at least 190" in Tariff().shortfall(189, cards=2, core=30)
    assert Tariff(weight=1).shortfall(70, cards=2, core=30) is None
    for bad in ({"resource": "token"}, {"resource": "nvidia.com/gpu"}, {"weight": 0}):
        with pytest.raises(UserError, match="--token-"):
            Tariff(**bad)
