"""A GPU node's files, laid out as each platform has them."""

import json
import sys
from pathlib import Path

from tests.agent import standin
from tests.platforms import standin_toolkit
from tests.platforms.standin_toolkit import CONTROL_NODES, DRIVER_STATE, make_node

# By minor.
CARDS = [f"GPU-00000000-0000-0000-0000-0000000000a{minor}" for minor in (0, 1)]
CUDA_SOURCE = Path(__file__).with_name("standin_cuda.c")
OPERATOR_DRIVER, OPERATOR_TOOLKIT = "/run/nvidia/driver", "/usr/local/nvidia/toolkit"
GKE_DRIVER = "/home/kubernetes/bin/nvidia"
HAMI_IMAGE = "docker.io/projecthami/hami:v2.10.0"
HAMI_FILE = "/k8s-vgpu/lib/nvidia/libvgpu.so.v2.10.0"
OPERATOR_CONFIG = f"""\
[nvidia-container-cli]
root = "{OPERATOR_DRIVER}"
[nvidia-container-runtime]
mode = "cdi"
"""
MOUNTS_ONLY = """\
accept-nvidia-visible-devices-as-volume-mounts = true
accept-nvidia-visible-devices-envvar-when-unprivileged = false
"""


class HostFiles:
    """`root` is where the files go now, and `runs_at` where its programs will see them."""

    def __init__(self, root: Path, runs_at: Path = Path("/")):
        self.root, self._runs_at = root, runs_at

    def path(self, name):
        (path := self.root / name.lstrip("/")).parent.mkdir(parents=True, exist_ok=True)
        return path

    def driver(self, root="/", version="570.86", libraries="usr/lib64", dev_root=None):
        for name, numbers in {**CONTROL_NODES, "nvidia0": (195, 0), "nvidia1": (195, 1)}.items():
            if not (node := self.path(f"{dev_root or root}/dev/{name}")).exists():
                make_node(node, *numbers)
        self.list_devices(root, {uuid: [f"nvidia{at}"] for at, uuid in enumerate(CARDS)})
        for name, source in (("libcuda", CUDA_SOURCE), ("libnvidia-ml", standin.SOURCE)):
            link = self.path(f"{root}/{libraries}/{name}.so.1")
            library = link.with_name(f"{name}.so.{version}")
            has_limits = source != CUDA_SOURCE and int(version.partition(".")[0]) >= 615
            more = [str(CUDA_SOURCE.with_name("standin_limits.c"))] * has_limits
            standin.compile_library(source, library, link.name, "-DWITH_CARDS", *more)
            old = [path for path in link.parent.glob(f"{name}.so.*") if path != library]
            for path in old:
                path.unlink()
            link.symlink_to(library.name)

    def driver_state(self):
        """From now on, the containers of a card share its memory."""
        for minor in range(len(CARDS)):
            self.path(f"{DRIVER_STATE}/pages.{minor}").touch()
            self.path(f"{DRIVER_STATE}/pages.{minor}").chmod(0o666)

    def hami_core(self, library, *flags, libraries="/usr/lib64"):
        """Linked to this driver, as the real one is."""
        linked = (str(self.path(f"{libraries}/lib{it}.so.1")) for it in ("cuda", "nvidia-ml"))
        source = CUDA_SOURCE.with_name("standin_hami.c")
        standin.compile_library(
            source, library, "libvgpu.so", "-Wl,--no-as-needed", *linked, *flags
        )
        return library

    def list_devices(self, driver_root, devices):
        """Each UUID's device nodes, or None for a card that is lost."""
        # Only /usr of the top is the node's own.
        self.path(f"{driver_root}/usr/gpus.json").write_text(json.dumps(devices))

    def toolkit(self, directory="/usr/bin", config=""):
        """Returns the runtime's path."""
        home = f"{directory}/.config" if directory == OPERATOR_TOOLKIT else "/etc"
        self.path(f"{home}/nvidia-container-runtime/config.toml").write_text(config)
        program = f'"{sys.executable}" -ISB "{standin_toolkit.__file__}" "{self._runs_at}"'
        for name in ("nvidia-ctk", "nvidia-container-runtime"):
            (path := self.path(f"{directory}/{name}")).write_text(
                f'#!/bin/sh\nexec {program} {name} "$@"\n'
            )
            path.chmod(0o755)
        return f"{directory}/nvidia-container-runtime"
