"""Replicas, MIG instances and MPS shares are charged to teams as their part of a card."""

from collections import Counter
from fractions import Fraction

import pytest
from msgspec.structs import replace

from gpuslice.domain import names
from gpuslice.domain.card_models import MODELS
from gpuslice.domain.inventory import Gpu, Inventory, Mode, Part
from gpuslice.domain.node_rules import NodeTraits
from gpuslice.domain.quantity import GI, MI
from gpuslice.domain.quota_entries import read_entries
from gpuslice.domain.reasons import Reason
from gpuslice.domain.sharing.annotations import PARTITIONING_LABEL
from gpuslice.domain.sharing.portions import portion_of
from gpuslice.domain.team_quota import CARDS
from gpuslice.scheduling.actions import Clear
from gpuslice.scheduling.placing.clearances import PARTITIONING_SECONDS
from tests.scheduling.play import Play, quota
from tests.stack import cards

SEVENTH, HALF, SHARE = "nvidia.com/mig-1g.10gb", "nvidia.com/mig-3g.40gb", "nvidia.com/gpu-20gb"
REPLICA = names.NVIDIA_GPU


class Cut(Play):
    """With kube-scheduler's count of each node's resources."""

    def __init__(self, **sizes_by_node):
        super().__init__(**sizes_by_node)
        self.has, self.offers = {}, self._has_free

    def add_cut(self, name, has, *, count=2, replicas=0, model="A100", on_demand=False):
        mode = Mode.TIME_SLICING if replicas else Mode.MIG if has else Mode.SLICES
        gpus = tuple(replace(it, mode=mode, model=model) for it in cards(name, *[80] * count))
        parts = [
            Part(resource=REPLICA, card=it.uuid, device=it.uuid, replicas=replicas) for it in gpus
        ]
        labels = {names.MODEL_LABEL: model} | ({PARTITIONING_LABEL: "hybrid"} if on_demand else {})
        self.scheduler.device_changed(
            name, Inventory(gpus=gpus, parts=(*parts,) if replicas else ())
        )
        traits = NodeTraits(name=name, labels=labels, partitions=tuple(has.items()))
        self.scheduler.node_changed(traits, (64_000, 512 * GI))
        self.has[name] = has

    def ask(self, prefix, count, resource=SEVENTH, **details):
        details = {"team": prefix.rstrip("0123456789"), resource: 1, names.GANG_MEMBER: 0} | details
        self.pods(prefix, count, **details)
        return self.run()

    def used(self, team):
        return self.scheduler.view.team(team).used.get(CARDS, 0)

    def cleared(self):
        shown = (it.clearance for uid, it in self.specs.items() if uid not in self.nodes)
        return Counter(it and it.message for it in shown)

    def _has_free(self, spec, node):
        there = (self.specs[uid].demand.partitions for uid, it in self.nodes.items() if it == node)
        wanted = sum((Counter(dict(it)) for it in (spec.demand.partitions, *there)), Counter())
        self.clashes = True
        return wanted <= Counter(self.has.get(node, {}))

    def _carry_out(self, action):
        if isinstance(action, Clear):
            spec = self.specs[action.pod.uid] = replace(action.pod, clearance=action.clearance)
            self.scheduler.track(spec, self.now)
        super()._carry_out(action)


@pytest.fixture
def play():
    return Cut()


@pytest.mark.parametrize("model", [it for it in MODELS.values() if it.mig], ids=lambda it: it.name)
def test_an_instance_is_its_slices_of_the_card_whatever_its_name_says(model):
    gpu = Gpu(uuid="A", minor=0, model=model.name, memory_bytes=(model.memory_mib - 600) * MI)
    whole = model.mig[-1]
    for it in model.mig:
        parts = Fraction(it.compute, whole.compute), Fraction(it.size, whole.size)
        assert portion_of(gpu, it.name) == parts
        assert portion_of(gpu, it.name, replicas=3).gpus == max(parts) / 3


@pytest.mark.parametrize(
    ("resource", "to_a_card"), [(SEVENTH, 7), (HALF, 2), (SHARE, 4), (REPLICA, 3)]
)
def test_a_max_of_one_card_is_a_cards_worth_and_a_higher_one_wakes_the_rest(
    play, resource, to_a_card
):
    play.add_cut("a", {resource: 2 * to_a_card}, replicas=3 * (resource == REPLICA))
    play.quotas(quota("red", 0, 100))
    assert play.ask("red", to_a_card + 1, resource) == {"red": to_a_card}
    assert play.used("red") == 100
    assert "team red is at its max (cards: 1)" in play.refusals[f"red-{to_a_card}"]
    play.quotas(quota("red", 0, 200))
    assert play.run() == {"red": to_a_card + 1}


def test_slices_and_partitions_draw_on_one_max():
    play = Cut(whole=[80, 80])
    play.add_cut("a", {HALF: 4})
    play.quotas(quota("red", 0, 100))
    play.pods("slice", 1, team="red", gpu=50)
    assert play.ask("red", 2, HALF) == {"slice": 1, "red": 1}
    play.pods("late", 1, team="red", gpu=10)
    assert "at its max" in play.refusals["late-0"]
    play.end("late-0")
    play.end("slice-0")
    assert play.run() == {"red": 2}


def test_a_pod_with_both_is_charged_for_both(play):
    play.add_cut("a", {HALF: 2}, count=1)
    play.add_node("a", (*play.scheduler.view.node("a").gpus, *cards("other", 80)))
    play.quotas(quota("red", 0, 75))
    assert play.ask("red1", 1, HALF, gpu=30) == {}
    assert play.ask("red2", 1, HALF, gpu=25) == {"red2": 1}
    assert play.used("red") == 75


def test_a_parent_and_a_cap_on_users_bound_them_too(play):
    play.add_cut("a", {HALF: 8}, count=4)
    capped = replace(quota("red"), parent="top", user_label="user", user_max={CARDS: Fraction(50)})
    play.quotas(quota("top", 0, 150), capped, replace(quota("blue"), parent="top"))
    play.ask("red", 2, HALF, labels={"user": "ann"})
    assert play.ask("blue", 3, HALF) == {"red": 1, "blue": 2}
    assert "user ann of team red is at its max" in play.refusals["red-1"]
    assert "team top is at its max" in play.refusals["blue-2"]


def test_two_pods_that_are_being_bound_do_not_both_take_the_last_of_a_max(play):
    play.add_cut("a", {HALF: 2}, count=1)
    play.add_cut("b", {HALF: 2}, count=1)
    play.quotas(quota("red", 0, 50))
    for name in ("one", "two"):
        play.submit(name, team="red", **{HALF: 1})
    scheduler, (one, two) = play.scheduler, play.specs.values()
    assert [scheduler.filter(it, ["a", "b"], 0).nodes for it in (one, two)] == [["a", "b"]] * 2
    assert scheduler.bind(one, "a", 0) == ()
    assert "at its max" in str(scheduler.bind(two, "b", 0))


def test_whole_cards_of_another_plugin_are_not_charged(play):
    play.add_cut("shared", {REPLICA: 4}, count=1, replicas=4)
    play.add_cut("theirs", {REPLICA: 2})
    play.scheduler.device_changed("theirs", None)
    play.quotas(quota("red", 0, 25))
    play.ask("red", 5, REPLICA)
    assert (play.nodes_of("red"), play.used("red")) == ({"shared": 1, "theirs": 2}, 25)


def test_replicas_are_spread_over_nodes(play):
    play.add_cut("a", {REPLICA: 8}, replicas=4)
    play.add_cut("b", {REPLICA: 4}, count=1, replicas=4)
    play.ask("red", 3, REPLICA)
    assert play.nodes_of("red") == {"a": 2, "b": 1}


def test_a_max_on_a_profile_holds_and_a_min_on_one_is_named(play):
    play.add_cut("a", {SEVENTH: 7, HALF: 2})
    limited = quota("red", {SEVENTH: 1}, {f"requests.{SEVENTH}": 2})
    play.quotas(limited)
    play.ask("red1", 3)
    assert play.ask("red2", 2, HALF) == {"red1": 2, "red2": 2}
    assert f"at its max ({SEVENTH} partitions: 2)" in play.refusals["red1-2"]
    assert (limited.min, limited.ignored) == ({}, (f"a min of {SEVENTH}",))
    assert limited.status_used(play.scheduler.view.team("red").used)[SEVENTH] == "2"
    assert read_entries("red", [], {}, {SEVENTH: "few"}).quota.max == dict.fromkeys(limited.max, 0)


def test_a_freed_partition_goes_to_the_team_whose_turn_it_is(play):
    play.add_cut("a", {HALF: 4})
    play.quotas(quota("red"), quota("blue"))
    play.ask("red", 6, HALF)
    play.ask("blue", 2, HALF)
    assert play.scheduler.view.fair_shares()["blue"] == pytest.approx(100)
    play.end("red-0")
    assert play.run() == {"red": 3, "blue": 1}


def test_borrowed_partitions_are_reclaimed_down_to_the_min_and_stay_reclaimed(play):
    for node in "ab":
        play.add_cut(node, {HALF: 2}, count=1)
    play.add_cut("other", {SEVENTH: 7}, count=1)
    play.quotas(quota("red", 100), quota("blue", 150))
    play.replaces = True
    play.ask("red1", 4, HALF, priority=9)
    play.ask("red2", 1)
    play.ask("blue", 3, HALF)
    assert play.run(120) == {"red1": 2, "red2": 1, "blue": 2}
    assert play.reasons == dict.fromkeys(["red1-2", "red1-3"], Reason.RECLAIMED)


def test_a_team_far_over_its_fair_share_gives_partitions_back(play):
    play.add_cut("a", {HALF: 8}, count=4)
    play.quotas(quota("red"), quota("blue"))
    play.replaces = True
    play.ask("red", 8, HALF)
    play.ask("blue", 8, HALF)
    assert play.run(400) == {"red": 4, "blue": 4}


def test_borrowed_partitions_put_a_teams_slices_at_stake():
    play = Cut(whole=[80])
    play.add_cut("a", {HALF: 2}, count=1)
    play.quotas(quota("red", 100), quota("blue", 100))
    play.pods("slice", 1, team="red", gpu=100)
    play.ask("red", 2, HALF)
    play.pods("blue", 1, team="blue", gpu=100)
    assert play.run(10) == {"red": 2, "blue": 1}


def test_priority_takes_no_partition_from_another_team(play):
    play.add_cut("a", {HALF: 2}, count=1)
    play.quotas(quota("red", 100), quota("blue"))
    play.ask("red", 2, HALF)
    play.ask("blue", 1, HALF, priority=9)
    assert play.scheduler.preempt(play.specs["blue-0"], {"a": frozenset(["red-0"])}, play.now) == []
    assert play.run(10) == {"red": 2}
    play.ask("red1", 1, HALF, priority=9)
    assert play.run(10) == {"red": 1, "red1": 1}


def test_a_gang_of_them_starts_whole_within_its_max(play):
    for index in range(40):
        play.add_node(f"plain{index}", ())
    play.add_cut("z", {HALF: 4})
    play.quotas(quota("red", 0, 100))
    play.gang("red", 3, team="red", **{HALF: 1})
    assert play.run() == {}
    play.quotas(quota("red", 0, 150))
    assert play.run() == {"red": 3}


def test_cards_are_partitioned_for_only_as_many_pods_as_the_max_allows(play):
    play.add_cut("a", {}, count=8, on_demand=True)
    play.quotas(quota("red", 0, 150))
    play.add_node("whole", cards("whole", 80))
    play.pods("slice", 1, team="red", gpu=50)
    play.ask("red", 5, HALF)
    assert play.cleared() == {
        "its team has room for it": 2,
        "team red is at its max (cards: 1.5)": 3,
    }
    play.end("slice-0")
    play.run()
    assert play.cleared()["its team has room for it"] == 3
    play.quotas()
    play.run()
    assert play.cleared() == {"its team has room for it": 5}


def test_a_max_on_a_model_keeps_those_cards_from_being_partitioned(play):
    for model in ("A100", "H100"):
        play.add_cut(model.lower(), {}, model=model, on_demand=True)
    play.quotas(quota("red", most={"h100.model.gpuslice.io/gpu": 0}))
    play.ask("red", 1)
    assert [*map(play.specs["red-0"].clearance.covers, (None, "A100", "H100"))] == [
        True,
        True,
        False,
    ]


def test_nobody_is_evicted_while_a_card_may_yet_be_partitioned(play):
    play.add_cut("a", {HALF: 2}, on_demand=True)
    play.quotas(quota("red"), quota("blue", 100))
    play.ask("red", 2, HALF)
    play.ask("blue", 1, HALF)
    assert play.run(PARTITIONING_SECONDS - 10) == {"red": 2}
    assert play.run(20) == {"red": 1, "blue": 1}
