"""How gangs and quotas are spelt."""

from fractions import Fraction

import pytest

from gpuslice.domain import names
from gpuslice.domain.gang import JOINED, parse_membership
from gpuslice.domain.gang_unit import Controller
from gpuslice.domain.quantity import GI
from gpuslice.domain.quota_entries import QuotaError, parse_quota
from gpuslice.domain.team_quota import Measure, Unit


def test_one_annotation_makes_a_controllers_pods_a_gang():
    membership = parse_membership("ns", {}, {names.GANG_SIZE: " 4\n"}, Controller("train"))
    assert (membership.name, membership.minimum, membership.error) == ("ns/train", 4, "")
    assert (
        parse_membership("ns", {"app": "a"}, {names.GANG_TOPOLOGY: "rack"}, Controller("train"))
        is None
    )


def test_kueues_group_whose_pods_come_one_by_one_is_no_gang():
    annotations = {"kueue.x-k8s.io/pod-group-total-count": "3"}
    label = {"kueue.x-k8s.io/pod-group-name": "set"}
    assert parse_membership("ns", label, annotations).minimum == 3
    annotations["kueue.x-k8s.io/pod-group-fast-admission"] = "true"
    assert parse_membership("ns", label, annotations) is None


@pytest.mark.parametrize(
    ("annotations", "cause"),
    [
        *(({names.GANG_SIZE: it}, "not a number") for it in ("", "0", "-1", "2.5", "٤", "10001")),
        ({names.GANG_SIZE: "2"}, "needs the annotation gpuslice.io/gang-name"),
        ({names.GANG_NAME: "a"}, "needs the annotation gpuslice.io/gang-size"),
        ({names.GANG_NAME: "other/gang", names.GANG_SIZE: "2"}, "is not a name"),
        ({names.GANG_NAME: "a", names.GANG_SIZE: "2", names.GANG_TOPOLOGY: "a=b"}, "node label"),
        *(
            ({names.GANG_NAME: "a", names.GANG_SIZE: "2", JOINED: it}, "write JSON")
            for it in ("ns/a", '["a"]', "[" * 5_000, '["\ud800"]')
        ),
    ],
)
def test_a_gang_that_cannot_be_read_names_the_cause(annotations, cause):
    assert cause in parse_membership("ns", {}, annotations).error


@pytest.mark.parametrize(
    ("resource", "amount", "unit", "expected"),
    [
        (names.NVIDIA_GPU, "1500m", Unit(Measure.CARDS), 150),
        ("requests.kubernetes.io/gpu-core", 50, Unit(Measure.CORE_PERCENT), 50),
        ("nvidia.com/gpumem", "2048", Unit(Measure.BYTES), 2 * GI),
        ("A100.model.gpuslice.io/gpu-memory", "2Gi", Unit(Measure.BYTES, "a100"), 2 * GI),
    ],
)
def test_each_spelling_of_a_limit(resource, amount, unit, expected):
    quota = parse_quota("red", ["red"], {}, {resource: amount, "cpu": 4})
    assert (quota.max, quota.ignored) == ({unit: expected}, ("cpu",))


def test_use_is_stated_in_each_resources_own_unit():
    quota = parse_quota("red", ["red"], {names.NVIDIA_GPU: 1}, {names.GPU_MEMORY: "80Gi"})
    used = {Unit(Measure.CARDS): Fraction(100, 3), Unit(Measure.BYTES): Fraction(8 * GI)}
    assert quota.status_used(used) == {names.NVIDIA_GPU: "334m", names.GPU_MEMORY: "8Gi"}


@pytest.mark.parametrize(
    ("least", "most", "cause"),
    [
        ({names.GPU: 300}, {names.NVIDIA_GPU: 2}, "above its max"),
        ({}, {names.GPU: -1}, "negative"),
        ({}, {names.GPU_MEMORY: 80}, "is bytes"),
        ({}, {"nos.nebuly.com/gpu-memory": "80Gi"}, "plain number"),
        ({}, {"koordinator.sh/gpu-mem": "80Gi"}, "not a resource"),
        ({}, {"a100.gpuslice.io/gpu": 1}, "not a resource"),
        ({}, {names.GPU: 100, names.NVIDIA_GPU: 2}, "disagrees"),
        ({}, {f"example.com/r{index}": 1 for index in range(65)}, "limit is 64"),
    ],
)
def test_a_malformed_quota_names_the_cause(least, most, cause):
    with pytest.raises(QuotaError, match=cause):
        parse_quota("red", ["red"], least, most)
