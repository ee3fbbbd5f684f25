"""How one agent is set up."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from gpuslice.domain.errors import UserError
from gpuslice.runtime.address import Address
from gpuslice_nodeagent.settings.handover import HandOver, Platform
from gpuslice_nodeagent.settings.health import HealthPolicy
from gpuslice_nodeagent.settings.isolation import MPS, IsolationSettings, Overcommit
from gpuslice_nodeagent.settings.metering import MeterSettings
from gpuslice_nodeagent.settings.metrics import MetricsSettings
from gpuslice_nodeagent.settings.tokens import TokenSettings

_NODE_NAME = re.compile(r"[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?")
_CONFIG_KEY = re.compile(r"[-\w.]{1,253}", re.ASCII)
_LABEL = re.compile(r"[\w./-]{1,317}=[\w.-]{1,63}", re.ASCII)


@dataclass(frozen=True, kw_only=True)
class AgentSettings:
    node_name: str
    # None publishes the Device and serves no kubelet, for a node that exists only in the API.
    kubelet_dir: Path | None = None
    # Such as "t4:1,a100-80gb:8". None reads real cards through NVML.
    simulate: str | None = None
    simulate_conditions: Path | None = None
    state_dir: Path | None = None
    health: HealthPolicy = field(default_factory=HealthPolicy)
    isolation: IsolationSettings = field(default_factory=IsolationSettings)
    overcommit: Overcommit = field(default_factory=Overcommit)
    metering: MeterSettings = field(default_factory=MeterSettings)
    tokens: TokenSettings = field(default_factory=TokenSettings)
    listen: Address | None = None
    metrics: MetricsSettings = field(default_factory=MetricsSettings)
    hand_over: HandOver = field(default_factory=HandOver)
    # Where the host's root is mounted. None takes the driver and the runtime on trust.
    host_root: Path | None = None
    platform: Platform = Platform.AUTO
    # The size of a card for which NVML gives none.
    unified_memory_bytes: int = 0
    scan_seconds: float = 5
    # Starting NVML on eight cards without persistence mode can take over ten seconds.
    hang_seconds: float = 30
    # How long Allocate keeps trying to identify a container before it refuses.
    identify_seconds: float = 10
    # The kubelet keeps writing a departed plugin's resource for five minutes.
    retire_seconds: float = 330
    # NVIDIA's device plugin config: this file, or else an entry of this ConfigMap.
    config: Path | None = None
    config_map: tuple[str, str] = ("kube-system", "gpuslice-sharing")
    # Its key for a node whose label names none.
    default_config: str | None = None
    # The extender holds a slice for 5 s, and a bind takes up to 15 s.
    drain_seconds: float = 20
    # Set where NVIDIA's plugin advertises the MIG instances: the label of its pods.
    nvidia_plugin_label: str | None = None
    nvidia_plugin_seconds: float = 60

    def __post_init__(self) -> None:
        if not _NODE_NAME.fullmatch(self.node_name):
            raise UserError(
                f"--node-name: {self.node_name[:80]!r} is not a node name, which has at most 253 "
                "lower-case letters, digits, '-' and '.'"
            )
        if self.config and self.isolation.provider == MPS:
            raise UserError("--isolation mps keeps every card for slices, so it takes no --config")
        if self.config and self.default_config:
            raise UserError("--default-config names a key of --config-map, which --config replaces")
        if self.default_config and not _CONFIG_KEY.fullmatch(self.default_config):
            raise UserError(
                f"--default-config: {self.default_config[:80]!r} is not a ConfigMap's key, which "
                "has at most 253 letters, digits, '-', '_' and '.'"
            )
        if self.host_root and not self.host_root.is_dir():
            raise UserError(f"--host-root: {self.host_root} is not a directory")
        if self.platform is not Platform.AUTO and self.host_root is None:
            raise UserError("--platform needs --host-root")
        if self.simulate_conditions and self.simulate is None:
            raise UserError("--simulate-conditions needs --simulate")
        for flag, seconds in (
            ("--scan-seconds", self.scan_seconds),
            ("--drain-seconds", self.drain_seconds),
            ("--nvidia-plugin-seconds", self.nvidia_plugin_seconds),
        ):
            if not 0.01 <= seconds <= 3600:
                raise UserError(f"{flag}: {seconds} is not from 0.01 to 3600")
        label = self.nvidia_plugin_label
        if label is not None and not _LABEL.fullmatch(label):
            raise UserError(
                f"--nvidia-plugin-label: {label[:80]!r} is not KEY=VALUE, such as "
                "app=nvidia-device-plugin-daemonset"
            )

    @property
    def state_path(self) -> Path | None:
        """Where the agent keeps its files. The host and the agent must see it at the same path."""
        if self.state_dir is not None:
            return self.state_dir.absolute()
        return None if self.kubelet_dir is None else self.kubelet_dir.absolute() / "gpuslice"
