import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path

import pytest

from gpuslice.sim.cluster import Child
from tests.support.standin_mps import StandInMps


@pytest.fixture
def mps(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Iterator[StandInMps]:
    stand_in = StandInMps(tmp_path / "nvidia-bin")
    monkeypatch.setenv("PATH", f"{stand_in.directory}:{os.environ['PATH']}")
    yield stand_in
    stand_in.kill_daemons()


@pytest.fixture
def start_supervisor(mps: StandInMps, tmp_path: Path) -> Iterator[Callable[[Path], Child]]:
    def start(state_dir: Path) -> Child:
        command = [sys.executable, "-m", "gpuslice", "mps-daemon", f"--state-dir={state_dir}"]
        child = Child(command, tmp_path / "mps-daemon.log")
        cleanup.callback(child.kill)
        return child

    with ExitStack() as cleanup:
        yield start
