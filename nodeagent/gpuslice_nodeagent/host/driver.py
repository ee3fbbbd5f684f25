"""The NVIDIA driver's files, found on the host so that our own pods need nothing from a runtime."""

import ctypes
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

from gpuslice_nodeagent.host.root import HostError, Root
from gpuslice_nodeagent.host.toolkit import Toolkit, find_toolkit

GKE_ROOT = Path("/home/kubernetes/bin/nvidia")
_OPERATOR_ROOT = Path("/run/nvidia/driver")
_NVML = "libnvidia-ml.so.1"
_LIBRARY_DIRECTORIES = (
    "usr/lib/x86_64-linux-gnu",
    "usr/lib/aarch64-linux-gnu",
    "usr/lib64",
    "lib64",
    "usr/lib",
    # Talos.
    "usr/local/lib",
    "usr/local/glibc/usr/lib",
    # Bottlerocket.
    "usr/lib/nvidia/tesla",
)
_PROGRAM_DIRECTORIES = (
    "usr/bin",
    "usr/sbin",
    "bin",
    "usr/local/bin",
    "usr/libexec/nvidia/tesla/bin",
)
_PROGRAMS = ("nvidia-smi", "nvidia-cuda-mps-control", "nvidia-cuda-mps-server")


@dataclass(frozen=True)
class Driver:
    root: Path = Path("/")
    dev_root: Path = Path("/")
    # Within `root`.
    libraries: Path | None = None

    @property
    def flags(self) -> list[str]:
        """For nvidia-ctk, whose early versions have no --dev-root."""
        elsewhere = [f"--dev-root={self.dev_root}"] if self.dev_root != self.root else []
        return [f"--driver-root={self.root}", *elsewhere]

    def program(self, host: Root, name: str) -> Path | None:
        """Within `root`."""
        return host.under(self.root).first(Path("/", it, name) for it in _PROGRAM_DIRECTORIES)


def find_driver(host: Root, toolkit: Toolkit) -> Driver | None:
    for root in filter(None, (toolkit.driver_root, _OPERATOR_ROOT, GKE_ROOT, Path("/"))):
        if nvml := host.under(root).first(Path("/", it, _NVML) for it in _LIBRARY_DIRECTORIES):
            has_devices = host.find(root / "dev/nvidiactl")
            return Driver(root, root if has_devices else Path("/"), nvml.parent)
    return None


def is_injected(host: Root) -> bool:
    """Whether the runtime has put the driver into our own container."""
    own = Root(Path("/"))
    return host != own and find_driver(own, Toolkit()) is not None


class DriverLoader:
    """Gives this process and its children the host's driver, as NVIDIA's runtime would."""

    def __init__(self, host: Root) -> None:
        self._host = host
        self._nvml: Path | None = None

    def load(self) -> None:
        """Does nothing until the host has a driver, and nothing after the first time."""
        if self._nvml or not (found := self._locate()):
            return
        driver, nvml = found
        try:
            # Once it is loaded, pynvml's own dlopen finds it by its soname.
            ctypes.CDLL(str(nvml))
            self._links = tempfile.TemporaryDirectory(prefix="gpuslice-driver-")
            self._link(driver, Path(self._links.name))
        except OSError as error:
            raise HostError(
                f"cannot load the driver in {driver.root}: {error}; reinstall it"
            ) from None
        self._nvml = nvml

    def why_outdated(self) -> str | None:
        """A library cannot be unloaded, so only a restart takes up a new one."""
        found = self._locate() if self._nvml else None
        return "the host's driver has been replaced" if found and found[1] != self._nvml else None

    def _locate(self) -> tuple[Driver, Path] | None:
        try:
            toolkit = find_toolkit(self._host)
        except HostError:
            # The hand-over reports it.
            toolkit = Toolkit()
        driver = find_driver(self._host, toolkit)
        if driver is None or driver.libraries is None:
            return None
        nvml = self._host.under(driver.root).find(driver.libraries / _NVML)
        return (driver, nvml) if nvml else None

    def _link(self, driver: Driver, directory: Path) -> None:
        """The driver's own directory will not do as a search path, as it may hold another libc."""
        root, libraries = self._host.under(driver.root), driver.libraries or Path("/")
        listed = root.resolve(libraries)
        files = [
            libraries / path.name
            for pattern in ("libcuda.so*", "libnvidia-*.so*")
            for path in listed.glob(pattern)
        ]
        for name in (*files, *filter(None, (driver.program(self._host, it) for it in _PROGRAMS))):
            if target := root.find(name):
                (directory / name.name).symlink_to(target)
        for variable in ("PATH", "LD_LIBRARY_PATH"):
            os.environ[variable] = ":".join(filter(None, (str(directory), os.getenv(variable))))
