"""/readyz fails while a component cannot do its job, and says why."""

import socket
import sys

import httpx
import pytest

from gpuslice.sim.cluster import free_port
from gpuslice.sim.installation import Installation
from tests.accounts import LEASES, credentials
from tests.proxy import Fault
from tests.support.cluster import MUTATING_WEBHOOKS
from tests.support.kubelet import NodeSetup
from tests.support.wait import eventually


def readiness(port, host="127.0.0.1", scheme="http"):
    try:
        reply = httpx.get(f"{scheme}://{host}:{port}/readyz", verify=False, trust_env=False)
    except httpx.TransportError as error:
        return str(error)
    assert (reply.status_code == 200) == (reply.text == "ok\n")
    return reply.text


def test_the_reconciler_makes_the_lease_that_argo_cd_skips_or_is_not_ready(stack):
    port, kubeconfig = free_port(), credentials(stack.plane, "reconciler")
    flags = [f"--listen=127.0.0.1:{port}", "--config-map=kube-system/gpuslice-reconciler"]
    barred = Installation.start(
        stack, "reconciler", *flags, "--lease=default/x", kubeconfig=kubeconfig
    )
    eventually(lambda: "cannot claim the Lease x" in readiness(port), 30)
    barred.stop()

    Installation.start(stack, "reconciler", *flags, kubeconfig=kubeconfig)
    eventually(lambda: readiness(port) == "ok\n", 30)
    assert stack.admin.get(f"{LEASES}/gpuslice-reconciler")["spec"]["holderIdentity"]


def test_a_renewal_keeps_the_labels_by_which_helm_knows_its_lease(stack):
    stack.start_reconciler()
    assert stack.admin.get(f"{LEASES}/gpuslice-reconciler")["metadata"]["labels"]


def test_the_extender_is_not_ready_while_it_cannot_watch(stack, proxy):
    stack.start_extender(kubeconfig=proxy.kubeconfig)
    proxy.faults.append(Fault("/devices", times=10**6, status=403))
    proxy.watches_cut = True
    eventually(lambda: "cannot watch" in readiness(stack.extender_port))
    proxy.watches_cut = False
    eventually(lambda: "cannot watch devices" in readiness(stack.extender_port))
    proxy.faults.clear()
    eventually(lambda: readiness(stack.extender_port) == "ok\n")


def test_the_webhook_is_not_ready_while_no_pod_can_reach_it(stack):
    stack.start_webhook()
    stack.admin.delete(MUTATING_WEBHOOKS)
    eventually(lambda: "is missing" in readiness(stack.webhook_port, scheme="https"))


def test_a_port_alone_listens_on_both_families(start_node, stack):
    """In the node's own network, since that means every address."""
    if not socket.has_dualstack_ipv6():
        pytest.skip("this kernel has no IPv6")
    node = start_node(NodeSetup())
    gpuslice = [sys.executable, "-m", "gpuslice", "reconciler", "--listen=:8890"]
    node._start("reconciler", node._inside(*gpuslice, f"--kubeconfig={stack.plane.kubeconfig}"))
    for host in ("127.0.0.1", "[::1]"):
        eventually(lambda host=host: node.fetch(f"http://{host}:8890/readyz") == "ok\n", 30)
