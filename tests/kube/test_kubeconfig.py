"""Which cluster a kubeconfig names. kubectl is the judge, and nothing here connects."""

import os

import pytest

from gpuslice.domain.errors import UserError
from gpuslice.kube import kubeconfig
from gpuslice.kube.kubeconfig import find_target
from gpuslice.sim.cluster.binaries import ensure_binaries
from tests.kube.kubeconfigs import document, kubectl, save

SERVER = {"server": "https://a.invalid"}
A = document(SERVER, {"token": "a"}, "a", namespace="team-a")
B = document({"server": "https://b.invalid"}, {"token": "b"}, "b")
OTHER_A = document({"server": "https://other.invalid"}, {"token": "other"}, "a")
POD = {"KUBERNETES_SERVICE_HOST": "::1", "KUBERNETES_SERVICE_PORT": "443"}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ([A, B], ("https://a.invalid", "a", "team-a")),
        ([B, A], ("https://b.invalid", "b", "default")),
        ([A | {"current-context": ""}, B], ("https://b.invalid", "b", "default")),
        ([{"current-context": "b"}, A, B], ("https://b.invalid", "b", "default")),
        ([OTHER_A, A], ("https://other.invalid", "other", "default")),
        ([None, "", "# nothing\n", A], ("https://a.invalid", "a", "team-a")),
        ([A | {"users": None}, OTHER_A], ("https://a.invalid", "other", "team-a")),
    ],
    ids=["first", "order", "empty", "only a choice", "same names", "no content", "null"],
)
async def test_several_files_merge_as_for_kubectl(tmp_path, monkeypatch, files, expected):
    paths = [tmp_path / str(at) for at in range(len(files))]
    for path, content in zip(paths, files, strict=True):
        if content is not None:
            save(path, content)
    monkeypatch.setenv("KUBECONFIG", os.pathsep.join(["", *map(str, paths)]))
    target = find_target(None, None, os.environ)
    assert (target.cluster.server, target.user.token, target.namespace) == expected
    view = await kubectl(ensure_binaries(), "config", "view", "--minify", "--raw", "-ojson")
    assert expected == (
        view["clusters"][0]["cluster"]["server"],
        view["users"][0]["user"]["token"],
        view["contexts"][0]["context"].get("namespace", "default"),
    )


def test_a_path_is_relative_to_the_file_that_holds_it(tmp_path):
    plugin = {"apiVersion": "v", "command": "./login", "args": None, "env": None}
    config = document(SERVER | {"certificate-authority": "ca"}, {"tokenFile": "t", "exec": plugin})
    first = save(tmp_path / "x" / "config", config | {"users": []})
    second = save(tmp_path / "y" / "config", config)
    target = find_target(None, None, {"KUBECONFIG": f"{first}:{second}"})
    assert target.cluster.certificate_authority == str(tmp_path / "x" / "ca")
    assert target.user.token_file == str(tmp_path / "y" / "t")
    assert target.user.plugin.command == str(tmp_path / "y" / "login")


def test_the_flag_names_one_file_and_outranks_the_environment(tmp_path):
    environ = {"KUBECONFIG": str(save(tmp_path / "b", B))}
    assert find_target(save(tmp_path / "a:b", A), None, environ).user.token == "a"


@pytest.fixture
def in_pod(tmp_path, monkeypatch):
    """The server and namespace that a command chooses in a pod of the namespace `own`."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(kubeconfig, "SERVICE_ACCOUNT", tmp_path)
    save(tmp_path / "token", "own")
    save(tmp_path / "namespace", "own")

    def choose(home=None, flag=None, context=None, **environ):
        if home is not None:
            save(tmp_path / ".kube" / "config", home)
        target = find_target(flag, context, POD | environ)
        return target.cluster.server, target.namespace

    return choose


def test_a_pod_uses_its_account_only_if_no_kubeconfig_chooses_a_context(in_pod, tmp_path):
    hosting = "https://[::1]:443", "own"
    assert in_pod() == in_pod("") == in_pod(A | {"current-context": ""}) == hosting
    assert in_pod(context="a") == in_pod(A) == ("https://a.invalid", "team-a")
    # KUBECONFIG takes the home file's place, whatever it holds.
    assert in_pod(A, KUBECONFIG=str(tmp_path / "absent")) == hosting


def test_a_pods_namespace_serves_a_context_that_names_none(in_pod):
    assert in_pod(B) == ("https://b.invalid", "own")
    assert in_pod(B, POD_NAMESPACE="told")[1] == "told"
    assert in_pod(document(SERVER, {}, namespace="default"))[1] == "default"
    assert in_pod(B, KUBERNETES_SERVICE_HOST="")[1] == "default"


def test_a_mistake_in_a_pod_does_not_lead_to_the_hosting_cluster(in_pod, tmp_path):
    for mistake in (
        {"context": "a"},
        {"flag": tmp_path / "absent"},
        {"home": "[1]"},
        {"home": A | {"current-context": "b"}},
        {"home": A | {"clusters": []}},
    ):
        with pytest.raises(UserError, match="cannot use the kubeconfig"):
            in_pod(**mistake)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "no current context"),
        ("[1]", "Expected `object`"),
        (A | {"current-context": "b"}, "no context called 'b'"),
        (A | {"clusters": []}, "there is no cluster 'a'"),
        (A | {"users": A["users"] * 2}, "two entries of one list are called 'a'"),
        (document({"server": "a.invalid"}, {}), "starts with https://"),
        (document(SERVER, {"as-groups": "admins"}), r"users\[0\].user.as-groups"),
        (document(SERVER, {"as-groups": ["admins"]}), "need a user to act as"),
        (document(SERVER, {"client-certificate": "c"}), "needs client-key"),
        (document(SERVER, {"client-key": "k", "client-key-data": "aw=="}), "keep one"),
        (document(SERVER, {"token": "t", "username": "u"}), "a token and a password"),
        (document(SERVER, {"exec": {"command": "login"}}), "exec needs"),
        (
            document(SERVER | {"certificate-authority": "c", "insecure-skip-tls-verify": True}, {}),
            "insecure-skip-tls-verify are both set",
        ),
    ],
    ids=range(13),
)
def test_a_bad_kubeconfig_is_refused_with_the_cause(tmp_path, content, cause):
    with pytest.raises(UserError, match=f"cannot use the kubeconfig .*config: .*{cause}"):
        find_target(save(tmp_path / "config", content), None, {})
