"""The local control plane and the processes under it."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from gpuslice.sim.cluster import (
    KUBERNETES_VERSION,
    AdminError,
    Child,
    ClusterError,
    ControlPlane,
    ensure_binaries,
    free_port,
    link_installed,
)
from tests.support.cluster import NAMESPACES, NODES, PODS, wipe
from tests.support.kubelet import container, pod
from tests.support.versions import read_choice
from tests.support.wait import eventually

SCHEDULER = "apiVersion: kubescheduler.config.k8s.io/v1\nkind: KubeSchedulerConfiguration\n"


def test_no_port_is_dealt_twice_before_its_server_has_started() -> None:
    ports = [free_port() for _ in range(500)]
    assert len(set(ports)) == len(ports)
    with socket.create_server(("127.0.0.1", ports[0])) as server:
        assert server.getsockname()[1] == ports[0]


def test_a_child_that_dies_is_reported_with_its_log(tmp_path: Path) -> None:
    with (
        Child(["sh", "-c", "echo no such flag; exit 3"], tmp_path / "tool.log") as child,
        pytest.raises(ClusterError, match=r"(?s)tool exited with status 3.*no such flag"),
    ):
        child.wait_until(lambda: False)


def test_a_missing_program_is_named(tmp_path: Path) -> None:
    with pytest.raises(ClusterError, match=r"cannot start .*absent"):
        Child([tmp_path / "absent"], tmp_path / "absent.log")


def test_a_child_that_ignores_sigterm_is_killed(tmp_path: Path) -> None:
    child = Child(["sh", "-c", "trap '' TERM; echo up; sleep 60"], tmp_path / "stubborn.log")
    child.wait_until(child.output)
    assert child.stop(grace=0.1) == -9


def test_a_child_does_not_outlive_a_killed_parent() -> None:
    program = (
        "import time; from gpuslice.sim.cluster import Child\n"
        "child = Child(['sh', '-c', 'echo up; exec sleep 60'], None); time.sleep(60)"
    )
    with subprocess.Popen([sys.executable, "-c", program], stderr=subprocess.PIPE) as parent:
        assert parent.stderr and parent.stderr.readline() == b"up\n"
        parent.kill()
        # The child holds the pipe too, so this returns only once it is dead.
        assert parent.communicate(timeout=10) == (None, b"")


def test_a_failed_fetch_says_so_and_leaves_nothing_that_counts(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    (tmp_path / "rattler.py").write_text("raise OSError('no route')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for _ in range(2):
        with pytest.raises(ClusterError, match="needs the network"):
            ensure_binaries()


@pytest.mark.parametrize(
    ("scheduler", "taken"),
    [("v1.31.0-eks", True), ("v1.30.9", False), ("nothing", False), (None, False)],
)
def test_the_paths_programs_are_taken_if_all_are_there_and_new_enough(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch, scheduler: str | None, taken: bool
) -> None:
    versions = {"etcd": "3.5.0", "kube-apiserver": "v1.34.3", "kube-scheduler": scheduler}
    for name in filter(versions.get, versions):
        (tmp_path / name).mkdir()
        (tmp_path / name / name).write_text(f"#!/bin/sh\necho Kubernetes {versions[name]}\n")
        (tmp_path / name / name).chmod(0o755)
    monkeypatch.setenv("PATH", os.pathsep.join(str(tmp_path / name) for name in versions))
    directory = link_installed(tmp_path / "bin")
    programs = {it.resolve() for it in directory.iterdir()} if directory else set()
    assert programs == {tmp_path / name / name for name in versions if taken}


def test_the_tests_kubernetes_is_a_release_or_a_whole_directory(tmp_path: Path) -> None:
    assert read_choice("v1.36.2") == read_choice("1.36.2") == ("1.36.2", None)
    assert read_choice(str(ensure_binaries())) == (KUBERNETES_VERSION, ensure_binaries())
    with pytest.raises(ValueError, match="lacks etcd, kube-apiserver"):
        read_choice(str(tmp_path))


def test_the_scheduler_binds_and_the_data_survives_a_restart(control_plane: ControlPlane) -> None:
    admin = control_plane.admin
    room = {"cpu": "1", "memory": "1Gi", "pods": "10"}
    admin.create(NODES, {"metadata": {"name": "n"}, "status": {"allocatable": room}})
    admin.create(PODS, pod("p", container("main")))
    control_plane.start_scheduler(SCHEDULER)
    assert eventually(lambda: admin.get(f"{PODS}/p")["spec"]["nodeName"], timeout=30) == "n"

    control_plane.restart_api_server()

    assert admin.get(f"{PODS}/p")["spec"]["nodeName"] == "n"


def test_a_bad_scheduler_config_is_reported(control_plane: ControlPlane) -> None:
    with pytest.raises(ClusterError, match="noSuchKey"):
        control_plane.start_scheduler(SCHEDULER + "noSuchKey: 1\n")


def test_a_token_has_only_its_own_rights(control_plane: ControlPlane) -> None:
    accounts = f"{NAMESPACES}/default/serviceaccounts"
    account = {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "nobody"}}
    control_plane.admin.apply(accounts, account)
    token = control_plane.admin.create(f"{accounts}/nobody/token", {})["status"]["token"]
    command = [control_plane.binaries / "kubectl", "get", "--raw", NODES]
    command += ["--kubeconfig", control_plane.kubeconfig_for(token)]

    result = subprocess.run(command, capture_output=True, text=True, check=False)

    assert 'User "system:serviceaccount:default:nobody" cannot list' in result.stderr


def test_wiping_removes_namespaces_and_pods_with_finalizers(control_plane: ControlPlane) -> None:
    admin = control_plane.admin
    admin.create(NAMESPACES, {"metadata": {"name": "team"}})
    stuck = pod("stuck", container("main"), nodeName="n")
    stuck["metadata"]["finalizers"] = ["example.com/hold"]
    admin.create(f"{NAMESPACES}/team/pods", stuck)

    wipe(control_plane)

    assert admin.list("/api/v1/pods") == []
    with pytest.raises(AdminError, match='"team" not found') as refusal:
        admin.get(f"{NAMESPACES}/team")
    assert refusal.value.status == 404
