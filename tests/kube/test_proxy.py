import asyncio

import pytest

from gpuslice.kube.api import UnreachableError, connect
from gpuslice.kube.proxy import proxy_for

PROXY = "http://proxy.test:3128"


@pytest.mark.parametrize(
    ("server", "no_proxy", "proxied"),
    [
        ("https://api.corp.test", "", True),
        ("https://127.0.0.1:6443", "", False),
        ("https://[::1]:6443", "", False),
        ("https://localhost:6443", "", False),
        ("https://10.96.0.1", "other.test, 10.96.0.0/12", False),
        ("https://10.200.0.1", "10.96.0.0/12", True),
        ("https://10.96.0.1:443", "10.96.0.1", False),
        ("https://api.corp.test", ".Corp.test", False),
        ("https://api.corp.test", "orp.test,", True),
        ("https://api.corp.test:6443", "corp.test:6443", False),
        ("https://api.corp.test", "corp.test:6443", True),
        ("https://api.corp.test", "*", False),
        ("http://api.corp.test", "", False),
    ],
)
def test_the_proxy_is_chosen_by_scheme_and_no_proxy(server, no_proxy, proxied):
    assert proxy_for(server, {"https": PROXY, "no": no_proxy}) == (PROXY if proxied else None)


async def test_requests_go_through_the_environments_proxy(tmp_path, monkeypatch):
    asked = []

    async def refuse(reader, writer):
        asked.append(await reader.readline())
        writer.close()

    kubeconfig = tmp_path / "kubeconfig"
    kubeconfig.write_text(
        "{current-context: c, contexts: [{name: c, context: {cluster: k, user: u}}],"
        " users: [{name: u, user: {token: t}}],"
        " clusters: [{name: k, cluster: {server: 'https://api.invalid'}}]}"
    )
    async with await asyncio.start_server(refuse, "127.0.0.1", 0) as proxy:
        monkeypatch.setenv("https_proxy", f"127.0.0.1:{proxy.sockets[0].getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "")
        async with connect(kubeconfig) as api:
            with pytest.raises(UnreachableError):
                await api.request("GET", "/version")
    assert asked[0].startswith(b"CONNECT api.invalid:443 ")
