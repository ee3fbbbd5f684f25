"""Which failed requests are sent again."""

import pytest

from gpuslice.kube import api as api_module
from gpuslice.kube.api import RETRIES, ApiError, UnreachableError, connect, retry_delay
from gpuslice.kube.evictions import evict
from gpuslice.kube.objects import Metadata
from gpuslice.kube.resources import CONFIG_MAPS, NODES
from tests.kube.kubeconfigs import kubectl
from tests.proxy import Fault


@pytest.mark.parametrize(
    ("line", "status", "retry_after", "delay"),
    [
        ("GET /pods", 429, 2, 2),
        ("GET /pods", 503, 1, 1),
        ("GET /pods", 429, None, None),
        ("GET /pods", 500, None, None),
        ("GET /pods", 403, 1, None),
        ("GET /pods", 429, 3600, None),
        ("POST /pods", 429, 1, 1),
        ("PATCH /pods/eviction", 429, 1, 1),
        ("POST /pods/a/eviction", 429, 10, None),
        ("POST /pods", 500, 1, None),
        ("PUT /pods/a", 504, 1, None),
    ],
)
def test_a_retry_needs_the_servers_word_and_a_write_that_cannot_have_landed(
    line, status, retry_after, delay
):
    assert retry_delay(*line.split(), ApiError(status, "", retry_after)) == delay


async def test_a_busy_server_is_asked_as_often_as_by_kubectl(control_plane, proxy):
    flags = f"--kubeconfig={proxy.kubeconfig}", "get", "--raw", NODES.path()
    async with connect(proxy.kubeconfig) as api:
        proxy.faults.append(Fault("/nodes", RETRIES, status=429, retry_after=0))
        assert b"NodeList" in await api.list_page(NODES)
        proxy.faults.append(Fault("/nodes", 100, status=429, retry_after=0))
        proxy.requests.clear()
        with pytest.raises(ApiError, match="429"):
            await api.list_page(NODES)
    ours = len(proxy.requests)
    assert await kubectl(control_plane.binaries, *flags) is None
    assert ours == len(proxy.requests) - ours == RETRIES + 1


async def test_a_refused_eviction_is_seen_at_once(proxy):
    proxy.faults.append(Fault("/eviction", status=429, retry_after=0))
    async with connect(proxy.kubeconfig) as api:
        with pytest.raises(ApiError, match="429"):
            await evict(api, Metadata(name="a", namespace="default", uid="u"))
    assert len(proxy.requests) == 1


async def test_a_lost_reply_repeats_a_read_and_never_a_write(proxy, monkeypatch):
    monkeypatch.setattr(api_module, "RECONNECT_SECONDS", 0)
    body, path = {"metadata": {"name": "a"}}, CONFIG_MAPS.path("a", "default")
    async with connect(proxy.kubeconfig) as api:
        for write in (
            lambda: api.create(CONFIG_MAPS, body, "default"),
            lambda: api.replace(CONFIG_MAPS, "a", body, "default"),
            lambda: api.patch(CONFIG_MAPS, "a", body, "default"),
            lambda: api.delete(CONFIG_MAPS, "a", "default"),
        ):
            proxy.faults.append(Fault("GET", 3, lose_reply=True))
            assert b"NodeList" in await api.list_page(NODES)
            proxy.faults.append(Fault("/configmaps", lose_reply=True))
            with pytest.raises(UnreachableError):
                await write()
    assert proxy.writes()[1:] == [f"{method} {path}" for method in ("PUT", "PATCH", "DELETE")]
