"""Flags, printed data and chart values. A later release may add to them, and loses none."""

import json

import pytest
import typer
import yaml

from gpuslice.cli import app
from tests.compat.release import SAMPLES, lost, parameters_of, sample
from tests.install.chart import CHART, helm

# The reference promises the fields, and not the wording in them.
PROSE = ("subject", "summary", "asksFor", "reason", "advice", "problem", "fix")
# What the default policy's placements decide. A release may place better, so these keep their type.
PLACED = (
    "gpu_allocation_percent",
    "gpu_allocation_percent_by_seed",
    "eight_gpu_pods_placed_percent",
    "placed",
    "first_failure_load_percent",
    "allocation_percent_by_load",
)
# In points. The sample's two seeds of one run are twice this apart.
SEED_NOISE = 0.5


def test_every_command_keeps_its_flags_and_their_defaults():
    root = typer.main.get_command(app)
    now = {name: parameters_of(each) for name, each in {"": root, **root.commands}.items()}
    assert sorted(lost(sample("commands.json"), now)) == [
        # All on purpose. Without --host-root, which 0.1.0 lacked, auto means envvar.
        "$.agent.--device-list-strategy.default was 'envvar', and is 'auto'",
        "$.agent.--ignore-xids.default was '13,31,43,45,68,109', "
        "and is '13,31,43,45,63,68,92,109,121,137'",
        "$.agent.--isolation.default was 'none', and is 'auto'",
        "$.explain.--filename.repeats was False, and is True",
        "$.explain.-f.repeats was False, and is True",
    ]


def test_the_chart_keeps_its_values_and_their_defaults():
    old, new = (yaml.safe_load((each / "values.yaml").read_text()) for each in (SAMPLES, CHART))
    assert sorted(lost(old, new)) == [
        "$.agent.deviceListStrategy was 'envvar', and is 'auto'",
        "$.agent.isolation was 'none', and is 'auto'",
    ]
    assert helm(
        "template", "gpuslice", CHART, "--kube-version=1.34.3", "-f", SAMPLES / "values.yaml"
    )


@pytest.mark.parametrize("flags", sample("simulate.json"))
def test_simulate_gives_the_same_figures_for_a_seed(gpuslice, flags):
    printed = json.loads(gpuslice("simulate", *flags.split(), "-ojson").out)
    runs = (
        each if isinstance(each, list) else [each]
        for each in (sample("simulate.json")[flags], printed)
    )
    assert type(printed) is type(sample("simulate.json")[flags])
    for old, new in zip(*runs, strict=True):
        if old["policy"] != "tight":
            assert sorted(lost(old, new)) == []
            continue
        for size in (*old["sizes"], *new["sizes"]):
            # Null if every such pod was placed.
            size["first_failure_load_percent"] = size["first_failure_load_percent"] or 0.0
        assert lost(old, new, PLACED) == []
        assert len(new["gpu_allocation_percent_by_seed"]) == len(old["seeds"])
        assert new["gpu_allocation_percent"] >= old["gpu_allocation_percent"] - SEED_NOISE
        for load, allocation in old["allocation_percent_by_load"].items():
            assert new["allocation_percent_by_load"][load] >= allocation - SEED_NOISE


def test_timeslicing_prints_the_same_config(gpuslice):
    old = yaml.safe_load((SAMPLES / "timeslicing.yaml").read_text())
    assert yaml.safe_load(gpuslice("timeslicing", "--replicas=4").out) == old


@pytest.mark.parametrize("command", ["status", "explain chat", "explain waits"])
def test_reports_give_the_same_data_about_the_same_cluster(old_pods, gpuslice, command):
    printed = json.loads(gpuslice(*command.split(), "-ojson").out)
    assert lost(sample("reports.json")[command], printed, PROSE) == []


def test_doctor_keeps_its_checks_and_finds_the_same(old_pods, cluster, gpuslice):
    cluster.start_webhook()
    printed = json.loads(gpuslice("doctor", "-ojson").out)
    old, new = (
        {c["name"]: c for c in each} for each in (sample("reports.json")["doctor"], printed)
    )
    assert lost(old, new, PROSE) == []


def test_the_comparison_sees_what_is_lost_or_changed_and_allows_what_is_added():
    old = {"kept": [{"a": 1}], "text": "x"}
    assert lost(old, {"kept": [{"a": 1, "b": 2}], "text": "y", "new": 0}, ["text"]) == []
    assert lost(old, {"kept": [{}], "text": "x"}) == ["$.kept[0].a is gone"]
    assert lost(old, old | {"kept": [{"a": True}]}) == ["$.kept[0].a was 1, and is True"]
    assert lost(old, old | {"kept": []})
    assert lost(old, old | {"text": None}, ["text"])
