"""A real Kubernetes control plane on loopback, for the demo and the tests. It needs no root."""

from gpuslice.sim.cluster.admin import Admin, AdminError
from gpuslice.sim.cluster.binaries import KUBERNETES_VERSION, ensure_binaries, link_installed
from gpuslice.sim.cluster.control_plane import ControlPlane
from gpuslice.sim.cluster.processes import Child, ClusterError, free_port

__all__ = [
    "KUBERNETES_VERSION",
    "Admin",
    "AdminError",
    "Child",
    "ClusterError",
    "ControlPlane",
    "ensure_binaries",
    "free_port",
    "link_installed",
]
