"""gpuslice as the chart runs it, and the ways in which each part of it fails."""

import time
from datetime import UTC, datetime

from gpuslice.domain import names
from gpuslice.sim.cluster import free_port
from gpuslice_extender.scheduler_config import scheduler_config
from tests.accounts import LEASES, create_lease
from tests.proxy import Fault
from tests.support.wait import eventually

NODES = {"n0": "a100-80gb:8", "n1": "t4:4,a100-40gb:4"}
CARDS = 16
# kube-scheduler signs the lease with its host name, so each replica needs its own.
OWN_HOST_NAME = ("unshare", "--map-root-user", "--uts", "sh", "-c", 'hostname "$0" && exec "$@"')
PATIENCE = ("--release-after=20", "--move-after=1", "--moves-per-hour=100000")
NODE_LEASES = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases"


class Cluster:
    """Two scheduler replicas, as the chart runs them, and everything else once."""

    def __init__(self, stack, proxy, rng):
        self.stack, self.proxy, self.rng = stack, proxy, rng
        self.ports = {"east": free_port(), "west": free_port()}
        self.running = {}
        self._next_heartbeat = 0
        for node in NODES:
            stack.add_node(node, {names.GPU_SHARED: "800"})
            self._start(f"agent/{node}")
        create_lease(stack.admin, "scheduler")
        for host in self.ports:
            self._start(f"extender/{host}")
            self._start(f"scheduler/{host}")
        self._start("reconciler/")
        self.running["webhook/"] = stack.start_webhook()

    def _start(self, part):
        kind, _, name = part.partition("/")
        stack, through_proxy = self.stack, {"kubeconfig": self.proxy.kubeconfig}
        if kind == "scheduler":
            lease = ("kube-system", "gpuslice-scheduler")
            config = scheduler_config(
                f"http://127.0.0.1:{self.ports[name]}", lease=lease, dedicated=True
            )
            config["leaderElection"] |= {"leaseDuration": "6s", "renewDeadline": "5s"}
            child = stack.start_scheduler(config, (*OWN_HOST_NAME, name))
        elif kind == "extender":
            flags = "--scheduler-lease=kube-system/gpuslice-scheduler", f"--scheduler-host={name}"
            listen = f"--listen=127.0.0.1:{self.ports[name]}"
            child = stack.start(kind, listen, *PATIENCE, *flags, **through_proxy)
        elif kind == "agent":
            flags = f"--node-name={name}", f"--simulate={NODES[name]}"
            child = stack.start(kind, *flags, f"--kubelet-dir={stack.plane.directory / name}")
        elif kind == "webhook":
            child = stack.start(kind, f"--listen=127.0.0.1:{stack.webhook_port}")
        else:
            child = stack.start(kind, **through_proxy)
        self.running[part] = child

    def revive(self):
        """As a kubelet would. A scheduler exits by itself when it loses the lease."""
        for part, child in self.running.items():
            if not child.running:
                assert "Traceback" not in child.output(), child.output()[-3000:]
                self._start(part)
        if time.monotonic() > self._next_heartbeat:
            self._next_heartbeat = time.monotonic() + 5
            kind = {"apiVersion": "coordination.k8s.io/v1", "kind": "Lease"}
            spec = {"renewTime": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")}
            for node in NODES:
                self.stack.admin.apply(
                    NODE_LEASES, kind | {"metadata": {"name": node}, "spec": spec}
                )

    def leader(self):
        lease = self.stack.admin.get(f"{LEASES}/gpuslice-scheduler")
        return lease["spec"]["holderIdentity"].partition("_")[0]

    def inflict(self, fault, audit):
        self.proxy.watch_delay = 0
        if fault in ("extender", "scheduler"):
            self.running[f"{fault}/{self.leader()}"].kill()
        elif fault == "agent":
            self.running[f"agent/{self.rng.choice(list(NODES))}"].kill()
        elif fault in ("reconciler", "webhook"):
            self.running[f"{fault}/"].kill()
        elif fault == "api server":
            lists = audit.lists()
            self.stack.plane.restart_api_server()
            eventually(lambda: all(map(int.__gt__, audit.lists(), lists)), 60)
        elif fault == "slow watches":
            self.proxy.watch_delay = self.rng.uniform(1, 3)
        else:
            self.proxy.faults += [
                Fault("/binding", 3, lose_reply=True),
                Fault("/binding", 3, status=500),
                Fault("/binding", 3, deliver_late=self.rng.uniform(0.2, 2)),
                # An eviction is rehearsed first, so each of these follows one that passes.
                Fault("/eviction"),
                Fault("/eviction", lose_reply=True),
                Fault("/eviction"),
                Fault("/eviction", status=429),
                Fault("/eviction"),
                Fault("/eviction", deliver_late=self.rng.uniform(0.2, 2)),
                Fault("/gpuslice-history", lose_reply=True),
                Fault("/pods?watch", 2, status=410),
            ]
            self.proxy.watches_cut = True
            time.sleep(0.2)
            self.proxy.watches_cut = False


FAULTS = [
    "extender",
    "scheduler",
    "agent",
    "reconciler",
    "webhook",
    "api server",
    "slow watches",
    "lost requests",
]
