"""What is in force of a quota that is wrong in part."""

import json

import pytest

from gpuslice.domain import names
from gpuslice.domain.errors import UserError
from gpuslice.kube.elastic_quotas import QUOTA_KINDS, QuotaObject, read_quota
from gpuslice.kube.quota_teams import resolve
from gpuslice.kube.salvage import decode_object
from gpuslice.sim.workload.quota_file import read_quotas

COMPOSITE, PLAIN, *_ = QUOTA_KINDS
GPU, H100 = names.GPU, "h100.model.gpuslice.io/gpu"
# As it is on the quotas of running clusters.
RECORD = '{"version":1,"namespaces":[],"min":{"%s":100},"max":{"%s":"300"}}' % (GPU, GPU)  # noqa: UP031


def read(spec, annotations=None, resource=PLAIN, name="gpus", remembered=""):
    metadata = {"name": name, "namespace": "red", "annotations": annotations or {}}
    text = json.dumps({"metadata": metadata, "spec": spec})
    text = text.replace('"DEEP"', "[" * 2000 + "]" * 2000).replace('"HUGE"', "1e999")
    return read_quota(resource, decode_object(text.encode(), QuotaObject), remembered)


def said(amounts):
    return {str(unit): unit.describe(amount) for unit, amount in amounts.items()}


@pytest.mark.parametrize(
    ("spec", "least", "most"),
    [
        ({"max": {GPU: 200, "koordinator.sh/gpu-mem": "8Gi"}}, {}, {"cards": "2"}),
        ({"max": {GPU: 200, names.GPU_MEMORY: [1]}}, {}, {"cards": "2"}),
        ({"min": {GPU: "some"}, "max": {GPU: 200}}, {}, {"cards": "2"}),
        ({"min": 5, "max": {GPU: 200}}, {}, {"cards": "2"}),
        ({"min": {GPU: 300}, "max": {GPU: 200}}, {"cards": "2"}, {"cards": "2"}),
        ({"max": {GPU: 300, names.NVIDIA_GPU: 2}}, {}, {"cards": "2"}),
        ({"max": {GPU: 200}, "x": "DEEP"}, {}, {"cards": "2"}),
        ({"min": {GPU: 100, H100: -1}}, {"cards": "1"}, {}),
    ],
)
def test_a_new_quota_keeps_its_readable_entries(spec, least, most):
    found = read(spec)
    assert (said(found.quota.min), said(found.quota.max)) == (least, most)
    assert found.problem.endswith("; the rest of it stays in force") and not found.record


@pytest.mark.parametrize(
    ("spec", "most"),
    [
        ({"max": {GPU: "lots"}}, {"cards": "0"}),
        ({"max": {GPU: True}}, {"cards": "0"}),
        ({"max": {GPU: "HUGE"}}, {"cards": "0"}),
        ({"max": {GPU: "DEEP"}}, {"cards": "0"}),
        ({"max": {"koordinator.sh/gpus": 100}}, {"cards": "0"}),
        ({"max": {"koordinater.sh/gpu": 100}}, {"cards": "0"}),
        ({"max": {"nvidia.com/gpus": 1}}, {"cards": "0"}),
        ({"max": {"Nvidia.com/GPU": 1}}, {"cards": "0"}),
        ({"max": {"gpu": 1}}, {"cards": "0"}),
        ({"max": {f"example.com/r{index}": 1 for index in range(65)}}, {"cards": "0"}),
        ({"max": [GPU]}, {"cards": "0"}),
        ({"maxx": {GPU: 100}}, {"cards": "0"}),
        ({"x": "DEEP"}, {"cards": "0"}),
        ("DEEP", {"cards": "0"}),
        ("text", {"cards": "0"}),
        ({"max": {GPU: "lots", H100: 100}}, {"cards": "0", "h100 cards": "1"}),
        ({"max": {GPU: 100, H100: "lots"}}, {"cards": "1", "h100 cards": "0"}),
        ({"max": {GPU: "lots", names.GPU_CORE: 100}}, {"cards": "0", "cards of compute": "1"}),
    ],
)
def test_a_team_is_held_where_no_readable_max_bounds_it(spec, most):
    found = read(spec)
    assert said(found.quota.max) == most and found.quota.max.keys() <= found.quota.units
    assert found.problem.endswith("so new pods that need them wait") and not found.record


def test_other_projects_resources_are_no_fault():
    others = "cpu", "amd.com/gpu", "gpu.intel.com/i915", "nvidia.com/pgpu"
    others += "nvidia.com/gpu.shared", "requests.nvidia.com/vgpu"
    found = read({"max": dict.fromkeys((GPU, *others), 100)})
    assert (found.problem, set(found.quota.ignored)) == ("", set(others))


@pytest.mark.parametrize("spec", [{"max": {GPU: "lots"}}, {"max": {GPU: 900}, "x": "DEEP"}])
def test_the_last_good_version_comes_before_a_partial_reading(spec):
    assert read({"min": {GPU: 100}, "max": {GPU: "300"}}).record == RECORD
    for found in (read(spec, {names.LAST_GOOD: RECORD}), read(spec, remembered=RECORD)):
        assert (said(found.quota.max), found.record) == ({"cards": "3"}, RECORD)
        assert found.problem.endswith("the last good version stays in force")


@pytest.mark.parametrize(
    "record", ["[" * 2000, RECORD.replace('"version":1', '"version":2'), '{"max":{"cpu":4}}']
)
def test_a_record_that_gives_no_limit_leaves_the_team_held(record):
    assert said(read({"max": {GPU: "lots"}}, {names.LAST_GOOD: record}).quota.max) == {"cards": "0"}


def test_a_composite_quota_keeps_the_namespaces_that_are_readable_and_free():
    def composite(name, *namespaces):
        return read({"namespaces": namespaces, "max": {GPU: 100}}, None, COMPOSITE, name)

    written = composite("a", "x", "y"), composite("b", "y", "z"), composite("c", "z")
    first, second, third, fourth = resolve([*written, composite("d", "No Name", 7, "w")])
    assert (first.quota.namespaces, first.problem) == (("x", "y"), "")
    assert second.quota.namespaces == ("z",) and "y is already under" in second.problem
    assert third.quota is None and third.problem.endswith("red/b; this one limits nothing")
    assert fourth.quota.namespaces == ("w",) and "spec.namespaces" in fourth.problem


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("10m", 600), ("1h30m", 5400), (" 1h 30m\n", 5400), ("10 m", 600), ("90 ", 90), ("0", 0)],
)
def test_an_annotation_sets_the_min_runtime(text, seconds):
    found = read({"max": {GPU: 100}}, {names.MIN_RUNTIME: text})
    assert (found.quota.min_runtime, found.problem) == (seconds, "")
    malformed = read({"max": 1}, {names.MIN_RUNTIME: text}, remembered=found.record)
    assert malformed.quota == found.quota


@pytest.mark.parametrize("text", ["", "soon", "-5", "1.5h", "1 0", "9" * 5000, "\u0663"])
def test_a_bad_min_runtime_leaves_the_rest_in_force(text):
    found, plain = read({"max": {GPU: 100}}, {names.MIN_RUNTIME: text}), read({"max": {GPU: 100}})
    assert (found.quota, found.record) == (plain.quota, plain.record)
    assert names.MIN_RUNTIME in found.problem and found.quota.min_runtime is None


def test_an_annotation_sets_the_idle_timeout_and_a_bad_one_offers_nothing():
    good, bad = (read({"max": {GPU: 100}}, {names.IDLE_TIMEOUT: it}) for it in ("2h", "2"))
    assert (good.quota.idle_timeout, good.problem) == (7_200, "")
    assert (bad.quota.idle_timeout, bad.quota.max) == (0, good.quota.max)
    assert "has no unit" in bad.problem


def test_the_simulator_takes_the_min_runtime_and_refuses_what_a_cluster_would_bear(tmp_path):
    def simulated(runtime, most):
        annotations = {names.MIN_RUNTIME: runtime, names.LAST_GOOD: RECORD}
        metadata = {"name": "gpus", "namespace": "red", "annotations": annotations}
        quota = {"kind": "ElasticQuota", "metadata": metadata, "spec": {"max": most}}
        (tmp_path / "quotas.json").write_text(json.dumps(quota))
        return read_quotas(tmp_path / "quotas.json", {"red"})[0]

    assert simulated("10m", {GPU: 100}).min_runtime == 600
    with pytest.raises(UserError, match="'soon' is not a length of time"):
        simulated("soon", {GPU: 100})
    with pytest.raises(UserError, match=r"is not a resource; write one such as .*/gpu$"):
        simulated("10m", {GPU: 100, "koordinator.sh/gpu-mem": "8Gi"})
