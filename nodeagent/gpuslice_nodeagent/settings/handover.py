"""What the operator may say about the hand-over."""

import re
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from gpuslice.domain.errors import UserError

_CDI_KIND = re.compile(r"[A-Za-z][\w.-]*/[A-Za-z][\w.-]*", re.ASCII)


class Strategy(StrEnum):
    """How the container runtime learns of a container's cards. The names are NVIDIA's."""

    ENVVAR = "envvar"
    VOLUME_MOUNTS = "volume-mounts"
    CDI_ANNOTATIONS = "cdi-annotations"
    CDI_CRI = "cdi-cri"


CDI_STRATEGIES = frozenset({Strategy.CDI_ANNOTATIONS, Strategy.CDI_CRI})


class Platform(StrEnum):
    """Names what a node offers, where the agent cannot find out."""

    AUTO = "auto"
    GPU_OPERATOR = "gpu-operator"
    NVIDIA_RUNTIME = "nvidia-runtime"
    K3S = "k3s"
    TALOS = "talos"
    BOTTLEROCKET = "bottlerocket"
    GKE = "gke"
    OPENSHIFT = "openshift"


def parse_strategies(text: str) -> frozenset[Strategy]:
    words = [word.strip() for word in text.split(",")]
    if words == ["auto"]:
        return frozenset()
    for word in words:
        if word not in tuple(Strategy):
            raise UserError(
                f"--device-list-strategy: {word[:40]!r} is not one of {', '.join(Strategy)}, "
                "or auto alone"
            )
    return frozenset(map(Strategy, words))


def parse_platform(text: str) -> Platform:
    if text.lower() not in tuple(Platform):
        raise UserError(f"--platform: {text[:40]!r} is not one of {', '.join(Platform)}")
    return Platform(text.lower())


@dataclass(frozen=True, kw_only=True)
class HandOver:
    # None at all leaves the choice to the agent.
    strategies: frozenset[Strategy] = frozenset()
    pass_device_specs: bool = False
    # Where the host has the driver's /dev.
    dev_root: Path = Path("/")
    cdi_kind: str = "k8s.device-plugin.nvidia.com/gpu"
    # What NVIDIA's runtime adds beside the cards: gdrcopy, gds or mofed.
    features: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        if not self.dev_root.is_absolute():
            raise UserError(f"--dev-root: {self.dev_root} is not an absolute path")
        if not _CDI_KIND.fullmatch(self.cdi_kind):
            raise UserError(
                f"--cdi-kind: {self.cdi_kind[:80]!r} is not VENDOR/CLASS, such as nvidia.com/gpu"
            )
