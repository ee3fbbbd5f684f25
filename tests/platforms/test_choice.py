"""Which hand-over each platform gets, and what the container is then given."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from gpuslice_nodeagent.handover.choice import HostFacts, assuming, choose, describe
from gpuslice_nodeagent.handover.edits import attach
from gpuslice_nodeagent.host.driver import GKE_ROOT, Driver
from gpuslice_nodeagent.host.runtime import Runtime, containerd_runtime
from gpuslice_nodeagent.host.toolkit import Toolkit
from gpuslice_nodeagent.settings.handover import HandOver, Platform, parse_strategies

TOOLKIT = Toolkit(ctk=Path("/usr/bin/nvidia-ctk"))
CDI_MODE = replace(TOOLKIT, cdi_mode=True)
MOUNTS_ONLY = replace(TOOLKIT, reads_envvar=False, reads_mounts=True)
RUNC = Runtime(handlers=("runc",))
HANDLER = Runtime(nvidia_handler="nvidia", handlers=("nvidia", "runc"))
DEFAULT = replace(HANDLER, nvidia_is_default=True)
NRI, OPERATOR = replace(RUNC, reads_cdi=True), replace(HANDLER, reads_cdi=True)

OWN = "void gpuslice.io/gpu=X"
LISTED = "X /dev/nvidia0"
MOUNTED = "/var/run/nvidia-container-devices /var/run/nvidia-container-devices/X /dev/nvidia0"
GKE = "void /usr/local/nvidia /dev/nvidia0"


def given(host, strategies="auto", **asked):
    """The variable, CDI devices, mounts, device nodes and handler of a container with card X."""
    method = choose(HandOver(strategies=parse_strategies(strategies), **asked), host)
    if isinstance(method, str):
        assert describe(method, host).problem == method
        assert "; " in method
        return method
    edits = attach("owner", ["X"], ["dev/nvidia0"], method)
    parts = [edits.envs.get("NVIDIA_VISIBLE_DEVICES"), *edits.cdi_devices]
    parts += [it.container_path for it in (*edits.mounts, *edits.devices)]
    return " ".join(filter(None, [*parts, describe(method, host).needed_handler]))


PLATFORMS = {
    "toolkit by hand": (HostFacts(runtime=DEFAULT, toolkit=TOOLKIT), LISTED),
    "toolkit by hand, with CDI": (
        HostFacts(runtime=replace(DEFAULT, reads_cdi=True), toolkit=TOOLKIT),
        OWN,
    ),
    "Operator 25.10": (HostFacts(runtime=OPERATOR, toolkit=CDI_MODE), OWN),
    "Operator with NRI": (HostFacts(runtime=NRI, toolkit=CDI_MODE), OWN),
    "Operator where nvidia-ctk fails": (
        HostFacts(runtime=OPERATOR, toolkit=CDI_MODE, spec_error="no"),
        "runtime.nvidia.com/gpu=X /dev/nvidia0 nvidia",
    ),
    "k3s or Talos without CDI": (HostFacts(runtime=HANDLER, toolkit=TOOLKIT), f"{LISTED} nvidia"),
    "Bottlerocket": (HostFacts(runtime=DEFAULT, toolkit=MOUNTS_ONLY), MOUNTED),
    "GKE": (HostFacts(runtime=NRI, driver=Driver(GKE_ROOT)), GKE),
    "OpenShift": (HostFacts(runtime=Runtime(reads_cdi=True), toolkit=CDI_MODE), OWN),
    "an unknown runtime that gave the agent its driver": (HostFacts(injects=True), LISTED),
}


@pytest.mark.parametrize("platform", PLATFORMS)
def test_the_agent_finds_out(platform):
    host, wanted = PLATFORMS[platform]
    assert given(host) == wanted


def test_a_named_platform_stands_for_a_runtime_that_cannot_be_asked():
    host = HostFacts(toolkit=TOOLKIT)
    assert {it.value: given(assuming(it, host)) for it in Platform if it is not Platform.AUTO} == {
        "gpu-operator": OWN,
        "openshift": OWN,
        "nvidia-runtime": LISTED,
        "k3s": f"{LISTED} nvidia",
        "talos": f"{LISTED} nvidia",
        "bottlerocket": MOUNTED,
        "gke": GKE,
    }


def test_a_named_strategy_keeps_its_meaning():
    host = HostFacts(runtime=OPERATOR, toolkit=TOOLKIT)
    assert given(host, "envvar") == "X nvidia"
    assert given(replace(host, runtime=DEFAULT), "envvar") == "X"
    assert given(replace(host, runtime=RUNC), "envvar", pass_device_specs=True) == LISTED
    assert given(replace(host, has_asked_kind=True), "cdi-cri", cdi_kind="a.b/c") == "a.b/c=X"
    assert given(host, "cdi-cri") == OWN
    in_cdi_mode = replace(host, toolkit=replace(MOUNTS_ONLY, cdi_mode=True))
    assert "devices/cdi/runtime.nvidia.com/gpu/X" in given(in_cdi_mode, "volume-mounts")


@pytest.mark.parametrize(
    ("host", "strategy", "said"),
    [
        (HostFacts(toolkit=TOOLKIT), "auto", "agent.platform"),
        (HostFacts(runtime=RUNC, toolkit=TOOLKIT), "auto", "nvidia-ctk runtime configure"),
        (HostFacts(runtime=NRI), "auto", "there is no nvidia-ctk"),
        (HostFacts(runtime=NRI, toolkit=TOOLKIT, spec_error="it broke"), "auto", "it broke"),
        (HostFacts(runtime=NRI, toolkit=TOOLKIT), "envvar", "no NVIDIA runtime"),
        (HostFacts(runtime=DEFAULT, toolkit=MOUNTS_ONLY), "envvar", "unprivileged = true"),
        (HostFacts(runtime=DEFAULT, toolkit=TOOLKIT), "volume-mounts", "volume-mounts = true"),
        (HostFacts(runtime=DEFAULT, toolkit=TOOLKIT), "cdi-cri", "reads no CDI spec"),
        (HostFacts(runtime=RUNC, has_asked_kind=True), "cdi-cri", "reads no CDI spec"),
    ],
)
def test_a_node_that_cannot_attach_a_card_says_why(host, strategy, said):
    assert said in given(host, strategy)


@pytest.mark.parametrize(
    ("settings", "reads_cdi"),
    [
        ({}, False),
        ({"enableCDI": False, "cdiSpecDirs": ["/etc/cdi", "/var/run/cdi"]}, False),
        ({"enableCDI": True, "cdiSpecDirs": ["/var/cdi/static"]}, False),
        ({"enableCDI": None, "cdiSpecDirs": ["/run/cdi/"]}, True),
    ],
)
def test_containerd_is_read_in_each_of_its_versions(settings, reads_cdi):
    runtimes = {
        "runc": {"options": None},
        "kata-qemu-nvidia-gpu": {"options": {"ConfigPath": "/opt/kata"}},
        "gpu": {"options": {"BinaryName": "/usr/bin/nvidia-container-runtime"}},
    }
    config = {"containerd": {"defaultRuntimeName": "runc", "runtimes": runtimes}, **settings}
    assert containerd_runtime(json.dumps(config)) == Runtime(
        reads_cdi=reads_cdi, nvidia_handler="gpu", handlers=tuple(sorted(runtimes))
    )
