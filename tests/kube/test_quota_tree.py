"""Koordinator's quotas and KAI's Queues as a tree, and what holds when it is written wrongly."""

import json

import pytest

from gpuslice.domain import names
from gpuslice.domain.team_tree import BOUNDLESS, HELD, MAX_DEPTH, top_promises
from gpuslice.kube.elastic_quotas import ELASTIC_QUOTAS, KOORDINATOR, QUEUES
from gpuslice.kube.quota_teams import resolve
from tests.kube.test_elastic_quotas import H100, said
from tests.support.quotas import KOORDINATORS, koordinators, queue, stored

CARDS = names.NVIDIA_GPU


def by_name(*quotas):
    return {each.metadata.name: each for each in resolve(quotas)}


def limits(each):
    return said(each.quota.min), said(each.quota.max)


def annotated(**annotations):
    keys = {f"gpuslice.io/{key.replace('_', '-')}": it for key, it in annotations.items()}
    return stored(ELASTIC_QUOTAS, "gpus", {"max": {CARDS: 8}}, "red", annotations=keys)


def test_koordinators_quotas_mean_what_they_do_there():
    weight = {names.SHARED_WEIGHT: '{"cpu":"4","nvidia.com/gpu":"3"}'}
    found = by_name(
        koordinators("lab", 4, 8, parent="koordinator-root-quota", is_parent=True),
        koordinators("one", 1, 6, parent="lab", annotations={names.QUOTA_NAMESPACES: '["a","b"]'}),
        koordinators("two", 2, 8, parent="lab", namespace="two", annotations=weight),
        koordinators("koordinator-root-quota", 0, 1, is_parent=True),
    )
    assert found.pop("koordinator-root-quota").quota is None
    assert not any(it.problem or it.unheeded or not it.quota.nameable for it in found.values())
    assert {it.name: (it.parent, it.namespaces, said(it.weight)) for it in in_force(found)} == {
        "lab": ("", (), {"cards": "8"}),
        "one": ("lab", ("a", "b"), {"cards": "6"}),
        "two": ("lab", ("two",), {"cards": "3"}),
    }


def in_force(found):
    return [each.quota for each in found.values() if each.quota]


@pytest.mark.parametrize("text", ['{"cpu": 5}', '{"nvidia.com/gpu": "0"}', "", "heavy"])
def test_a_weight_that_says_nothing_of_gpus_leaves_the_max(text):
    found = koordinators("one", 1, 6, annotations={names.SHARED_WEIGHT: text})
    assert said(found.quota.weight) == {"cards": "6"} and bool(found.problem) == (text == "heavy")


def test_a_tree_that_is_only_about_cpus_makes_no_teams():
    of_cpus = stored(KOORDINATOR, "koordinator-system-quota", {"max": {"cpu": 4}})
    assert not in_force(by_name(of_cpus))
    assert len(in_force(by_name(of_cpus, koordinators("one", 1, 2)))) == 2


def test_a_namespace_goes_to_its_own_quota_then_its_namesake_and_then_a_list():
    listing = koordinators("a", 1, 2, annotations={names.QUOTA_NAMESPACES: '["red"]'})
    namesake = koordinators("red", 1, 2, namespace="red")
    found = by_name(listing, namesake)
    assert (found["red"].quota.namespaces, found["a"].quota.namespaces) == (("red",), ())
    assert found["a"].quota.is_open_to("red", has_team=True)
    assert not found["a"].quota.is_open_to("blue", has_team=False)
    assert by_name(listing, annotated())["gpus"].quota.namespaces == ("red",)


def test_an_unreadable_list_of_namespaces_keeps_the_last_good_one_and_opens_nothing():
    good = koordinators("one", 1, 2, annotations={names.QUOTA_NAMESPACES: '["a"]'})
    wrong = {names.QUOTA_NAMESPACES: '["A"]'}
    kept = koordinators("one", 1, 2, annotations=wrong | {names.LAST_GOOD: good.record})
    assert kept.quota == good.quota and kept.problem.endswith("last good version stays in force")
    assert not koordinators("one", 1, 2, annotations=wrong).quota.is_open_to("b", has_team=False)


def test_what_has_no_effect_here_is_named():
    labels = {f"{KOORDINATORS}allow-lent-resource": "false", f"{KOORDINATORS}tree-id": "t"}
    annotations = {f"{KOORDINATORS}runtime": "{}", names.QUOTA_PARENT: "a", "gpuslice.io/open": ""}
    found = stored(KOORDINATOR, "one", {"max": {}, "mim": {}}, "red", labels, annotations)
    assert found.unheeded == (
        "spec.mim",
        *(f"label {it}" for it in labels),
        "annotation gpuslice.io/open",
        f"annotation {names.QUOTA_PARENT}",
    )
    resources = {"cpu": {"quota": 0, "limit": -1}, "memory": {"limit": 9}, "gpu": {"limits": 1}}
    spec = {"displayName": "One", "priority": 200, "resources": resources}
    assert stored(QUEUES, "one", spec).unheeded == (
        "spec.priority",
        "spec.resources.memory",
        "spec.resources.gpu.limits",
    )


@pytest.mark.parametrize(
    ("gpu", "least", "most", "weight", "problem"),
    [
        ({"quota": 0.7, "limit": 2, "overQuotaWeight": 3}, 70, 200, 300, ""),
        ({"quota": 2, "limit": -1}, 200, None, 0, ""),
        ({"quota": -1, "limit": -1}, BOUNDLESS, None, 0, ""),
        ({"quota": -1, "limit": 4}, 400, 400, 0, ""),
        ({}, 0, 0, 0, ""),
        ({"quota": 1}, 0, 0, 0, "above its limit (0 when none is written)"),
        ({"quota": 1, "limit": "lots"}, 0, 0, 0, "limit is 'lots'"),
        ({"quota": -2, "limit": 1, "overQuotaWeight": True}, 0, 100, 0, "quota is -2"),
        (4, 0, 0, 0, "gpu is not a mapping"),
    ],
)
def test_a_queue_means_what_it_does_in_kai(gpu, least, most, weight, problem):
    found = stored(QUEUES, "one", {"resources": {"gpu": gpu}})
    team, (unit,) = found.quota, found.quota.units
    assert (team.min[unit], team.max.get(unit), team.weight[unit]) == (least, most, weight)
    assert problem in found.problem and bool(problem) == bool(found.problem)


def test_the_longer_min_runtime_of_a_queue_passes_down_the_tree():
    found = by_name(
        queue("lab", 2, preemptMinRuntime="1m30.5s", reclaimMinRuntime="0.5h"),
        queue("one", 1, parentQueue="lab"),
        queue("two", 1, parentQueue="lab", preemptMinRuntime="0s", reclaimMinRuntime="0"),
        queue("bad", 1, reclaimMinRuntime="soon"),
    )
    runtimes = {it.name: it.min_runtime for it in in_force(found)}
    assert runtimes == {"lab": 1800, "one": 1800, "two": 0, "bad": None}
    assert "the longer counts" in found["lab"].unheeded_warning and "'soon'" in found["bad"].problem


def test_a_quota_of_one_namespace_may_hang_under_a_parent_and_is_never_one():
    labels, weight = {names.QUOTA_PARENT: "lab"}, {names.SHARED_WEIGHT: "nvidia.com/gpu: 2"}
    plain = stored(ELASTIC_QUOTAS, "gpus", {"min": {CARDS: 1}}, "red", labels, weight)
    found = by_name(plain, queue("lab", 4), queue("under", 1, parentQueue="red"))
    team = found["gpus"].quota
    assert (team.parent, said(team.weight), team.nameable) == ("lab", {"cards": "2"}, False)
    assert "red cannot be its parent" in found["under"].problem
    bare = stored(KOORDINATOR, "lab", {}, "x", {names.QUOTA_IS_PARENT: "true"})
    assert by_name(plain, bare)["gpus"].quota == team


@pytest.mark.parametrize(
    ("parents", "cause"),
    [
        ({"a": "gone"}, "its parent 'gone' does not exist"),
        ({"a": "a"}, "its parents form a cycle: a -> a"),
        ({"a": "b", "b": "a"}, "its parents form a cycle: a -> b -> a"),
        (
            {"a": "q1", **{f"q{it}": f"q{it + 1}" for it in range(1, MAX_DEPTH)}, "q8": ""},
            "it is deeper in the tree than 8 levels",
        ),
    ],
)
def test_a_team_whose_place_is_broken_keeps_its_min_and_cannot_borrow(parents, cause):
    queues = [queue(name, 2, parentQueue=parent) for name, parent in parents.items()]
    found = by_name(*queues, queue("leaf", 1, parentQueue="a"))
    assert (found["a"].problem, found["a"].quota.parent) == (f"{cause}; {HELD}", "")
    assert limits(found["a"]) == ({"cards": "2"}, {"cards": "2"})
    assert (found["leaf"].problem, found["leaf"].quota.parent) == ("", "a")


@pytest.mark.parametrize(
    ("least", "most"),
    [
        ({CARDS: 0}, {"cards": "0"}),
        ({H100: 200}, {"h100 cards": "2", "cards": "2"}),
        ({names.GPU_MEMORY: "80Gi"}, {"memory": "80Gi"}),
        ({names.GPU_CORE: 200}, {"cards of compute": "2", "cards": "2"}),
    ],
)
def test_a_held_team_is_bounded_on_every_card(least, most):
    (found,) = resolve([stored(KOORDINATOR, "a", {"min": least}, "x", {names.QUOTA_PARENT: "b"})])
    assert said(found.quota.max) == most and found.quota.max.keys() <= found.quota.units


def test_a_queue_with_no_bound_is_held_to_the_mins_under_it():
    found = by_name(queue("a", -1, parentQueue="gone"), queue("leaf", 3, parentQueue="a"))
    assert limits(found["a"]) == ({"cards": "3"}, {"cards": "3"})


def test_queues_with_no_bound_divide_what_is_left_of_their_parents_min():
    found = by_name(
        queue("lab", 8),
        *(
            queue(name, quota, parentQueue="lab")
            for name, quota in {"a": 2, "b": -1, "c": -1}.items()
        ),
        queue("d", -1, parentQueue="c"),
    )
    mins = {it.name: said(it.min)["cards"] for it in in_force(found)}
    assert mins == {"lab": "8", "a": "2", "b": "3", "c": "3", "d": "3"}


def test_a_cycle_of_thousands_is_named_in_a_line():
    found = resolve(queue(f"q{it}", 1, parentQueue=f"q{(it + 1) % 2000}") for it in range(2000))
    assert all("cycle" in it.problem and len(it.problem) < 200 for it in found)


def test_mins_are_counted_once_and_may_not_add_up_to_more_than_the_parents():
    found = by_name(
        *(queue("full", 3), queue("a", 2, parentQueue="full"), queue("b", 2, parentQueue="full")),
        *(queue("roomy", 8), queue("c", 1, parentQueue="roomy")),
        *(queue("boundless", -1), queue("d", 5, parentQueue="boundless")),
        *(stored(KOORDINATOR, "silent", {}, "x", {names.QUOTA_IS_PARENT: "true"}),),
        queue("e", 6, parentQueue="silent"),
    )
    assert {name: it.problem for name, it in found.items() if it.problem} == {
        "full": "its children's mins of cards add up to 4, above its own min of 3; "
        "every min and max stays in force"
    }
    assert limits(found["silent"]) == ({"cards": "6"}, {})
    promised = {it.name: said(it.min)["cards"] for it in top_promises(in_force(found))}
    assert promised == {"full": "4", "roomy": "8", "boundless": "5", "silent": "6"}


def test_the_later_of_two_with_one_name_still_limits_its_namespaces():
    listing = {names.QUOTA_NAMESPACES: '["b"]'}
    first, second, third = resolve(
        [
            koordinators("one", 1, 4, namespace="x"),
            koordinators("one", 2, 4, namespace="y", annotations=listing),
            koordinators("one", 2, 4, namespace="z"),
        ]
    )
    assert (first.problem, third.quota) == ("", None)
    assert second.problem == f"ElasticQuota x/one already makes a team called one; {HELD}"
    assert second.quota.name != "one" and second.quota.namespaces == ("b",)
    assert limits(second) == ({"cards": "2"}, {"cards": "2"})


@pytest.mark.parametrize(
    "text", ["a,b", " a, b,\n", "a b", "a;b", '["a", "b"]', "[a, b]", "- a\n- b # ours", "“a”, “b”"]
)
def test_namespaces_are_read_as_people_list_them(text):
    found = annotated(open_to=text)
    assert (found.quota.open_to, found.quota.nameable, found.problem) == ({"a", "b"}, True, "")


@pytest.mark.parametrize(
    ("text", "left"),
    [("a, B", {"a"}), ("team-*", set()), ("a," * 10**5, set())],
    ids=["capital", "pattern", "long"],
)
def test_a_team_is_not_open_to_what_cannot_be_read(text, left):
    found = annotated(open_to=text)
    assert found.quota.open_to == left and names.OPEN_TO in found.problem


@pytest.mark.parametrize(
    "text",
    [
        json.dumps({CARDS: 2, names.GPU_MEMORY: "80Gi"}),
        f"{CARDS}: 2\r\n{names.GPU_MEMORY}: 80Gi # a card\r\n",
        f"{{{CARDS}: '2', {names.GPU_MEMORY}: 80Gi}}",
        f"{CARDS}=2,{names.GPU_MEMORY}=80Gi",
        f"{names.GPU}:200; {names.GPU_MEMORY} = 80Gi",
    ],
)
def test_a_users_max_is_read_as_people_type_it(text):
    found = annotated(user_label=" example.com/user\n", user_max=text)
    assert said(found.quota.user_max) == {"cards": "2", "memory": "80Gi"}
    assert (found.quota.user_label, found.problem) == ("example.com/user", "")


@pytest.mark.parametrize(
    "text",
    [
        *("", "2", "gpu: 2", "cpu: 2", "[" * 5000, f"{CARDS}: two", f"{CARDS}: 1,5"),
        *(f"{CARDS}: -1", f"{names.GPU_MEMORY}: 80 Gi", f"{CARDS}: 1, {CARDS}: 9"),
    ],
)
def test_a_users_max_that_cannot_be_read_is_nothing(text):
    found = annotated(user_label="user", user_max=text)
    assert said(found.quota.user_max) == {"cards": "0"} and said(found.quota.max) == {"cards": "8"}
    assert names.USER_MAX in found.problem and found.problem.endswith("new pods wait")


@pytest.mark.parametrize("label", [{}, {"user_label": "two words"}])
def test_with_no_label_to_tell_users_apart_the_team_is_one_user(label):
    found = annotated(user_max=f"{CARDS}: 2", **label)
    assert found.quota.user_label and found.problem.endswith("counts as one user")
