"""Which hand-over works on a node. No I/O.

Left to itself, the agent takes the first that the node offers:

1. GKE's: the device nodes, and the driver's folder as a mount.
2. A CDI device from the agent's own spec, which needs no particular runtime.
3. NVIDIA's runtime, by the variable or by mounts, through a RuntimeClass if it is not the default.
"""

from dataclasses import dataclass, field, replace
from pathlib import Path

from gpuslice.domain.attachment import Attachment
from gpuslice.domain.names import CDI_KIND
from gpuslice_nodeagent.host.driver import GKE_ROOT, Driver
from gpuslice_nodeagent.host.runtime import Runtime
from gpuslice_nodeagent.host.toolkit import Toolkit
from gpuslice_nodeagent.settings.handover import CDI_STRATEGIES, HandOver, Platform, Strategy

SPEC_FIX = "run nvidia-ctk cdi generate on the node, and mend what it reports"
_LEAVE_IT_TO_US = "set the device list strategy to auto"
_RUNTIMES = {
    Platform.GPU_OPERATOR: Runtime(reads_cdi=True),
    Platform.OPENSHIFT: Runtime(reads_cdi=True),
    Platform.NVIDIA_RUNTIME: Runtime(nvidia_is_default=True),
    Platform.BOTTLEROCKET: Runtime(nvidia_is_default=True),
    Platform.K3S: Runtime(nvidia_handler="nvidia"),
    Platform.TALOS: Runtime(nvidia_handler="nvidia"),
    Platform.GKE: Runtime(),
}


@dataclass(frozen=True, kw_only=True)
class HostFacts:
    # None if it could not be asked.
    runtime: Runtime | None = None
    toolkit: Toolkit = field(default_factory=Toolkit)
    driver: Driver = field(default_factory=Driver)
    # Whether the runtime gave the agent's own container the driver.
    injects: bool = False
    # Whether someone else has written a spec of the kind that was asked for.
    has_asked_kind: bool = False
    # Why the agent could not write its own.
    spec_error: str = ""


@dataclass(frozen=True, kw_only=True)
class Method:
    """A hand-over with nothing left open. Without strategies, no runtime of NVIDIA's takes part."""

    strategies: frozenset[Strategy] = frozenset()
    pass_device_specs: bool = False
    dev_root: Path = Path("/")
    cdi_kind: str = ""
    # Name each card so that NVIDIA's runtime, in CDI mode, makes up its spec on the spot.
    qualified: bool = False
    driver_folder: Path | None = None
    needed_handler: str = ""
    features: frozenset[str] = frozenset()

    @property
    def has_own_spec(self) -> bool:
        return self.cdi_kind == CDI_KIND and bool(self.strategies & CDI_STRATEGIES)


def as_asked(asked: HandOver) -> Method:
    """For an agent that cannot see its host."""
    return Method(
        strategies=asked.strategies or frozenset({Strategy.ENVVAR}),
        pass_device_specs=asked.pass_device_specs,
        dev_root=asked.dev_root,
        cdi_kind=asked.cdi_kind,
        features=asked.features,
    )


def assuming(platform: Platform, host: HostFacts) -> HostFacts:
    if platform is Platform.BOTTLEROCKET:
        host = replace(host, toolkit=replace(host.toolkit, reads_envvar=False, reads_mounts=True))
    if platform is Platform.GKE:
        host = replace(host, driver=replace(host.driver, root=GKE_ROOT))
    return replace(host, runtime=_RUNTIMES.get(platform, host.runtime))


def choose(asked: HandOver, host: HostFacts) -> Method | str:
    """The method, or why there is none, with the fix after a semicolon."""
    if asked.dev_root == HandOver().dev_root:
        asked = replace(asked, dev_root=host.driver.dev_root)
    return _check(as_asked(asked), host) if asked.strategies else _find(asked, host)


def describe(choice: Method | str, host: HostFacts) -> Attachment:
    runtime = host.runtime or Runtime()
    if isinstance(choice, str):
        return Attachment(handlers=runtime.handlers, problem=choice)
    return Attachment(
        method=",".join(sorted(choice.strategies)) or "device-nodes",
        needed_handler=choice.needed_handler,
        handlers=runtime.handlers,
        obeys_any_pod=runtime.nvidia_is_default and host.toolkit.reads_envvar,
    )


def _find(asked: HandOver, host: HostFacts) -> Method | str:
    if host.driver.root == GKE_ROOT:
        return Method(pass_device_specs=True, dev_root=asked.dev_root, driver_folder=GKE_ROOT)
    if host.runtime is None and not host.injects:
        return (
            "the agent found no containerd or CRI-O to ask what it offers; "
            "name the platform with the chart's agent.platform"
        )
    reads_cdi = host.runtime is not None and host.runtime.reads_cdi
    if reads_cdi and not _why_no_spec(host):
        strategies = frozenset({Strategy.CDI_CRI})
        return Method(strategies=strategies, dev_root=asked.dev_root, cdi_kind=CDI_KIND)
    if _has_nvidia_runtime(host):
        strategy = Strategy.ENVVAR if host.toolkit.reads_envvar else Strategy.VOLUME_MOUNTS
        # Without the nodes, systemctl daemon-reload takes the cards from a running container.
        method = Method(
            strategies=frozenset({strategy}),
            pass_device_specs=True,
            dev_root=asked.dev_root,
            features=asked.features,
        )
        return _through_nvidia_runtime(method, host)
    return (reads_cdi and _why_no_spec(host)) or (
        "the runtime reads no CDI spec from /var/run/cdi, and has no NVIDIA runtime; "
        "install NVIDIA's container toolkit, and run nvidia-ctk runtime configure"
    )


def _check(method: Method, host: HostFacts) -> Method | str:
    """The operator has named the strategies, so only what is sure to fail is refused."""
    runtime = host.runtime
    # NVIDIA's runtime can read the annotations where containerd does not.
    by_toolkit = Strategy.CDI_ANNOTATIONS in method.strategies and host.toolkit.cdi_mode
    if method.strategies & CDI_STRATEGIES:
        if runtime is None or runtime.reads_cdi or by_toolkit:
            if host.has_asked_kind:
                return method
            return _why_no_spec(host) or replace(method, cdi_kind=CDI_KIND)
        if method.strategies <= CDI_STRATEGIES:
            return "the runtime reads no CDI spec from /var/run/cdi; " + _LEAVE_IT_TO_US
    if runtime and runtime.handlers and not _has_nvidia_runtime(host):
        # The image may bring the driver's libraries itself.
        return (
            method if method.pass_device_specs else "there is no NVIDIA runtime; " + _LEAVE_IT_TO_US
        )
    return _through_nvidia_runtime(method, host)


def _through_nvidia_runtime(method: Method, host: HostFacts) -> Method | str:
    toolkit, runtime = host.toolkit, host.runtime or Runtime()
    if Strategy.VOLUME_MOUNTS in method.strategies:
        heeded, key = toolkit.reads_mounts, "as-volume-mounts"
    else:
        heeded, key = toolkit.reads_envvar, "envvar-when-unprivileged"
    if not heeded:
        return (
            "NVIDIA's runtime would ignore the list of a container's cards; "
            f"set accept-nvidia-visible-devices-{key} = true in its config.toml"
        )
    handler = "" if runtime.nvidia_is_default else runtime.nvidia_handler
    return replace(method, qualified=toolkit.cdi_mode, needed_handler=handler)


def _has_nvidia_runtime(host: HostFacts) -> bool:
    runtime = host.runtime or Runtime()
    return bool(host.injects or runtime.nvidia_is_default or runtime.nvidia_handler)


def _why_no_spec(host: HostFacts) -> str:
    if host.toolkit.ctk is None:
        return "there is no nvidia-ctk to write a CDI spec with; install NVIDIA's container toolkit"
    return host.spec_error and f"no CDI spec was written: {host.spec_error}; {SPEC_FIX}"
