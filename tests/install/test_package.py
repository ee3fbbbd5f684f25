"""What a tag publishes, from the script that the release workflow runs."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import yaml

from gpuslice.sim.cluster import ensure_binaries
from tests.install.chart import CHART, containers_of, helm

VERSION = tomllib.loads((CHART.parent / "pyproject.toml").read_text())["project"]["version"]
IMAGE = "registry.example/owner/name"


def package(tag, directory):
    path = f"{Path(sys.executable).parent}:{ensure_binaries()}:{os.environ['PATH']}"
    command = [CHART.parent / ".ci" / "package", tag, IMAGE, directory]
    environment = os.environ | {"PATH": path}
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


def test_a_tag_that_is_not_the_version_is_refused(tmp_path):
    done = package(f"v{VERSION}.1", tmp_path)
    assert done.returncode == 1 and f"whose tag is v{VERSION}" in done.stderr
    assert list(tmp_path.iterdir()) == []


def test_the_chart_pulls_the_image_of_its_own_release(tmp_path):
    done, files = package(f"v{VERSION}", tmp_path), tmp_path / "files"
    assert done.returncode == 0, done.stderr
    sums = subprocess.check_output(["sha256sum", "--check", "SHA256SUMS"], cwd=files, text=True)
    assert f"gpuslice-{VERSION}-py3-none-any.whl: OK" in sums
    text = helm("template", files / f"gpuslice-{VERSION}.tgz", "--kube-version=1.34.3")
    workloads = (it for it in yaml.safe_load_all(text) if it and "template" in it.get("spec", {}))
    images = {it["image"] for each in workloads for it in containers_of(each)}
    assert {it for it in images if "gpuslice" in it or IMAGE in it} == {f"{IMAGE}:{VERSION}"}
