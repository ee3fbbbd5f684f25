"""`gpuslice agent` as a process."""

import subprocess
import sys
from pathlib import Path

import pytest

from gpuslice.sim.cluster import Child, ControlPlane
from tests.agent.standin import StandIn
from tests.support.cluster import DEVICES, NODES


@pytest.fixture
def command(control_plane: ControlPlane, socket_dir: Path) -> list[str]:
    flags = ["--kubeconfig", str(control_plane.kubeconfig), "--kubelet-dir", str(socket_dir)]
    return [sys.executable, "-m", "gpuslice", "agent", "--node-name", "node", *flags]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--simulate", "a100"], "is not MODEL:COUNT"),
        (["--node-name", "My Node"], "is not a node name"),
        (["--device-list-strategy", "envvar,cdi"], "'cdi' is not one of envvar"),
        (["--cdi-kind", "gpu"], "is not VENDOR/CLASS"),
        (["--isolation", "hami"], "'hami' is not one of auto, none, mps, hami-core"),
        (["--isolation", "mps", "--config", "c.yaml"], "takes no --config"),
        (["--memory-overcommit", "0.5"], "is not a factor from 1 to 10"),
        (["--platform", "eks"], "'eks' is not one of auto, gpu-operator"),
        (["--platform", "gke"], "needs --host-root"),
        (["--host-root", "/no/such"], "is not a directory"),
        (["--unified-memory", "96"], "write it as 96Gi"),
        (["--dev-root", "driver"], "is not an absolute path"),
    ],
)
def test_a_bad_flag_gets_one_line(command: list[str], flags: list[str], message: str) -> None:
    result = subprocess.run([*command, *flags], capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert message in line


def test_a_missing_isolation_library_stops_it(command: list[str], tmp_path: Path) -> None:
    flags = [
        "--simulate=t4:1",
        "--isolation=hami-core",
        f"--isolation-library={tmp_path}/absent.so",
    ]
    result = subprocess.run([*command, *flags], capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    assert "absent.so: No such file or directory; install it" in result.stderr.splitlines()[-1]


def test_without_simulate_it_loads_nvml_and_sigterm_ends_it_cleanly(
    control_plane: ControlPlane, command: list[str], nvml: StandIn, tmp_path: Path
) -> None:
    control_plane.admin.create(NODES, {"metadata": {"name": "node"}})
    with Child(command, tmp_path / "agent.log", {"LD_LIBRARY_PATH": str(nvml.directory)}) as agent:
        agent.wait_until(lambda: "Device created" in agent.output())
        assert agent.stop() == 0
    # A fresh copy of the stand-in library has no cards, and none is made up.
    assert control_plane.admin.get(f"{DEVICES}/node")["spec"]["devices"] == []
    assert "warning" not in agent.output()
