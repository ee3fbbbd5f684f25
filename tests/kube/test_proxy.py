import asyncio
from contextlib import asynccontextmanager, suppress

import pytest
from yarl import URL

from gpuslice.domain.errors import UserError
from gpuslice.kube.api import UnreachableError, connect
from gpuslice.kube.proxy import proxy_for
from gpuslice.sim.cluster import free_port
from tests.kube.kubeconfigs import document, parts_of, same_user_as_kubectl, save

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
        ("https://corp.test", ".corp.test,*.corp.test", True),
        ("https://corp.test", "corp.test", False),
        ("https://10.96.0.1:6443", "10.96.0.1:6443", False),
        ("https://[fd00::1]:6443", "[fd00::1]:6443", False),
        ("https://[fd00::1]:6443", "[fd00::1]:443,fd00::1:6443", True),
        ("https://[fd00::1]", "fd00::/8", False),
        ("http://api.corp.test", "", False),
    ],
)
def test_the_proxy_is_chosen_by_scheme_and_no_proxy(server, no_proxy, proxied):
    chosen = proxy_for(URL(server), "", {"https_proxy": PROXY, "NO_PROXY": no_proxy})
    assert chosen == (URL(PROXY) if proxied else None)


@pytest.mark.parametrize(
    ("proxy_url", "environ", "expected"),
    [
        ("", {"HTTPS_PROXY": "upper:1", "https_proxy": "lower:1"}, "http://upper:1"),
        ("", {"HTTPS_PROXY": "", "https_proxy": "socks5h://u:p@s"}, "socks5://u:p@s:1080"),
        ("socks5://own:9", {"HTTPS_PROXY": PROXY, "NO_PROXY": "*"}, "socks5://own:9"),
    ],
)
def test_which_setting_wins(proxy_url, environ, expected):
    assert proxy_for(URL("https://api.corp.test"), proxy_url, environ) == URL(expected)


@pytest.mark.parametrize("proxy_url", ["socks4://u:secret@p:1", "http://u:secret@p:x", "p:1"])
def test_a_bad_proxy_is_named_without_its_password(proxy_url):
    with pytest.raises(UserError, match=r"^the kubeconfig's proxy-url is not an http://[^@]*$"):
        proxy_for(URL("https://api.corp.test"), proxy_url, {})


async def socks_handshake(reader, writer):
    """RFC 1928 with RFC 1929's password, for a host that is given by name."""

    async def counted():
        return await reader.readexactly((await reader.readexactly(1))[0])

    assert await reader.readexactly(1) == b"\5"
    assert 2 in await counted()
    writer.write(b"\5\2")
    await reader.readexactly(1)
    if (await counted(), await counted()) != (b"u", b"p@ss"):
        return writer.write(b"\1\1")
    writer.write(b"\1\0")
    assert await reader.readexactly(4) == b"\5\1\0\3"
    host, port = await counted(), await reader.readexactly(2)
    writer.write(b"\5\0\0\1" + bytes(6))
    return f"{host.decode()}:{int.from_bytes(port)}"


async def connect_handshake(reader, writer):
    head = (await reader.readuntil(b"\r\n\r\n")).decode()
    if "Proxy-Authorization: Basic dTpwQHNz" not in head:
        return writer.write(b"HTTP/1.1 407 Who are you\r\nContent-Length: 0\r\n\r\n")
    writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
    return head.removeprefix("CONNECT ").split()[0]


@asynccontextmanager
async def tunnel(scheme, port):
    """A proxy on loopback. It alone knows api.invalid, which is `port` on loopback."""

    async def copy(reader, writer):
        with suppress(ConnectionError):
            while data := await reader.read(1 << 16):
                writer.write(data)
        writer.close()

    async def serve(reader, writer):
        handshake = socks_handshake if scheme == "socks5" else connect_handshake
        if await handshake(reader, writer) == "api.invalid:443":
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
            await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        yield f"{scheme}://u:p%40ss@127.0.0.1:{server.sockets[0].getsockname()[1]}"


@pytest.mark.parametrize("scheme", ["http", "socks5"])
async def test_a_proxy_leads_where_it_leads_kubectl(
    shared_control_plane, tmp_path, monkeypatch, scheme
):
    plane, (cluster, user) = shared_control_plane, parts_of(shared_control_plane)
    cluster |= {"server": "https://api.invalid", "tls-server-name": "kubernetes"}

    def config(changes=()):
        return save(tmp_path / "config", document(cluster | dict(changes), user))

    async def failure(changes):
        async with connect(config(changes), retries=0) as api:
            with pytest.raises(UnreachableError) as raised:
                await api.request("GET", "/version")
        return str(raised.value)

    async with tunnel(scheme, plane.port) as url:
        monkeypatch.setenv("HTTPS_PROXY", url)
        monkeypatch.setenv("NO_PROXY", "other.test")
        assert (await same_user_as_kubectl(plane, config()))["username"] == "admin"
        monkeypatch.setenv("HTTPS_PROXY", f"127.0.0.1:{free_port()}")
        assert await same_user_as_kubectl(plane, config({"proxy-url": url}))

        assert "mismatch" in await failure({"proxy-url": url, "tls-server-name": "other.test"})
        assert "secret" not in await failure({"proxy-url": url.replace("p%40ss", "secret")})
        assert "no answer" in await failure({"proxy-url": f"{scheme}://127.0.0.1:{free_port()}"})
