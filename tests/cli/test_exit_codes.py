"""The exit codes that the reference states."""

import os
import signal
import sys

import pytest

from gpuslice.sim.cluster import Child, free_port
from tests.stack import cards, limits


@pytest.mark.parametrize(
    ("code", "line"),
    [
        (0, "--help"),
        (0, "--version"),
        (0, "timeslicing --replicas=2"),
        # A value of the right type, which the command refuses.
        (1, "timeslicing --replicas=1"),
        (1, "simulate --load=100"),
        (1, "simulate --policy=worst"),
        (1, "extender --listen=8888"),
        (1, "cleanup --token-resource=koordinator.sh/gpu"),
        (1, "explain"),
        (1, "explain -f absent.yaml"),
        # What the parser refuses.
        (2, ""),
        (2, "nonsense"),
        (2, "status --nonsense"),
        (2, "status -o xml"),
        (2, "timeslicing"),
        (2, "timeslicing --replicas=two"),
        (2, "simulate --seeds=0"),
        (2, "cordon node"),
        (2, "doctor --node=a"),
    ],
)
def test_command_lines(gpuslice, code, line):
    assert gpuslice(*line.split()).code == code


def test_bad_news_is_an_answer_and_only_a_fault_fails_doctor(cluster, gpuslice):
    totals = limits(gpu=100, core=100, ratio=100, shared=100, memory="16Gi")
    cluster.add_gpu_node("n", gpus=cards("n", 16), by_agent=True, totals=totals)
    cluster.submit("huge", memory="1Ti", spec={"schedulerName": "other"})
    cluster.submit("invalid", core=10, spec={"schedulerName": "other"})
    for line, code in {
        "status --unhealthy": 0,
        "explain huge": 0,
        "explain invalid": 0,
        "cordon n 0": 0,
        "cordon n gpu-9": 1,
        "status absent": 1,
        "explain absent": 1,
        "cordon n 9": 1,
        "uncordon absent 0": 1,
        "doctor": 1,
    }.items():
        assert gpuslice(*line.split()).code == code, line
    cluster.start_webhook()
    result = gpuslice("doctor")
    assert (result.code, result.out.splitlines()[-1]) == (0, "Found 1 warning.")
    assert gpuslice("cleanup", "--quiet-seconds=0").code == 0


@pytest.mark.parametrize(
    ("line", "running", "number", "code"),
    [
        ("status --watch", "No node", signal.SIGINT, 130),
        ("reconciler --listen=127.0.0.1:{port}", "listening", signal.SIGINT, 0),
        ("extender --listen=127.0.0.1:{port}", "listening", signal.SIGTERM, 0),
    ],
)
def test_a_signal_interrupts_a_tool_and_ends_a_server_well(
    cluster, tmp_path, line, running, number, code
):
    command = [sys.executable, "-m", "gpuslice", *line.format(port=free_port()).split()]
    with Child(command, tmp_path / "log") as child:
        child.wait_until(lambda: running in child.output())
        os.kill(child.pid, number)
        assert child.wait(30) == code
