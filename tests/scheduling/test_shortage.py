"""How many cards the waiting pods lack, and for which pods none is asked."""

import random

import pytest

from gpuslice.domain import names
from gpuslice.domain.demand import ModelSet
from gpuslice.domain.inventory import Inventory
from gpuslice.domain.node_rules import NodeTraits, Taint
from gpuslice.domain.quantity import GI
from gpuslice.scheduling.need import Domain
from gpuslice.scheduling.promise import State
from gpuslice.scheduling.scaling.fleet import NEW_SECONDS
from gpuslice.scheduling.scaling.shortage import (
    IN_VAIN_SECONDS,
    MAX_ALIKE,
    MAX_GANGS,
    WAIT_SECONDS,
)
from tests.scheduling.play import Play, quota
from tests.scheduling.scatter import EIGHT, put
from tests.stack import cards, container


class Pool(Play):
    def __init__(self, **sizes_by_node):
        super().__init__(**sizes_by_node)
        self.shortage = self.scheduler.shortage
        self.shortage.needs({}, 0)

    def add_node(self, name, gpus, **labels):
        """kube-scheduler then tries every waiting pod again."""
        super().add_node(name, gpus, **labels)
        self._queue += self.specs

    def needs(self, waited=WAIT_SECONDS):
        self.run(1)
        waiting = dict.fromkeys(self.specs.keys() - self.nodes.keys(), self.now - waited)
        before = self.promises()
        needs = self.shortage.needs(waiting, self.now)
        assert self.promises() == before, "counting must reserve nothing"
        return needs

    def promises(self):
        return {state: dict(self.scheduler.view.promises(state)) for state in State}

    def cards_lacking(self):
        return sum(need.percent for need in self.needs()) / 100

    def many(self, prefix, count, **details):
        for index in range(count):
            self.submit(f"{prefix}-{index}", **details)

    def start_node(self, name, sizes):
        taint = Taint(key=names.STARTUP_TAINT, effect="NoSchedule")
        inventory = Inventory(gpus=cards(name, *sizes), served_by_agent=False)
        self.scheduler.device_changed(name, inventory)
        self.scheduler.node_changed(NodeTraits(name=name, taints=(taint,)), (64_000, 512 * GI))


def full(*sizes):
    pool = Pool(a=sizes or [80])
    pool.pods("old", len(sizes) or 1, gpu=100)
    return pool


def test_a_pod_lacks_its_share_beside_a_full_node_a_fragmented_one_or_none():
    fragmented = Pool(a=[80, 80])
    fragmented.pods("old", 2, gpu=60)
    for pool in (full(), fragmented, Pool()):
        pool.submit("new", gpu=60)
        assert [(it.pod.uid, it.percent) for it in pool.needs()] == [("new", 60)]


def test_nothing_is_asked_for_a_pod_that_has_only_just_failed():
    pool = full()
    pool.submit("new", gpu=60)
    assert not pool.needs(waited=WAIT_SECONDS - 1)


@pytest.mark.parametrize(
    ("pods", "lacking"),
    [
        ([(13, {"gpu": 60})], 12.6),
        ([(8, {"gpu": 40}), (8, {"gpu": 60})], 8),
        ([(7, {"gpu": 30})], 2.3),
        ([(12, {"memory": "50Gi"})], 11.63),
        ([(4, {"core": 60, "ratio": 10})], 3.6),
        ([(3, {"gpu": 10, "annotations": {names.EXCLUSIVE: "true"}})], 3),
        ([(2, {"gpu": 800})], 16),
        ([(1, {"shared": 2, "ratio": 100}), (2, {"gpu": 50})], 2),
    ],
)
def test_pods_are_counted_card_by_card(pods, lacking):
    pool = full()
    for kind, (count, amounts) in enumerate(pods):
        pool.many(f"kind{kind}", count, **amounts)
    assert pool.cards_lacking() == lacking


def test_containers_that_cannot_share_a_card_take_one_each():
    pool = full()
    pool.submit("two", container("a", gpu=60), container("b", gpu=60))
    init = {"initContainers": [container("init", gpu=60)]}
    pool.submit("init", container(gpu=70), spec=init)
    assert {it.pod.uid: len(it.shares) for it in pool.needs()} == {"two": 2, "init": 1}


def test_pods_with_different_selectors_are_not_each_rounded_up_to_a_card():
    pool = full()
    for team in range(9):
        pool.submit(f"p{team}", gpu=10, spec={"tolerations": [{"key": f"team{team}"}]})
    assert pool.cards_lacking() == 0.9


@pytest.mark.parametrize("seed", range(40))
def test_adding_what_is_asked_for_places_every_pod_and_leaves_no_node_idle(seed):
    rng, pool = random.Random(seed), Pool()
    for kind in range(rng.randint(1, 4)):
        amounts = rng.choice(
            [{"gpu": rng.choice([10, 35, 60, 100, 200])}, {"memory": f"{rng.randint(5, 70)}Gi"}]
        )
        if rng.random() < 0.4:
            pool.gang(f"gang{kind}", rng.randint(2, 9), **amounts)
        else:
            pool.many(f"kind{kind}", rng.randint(1, 12), **amounts)
    added = []
    for _ in range(8):
        needs, ledger = pool.needs(), pool.scheduler._ledger
        memory = sum(it.pod.requests.get(names.GPU_MEMORY, 0) // 1000 for it in needs)
        nodes = max(-(-sum(it.percent for it in needs) // 400), -(-memory // (320 * GI)))
        for _ in range(nodes - sum(not ledger.is_occupied(it) for it in added)):
            added.append(name := f"n{len(added)}")
            pool.add_node(name, cards(name, *[80] * 4))
        pool.run(5)
    assert pool.specs.keys() == pool.nodes.keys()
    assert set(pool.nodes.values()) == set(added)


def test_a_size_in_bytes_is_counted_on_the_largest_card_that_was_ever_seen():
    pool = Pool(small=[16], large=[80])
    for node in ("small", "large"):
        pool.scheduler.node_gone(node)
        pool.scheduler.device_changed(node, None)
    pool.many("new", 16, memory="10Gi")
    assert pool.cards_lacking() == 2


def test_a_pod_too_large_for_every_known_card_is_left_to_the_autoscalers_node_types():
    pool = full()
    pool.submit("huge", memory="100Gi")
    assert [need.card.model for need in pool.needs()] == [""]


@pytest.mark.parametrize(
    "details",
    [
        {"gpu": 50, "annotations": {names.INCLUDE_UUIDS: "GPU-a-0"}},
        {"gpu": 50, "annotations": {names.INCLUDE_MODELS: "unheard-of"}},
        {"gpu": 150},
        {"gpu": 100 * 65},
    ],
)
def test_nothing_is_asked_for_a_pod_that_no_new_node_could_hold(details):
    pool = full()
    pool.submit("never", **details)
    assert not pool.needs()


def test_nothing_is_asked_for_a_pod_that_missed_the_webhook():
    pool = Pool(a=[80])
    pool.scheduler.device_changed("a", Inventory(gpus=cards("a", 80)))
    pool.submit("missed", gpu=50)
    assert not pool.needs()


def test_a_model_is_asked_for_by_its_whole_names_even_from_zero():
    pool = Pool()
    pool.submit("in", gpu=50, annotations={names.INCLUDE_MODELS: "a100"})
    pool.submit("out", gpu=50, annotations={names.EXCLUDE_MODELS: "t4"})
    assert {it.pod.uid: it.models for it in pool.needs()} == {
        "in": ModelSet(frozenset({"A100-SXM4-40GB", "A100-SXM4-80GB"})),
        "out": ModelSet(frozenset({"Tesla-T4"}), all_but=True),
    }


@pytest.mark.parametrize(("most", "helped"), [(0, 0), (100, 1), (350, 3), (5_000, 10)])
@pytest.mark.parametrize("make", [full, Pool])
def test_only_as_many_are_asked_for_as_the_teams_max_allows(make, most, helped):
    pool = make()
    pool.quotas(quota("red", most=most))
    pool.many("red", 10, team="red", gpu=100)
    assert {it.pod.uid for it in pool.needs()} == {f"red-{at}" for at in range(helped)}


def test_what_a_team_has_already_counts_against_its_max():
    pool = full(80, 80)
    pool.quotas(quota("default", most=300))
    pool.many("new", 5, gpu=100)
    assert pool.cards_lacking() == 1


@pytest.mark.parametrize(("most", "helped"), [("0", 0), ("160Gi", 1)])
def test_a_cost_that_only_the_first_node_can_tell_gets_one_pod_asked_for(most, helped):
    pool = Pool()
    pool.quotas(quota("red", most={names.GPU_MEMORY: most}))
    pool.many("red", 20, team="red", gpu=100)
    assert len(pool.needs()) == helped


def test_a_pod_that_gets_no_node_does_not_keep_its_teams_other_pods_from_one():
    pool = Pool()
    pool.quotas(quota("red", most=1_600))
    pool.submit("huge", team="red", memory="100Gi")
    pool.submit("small", team="red", memory="10Gi")
    assert len(pool.needs()) == 2
    pool.end("huge", "small")
    pool.submit("wide", team="red", gpu=1_600)
    pool.submit("narrow", team="red", gpu=100)
    assert [it.pod.uid for it in pool.needs()] == ["wide"]
    since = {"wide": pool.now - IN_VAIN_SECONDS, "narrow": pool.now - WAIT_SECONDS}
    assert [it.pod.uid for it in pool.shortage.needs(since, pool.now)] == ["narrow"]


def test_a_model_of_which_the_team_has_its_max_is_ruled_out():
    pool = Pool(a=[80])
    pool.add_node("t", cards("t", 16, model="T4"))
    pool.pods("old", 2, gpu=100)
    pool.quotas(quota("default", most={"a100.model.gpuslice.io/gpu": 100}))
    pool.submit("new", gpu=100)
    assert [it.models for it in pool.needs()] == [ModelSet(frozenset({"A100"}), all_but=True)]


def test_a_pod_that_has_evicted_another_needs_no_node():
    pool = full()
    pool.quotas(quota("red", least=100), quota("default", least=0))
    pool.submit("owed", team="red", gpu=100)
    pool.hangs = lambda uid: True
    assert not pool.needs()
    assert pool.evicted == ["old-0"]


def test_a_starting_node_with_cards_takes_the_place_of_what_it_can_hold():
    pool = full()
    pool.many("new", 10, gpu=60)
    pool.start_node("b", EIGHT)
    assert {it.pod.uid for it in pool.needs()} == {"new-8", "new-9"}
    assert not pool.bound()["new"]


def test_room_on_a_node_that_kube_scheduler_keeps_refusing_stops_counting():
    pool = full()
    pool.offers = lambda spec, node: node == "a"
    pool.submit("new", gpu=60)
    pool.add_node("b", cards("b", 80))
    assert not pool.needs()
    pool.run(NEW_SECONDS)
    assert pool.cards_lacking() == 0.6


def test_the_count_is_bounded_and_leaves_room_for_other_kinds():
    pool = Pool()
    pool.many("many", MAX_ALIKE + 5, gpu=100)
    pool.submit("other", gpu=50)
    uids = {it.pod.uid for it in pool.needs()}
    assert len(uids) == MAX_ALIKE + 1
    assert "other" in uids


def test_a_gang_lacks_only_what_the_busy_nodes_cannot_hold():
    pool = Pool(a=EIGHT)
    put(pool, "old", "a", 0, 1)
    pool.gang("g", 14, gpu=100)
    assert pool.cards_lacking() == 8


def test_a_gang_counts_an_idle_node_in_until_all_of_its_nodes_have_cards():
    pool = Pool(a=EIGHT)
    pool.gang("g", 12, memory="50Gi")
    assert pool.cards_lacking() == 12
    pool.start_node("b", EIGHT)
    assert not pool.needs()


def test_a_gang_is_counted_on_the_smallest_idle_card():
    pool = Pool(large=[80], small=[40] * 8)
    put(pool, "old", "large", 0)
    pool.gang("g", 10, memory="25Gi")
    assert pool.cards_lacking() == 10


def test_two_gangs_do_not_count_on_the_same_room():
    pool = Pool(a=EIGHT)
    put(pool, "old", "a", 0, 1, 2, 3)
    pool.gang("g", 8, gpu=100)
    pool.gang("h", 8, gpu=100)
    assert pool.cards_lacking() == 12


def test_nothing_is_asked_for_a_gang_that_lacks_members_or_would_pass_its_max():
    pool = Pool()
    pool.quotas(quota("red", most=300))
    pool.gang("few", 3, size=4, gpu=100)
    pool.gang("over", 4, team="red", gpu=100)
    pool.submit("small", team="red", gpu=300)
    assert [it.pod.uid for it in pool.needs()] == ["small"]


def test_a_gang_grows_in_the_zone_in_which_some_of_it_has_room():
    pool, zonal = Pool(), {names.GANG_TOPOLOGY: "zone"}
    pool.gang("g", 3, gpu=100, annotations=zonal)
    assert {it.domain for it in pool.needs()} == {Domain("zone", None, "default/g")}
    pool.add_node("a", cards("a", 80, 80), zone="east")
    put(pool, "old", "a", 0)
    assert [it.domain for it in pool.needs()] == [Domain("zone", "east", "default/g")] * 2


def test_gangs_that_wait_for_their_max_do_not_keep_others_from_being_counted():
    pool = full()
    pool.quotas(quota("red", most=100))
    for gang in range(MAX_GANGS + 1):
        pool.gang(f"over{gang}", 2, team="red", gpu=100)
    pool.gang("last", 2, gpu=100)
    assert pool.cards_lacking() == 2


def test_members_beyond_the_minimum_are_asked_for_as_far_as_the_max_allows():
    pool = full()
    pool.quotas(quota("red", most=300))
    pool.gang("g", 6, size=2, team="red", gpu=100)
    assert pool.cards_lacking() == 3
    pool.start_node("b", EIGHT)
    assert not pool.needs()
