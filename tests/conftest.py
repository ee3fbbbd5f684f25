"""Fixtures for tests that need a real control plane or a real node."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import pytest

from gpuslice.sim.cluster import ControlPlane
from tests.accounts import install_accounts
from tests.proxy import Proxy
from tests.stack import Stack
from tests.support.cluster import install_device_crd, wipe
from tests.support.kubelet import KubeletNode, NodeSetup, why_no_cdi, why_no_kubelet
from tests.support.versions import FEATURE_GATES, VERSIONS, new_control_plane


def pytest_report_header() -> str:
    return f"Kubernetes: {' and '.join(VERSIONS)}, with {FEATURE_GATES or 'default gates'}"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    for item in items:
        fixtures = getattr(item, "fixturenames", ())
        if "control_plane" in fixtures:
            item.add_marker(pytest.mark.cluster)
        if "start_node" in fixtures:
            item.add_marker(pytest.mark.kubelet)


@pytest.fixture(scope="session")
def shared_control_plane(tmp_path_factory: pytest.TempPathFactory) -> Iterator[ControlPlane]:
    with new_control_plane(tmp_path_factory.mktemp("control-plane")) as plane:
        install_device_crd(plane.admin)
        install_accounts(plane.admin)
        yield plane
    shutil.rmtree(plane.directory / "etcd")


@pytest.fixture
def control_plane(shared_control_plane: ControlPlane) -> Iterator[ControlPlane]:
    """An empty cluster with the Device CRD. Each test process has one API server."""
    yield shared_control_plane
    wipe(shared_control_plane)


@pytest.fixture
def plane_with_controllers(tmp_path: Path) -> Iterator[ControlPlane]:
    """For a module's `control_plane`. A test gets its own, as controllers would undo a wipe."""
    with new_control_plane(tmp_path / "plane", controllers=True) as plane:
        install_device_crd(plane.admin)
        install_accounts(plane.admin)
        yield plane


@pytest.fixture
def socket_dir() -> Iterator[Path]:
    """A directory with a short path: `tmp_path` can pass the 107 bytes a unix socket allows."""
    with tempfile.TemporaryDirectory(prefix="gpuslice-") as directory:
        yield Path(directory)


def _needs(lacking: str | None) -> None:
    if lacking and os.environ.get("CI", "").lower() == "true":
        pytest.fail(f"kubelet tests must run in CI, but {lacking}")
    if lacking:
        pytest.skip(lacking)


@pytest.fixture
def start_node(control_plane: ControlPlane, socket_dir: Path, tmp_path: Path):
    """Starts a Ready node with a real kubelet and containerd. Their logs are in `tmp_path`."""
    _needs(why_no_kubelet())

    def start(setup: NodeSetup) -> KubeletNode:
        _needs(why_no_cdi() if setup.reads_cdi else None)
        return nodes.enter_context(KubeletNode(control_plane, socket_dir, tmp_path, setup))

    with ExitStack() as nodes:
        yield start


@pytest.fixture(params=VERSIONS)
def version(request: pytest.FixtureRequest) -> str:
    return request.param


@pytest.fixture
def kubelet(start_node, version: str) -> KubeletNode:
    return start_node(NodeSetup(version=version))


@pytest.fixture
def stack(control_plane: ControlPlane, tmp_path: Path) -> Iterator[Stack]:
    """Starts gpuslice's components on demand. Their logs are in `tmp_path`."""
    with Stack(control_plane, tmp_path) as installation:
        yield installation


@pytest.fixture
def proxy(control_plane: ControlPlane, tmp_path: Path) -> Iterator[Proxy]:
    with Proxy(control_plane, tmp_path) as running:
        yield running
