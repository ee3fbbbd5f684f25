"""The demo, from a built wheel, outside the checkout."""

import os
import queue
import re
import shlex
import signal
import subprocess
import sys
import time
import zipfile
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

from gpuslice.sim.cluster import Child, ensure_binaries
from tests.docs import tutorial
from tests.support.browser import chromium, find_chromium

CHECKOUT = Path(__file__).parents[2]


def processes_naming(text):
    found = []
    for file in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            found += [file.parent.name] * (text.encode() in file.read_bytes())
        except OSError:
            continue
    return found


def follow_the_tutorial(run, directory):
    for name, text in tutorial.FILES.items():
        (directory / name).write_text(text)
    assert len(tutorial.STEPS) > 10
    for step in tutorial.STEPS:
        # A reader types more slowly than the scheduler and the agents act.
        deadline = time.monotonic() + (60 if step.only_reads else 0)
        while not step.shows(output := run(step.command)):
            assert time.monotonic() < deadline, f"docs/tutorial.md: $ {step.command}\n{output}"


@pytest.mark.cluster
def test_the_demo_runs_from_a_wheel_as_the_tutorial_says_and_cleans_up_on_ctrl_c(
    tmp_path, monkeypatch
):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=CHECKOUT, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    (tmp_path / "scratch").mkdir()
    monkeypatch.chdir(tmp_path / "scratch")
    environment = {"PYTHONPATH": str(tmp_path / "site"), "TMPDIR": str(tmp_path / "scratch")}
    # With these on the PATH it fetches nothing, which an empty cache shows.
    installed = f"{ensure_binaries()}:{os.defpath}"
    environment |= {"PATH": installed, "XDG_CACHE_HOME": str(tmp_path / "cache")}

    command = [sys.executable, "-m", "gpuslice", "demo", "--keep"]
    with Child(command, tmp_path / "demo.log", environment) as demo:
        demo.wait_until(lambda: "is shown here" in demo.output(), 180)
        said = " ".join(demo.output().split())
        assert said.count("bound to") == 6
        assert "default/notebook 30%, 12Gi, up to 20Gi" in said
        assert "needs 12Gi on one card; the largest free share is" in said
        assert "default/chat 0.50 50% 35% 20Gi - 17Gi -" in said
        assert "default/notebook 0.30 30% 8% 12Gi 20Gi 15Gi -" in said
        assert "on a grant of 12Gi, with a limit of 20Gi" in said
        assert "default/ranker 25%, 3.7Gi, past its idle timeout" in said
        url = re.search(r"page is at (\S+)", said)[1]
        if find_chromium():  # The page's own tests fail in CI if there is none.
            with chromium() as browser:
                tab = browser.new_page()
                tab.goto(url)
                tab.get_by_text("15Gi of 12Gi · limit 20Gi · bursting").wait_for(state="attached")
        exports = "\n".join(re.findall("export .*", demo.output()))

        def in_another_terminal(line):
            shell = ["/bin/sh", "-ec", f"{exports}\n{line}"]
            bare = {"HOME": str(tmp_path), "PATH": installed}
            bare["PYTHONPATH"] = environment["PYTHONPATH"]
            return subprocess.check_output(shell, cwd=tmp_path, env=bare, text=True)

        assert "too-big" in in_another_terminal("kubectl get pods -o wide")
        follow_the_tutorial(in_another_terminal, tmp_path)
        card = r"(?s)explain first.*30% of the compute on gpu-\d"
        demo.wait_until(lambda: re.search(card, demo.output()))
        with httpx.Client(base_url=url, trust_env=False) as page:
            demo.wait_until(lambda: '"first"' in page.get("news").text)
            for file in (CHECKOUT / "gpuslice" / "ui" / "static").iterdir():
                assert page.get(file.name).content == file.read_bytes()
        kubeconfig = re.search(r"KUBECONFIG=(\S+)", said)[1]
        home = str(Path(kubeconfig).parent)
        assert processes_naming(home)
        os.kill(demo.pid, signal.SIGINT)
        assert demo.wait(30) == 0
        assert processes_naming(home) == []
    assert list((tmp_path / "scratch").iterdir()) == []
    assert not (tmp_path / "cache").exists()


def test_without_its_extra_the_demo_says_what_to_install(tmp_path):
    program = "import sys; sys.modules['rattler'] = None; from gpuslice.cli import main; main()"
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "PATH": str(tmp_path)}
    command = [sys.executable, "-c", program, "demo"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert result.stderr.endswith(f"{shlex.quote(sys.executable)} -m pip install py-rattler\n")


@pytest.mark.parametrize("through_make", [True, False])
def test_the_closing_hint_runs_the_demo_with_keep(gpuslice, monkeypatch, through_make):
    monkeypatch.setattr("gpuslice.sim.demo.demo_cluster", lambda say: nullcontext())
    monkeypatch.setattr("gpuslice.cli.demo._tour", lambda plane: None)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(os, "isatty", lambda descriptor: False)
    monkeypatch.delenv("MAKELEVEL", raising=False)
    if through_make:
        monkeypatch.setenv("MAKELEVEL", "1")
    command = gpuslice("demo").out.rpartition("run: ")[2]
    if through_make:
        dry_run = [*command.split(), "--dry-run", "--no-print-directory"]
        command = subprocess.check_output(dry_run, cwd=CHECKOUT, text=True)
    assert command.endswith("gpuslice demo --keep\n")


@pytest.mark.parametrize(
    ("terminal", "variables", "flags", "opens"),
    [
        (True, ["DISPLAY"], [], True),
        (True, ["BROWSER"], ["--keep"], True),
        (True, ["DISPLAY"], ["--no-browser"], False),
        (True, ["DISPLAY", "CI"], [], False),
        (True, [], [], False),
        (False, ["DISPLAY"], [], False),
    ],
)
def test_it_opens_the_page_and_waits_only_for_someone_at_a_desktop(
    gpuslice, monkeypatch, tmp_path, terminal, variables, flags, opens
):
    url, opened = "http://127.0.0.1:1/", queue.Queue()

    def until_the_browser_has_the_page(seconds):
        assert opened.get(timeout=30) == url
        raise KeyboardInterrupt

    plane = SimpleNamespace(admin=None, binaries=tmp_path, kubeconfig=tmp_path)
    monkeypatch.setattr("gpuslice.sim.demo.demo_cluster", lambda say: nullcontext(plane))
    monkeypatch.setattr("gpuslice.sim.demo.demo_page", lambda plane: nullcontext(url))
    monkeypatch.setattr("gpuslice.sim.demo.decided_gpu_pods", lambda admin: set())
    monkeypatch.setattr("gpuslice.cli.demo._tour", lambda plane: None)
    monkeypatch.setattr(
        "gpuslice.cli.demo.time", SimpleNamespace(sleep=until_the_browser_has_the_page)
    )
    monkeypatch.setattr("webbrowser.get", lambda: SimpleNamespace(open=opened.put))
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(os, "isatty", lambda descriptor: terminal)
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER", "CI"):
        monkeypatch.setenv(name, "set" if name in variables else "")
    result = gpuslice("demo", *flags)
    assert (result.code, url in result.out, "--keep" in result.out) == (0, opens, not opens)
