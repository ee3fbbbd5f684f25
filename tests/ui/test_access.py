"""Who is answered. Nothing here listens beyond loopback."""

import httpx
import pytest

from gpuslice.domain.errors import UserError
from gpuslice.runtime.address import Address
from gpuslice.ui.access import Access, read_password
from gpuslice.ui.board import Board
from tests.support.browser import serving

PASSWORD = "long: and with é too"
ROUTES = ["", "main.js", "news", "explain?pod=a/b"]


@pytest.fixture(scope="module")
def client():
    with (
        serving(Board(), password=PASSWORD.encode()) as url,
        httpx.Client(base_url=url, trust_env=False, auth=("anyone", PASSWORD)) as client,
    ):
        yield client


@pytest.mark.parametrize("path", ROUTES)
def test_every_route_needs_our_name_and_the_password(client, path):
    answer = client.get(path)
    assert answer.status_code == 200
    policy = answer.headers["Content-Security-Policy"]
    assert "default-src 'none'" in policy
    assert "unsafe" not in policy
    assert client.get(path, headers={"Host": "other.example"}).status_code == 421
    for wrong in (None, ("anyone", PASSWORD[:-1]), (PASSWORD, "")):
        assert client.get(path, auth=wrong).status_code == 401
    for malformed in (b"Basic", b"Basic !", b"Basic \xe9"):
        assert client.get(path, auth=None, headers={"Authorization": malformed}).status_code == 401
    assert client.post(path).status_code == 405


@pytest.mark.parametrize("path", ROUTES)
def test_with_no_password_every_route_needs_this_runs_token(path):
    with serving(Board()) as url, serving(Board()) as other, httpx.Client(trust_env=False) as web:
        origin, token, _ = url.rsplit("/", 2)
        assert len(token) == 32
        assert web.get(url + path).status_code == 200
        for wrong in ("", f"{token[:-1]}/", f"{token}0/", "%C3%A9%FF/", other.split("/", 3)[3]):
            answer = web.get(f"{origin}/{wrong}{path}")
            assert (answer.status_code, token in answer.text) == (403, False)


def test_only_the_pages_own_files_are_served(client):
    for path in ("%2e%2e/app.py", "app.py", "docs", "openapi.json", "metrics", "session"):
        assert client.get(path).status_code == 404


@pytest.mark.parametrize(
    ("host", "known"),
    [
        ("localhost:9000", True),
        ("127.0.0.1", True),
        ("[::1]:8470", True),
        ("GPUs.example:443", True),
        ("192.0.2.7:8470", True),
        ("192.0.2.8:8470", False),
        ("localhost.other.example", False),
        ("127.0.0.1.other.example", False),
        ("localhost:80@other.example", False),
        ("", False),
    ],
)
def test_the_names_that_it_answers_to(host, known):
    access = Access(Address("", 8470), ("gpus.example",), b"password", tls=True)
    assert access.knows_host(host, "::ffff:192.0.2.7") is known


@pytest.mark.parametrize("listen", [":80", "0.0.0.0:80", "[::]:80", "gpus.example:80"])
def test_it_leaves_loopback_only_with_a_password(listen):
    with pytest.raises(UserError, match="needs --password-file"):
        Access(Address.parse(listen))


def test_it_leaves_loopback_in_clear_only_if_told_to(gpuslice, tmp_path):
    (file := tmp_path / "password").write_text(PASSWORD)
    # With no kubeconfig, a command that gets past its flags ends before it listens.
    flags = "ui", "--listen=:8470", f"--password-file={file}", f"--kubeconfig={tmp_path}/absent"
    assert "would travel in clear" in gpuslice(*flags).err
    assert "cannot use the kubeconfig" in gpuslice(*flags, "--plain-http").err
    assert "not both" in gpuslice(*flags, "--plain-http", f"--tls-dir={tmp_path}").err
    assert "not both" in gpuslice(*flags, "--sign-in").err


def test_another_name_needs_a_password_and_must_be_a_name():
    with pytest.raises(UserError, match="needs --password-file"):
        Access(Address("127.0.0.1", 80), ("gpus.example",))
    with pytest.raises(UserError, match="is not a host name"):
        Access(Address("127.0.0.1", 80), ("*",), b"password")


def test_the_password_is_a_long_first_line(tmp_path):
    file = tmp_path / "password"
    with pytest.raises(UserError, match="cannot read"):
        read_password(file)
    file.write_text(f"short\n{PASSWORD}")
    with pytest.raises(UserError, match="at least 16 characters"):
        read_password(file)
    file.write_text(f"{PASSWORD}\r\nmore")
    assert read_password(file) == PASSWORD.encode()
