"""NVIDIA's container toolkit: where it is, and what its runtime heeds."""

import tomllib
from dataclasses import dataclass
from pathlib import Path

import msgspec

from gpuslice_nodeagent.host.root import HostError, Root

# The GPU Operator's first, as its runtime is then the one in use.
_OPERATOR = Path("/usr/local/nvidia/toolkit")
_PROGRAMS = (_OPERATOR, Path("/usr/bin"), Path("/usr/local/bin"))
_CONFIG = "nvidia-container-runtime/config.toml"
_CONFIGS = (_OPERATOR / ".config", Path("/etc"), Path("/usr/local/etc"))


@dataclass(frozen=True, kw_only=True)
class Toolkit:
    ctk: Path | None = None
    driver_root: Path | None = None
    reads_envvar: bool = True
    reads_mounts: bool = False
    # It then looks a bare UUID up in a CDI spec, which need not name any.
    cdi_mode: bool = False


class _Cli(msgspec.Struct):
    root: str = ""


class _Runtime(msgspec.Struct):
    mode: str = "auto"


class _Config(msgspec.Struct, rename="kebab"):
    accept_nvidia_visible_devices_envvar_when_unprivileged: bool = True
    accept_nvidia_visible_devices_as_volume_mounts: bool = False
    nvidia_container_cli: _Cli = msgspec.field(default_factory=_Cli)
    nvidia_container_runtime: _Runtime = msgspec.field(default_factory=_Runtime)


def find_toolkit(host: Root) -> Toolkit:
    """Raises `HostError` for a config that NVIDIA's runtime could not read either."""
    config = _read_config(host)
    root = Path(config.nvidia_container_cli.root)
    return Toolkit(
        ctk=host.first(directory / "nvidia-ctk" for directory in _PROGRAMS),
        driver_root=root if root.is_absolute() else None,
        reads_envvar=config.accept_nvidia_visible_devices_envvar_when_unprivileged,
        reads_mounts=config.accept_nvidia_visible_devices_as_volume_mounts,
        cdi_mode=config.nvidia_container_runtime.mode == "cdi",
    )


def _read_config(host: Root) -> _Config:
    for name in (directory / _CONFIG for directory in _CONFIGS):
        if path := host.find(name):
            try:
                return msgspec.convert(tomllib.loads(path.read_text("utf-8-sig")), _Config)
            except (OSError, ValueError, msgspec.ValidationError, RecursionError) as error:
                raise HostError(f"cannot read {name}: {error}; correct that file") from None
    return _Config()
