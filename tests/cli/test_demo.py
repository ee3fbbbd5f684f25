"""The demo, from a built wheel, outside the checkout."""

import os
import re
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from gpuslice.sim.cluster import Child

CHECKOUT = Path(__file__).parents[2]


def processes_naming(text):
    found = []
    for file in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            found += [file.parent.name] * (text.encode() in file.read_bytes())
        except OSError:
            continue
    return found


@pytest.mark.cluster
def test_the_demo_runs_from_a_wheel_and_cleans_up_on_ctrl_c(tmp_path, monkeypatch):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=CHECKOUT, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    (tmp_path / "scratch").mkdir()
    monkeypatch.chdir(tmp_path / "scratch")
    environment = {"PYTHONPATH": str(tmp_path / "site"), "TMPDIR": str(tmp_path / "scratch")}

    command = [sys.executable, "-m", "gpuslice", "demo", "--keep"]
    with Child(command, tmp_path / "demo.log", environment) as demo:
        demo.wait_until(lambda: "get pods" in demo.output(), 180)
        said = " ".join(demo.output().split())
        assert said.count("bound to") == 6
        assert "default/notebook 30%, 12Gi" in said
        assert "needs 12Gi on one card; the largest free share is" in said
        kubeconfig, kubectl = re.search(r"KUBECONFIG=(\S+) (\S+) get pods", said).groups()
        listing = [kubectl, "--kubeconfig", kubeconfig, "--cache-dir", tmp_path, "get", "pods"]
        assert b"too-big" in subprocess.run(listing, check=True, capture_output=True).stdout
        home = str(Path(kubeconfig).parent)
        assert processes_naming(home)
        os.kill(demo.pid, signal.SIGINT)
        assert demo.wait(30) == 0
        assert processes_naming(home) == []
    assert list((tmp_path / "scratch").iterdir()) == []


def test_without_its_extra_the_demo_says_what_to_install(tmp_path):
    program = "import sys; sys.modules['rattler'] = None; from gpuslice.cli import main; main()"
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    command = [sys.executable, "-c", program, "demo"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "pip install 'gpuslice[demo]'" in result.stderr
