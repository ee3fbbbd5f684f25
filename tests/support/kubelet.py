"""A real kubelet and containerd, inside private mount, network and PID namespaces."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from gpuslice.sim.cluster import AdminError, Child, ControlPlane
from tests.accounts import credentials
from tests.support.cluster import NAMESPACES, NODES, PODS
from tests.support.image import IMAGE, write_busybox_image
from tests.support.versions import NEWEST, binaries_of
from tests.support.wait import eventually

_HERE = Path(__file__).parent
# With the containerd that fetch_containerd.sh unpacks, if it has.
_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
_FETCHED = _CACHE / "gpuslice" / "containerd"
_CNI_PLUGINS = Path("/usr/lib/cni")
_UNSHARE = ("unshare", "--net", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child")

_CONTAINERD_CONFIG = """\
version = 2
[plugins."io.containerd.internal.v1.opt"]
path = "/var/lib/containerd-opt"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{image}"
restrict_oom_score_adj = true
disable_hugetlb_controller = true
disable_apparmor = true
enable_cdi = {cdi}
[plugins."io.containerd.grpc.v1.cri".containerd]
snapshotter = "overlayfs"
default_runtime_name = "{default}"
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "{plugins}"
conf_dir = "{directory}/cni"
"""
_HANDLER_CONFIG = """\
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.{name}]
runtime_type = "io.containerd.runc.v2"
options = {{BinaryName = "{binary}"}}
"""

# For pods that no test writes, such as the probe's. These addresses are reserved for
# documentation, and exist only in the node's network namespace.
_POD_NETWORK = {
    "cniVersion": "0.3.1",
    "name": "pods",
    "type": "ptp",
    "ipam": {"type": "host-local", "subnet": "198.51.100.0/24"},
}

_KUBELET_CONFIG = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "address": "127.0.0.1",
    "authentication": {"webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
    "cgroupsPerQOS": False,
    "enforceNodeAllocatable": [],
    "evictionHard": {"memory.available": "1Mi"},
    "failCgroupV1": False,
    "failSwapOn": False,
    "imageGCHighThresholdPercent": 100,
    "localStorageCapacityIsolation": False,
    "makeIPTablesUtilChains": False,
    "nodeStatusUpdateFrequency": "1s",
    "oomScoreAdj": 0,
    "protectKernelDefaults": True,
    "resolvConf": "",
    "volumePluginDir": "/var/lib/kubelet-volume-plugins",
}


def why_no_kubelet() -> str | None:
    """What keeps this machine from running a node, if anything."""
    if sys.platform != "linux" or os.geteuid() != 0:
        return "a kubelet needs root on Linux"
    programs = ("containerd", "ctr", "runc", "busybox", "ip", "unshare", "nsenter")
    if not all(map(shutil.which, programs)) or not (_CNI_PLUGINS / "loopback").exists():
        return (
            "a kubelet needs the packages containerd, runc, containernetworking-plugins, "
            "busybox-static and iproute2"
        )
    trial = subprocess.run([*_UNSHARE, "true"], capture_output=True, text=True, check=False)
    if trial.returncode:
        return f"a kubelet needs private namespaces: {trial.stderr.strip()}"
    return None


def why_no_cdi() -> str | None:
    program = shutil.which("containerd", path=f"{_FETCHED}:{os.environ['PATH']}")
    version = subprocess.run([program, "--version"], capture_output=True, text=True, check=True)
    is_old = re.search(r" v?1\.[0-6]\.", version.stdout)
    return "CDI needs containerd 1.7; run tests/support/fetch_containerd.sh" if is_old else None


@dataclass(frozen=True, kw_only=True)
class NodeSetup:
    version: str = NEWEST
    reads_cdi: bool = False
    # NVIDIA's runtime, as the handler `nvidia`.
    nvidia_runtime: str = ""
    default_handler: str = "runc"
    root_dir: str = "/var/lib/kubelet"


def container(
    name: str, limits: Mapping[str, object] | None = None, script: str = "env; exec sleep 3600"
) -> dict[str, Any]:
    """A container that runs on a test node. By default it prints its environment and waits."""
    return {
        "name": name,
        "image": IMAGE,
        "imagePullPolicy": "Never",
        "command": ["sh", "-c", script],
        "resources": {"limits": {key: str(value) for key, value in (limits or {}).items()}},
    }


def pod(name: str, *containers: Mapping[str, Any], **spec: object) -> dict[str, Any]:
    """A pod that runs on a test node, on the node's own network."""
    defaults = {"hostNetwork": True, "restartPolicy": "Never", "terminationGracePeriodSeconds": 0}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name},
        "spec": {**defaults, "containers": list(containers), **spec},
    }


class KubeletNode:
    """One node. `kubelet_dir` is its /var/lib/kubelet, as seen from outside the namespaces.

    What is in `directory`/files when it starts is laid over the node's own files.
    """

    name = "real-node"

    def __init__(
        self, plane: ControlPlane, directory: Path, logs: Path, setup: NodeSetup | None = None
    ) -> None:
        self.plane = plane
        self._setup = setup or NodeSetup()
        self.kubelet_dir = directory / "kubelet"
        self._directory = directory
        self._logs = logs
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> Self:
        try:
            self._write_files()
            self._cleanup.callback(self._remove_cgroups)
            self._start_containerd()
            relay = [sys.executable, "-P", str(_HERE / "bridge.py")]
            ends = [str(self._directory / "api.sock"), str(self.plane.port)]
            self._start("bridge-outside", [*relay, *ends])
            self._start("bridge-inside", self._inside(*relay, *reversed(ends)))
            self.start_kubelet()
            self._kubelet.wait_until(self._is_ready)
        except BaseException:
            self._cleanup.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def start_kubelet(self) -> None:
        command = self._inside(
            str(binaries_of(self._setup.version) / "kubelet"),
            f"--root-dir={self._setup.root_dir}",
            f"--config={self._directory / 'kubelet.json'}",
            f"--kubeconfig={self.plane.kubeconfig}",
            f"--hostname-override={self.name}",
            "--node-ip=192.0.2.1",
            "--v=2",
            *self.plane.gate_flags,
        )
        self._kubelet = self._start("kubelet", command)

    def stop_kubelet(self) -> None:
        """Kill the kubelet. Its containers keep running."""
        self._kubelet.kill()

    def restart_kubelet(self) -> None:
        self.stop_kubelet()
        self.start_kubelet()

    def start_agent(self, *flags: str) -> Child:
        """Run `gpuslice agent` for this node, and wait until the kubelet has heard from it."""
        command = [sys.executable, "-m", "gpuslice", "agent", "--node-name", self.name]
        command += ["--kubelet-dir", str(self.kubelet_dir)]
        command += ["--kubeconfig", str(credentials(self.plane, "agent", self.name)), *flags]
        before = self.plugin_connections()
        agent = self._start("agent", command)
        agent.wait_until(lambda: self.plugin_connections() > before)
        return agent

    def plugin_connections(self) -> int:
        """How often a device plugin has registered with this node's kubelets."""
        return self._kubelet.output().count("Got registration request from device plugin")

    def path(self, inside: str) -> Path:
        """One of the node's files, as seen from outside."""
        return Path(f"/proc/{self._init.pid}/root{inside}")

    def fetch(self, url: str) -> str:
        """The body of any reply from a server in the node's own network, or else nothing."""
        program = "import httpx, sys; print(httpx.get(sys.argv[1], trust_env=False).text, end='')"
        command = self._inside(sys.executable, "-c", program, url)
        return subprocess.run(command, capture_output=True, text=True, check=False).stdout

    def load_image(self, name: str, files: Mapping[str, Path], **links: str) -> None:
        archive = self._directory / "image.tar"
        write_busybox_image(
            Path(shutil.which("busybox") or ""), archive, name, files, links.items()
        )
        load = ["ctr", "--namespace=k8s.io", "images", "import", "--snapshotter=overlayfs"]
        importer = self._start("import", self._inside(*load, str(archive)))
        assert importer.wait(60) == 0, importer.output()
        archive.unlink()

    def output(self, pod_name: str, container_name: str, namespace: str = "default") -> str:
        """What a container has printed so far, in its latest run."""
        uid = self.plane.admin.get(f"{NAMESPACES}/{namespace}/pods/{pod_name}")["metadata"]["uid"]
        directory = self._directory / "pod-logs" / f"{namespace}_{pod_name}_{uid}" / container_name
        runs = sorted(directory.glob("*.log"), key=lambda path: int(path.stem))
        lines = runs[-1].read_text().split("\n")[:-1] if runs else []
        # Each line is: time, stream, flag, text.
        return "".join(line.split(" ", 3)[3] + "\n" for line in lines)

    def environment(self, pod_name: str, container_name: str) -> dict[str, str]:
        """The variables that a container has printed with `env`."""
        pairs = (line.partition("=") for line in self.output(pod_name, container_name).splitlines())
        return {key: value for key, _, value in pairs}

    def cgroup(self, pod_name: str) -> Path:
        """That of the pod's first container, with the CPU controller."""
        status = self.plane.admin.get(f"{PODS}/{pod_name}")["status"]["containerStatuses"][0]
        root, group = Path("/sys/fs/cgroup"), f"k8s.io/{status['containerID'].rpartition('/')[2]}"
        return root / group if (root / group).exists() else root / "cpu" / group

    def pid(self, pod_name: str) -> int:
        return int((self.cgroup(pod_name) / "cgroup.procs").read_text().split()[0])

    def _start(self, name: str, command: list[str]) -> Child:
        child = Child(
            command, self._logs / f"{name}.log", {"PATH": f"{_FETCHED}:{os.environ['PATH']}"}
        )
        self._cleanup.callback(child.kill)
        return child

    def _inside(self, *command: str) -> list[str]:
        spaces = f"/proc/{self._init.pid}/ns"
        flags = [f"--net={spaces}/net", f"--mount={spaces}/mnt", f"--pid={spaces}/pid_for_children"]
        return ["nsenter", *flags, *command]

    def _write_files(self) -> None:
        directory = self._directory
        for name in ("kubelet", "pod-logs", "cni"):
            (directory / name).mkdir()
        (directory / "cni" / "pods.conf").write_text(json.dumps(_POD_NETWORK))
        setup = self._setup
        config = _CONTAINERD_CONFIG.format(
            image=IMAGE,
            plugins=_CNI_PLUGINS,
            directory=directory,
            cdi=json.dumps(setup.reads_cdi),
            default=setup.default_handler,
        )
        for name, binary in (("runc", "runc"), ("nvidia", setup.nvidia_runtime)):
            config += _HANDLER_CONFIG.format(name=name, binary=binary) if binary else ""
        (directory / "containerd.toml").write_text(config)
        (directory / "kubelet.json").write_text(json.dumps(_KUBELET_CONFIG))

    def _start_containerd(self) -> None:
        script = str(_HERE / "node_init.sh")
        self._init = self._start("containerd", [*_UNSHARE, "sh", script, str(self._directory)])
        # Only now is it certain that `nsenter` finds the private namespaces, fully set up.
        self._init.wait_until(lambda: "containerd successfully booted" in self._init.output())
        self.load_image(IMAGE, {})

    def _is_ready(self) -> bool:
        try:
            status = self.plane.admin.get(f"{NODES}/{self.name}")["status"]
        except AdminError:
            return False
        return any(c["type"] == "Ready" and c["status"] == "True" for c in status["conditions"])

    def _remove_cgroups(self) -> None:
        """The cgroups of this node's containers are the one thing that outlives the namespaces."""
        log = self._logs / "containerd.log"
        ids = set(re.findall(r"\b[0-9a-f]{64}\b", log.read_text())) if log.exists() else set()
        root = Path("/sys/fs/cgroup")

        def left() -> list[Path]:
            groups = (*root.glob("k8s.io/*"), *root.glob("*/k8s.io/*"))
            return [group for group in groups if group.name in ids]

        def removed() -> bool:
            for group in left():
                with contextlib.suppress(OSError):  # busy until its processes are gone
                    group.rmdir()
            return not left()

        eventually(removed, timeout=30)
