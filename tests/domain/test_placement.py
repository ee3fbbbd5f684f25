from itertools import count

import pytest
from msgspec.structs import replace

from gpuslice.domain import names
from gpuslice.domain.allocation import peak_shares
from gpuslice.domain.inventory import Inventory, Share
from gpuslice.domain.quantity import GI, MI
from gpuslice.domain.refusal import Cause, Refusal
from gpuslice.scheduling.promise import State
from tests.build import demand, ledger_with
from tests.stack import cards, container

_UIDS = count()


def book(ledger, *containers, node="n", **details):
    """The pod's peak on each card, by minor, or the cause of its refusal."""
    outcome = ledger.grant(str(next(_UIDS)), demand(*containers, **details), node, State.BINDING)
    if isinstance(outcome, Refusal):
        return outcome.cause
    return {int(uuid.rsplit("-")[-1]): share for uuid, share in peak_shares(outcome).items()}


def on(minor):
    return {names.INCLUDE_UUIDS: f"GPU-n-{minor}"}


def test_bytes_are_the_authority():
    ledger = ledger_with(n=cards("n", 46068 / 1024))
    outcomes = [book(ledger, memory="2000Mi") for _ in range(24)]
    assert outcomes == [{0: Share(0, 2000 * MI, 1)}] * 23 + [Cause.MEMORY]
    assert book(ledger, ratio=1) is Cause.MEMORY


def test_halves_are_of_usable_memory():
    card = cards("n", (15360 - 450) / 1024)
    by_bytes, by_ratio = ledger_with(n=card), ledger_with(n=card)
    assert 0 in book(by_bytes, memory="7680Mi")
    assert book(by_bytes, memory="7680Mi") is Cause.MEMORY
    assert [book(by_ratio, ratio=50) for _ in range(2)] == [{0: Share(0, 7455 * MI, 1)}] * 2


@pytest.mark.parametrize(
    ("inits", "app", "expected"),
    [
        ([container(f"i{n}", memory="10Gi") for n in range(3)], "4Gi", {0: Share(0, 10 * GI, 1)}),
        ([container("side", sidecar=True, memory="8Gi")], "10Gi", Cause.CONTAINERS_TOGETHER),
        (
            [container("side", sidecar=True, memory="8Gi"), container("init", memory="10Gi")],
            "1Gi",
            Cause.CONTAINERS_TOGETHER,
        ),
        (
            [container("init", memory="10Gi"), container("side", sidecar=True, memory="8Gi")],
            "1Gi",
            {0: Share(0, 10 * GI, 2)},
        ),
    ],
)
def test_a_pod_holds_the_peak_of_its_init_and_app_containers(inits, app, expected):
    ledger = ledger_with(n=cards("n", 16))
    assert book(ledger, memory=app, spec={"initContainers": inits}) == expected


def test_a_whole_card_is_exclusive():
    ledger = ledger_with(n=cards("n", 80))
    book(ledger, gpu=100, spec={"initContainers": [container("cpu-only")]})
    assert book(ledger, memory="1Mi") is Cause.MEMORY


def test_containers_are_counted_apart():
    ledger = ledger_with(n=cards("n", 16))
    three = container("a", memory="1Gi"), container("b"), container("c", memory="2Gi")
    assert book(ledger, *three) == {0: Share(0, 3 * GI, 2)}
    two = container("a", memory="10Gi"), container("b", memory="10Gi")
    assert book(ledger, *two) is Cause.CONTAINERS_TOGETHER


def test_containers_fit_where_first_fit_would_fail():
    ledger = ledger_with(n=cards("n", 10, 10))
    sizes = [container(f"c{i}", memory=f"{size}Gi") for i, size in enumerate([4, 4, 3, 3, 3, 3])]
    assert book(ledger, *sizes) == {0: Share(0, 10 * GI, 3), 1: Share(0, 10 * GI, 3)}


def test_a_hopeless_search_ends():
    ledger = ledger_with(n=cards("n", *(10 + minor / 64 for minor in range(16))))
    many = [container(f"c{i}", memory=f"{6000 + i}Mi") for i in range(17)]
    assert book(ledger, *many) is Cause.CONTAINERS_TOGETHER


def test_a_total_is_split_over_distinct_cards():
    shares = book(ledger_with(n=cards("n", *[80] * 8)), shared=4, memory="160Gi")
    assert list(shares.values()) == [Share(0, 40 * GI, 1)] * 4


def test_two_gpus_are_never_one_card():
    ledger = ledger_with(n=cards("n", 16, 16))
    book(ledger, gpu=100)
    assert book(ledger, shared=2, ratio=20) is Cause.MEMORY


def test_mixed_cards_resolve_one_by_one():
    small, large = cards("n", 16, 80)
    mixed = replace(small, model="Tesla-T4"), replace(large, model="A100-SXM4-80GB")

    def alone(**details):
        return book(ledger_with(n=mixed), **details)

    assert alone(gpu=200) == {0: Share(100, 16 * GI, 1), 1: Share(100, 80 * GI, 1)}
    assert alone(memory="40Gi") == {1: Share(0, 40 * GI, 1)}
    assert alone(ratio=50, annotations={names.INCLUDE_MODELS: "t4"}) == {0: Share(0, 8 * GI, 1)}
    assert list(alone(ratio=50, annotations={names.EXCLUDE_MODELS: "V100, T4"})) == [1]
    assert list(alone(ratio=50, annotations={names.INCLUDE_MODELS: "NVIDIA A100 80GB"})) == [1]
    assert list(alone(ratio=50, annotations={names.EXCLUDE_UUIDS: "gpu-N-0"})) == [1]
    assert alone(ratio=50, annotations={names.INCLUDE_MODELS: "A10"}) is Cause.FILTERED_OUT
    assert alone(memory="81Gi") is Cause.TOO_SMALL
    assert alone(gpu=300) is Cause.TOO_FEW_GPUS


def test_compute_and_slots_run_out_too():
    ledger = ledger_with(n=cards("n", 16))
    book(ledger, core=80, memory="1Gi")
    assert book(ledger, core=30, memory="1Gi") is Cause.CORE
    assert [book(ledger, memory="1Mi") for _ in range(100)][-2:] == [
        {0: Share(0, MI, 1)},
        Cause.SLOTS,
    ]


def test_a_card_of_unknown_size_is_sold_whole_and_once():
    ledger = ledger_with(n=cards("n", 0))
    assert book(ledger, ratio=50) is Cause.TOO_SMALL
    assert book(ledger, ratio=100) == {0: Share(0, 0, 1)}
    assert book(ledger, ratio=100) is Cause.SLOTS


def test_usage_follows_the_uuid():
    gpus = cards("n", 16, 16, 16)
    ledger = ledger_with(n=gpus)
    book(ledger, gpu=100, annotations=on(0))
    book(ledger, gpu=100, annotations=on(2))
    shuffled = replace(gpus[2], minor=0), replace(gpus[1], minor=2)
    ledger.set_inventory("n", Inventory(gpus=shuffled, served_by_agent=False))
    assert list(book(ledger, gpu=100)) == [1]
    ledger.set_inventory("n", Inventory(gpus=gpus, served_by_agent=False))
    assert book(ledger, gpu=1) is Cause.MEMORY


@pytest.mark.parametrize(("policy", "chosen"), [("binpack", 1), ("spread", 0)])
def test_a_pod_chooses_its_card_policy(policy, chosen):
    ledger = ledger_with(n=cards("n", 16, 16))
    book(ledger, gpu=30, annotations=on(1))
    assert list(book(ledger, gpu=30, annotations={names.CARD_POLICY: policy})) == [chosen]


@pytest.mark.parametrize(("policy", "chosen"), [("binpack", 1), ("spread", 0)])
def test_a_pod_chooses_its_node_policy(policy, chosen):
    ledger = ledger_with(m=cards("m", 16), n=cards("n", 16))
    book(ledger, gpu=30)
    scores = ledger.placer.score(demand(gpu=30, annotations={names.NODE_POLICY: policy}), "mn")
    assert scores.index(10) == chosen
    assert scores.count(10) == 1


def test_refusals_depend_on_the_pod_alone():
    ledger = ledger_with(**{f"n{i}": cards(f"n{i}", 10 + i / 100) for i in range(1000)})
    for i in range(1000):
        book(ledger, ratio=60 + i % 40, node=f"n{i}")
    _, refused = ledger.placer.filter(demand(memory="9Gi"), [f"n{i}" for i in range(1000)])
    assert {str(refusal): len(nodes) for refusal, nodes in refused.items()} == {
        "node(s) had no GPU with 9Gi of memory free": 1000
    }
