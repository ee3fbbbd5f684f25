"""A gang requires one level of the topology and prefers others, in three spellings."""

from collections import Counter

import pytest

from gpuslice.domain import names
from gpuslice.domain.gang import KAI, parse_membership
from gpuslice.domain.gang_topology import (
    KAI_PREFERRED,
    KAI_REQUIRED,
    KUEUE_PREFERRED,
    KUEUE_REQUIRED,
    KUEUE_SET_GROUP,
    KUEUE_WORKLOAD,
    PREFERRED_TOPOLOGY,
)
from gpuslice.domain.gang_unit import OwnerKind
from gpuslice.scheduling.actions import Report
from tests.scheduling.operators import Stage, job_spec, of_job
from tests.stack import cards

BLOCK, RACK = "example.com/block", "example.com/rack"
OURS = {names.GANG_TOPOLOGY: BLOCK, PREFERRED_TOPOLOGY: RACK}
SPELLINGS = [
    OURS,
    {KUEUE_REQUIRED: BLOCK, KUEUE_PREFERRED: RACK},
    {KAI_REQUIRED: BLOCK, KAI_PREFERRED: RACK, "kai.scheduler/topology": "cluster"},
]
JOB = "jobset.sigs.k8s.io/replicatedjob-name"


def hall(**nodes_by_rack):
    """Nodes of one card. Rack a1 is rack 1 of block a, so racks' names recur in each block."""
    play = Stage(0)
    for rack, count in nodes_by_rack.items():
        for name in (f"{rack}n{index}" for index in range(count)):
            play.add_node(name, cards(name, 80), **{BLOCK: rack[0], RACK: rack[1]})
    return play


def racks_of(play, gang):
    return Counter(node[:2] for node in play.nodes_of(gang).elements())


@pytest.mark.parametrize("spelling", SPELLINGS, ids=["ours", "kueue", "kai"])
@pytest.mark.parametrize(
    ("members", "racks"),
    [
        (2, {"a1": 2}),
        (3, {"b2": 3}),
        (4, {"b1": 4}),
        (5, {"a1": 2, "a2": 2, "a3": 1}),
        (6, {"b1": 4, "b3": 2}),
        (10, {}),
    ],
)
def test_it_takes_the_tightest_rack_or_the_fewest_of_the_tightest_block(spelling, members, racks):
    play = hall(a1=2, a2=2, a3=1, b1=4, b2=3, b3=2)
    play.gang("job", members, gpu=100, annotations=spelling)
    play.run()
    assert racks_of(play, "job") == racks


@pytest.mark.parametrize(
    ("members", "racks"),
    [(3, {"b1": 3}), (4, {"a1": 2, "a2": 2}), (6, {"a1": 2, "a2": 2, "b1": 2})],
)
def test_preferences_give_way_one_level_at_a_time(members, racks):
    play = hall(a1=2, a2=2, b1=3)
    play.gang("job", members, gpu=100, annotations={PREFERRED_TOPOLOGY: f"{BLOCK}, {RACK}"})
    play.run()
    assert racks_of(play, "job") == racks


def test_a_node_without_a_preferred_label_comes_last():
    play = hall(a1=2, a2=1)
    play.add_node("loose", cards("loose", *[80] * 8))
    play.gang("job", 4, gpu=100, annotations={PREFERRED_TOPOLOGY: RACK})
    play.run()
    assert racks_of(play, "job") == {"a1": 2, "a2": 1, "lo": 1}


def test_members_of_several_shapes_and_later_ones_share_the_rack():
    play = hall(a1=2, a2=3, a3=5)
    play.gang("job", 2, size=4, gpu=100, annotations=OURS)
    play.gang("job", 2, size=4, start=2, gpu=90, annotations=OURS)
    play.run()
    play.gang("job", 2, size=4, start=4, gpu=100, annotations=OURS)
    play.run()
    assert racks_of(play, "job") == {"a3": 5, "a1": 1}


def test_a_member_on_a_node_with_no_rack_keeps_the_rest_in_its_block():
    play = hall(b1=2)
    play.add_node("a-", cards("a-", 80, 80), **{BLOCK: "a"})
    play.gang("job", 1, gpu=100, annotations=OURS, spec={"nodeSelector": {BLOCK: "a"}})
    play.run()
    play.gang("job", 2, size=1, start=1, gpu=100, annotations=OURS)
    play.run()
    assert racks_of(play, "job") == {"a-": 2}


def test_nobody_is_evicted_for_a_preference():
    play = hall(a1=2, a2=1)
    play.pods("low", 1, gpu=100, spec={"nodeSelector": {RACK: "1"}})
    play.gang("job", 2, gpu=100, priority=10, annotations=OURS)
    assert (play.run(), play.evicted) == ({"low": 1, "job": 2}, [])


@pytest.mark.parametrize(
    ("more", "racks"),
    [({}, {"a1": 2, "a2": 4}), ({KUEUE_SET_GROUP: "all"}, {"a3": 6})],
    ids=["each", "grouped"],
)
def test_kueues_requirement_is_about_each_pod_set(more, racks):
    play = hall(a1=2, a2=4, a3=6)
    play.add_node("cpu", ())
    details = {"size": 7, "gpu": 100, "annotations": {KUEUE_REQUIRED: RACK} | more}
    # Two Jobs of one template, and one of another.
    for start, template in ((0, "prefill"), (2, "prefill"), (4, "decode")):
        play.gang("job", 2, start=start, owner=f"j{start}", labels={JOB: template}, **details)
    play.gang("job", 1, size=7, start=6, spec={"nodeSelector": {"kubernetes.io/hostname": "cpu"}})
    play.run()
    assert racks_of(play, "job") == racks | {"cp": 1}


@pytest.mark.parametrize("where", ["pod-group", "workload"])
@pytest.mark.parametrize(
    ("members", "own", "racks"),
    [(3, {}, {"b2": 3}), (8, {}, {}), (3, {PREFERRED_TOPOLOGY: BLOCK}, {"a1": 2, "a2": 1})],
)
def test_kais_levels_count_where_kai_reads_them_unless_the_template_has_its_own(
    where, members, own, racks
):
    play, group, stated = hall(a1=2, a2=1, b1=4, b2=3), {"minMember": members}, {}
    if where == "pod-group":
        levels = {"requiredTopologyLevel": BLOCK, "preferredTopologyLevel": RACK}
        group["topologyConstraint"] = levels
    else:
        stated = SPELLINGS[2]
    play.add(*(of_job(f"job-{it}", "job", {"pod-group-name": "g"} | own) for it in range(members)))
    play.put(OwnerKind.JOB, "job", job_spec(members, {}), annotations=stated)
    play.put(KAI, "g", group)
    play.run()
    assert racks_of(play, "job") == racks


def test_a_level_that_is_taken_off_the_workload_no_longer_holds():
    play = hall(a1=1, b1=1)
    play.put(OwnerKind.JOB, "job", job_spec(2), annotations={KAI_REQUIRED: "blok"})
    play.add(of_job("job-0", "job"), of_job("job-1", "job"))
    assert play.run() == {} and f"did you mean {BLOCK}" in play.refusals["job-0"]
    play.put(OwnerKind.JOB, "job", job_spec(2))
    assert play.run() == {"job": 2}


@pytest.mark.parametrize(
    ("key", "more", "is_named"),
    [
        ("kueue.x-k8s.io/podset-slice-size", {}, True),
        ("kueue.x-k8s.io/podset-slice-size", {KUEUE_WORKLOAD: "job-1f3"}, False),
        ("kai.scheduler/segment-size", {}, True),
    ],
)
def test_annotations_that_divide_a_gang_are_named_when_it_binds(key, more, is_named):
    play, actions = hall(a1=2), []
    play.gang("job", 2, gpu=100, annotations={key: "1"} | more)
    carry_out, play._carry_out = play._carry_out, lambda it: (actions.append(it), carry_out(it))
    assert play.run() == {"job": 2}
    (report,) = (it for it in actions if type(it) is Report)
    assert report.note == f"gpuslice does not heed its {key}" * is_named


def test_a_pod_that_kueue_has_placed_goes_where_kueue_says():
    play = hall(a1=1, a2=1)
    play.gang("job", 2, gpu=100, annotations={KUEUE_REQUIRED: RACK, KUEUE_WORKLOAD: "job-1f3"})
    assert play.run() == {"job": 2}


@pytest.mark.parametrize("name", [names.GANG_TOPOLOGY, KUEUE_REQUIRED, KAI_REQUIRED])
def test_a_required_key_that_no_node_has_is_named_until_one_has_it(name):
    play = hall(a1=2)
    play.gang("job", 2, gpu=100, annotations={name: "rak"})
    assert play.run() == {}
    assert play.refusals["job-1"].endswith(
        f"no node has the label rak that its topology requires (did you mean {RACK}?)"
    )
    play.add_node("new", cards("new", 80, 80), rak="1")
    assert play.run() == {"job": 2}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        (PREFERRED_TOPOLOGY, "a,,b"),
        (PREFERRED_TOPOLOGY, ",".join("abcdefghi")),
        (KUEUE_REQUIRED, "a,b"),
        (KAI_PREFERRED, "rack=1"),
    ],
)
def test_what_is_no_key_is_refused(name, value):
    stated = {names.GANG_NAME: "job", names.GANG_SIZE: "2", name: value}
    error = parse_membership("ns", {}, stated).error
    assert name in error and "is not the key of a node label" in error
