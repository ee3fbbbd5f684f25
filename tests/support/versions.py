"""Which Kubernetes the tests run on. TEST_KUBERNETES and TEST_FEATURE_GATES choose another."""

import os
import re
import subprocess
from pathlib import Path

from gpuslice.sim.cluster import KUBERNETES_VERSION, ControlPlane, ensure_binaries

_PROGRAMS = "etcd kube-apiserver kube-controller-manager kube-scheduler kubectl kubelet"


def read_choice(text: str) -> tuple[str, Path | None]:
    """A release, and the directory of its programs unless they are to be fetched."""
    if release := re.fullmatch(r"v?(1\.[0-9]+\.[0-9]+)", text):
        return release[1], None
    directory = Path(text).expanduser().absolute()
    if lacking := [it for it in _PROGRAMS.split() if not os.access(directory / it, os.X_OK)]:
        raise ValueError(
            f"TEST_KUBERNETES must be a release, such as {KUBERNETES_VERSION}, or a directory of "
            f"programs; {directory} lacks {', '.join(lacking)}"
        )
    said = subprocess.check_output([directory / "kube-apiserver", "--version"], text=True)
    return re.findall(r"v(\d+\.\d+\.\d+)", said)[0], directory


_CHOICE = os.environ.get("TEST_KUBERNETES", "").strip()
FEATURE_GATES = "".join(os.environ.get("TEST_FEATURE_GATES", "").split())
NEWEST, _DIRECTORY = read_choice(_CHOICE or KUBERNETES_VERSION)
# The oldest that we support. A choice holds for every test, since no other release has its gates.
OLDEST = NEWEST if _CHOICE or FEATURE_GATES else "1.31.4"
VERSIONS = tuple(dict.fromkeys((NEWEST, OLDEST)))
MINOR = int(NEWEST.split(".")[1])


def binaries_of(version: str) -> Path:
    return _DIRECTORY or ensure_binaries(version)


def new_control_plane(directory: Path, version: str = NEWEST, **options) -> ControlPlane:
    return ControlPlane(
        directory, binaries=binaries_of(version), feature_gates=FEATURE_GATES, **options
    )
