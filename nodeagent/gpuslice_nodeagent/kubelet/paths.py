"""Where the kubelet keeps its sockets and its checkpoint."""

from dataclasses import dataclass
from pathlib import Path

_FIXED_PLUGINS = Path("/var/lib/kubelet/device-plugins")


@dataclass(frozen=True, slots=True)
class KubeletPaths:
    root: Path

    @property
    def plugins(self) -> Path:
        # The kubelet's --root-dir moves its pod-resources, and leaves this where it always is.
        own = self.root / "device-plugins"
        return _FIXED_PLUGINS if self.pod_resources.exists() and not own.exists() else own

    @property
    def registration(self) -> Path:
        return self.plugins / "kubelet.sock"

    @property
    def checkpoint(self) -> Path:
        return self.plugins / "kubelet_internal_checkpoint"

    @property
    def pod_resources(self) -> Path:
        return self.root / "pod-resources" / "kubelet.sock"
