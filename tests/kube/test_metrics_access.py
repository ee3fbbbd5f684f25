"""Who may read metrics. A real API server judges the tokens, by the chart's roles."""

from contextlib import asynccontextmanager
from types import SimpleNamespace

import httpx
import pytest

from gpuslice.kube import metrics_access
from gpuslice.kube.agents import Agents
from gpuslice.kube.api import ApiError, connect
from gpuslice.kube.metrics_access import MetricsGuard, MetricsTokens
from gpuslice.runtime.address import Address
from gpuslice.runtime.http import create_app, is_guarded
from tests.accounts import NAMESPACE, credentials
from tests.build import decode
from tests.install.chart import containers_of, render
from tests.proxy import Fault
from tests.support.access import account_may
from tests.support.cluster import NAMESPACES
from tests.support.wait import eventually
from tests.usage.test_top import agent_pod

ACCOUNTS = f"{NAMESPACES}/{NAMESPACE}/serviceaccounts"
RBAC = f"/apis/rbac.authorization.k8s.io/v1/namespaces/{NAMESPACE}"


def token_of(admin, account, **spec):
    return admin.create(f"{ACCOUNTS}/{account}/token", {"spec": spec})["status"]["token"]


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


@asynccontextmanager
async def guarded(kubeconfig, **clock):
    """A client of a component that has these credentials."""
    async with connect(kubeconfig, retries=0) as api:
        transport = httpx.ASGITransport(create_app(metrics_guard=MetricsGuard(api, **clock)))
        async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client:
            yield client


@pytest.mark.parametrize("component", ["agent", "extender"])
async def test_metrics_need_the_right_and_probes_need_nothing(control_plane, component):
    admin = control_plane.admin
    admin.apply(ACCOUNTS, {"apiVersion": "v1", "kind": "ServiceAccount"} | named("tenant"))
    token = token_of(admin, "gpuslice-metrics")
    async with guarded(credentials(control_plane, component)) as client:
        for headers in (bearer(token), {"X-Gpuslice-Token": token}):
            assert "# TYPE" in (await client.get("/metrics", headers=headers)).text
        for headers in (
            {},
            bearer(token_of(admin, "tenant")),
            bearer(token_of(admin, "gpuslice-metrics", audiences=["another service"])),
            bearer(token[:-8]),
            bearer("x" * 20_000),
            {"Authorization": b"Bearer \xe9"},
            {"Authorization": f"Basic {token}"},
        ):
            answer = await client.get("/metrics", headers=headers)
            assert (answer.status_code, answer.text.count("\n")) == (403, 1)
        for probe in ("/healthz", "/readyz"):
            assert (await client.get(probe)).status_code == 200


def named(name):
    return {"metadata": {"name": name}}


async def test_a_verdict_lasts_a_while_and_through_an_outage(control_plane, proxy, monkeypatch):
    known, new = (token_of(control_plane.admin, "gpuslice-metrics") for _ in range(2))
    clock = SimpleNamespace(now=0)
    kubeconfig = credentials(control_plane, "agent", server_of=proxy.kubeconfig)
    async with guarded(kubeconfig, now=lambda: clock.now) as client:

        async def status(token):
            return (await client.get("/metrics", headers=bearer(token))).status_code

        assert [await status(known), await status(known), len(proxy.writes())] == [200, 200, 2]
        clock.now += metrics_access.TRUST_SECONDS
        proxy.faults.append(Fault("POST", times=100, status=500))
        assert [await status(known), await status(new)] == [200, 503]
        clock.now = metrics_access.OUTAGE_SECONDS
        assert await status(known) == 503
        clock.now = metrics_access.TRUST_SECONDS
        proxy.faults.clear()
        # As if the right had been taken away.
        monkeypatch.setitem(metrics_access._RIGHT, "verb", "list")
        assert await status(known) == 403
        proxy.faults.append(Fault("POST", times=100, status=500))
        assert await status(known) == 503


async def test_the_charts_role_is_enough_for_top_and_its_token_opens_nothing_else(control_plane):
    admin, user = control_plane.admin, "use-reader"
    admin.apply(ACCOUNTS, {"apiVersion": "v1", "kind": "ServiceAccount"} | named(user))
    own, shown = token_of(admin, user), set()
    async with (
        connect(control_plane.kubeconfig_for(own)) as api,
        guarded(credentials(control_plane, "agent")) as agent,
    ):

        async def request(method, path, body=None, headers=None):
            """kube-apiserver does not proxy to loopback, so the last step is played here."""
            try:
                return await api.request(method, path, body, headers=headers)
            except ApiError as error:
                if error.status != 404:
                    raise
            shown.update(headers.values())
            answer = await agent.get("/metrics", headers=headers)
            if answer.is_error:
                raise ApiError(answer.status_code, answer.text)
            return answer.content

        agents = Agents(SimpleNamespace(request=request))

        async def read():
            return str((await agents.read([decode(agent_pod("a", NAMESPACE))], ["a"]))["a"])

        assert "you may not get pods/proxy" in await read()
        subjects = [{"kind": "ServiceAccount", "name": user, "namespace": NAMESPACE}]
        role = {"kind": "Role", "name": "gpuslice-use-reader"}
        admin.create(f"{RBAC}/rolebindings", named(user) | {"roleRef": role, "subjects": subjects})
        where = {"namespace": NAMESPACE, "subresource": "proxy"}
        eventually(lambda: account_may(admin, f"{NAMESPACE}:{user}", "get", "pods", **where))
        assert ["# TYPE" in await read() for _ in range(2)] == [True, True]
        with pytest.raises(ApiError, match="403"):
            await MetricsTokens(api).of("default")

    (token,) = shown
    assert token != own
    async with connect(control_plane.kubeconfig_for(token)) as api:
        for path in ("/api/v1/pods", "/api/v1/nodes", "/metrics"):
            with pytest.raises(ApiError, match="403"):
                await api.request("GET", path)


def test_a_token_is_needed_off_loopback_unless_that_is_switched_off():
    everywhere, own = Address("", 8891), Address("127.0.0.1", 8891)
    assert [is_guarded(everywhere, it) for it in (None, True, False)] == [True, True, False]
    assert [is_guarded(own, it) for it in (None, True, False)] == [False, True, False]


@pytest.mark.parametrize("auth", [True, False])
def test_the_service_monitor_has_a_token_if_the_servers_ask_for_one(auth):
    objects = render("monitoring.serviceMonitor=true", *["monitoring.auth=false"] * (not auth))
    for workload in (("DaemonSet", "gpuslice-agent"), ("Deployment", "gpuslice-scheduler")):
        flags = [flag for it in containers_of(objects[workload]) for flag in it.get("args", ())]
        assert ("--metrics-auth" if auth else "--no-metrics-auth") in flags
    endpoint = objects["ServiceMonitor", "gpuslice"]["spec"]["endpoints"][0]
    assert ("authorization" in endpoint) == (("Secret", "gpuslice-metrics") in objects) == auth
    if auth:
        secret = objects["Secret", endpoint["authorization"]["credentials"]["name"]]
        account = secret["metadata"]["annotations"]["kubernetes.io/service-account.name"]
        assert account == metrics_access.ACCOUNT
