"""Signing in to a real API server, beside a real kubectl."""

import asyncio
import base64
import json
import ssl
import time
from datetime import UTC, datetime, timedelta

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from gpuslice.domain.errors import UserError
from gpuslice.kube import credentials, kubeconfig
from gpuslice.kube.api import ApiError, KubeError, UnreachableError, connect
from gpuslice.sim.cluster.binaries import ensure_binaries
from tests.kube.kubeconfigs import document, kubectl, parts_of, same_user_as_kubectl, save, whoami
from tests.support.cluster import NAMESPACES

V1 = "client.authentication.k8s.io/v1"
PAST = "2001-01-01T00:00:00Z"


class Plugin:
    """A credential plugin that prints what it is told to, and notes each question."""

    def __init__(self, directory, then="", **settings):
        self._answer, self._questions = directory / "answer", directory / "questions"
        script = f'#!/bin/sh\necho $KUBERNETES_EXEC_INFO >>"$LOG"\n{then}\ncat "$1"\n'
        save(directory / "login", script).chmod(0o755)
        own = {
            "apiVersion": V1,
            "command": "./login",
            "args": [str(self._answer)],
            "env": [{"name": "LOG", "value": str(self._questions)}],
            "interactiveMode": "Never",
        }
        self.user = {"exec": own | settings}

    def prints(self, version=V1, **status):
        answer = {"apiVersion": version, "kind": "ExecCredential", "status": status}
        self._answer.write_text(json.dumps(answer))

    @property
    def questions(self):
        return list(map(json.loads, self._questions.read_text().splitlines()))


@pytest.fixture
def plane(shared_control_plane):
    return shared_control_plane


@pytest.fixture
def token(plane):
    return parts_of(plane)[1]["token"]


@pytest.fixture
def signed_in(plane, tmp_path):
    def kubeconfig_of(user, cluster=()):
        return save(tmp_path / "config", document(parts_of(plane)[0] | dict(cluster), user))

    return kubeconfig_of


@pytest.fixture
def another_token(plane):
    path = f"{NAMESPACES}/kube-system/serviceaccounts/gpuslice-webhook/token"
    return plane.admin.create(path, {"spec": {}})["status"]["token"]


async def test_as_makes_us_another_user(plane, signed_in, token):
    extra = {"example.com/why 100%": ["one", "two"]}
    user = {"token": token, "as": "zoë", "as-uid": "7", "as-groups": ["a", "b, c"]}
    assert await same_user_as_kubectl(plane, signed_in(user | {"as-user-extra": extra})) == {
        "username": "zoë",
        "uid": "7",
        "groups": ["a", "b, c", "system:authenticated"],
        "extra": extra,
    }


async def test_a_plugin_is_asked_what_kubectl_asks(plane, signed_in, token, tmp_path, capfd):
    plugin = Plugin(tmp_path, "echo Open this link >&2", provideClusterInfo=True)
    plugin.prints(token=token)
    extension = {"name": "client.authentication.k8s.io/exec", "extension": {"audience": "a"}}
    path = signed_in(plugin.user, {"extensions": [extension], "tls-server-name": "kubernetes"})
    assert (await same_user_as_kubectl(plane, path))["username"] == "admin"
    theirs, ours = plugin.questions
    assert ours == theirs
    assert capfd.readouterr().err.count("Open this link") == 2


async def test_which_credential_wins(plane, signed_in, token, another_token, tmp_path):
    save(tmp_path / "token", f"{token}\n")
    for user in (
        {"token": another_token, "tokenFile": "token"},
        {"token": token, "tokenFile": "absent"},
        {"token": token, **Plugin(tmp_path, "exit 1").user},
    ):
        assert (await same_user_as_kubectl(plane, signed_in(user)))["username"] == "admin"


async def test_a_plugin_runs_again_on_expiry_and_once_for_all(
    signed_in, token, another_token, tmp_path
):
    plugin = Plugin(tmp_path)
    plugin.prints(token=token, expirationTimestamp=PAST)
    async with connect(signed_in(plugin.user)) as api:
        plugin.prints(token=another_token, expirationTimestamp="2999-01-01T00:00:00Z")
        users = [*await asyncio.gather(*(whoami(api) for _ in range(5))), await whoami(api)]
    assert all(user["username"].endswith("gpuslice-webhook") for user in users)
    assert len(plugin.questions) == 2


async def test_a_rejected_credential_is_renewed_once(signed_in, token, tmp_path):
    plugin = Plugin(tmp_path)
    plugin.prints(token="revoked")
    async with connect(signed_in(plugin.user)) as api:
        with pytest.raises(ApiError, match="401: Unauthorized"):
            await whoami(api)
        assert len(plugin.questions) == 2
        plugin.prints(token=token)
        assert (await whoami(api))["username"] == "admin"


async def test_a_login_outlasts_the_request_that_began_it(signed_in, token, tmp_path):
    done = save(tmp_path / "done", "")
    plugin = Plugin(tmp_path, f"until [ -e {done} ]; do sleep 0.02; done")
    plugin.prints(token=token, expirationTimestamp=PAST)
    async with connect(signed_in(plugin.user)) as api:
        done.unlink()
        plugin.prints(token=token)
        with pytest.raises(UnreachableError, match="timed out"):
            await api.request("GET", "/version", timeout=0.1)
        done.touch()
        assert (await whoami(api))["username"] == "admin"
    assert len(plugin.questions) == 2


async def test_a_plugin_that_fails_later_fails_the_request_and_no_more(signed_in, token, tmp_path):
    plugin = Plugin(tmp_path)
    plugin.prints(token=token, expirationTimestamp=PAST)
    async with connect(signed_in(plugin.user)) as api:
        plugin.prints()
        with pytest.raises(KubeError, match="needs a token"):
            await whoami(api)
        plugin.prints(token=token)
        assert (await whoami(api))["username"] == "admin"


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"then": "exit 3"}, "login failed with exit code 3"),
        ({"then": "echo Welcome; exit"}, "printed no usable ExecCredential"),
        ({"apiVersion": f"{V1}beta1"}, "v1, and not .*v1beta1"),
        ({"command": "./absent", "installHint": "Get\nit."}, "absent: No such file.*Get it"),
    ],
)
async def test_a_failed_plugin_is_named_and_nobody_goes_on_anonymously(
    signed_in, tmp_path, settings, cause
):
    plugin = Plugin(tmp_path, **settings)
    plugin.prints(token="t")
    with pytest.raises(UserError, match=cause):
        async with connect(signed_in(plugin.user)):
            pytest.fail("connected")


async def test_a_pods_token_is_read_again(plane, token, another_token, tmp_path, monkeypatch):
    monkeypatch.setattr(kubeconfig, "SERVICE_ACCOUNT", tmp_path)
    monkeypatch.delenv("KUBECONFIG", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(plane.port))
    save(tmp_path / "ca.crt", plane.ca_file.read_text())
    save(tmp_path / "token", token)
    async with connect() as api:
        save(tmp_path / "token", another_token)
        assert (await whoami(api))["username"] == "admin"
        later = time.time() + credentials.REREAD_SECONDS
        monkeypatch.setattr(time, "time", lambda: later)
        assert (await whoami(api))["username"].endswith("gpuslice-webhook")


def key_pair(name):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    subject, day = x509.Name.from_rfc4514_string(f"CN={name}"), timedelta(days=1)
    builder = x509.CertificateBuilder(subject, subject, key.public_key(), 1, now - day, now + day)
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    return (
        builder.sign(key, hashes.SHA256()).public_bytes(pem).decode(),
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain).decode(),
    )


async def test_client_certificates_come_from_data_files_or_a_plugin_and_rotate(
    plane, signed_in, tmp_path
):
    (old, old_key), (new, new_key) = key_pair("old"), key_pair("new")
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cadata=old + new)
    tls.verify_mode = ssl.CERT_REQUIRED
    tls.load_cert_chain(plane.ca_file, plane.ca_file.with_suffix(".key"))

    async def common_name(request):
        return web.Response(text=request.transport.get_extra_info("peercert")["subject"][0][0][1])

    server = RawTestServer(common_name)
    await server.start_server(ssl=tls)
    async with server:
        there = {"server": str(server.make_url("/"))}
        save(tmp_path / "crt", old)
        save(tmp_path / "key", old_key)
        for user in (
            {"client-certificate": "crt", "client-key": "key"},
            {
                "client-certificate-data": base64.encodebytes(old.encode()).decode(),
                "client-key": "key",
            },
        ):
            async with connect(signed_in(user, there)) as api:
                assert await api.request("GET", "/") == b"old"

        plugin = Plugin(tmp_path)
        plugin.prints(clientCertificateData=old, clientKeyData=old_key, expirationTimestamp=PAST)
        async with connect(signed_in(plugin.user, there)) as api:
            assert await api.request("GET", "/") == b"old"
            plugin.prints(clientCertificateData=new, clientKeyData=new_key)
            assert await api.request("GET", "/") == b"new"


async def test_no_token_is_sent_over_plain_http(tmp_path):
    async def echo(request):
        return web.json_response([request.path, request.headers.get("Authorization")])

    async with RawTestServer(echo) as server:
        path = save(tmp_path / "c", document({"server": str(server.make_url("/"))}, {"token": "t"}))
        theirs = await kubectl(ensure_binaries(), f"--kubeconfig={path}", "get", "--raw", "/x")
        async with connect(path) as api:
            assert json.loads(await api.request("GET", "/x")) == theirs == ["/x", None]
