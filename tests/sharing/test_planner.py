"""MIG geometry and the planner, held to the simulated driver's own placement check."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuslice.domain.card_models import MODELS
from gpuslice.domain.sharing import annotations as nos
from gpuslice.domain.sharing.geometry import Piece, Shape, arrange, count
from gpuslice.domain.sharing.planner import Card, Site, Waiting, plan_partitions
from gpuslice.domain.sharing.profiles import mps_gibibytes
from gpuslice_nodeagent.hardware.mig import MigError
from gpuslice_nodeagent.hardware.simulated_mig import SimulatedMig

A100, A30, T4 = Shape(80, MODELS["a100-80gb"].mig), Shape(24, MODELS["a30"].mig), Shape(15)
IDLE = Card(shape=A100)
PROFILES = [*(it.name for it in (*A100.profiles, *A30.profiles)), "5gb", "10gb", "40gb"]


def accepted_by_the_driver(shape, pieces):
    mig = SimulatedMig({"card": shape.profiles}, None, "node")
    mig.set_enabled("card", True)
    made = []
    for piece in pieces:
        try:
            mig.create("card", piece)
        except MigError:
            continue
        made.append(piece)
    return made


def layouts(shape):
    places = [Piece(it.name, start) for it in shape.profiles for start in it.starts]
    tries = st.lists(st.sampled_from(places), max_size=8)
    return tries.map(lambda pieces: accepted_by_the_driver(shape, pieces))


@st.composite
def cards(draw):
    shape = draw(st.sampled_from([A100, A100, A30, T4]))
    shares = st.sampled_from([[], [Piece("5gb", 0), Piece("10gb", 0)]])
    pieces = draw(layouts(shape) | shares if shape.profiles else shares)
    used = draw(st.integers(0, len(pieces)))
    locked = draw(st.sampled_from([False, False, False, True]))
    return Card(
        shape=shape, used=frozenset(pieces[:used]), free=count(pieces[used:]), locked=locked
    )


sites = st.builds(
    Site,
    partitioning=st.sampled_from(["mig", "mps", "hybrid"]),
    cards=st.lists(cards(), min_size=1, max_size=4).map(tuple),
)
needs = st.lists(st.sampled_from(PROFILES), min_size=1, max_size=2).map(tuple)


def pods(*profiles):
    return [Waiting(key=f"{n}:{it}", need=(it,)) for n, it in enumerate(profiles)]


def plan(waiting, *cards, partitioning="mig"):
    site = Site(partitioning=partitioning, cards=cards)
    return plan_partitions({"node": site}, waiting, lambda *_: True).get("node")


@given(st.data(), st.sampled_from([A100, A30]))
@settings(deadline=None, max_examples=100)
def test_whatever_the_driver_accepts_is_found_and_left_in_place(data, shape):
    pieces = data.draw(layouts(shape))
    used = frozenset(pieces[: data.draw(st.integers(0, len(pieces)))])
    assert arrange(shape, count(pieces), used, frozenset(pieces)) == frozenset(pieces)


@given(
    st.dictionaries(st.sampled_from("ab"), sites, min_size=1),
    st.lists(st.tuples(st.integers(0, 2), needs), max_size=12),
)
@settings(deadline=None, max_examples=150)
def test_every_plan_is_placeable_keeps_what_is_used_and_serves_its_pods(sites, asked):
    waiting = {
        str(n): Waiting(key=str(n), priority=p, need=need) for n, (p, need) in enumerate(asked)
    }

    plans = plan_partitions(sites, list(waiting.values()), lambda *_: True)

    planned = [key for each in plans.values() for key in each.pods]
    assert len(planned) == len(set(planned))
    for name, each in plans.items():
        spare = Counter()
        for index, wanted in each.cards.items():
            card = sites[name].cards[index]
            layout = arrange(card.shape, wanted, card.used)
            assert layout is not None and card.used <= layout and count(layout) == wanted
            if any(map(mps_gibibytes, wanted)):
                sizes = [mps_gibibytes(it) for it in wanted.elements()]
                assert all(sizes) and sum(sizes) <= card.shape.gibibytes
            else:
                assert set(accepted_by_the_driver(card.shape, layout)) == layout
            assert not card.locked or wanted == count(card.used) + card.free
            spare += wanted - count(card.used)
        needed = Counter(it for key in each.pods for it in waiting[key].need)
        assert needed <= spare
        assert all(nos.allows(sites[name].partitioning, it) for it in needed)


def test_an_early_choice_of_card_shuts_no_later_pod_out():
    found = plan(pods("3g.40gb", "3g.40gb", "4g.40gb", "4g.40gb"), IDLE, IDLE)
    assert list(found.cards.values()) == [Counter(["3g.40gb", "4g.40gb"])] * 2


def test_most_pods_run_unless_a_larger_one_has_priority():
    small = pods("7g.80gb", "1g.10gb", "2g.20gb")
    assert plan(small, IDLE).pods == ("1:1g.10gb", "2:2g.20gb")
    urgent = Waiting(key="urgent", priority=1, need=("7g.80gb",))
    assert plan([*small, urgent], IDLE).pods == ("urgent",)


def test_the_least_change_wins():
    cut = Card(shape=A100, free=Counter(["3g.40gb", "2g.20gb"]))
    assert plan(pods("2g.20gb"), IDLE, cut).cards == {1: cut.free}
    assert plan(pods("1g.10gb"), IDLE, cut).cards == {1: cut.free + Counter(["1g.10gb"])}
    nodes = {
        "a": Site(partitioning="mig", cards=(IDLE,)),
        "b": Site(partitioning="mig", cards=(cut,)),
    }
    assert list(plan_partitions(nodes, pods("1g.10gb"), lambda *_: True)) == ["b"]


def test_a_used_instance_rules_out_what_only_counts_would_allow():
    def beside(start):
        return plan(pods("4g.40gb"), Card(shape=A100, used=frozenset({Piece("1g.10gb", start)})))

    assert beside(0) is None
    assert beside(6).cards == {0: Counter(["4g.40gb", "1g.10gb"])}


def test_hybrid_chooses_for_each_card():
    waiting = pods("10gb", "1g.10gb", "5gb")
    found = plan(waiting, IDLE, Card(shape=T4), partitioning="hybrid")
    assert found.cards == {0: Counter(["1g.10gb"]), 1: Counter(["10gb", "5gb"])}
    assert plan(waiting, IDLE, IDLE, partitioning="mig").pods == ("1:1g.10gb",)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("nos.nebuly.com/spec-gpu-x-1g.10gb", "1"),
        ("nos.nebuly.com/spec-gpu-0-big", "1"),
        ("nos.nebuly.com/spec-gpu-0-10gb", "-1"),
        (nos.REPORT, '{"version": 2}'),
        (nos.REPORT, '{"version": 1, "cards": [{"uuid": "a", "shape": 0}]}'),
        (nos.REPORT, '{"version": 1, "x": ' + "[" * 100_000),
    ],
    ids=lambda text: text[-14:],
)
def test_a_bad_annotation_is_named(key, value):
    with pytest.raises(nos.AnnotationError, match=key):
        nos.read_spec({key: value})
        nos.read_report({key: value})
