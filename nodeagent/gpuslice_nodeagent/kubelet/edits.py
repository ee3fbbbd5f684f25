"""What a device plugin adds to a container, as plain values."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True, slots=True)
class Mount:
    host_path: Path
    container_path: str
    read_only: bool = False


@dataclass(frozen=True, slots=True)
class DeviceSpec:
    host_path: Path
    container_path: str


@dataclass(kw_only=True, slots=True)
class ContainerEdits:
    envs: dict[str, str] = field(default_factory=dict)
    mounts: list[Mount] = field(default_factory=list)
    devices: list[DeviceSpec] = field(default_factory=list)
    cdi_devices: list[str] = field(default_factory=list)
    annotations: dict[str, str] = field(default_factory=dict)

    def __add__(self, later: "ContainerEdits") -> "ContainerEdits":
        return ContainerEdits(
            envs=self.envs | later.envs,
            mounts=self.mounts + later.mounts,
            devices=self.devices + later.devices,
            cdi_devices=self.cdi_devices + later.cdi_devices,
            annotations=self.annotations | later.annotations,
        )
