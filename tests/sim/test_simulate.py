import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from gpuslice.cli import app
from gpuslice.domain.errors import UserError
from gpuslice.sim.fill.comparison import POLICIES, simulate_policy
from gpuslice.sim.workload.csv_trace import read_trace
from gpuslice.sim.workload.trace import Trace, TraceNode, TracePod

TRACES = Path(__file__).parents[3] / "shared" / "traces"
NODES = [TraceNode(name=name, gpus=2, cpu_millis=8_000, model=name) for name in "AB"]


def run(*flags: str) -> str:
    return CliRunner().invoke(app, ["simulate", *flags], catch_exceptions=False).stdout


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize(
    ("pod", "allocation", "first_failure"),
    [
        (TracePod(gpus=1, core=50, memory=50), 100, 112.5),
        (TracePod(gpus=1, core=60, memory=60), 60, 75),
        (TracePod(gpus=1, core=20, memory=60), 40, 50),
        (TracePod(gpus=1, core=100, memory=100, cpu_millis=5_000), 50, 75),
        (TracePod(gpus=1, core=100, memory=100, models=frozenset("A")), 50, 75),
        (TracePod(gpus=4, core=100, memory=100), 0, 100),
    ],
)
def test_cases_that_can_be_worked_out_by_hand(
    policy: str, pod: TracePod, allocation: float, first_failure: float
) -> None:
    summary = simulate_policy(Trace(NODES, [pod]), policy, load=1.5, seeds=[0])
    assert summary.gpu_allocation_percent == allocation
    assert [size.first_failure_load_percent for size in summary.sizes] == [first_failure]


def test_departures_make_room_again() -> None:
    trace = Trace(NODES, [TracePod(gpus=1, core=50, memory=50, cpu_millis=2_000)])
    summary = simulate_policy(trace, "tight", load=1.0, seeds=[0], turnovers=10)
    assert summary.gpu_allocation_percent == 100
    assert [(size.arrived, size.placed) for size in summary.sizes] == [(40, 40)]


def test_a_run_that_would_never_end_is_refused() -> None:
    trace = Trace([TraceNode(name="", gpus=64)] * 1_000, [TracePod(gpus=1, core=1, memory=1)])
    with pytest.raises(UserError, match="the limit is"):
        simulate_policy(trace, "tight", load=1.0, seeds=[0])


def test_json_for_one_policy_is_one_object_and_repeats_with_its_seed() -> None:
    first, again, other = (run("--load=0.2", f"--seed={seed}", "-ojson") for seed in (1, 1, 2))
    assert json.loads(first)["gpu_allocation_percent"] == pytest.approx(20, abs=0.5)
    assert first == again
    assert json.loads(first)["sizes"] != json.loads(other)["sizes"]


def test_policies_are_compared_in_a_table_and_a_plot(tmp_path: Path) -> None:
    table = run("--load=0.2", "--policy=all", f"--plot={tmp_path / 'plot.svg'}")
    assert list(POLICIES) in [line.split() for line in table.splitlines()]
    assert "8-GPU pods placed" in table
    assert all(policy in (tmp_path / "plot.svg").read_text() for policy in POLICIES)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--load=100", "1.0 means 100%"),
        ("--load=nan", "--load must be"),
        ("--turnovers=0", "--turnovers must be"),
        ("--policy=worst", "'worst' is not one of tight"),
        ("--nodes=nodes.csv", "give both"),
        ("--plot=plot.txt", "should end in"),
    ],
)
def test_bad_flags_are_named(flag: str, message: str) -> None:
    with pytest.raises(UserError, match=message):
        run(flag)


@pytest.mark.skipif(not TRACES.is_dir(), reason="the openb trace is not beside the checkout")
@pytest.mark.parametrize(
    ("policy", "least", "most"),
    [("best-fit", 92.56, 93.16), ("fgd", 94.93, 95.53), ("tight", 95.9, 96.4)],
)
def test_the_openb_trace_packs_as_published(policy: str, least: float, most: float) -> None:
    trace = read_trace(
        TRACES / "openb_node_list_gpu_node.csv", TRACES / "openb_pod_list_default.csv"
    )
    assert (
        least <= simulate_policy(trace, policy, load=1.0, seeds=[42]).gpu_allocation_percent <= most
    )
