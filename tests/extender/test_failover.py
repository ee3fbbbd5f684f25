"""Two extenders, and a Lease that the test passes between their schedulers."""

import ssl
from datetime import timedelta

import httpx
import pytest

from gpuslice.runtime.certificates import self_signed
from gpuslice.sim.cluster import free_port
from gpuslice.sim.installation import is_ready
from gpuslice_extender.scheduler_config import scheduler_config
from tests.accounts import LEASES
from tests.stack import allocated, pod_manifest
from tests.support.wait import eventually


def test_a_card_is_not_given_twice_across_failovers(stack, proxy):
    ports = {"east": free_port(), "west": free_port()}

    def elect(host, transitions):
        kind = {"apiVersion": "coordination.k8s.io/v1", "kind": "Lease"}
        spec = {"holderIdentity": f"{host}_1234", "leaseTransitions": transitions}
        stack.admin.apply(LEASES, kind | {"metadata": {"name": "gpuslice-scheduler"}, "spec": spec})

    def error(host):
        return stack.filter(pod_manifest("probe", gpu=1), "n", port=ports[host])["Error"]

    stack.add_gpu_node("n", 16)
    elect("east", 0)
    for host, port in ports.items():
        flags = "--scheduler-lease=kube-system/gpuslice-scheduler", f"--scheduler-host={host}"
        stack.start("extender", f"--listen=127.0.0.1:{port}", *flags, kubeconfig=proxy.kubeconfig)
    eventually(lambda: all(map(is_ready, ports.values())) and not error("east"), 40)
    assert "standby" in error("west")

    # From here on, neither hears of anything by watching.
    proxy.watch_delay = 600
    a, b = stack.submit("a", gpu=100), stack.submit("b", gpu=50)
    assert "standby" in stack.bind(b, "n", ports["west"])
    assert stack.bind(a, "n", ports["east"]) == ""
    elect("west", 1)
    eventually(lambda: "standby" in error("east") and "catching up" in error("west"))
    assert "catching up" in stack.bind(b, "n", ports["west"])
    eventually(lambda: not error("west"), 30)
    assert "no longer fits" in stack.bind(b, "n", ports["west"])
    assert "standby" in stack.bind(b, "n", ports["east"])

    # There and back between two of its reads still makes it catch up.
    stack.delete("a")
    elect("west", 3)
    eventually(lambda: "catching up" in error("west"))
    eventually(lambda: not error("west"), 30)
    assert stack.bind(b, "n", ports["west"]) == ""

    # Cut off from the API server, it stops trusting the lease.
    proxy.latency = 5
    eventually(lambda: "cannot confirm" in error("west"))


def test_off_loopback_the_extender_demands_client_certificates(stack):
    # The check comes before any socket is opened.
    extender = stack.start("extender", "--listen=0.0.0.0:0")
    assert extender.wait(30) == 1
    assert "pass --tls-dir" in extender.output()


def test_a_real_scheduler_binds_over_mutual_tls_and_strangers_cannot(stack, tmp_path):
    hosts, day = frozenset({"127.0.0.1"}), timedelta(days=1)
    server, client, stranger = (self_signed(hosts, day) for _ in range(3))
    for name, own, peer in (("server", server, client), ("client", client, server)):
        (tmp_path / name).mkdir()
        for file, pem in (("tls.crt", own.pem), ("tls.key", own.key_pem), ("ca.crt", peer.pem)):
            (tmp_path / name / file).write_bytes(pem)
    stack.add_gpu_node("n", 16)
    url, probes = f"https://127.0.0.1:{stack.extender_port}", free_port()
    stack.start(
        "extender",
        f"--listen=127.0.0.1:{stack.extender_port}",
        f"--probe-listen=127.0.0.1:{probes}",
        f"--tls-dir={tmp_path / 'server'}",
    ).wait_until(lambda: is_ready(probes))
    config = scheduler_config(url, tls_dir=str(tmp_path / "client"))
    stack.start_scheduler(config)
    assert allocated(stack.run("a", gpu=10))

    assert stack.post("bind", {}, port=probes).status_code == 404
    context = ssl.create_default_context(cadata=server.pem.decode())
    for _ in ("no certificate", "a stranger's"):
        with pytest.raises((httpx.TransportError, ssl.SSLError)):
            httpx.post(f"{url}/bind", json={}, verify=context, trust_env=False)
        stranger.load_into(context)
