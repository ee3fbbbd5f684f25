"""Which cluster to talk to, and as whom, by kubectl's rules.

The official client's loader has other rules: it takes the last current context of several files,
drops impersonation, and goes on anonymously when a credential plugin fails.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct, field

from gpuslice.domain.errors import UserError
from gpuslice.formats.yaml_reader import YamlLimits, load_documents

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_HOME_FILE = "~/.kube/config"


class _Kebab(Struct, rename="kebab", kw_only=True):
    """Unknown keys are skipped, as by kubectl."""


class Extension(_Kebab):
    name: str = ""
    extension: Any = None


class Cluster(_Kebab):
    server: str = ""
    certificate_authority: str = ""
    certificate_authority_data: str = ""
    insecure_skip_tls_verify: bool = False
    tls_server_name: str = ""
    proxy_url: str = ""
    disable_compression: bool = False
    extensions: list[Extension] = []


class _Variable(_Kebab):
    name: str
    value: str = ""


class Plugin(Struct, rename="camel", kw_only=True):
    """A program that prints credentials."""

    api_version: str = ""
    command: str = ""
    args: list[str] = []
    env: list[_Variable] = []
    install_hint: str = ""
    provide_cluster_info: bool = False
    interactive_mode: Literal["", "Never", "IfAvailable", "Always"] = ""


class AuthProvider(_Kebab):
    name: str = ""
    config: dict[str, str] = {}


class User(_Kebab):
    token: str = ""
    token_file: str = field(default="", name="tokenFile")
    username: str = ""
    password: str = ""
    client_certificate: str = ""
    client_certificate_data: str = ""
    client_key: str = ""
    client_key_data: str = ""
    plugin: Plugin | None = field(default=None, name="exec")
    auth_provider: AuthProvider | None = None
    as_user: str = field(default="", name="as")
    as_uid: str = ""
    as_groups: list[str] = []
    as_user_extra: dict[str, list[str]] = {}


class _Context(_Kebab):
    cluster: str = ""
    user: str = ""
    namespace: str = ""


class _Entry(_Kebab):
    """A name, and whichever of the three its list holds."""

    name: str = ""
    cluster: Cluster = field(default_factory=Cluster)
    user: User = field(default_factory=User)
    context: _Context = field(default_factory=_Context)


class _File(_Kebab):
    current_context: str = ""
    clusters: list[_Entry] = []
    users: list[_Entry] = []
    contexts: list[_Entry] = []


@dataclass(frozen=True)
class Target:
    cluster: Cluster
    user: User
    namespace: str


def find_target(kubeconfig: Path | None, context: str | None, environ: Mapping[str, str]) -> Target:
    """From `kubeconfig`, else KUBECONFIG, else ~/.kube/config.

    Only if that chooses no context does a pod use its own account.
    """
    listed, own = environ.get("KUBECONFIG", ""), _in_cluster(environ)
    try:
        if kubeconfig:
            paths = [_expanded(kubeconfig)]
        else:
            usual = filter(None, listed.split(os.pathsep)) if listed else [_expanded(_HOME_FILE)]
            paths = [path for path in map(Path, usual) if path.exists()]
        files = [_read(path, name_it=len(paths) > 1) for path in paths]
        # The first file to set the current context wins.
        name = context or next(filter(None, (file.current_context for file in files)), "")
        if own and not name:
            return own
        if not files:
            raise UserError("there is no such file")
        # A pod's own namespace is the default even on another cluster.
        return _select(files, name, own.namespace if own else "default")
    except (UserError, OSError) as error:
        source = kubeconfig or listed or _HOME_FILE
        raise UserError(f"cannot use the kubeconfig {source}: {error}") from None


def _expanded(path: Path | str) -> Path:
    # Path.expanduser raises for a user without a home, as a container's often is.
    return Path(os.path.expanduser(path))  # noqa: PTH111


def _in_cluster(environ: Mapping[str, str]) -> Target | None:
    host, port = environ.get("KUBERNETES_SERVICE_HOST"), environ.get("KUBERNETES_SERVICE_PORT")
    token, namespace = SERVICE_ACCOUNT / "token", SERVICE_ACCOUNT / "namespace"
    if not (host and port and os.path.isfile(token)):  # noqa: PTH113
        return None
    cluster = Cluster(
        server=f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}",
        certificate_authority=str(SERVICE_ACCOUNT / "ca.crt"),
    )
    own = environ.get("POD_NAMESPACE") or (namespace.exists() and namespace.read_text().strip())
    return Target(cluster, User(token_file=str(token)), own or "default")


def _read(path: Path, *, name_it: bool) -> _File:
    try:
        with path.open("rb") as stream:
            documents = load_documents(stream.read(YamlLimits().size + 1))
        file = msgspec.convert(_without_nulls(next(filter(None, documents), {})), _File)
        for entries in (file.clusters, file.users, file.contexts):
            _refuse_duplicates(entries)
    except (UserError, OSError, msgspec.ValidationError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise UserError(f"{path}: {cause}" if name_it else str(cause)) from None
    _resolve_paths(file, path.absolute().parent)
    return file


def _without_nulls(value: Any) -> Any:
    """To kubectl a null is an absent key, and it writes many."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _refuse_duplicates(entries: Sequence[_Entry]) -> None:
    seen = set()
    for entry in entries:
        if entry.name in seen:
            raise UserError(f"two entries of one list are called {entry.name[:80]!r}")
        seen.add(entry.name)


def _resolve_paths(file: _File, directory: Path) -> None:
    def resolved(path: str) -> str:
        return path and str(directory / path)

    for cluster in (entry.cluster for entry in file.clusters):
        cluster.certificate_authority = resolved(cluster.certificate_authority)
    for user in (entry.user for entry in file.users):
        user.token_file = resolved(user.token_file)
        user.client_certificate = resolved(user.client_certificate)
        user.client_key = resolved(user.client_key)
        # A bare name is looked up in PATH.
        if user.plugin and os.sep in user.plugin.command:
            user.plugin.command = resolved(user.plugin.command)


def _select(files: Sequence[_File], name: str, default_namespace: str) -> Target:
    """The first file to define a name wins."""
    if not name:
        raise UserError("it has no current context; add --context")
    contexts = {each.name: each.context for file in reversed(files) for each in file.contexts}
    clusters = {each.name: each.cluster for file in reversed(files) for each in file.clusters}
    users = {each.name: each.user for file in reversed(files) for each in file.users}
    if (context := contexts.get(name)) is None:
        raise UserError(f"it has no context called {name[:200]!r}")
    cluster, user = clusters.get(context.cluster), users.get(context.user, User())
    # Over plain HTTP, as to `kubectl proxy`, nobody signs in.
    signs_in = cluster and context.user and not cluster.server.startswith("http://")
    if cluster is None or (signs_in and context.user not in users):
        absent = f"user {context.user[:200]!r}" if cluster else f"cluster {context.cluster[:200]!r}"
        raise UserError(f"its context needs a cluster and a user, and there is no {absent}")
    if problem := _problem(cluster, user):
        raise UserError(f"in context {name[:200]!r}, {problem}")
    return Target(cluster, user, context.namespace or default_namespace)


def _problem(cluster: Cluster, user: User) -> str | None:
    """What kubectl refuses too, where going on would mean a guess."""
    if not cluster.server.lower().startswith(("https://", "http://")):
        return f"the server {cluster.server[:200]!r} is not a URL that starts with https://"
    for key, path, data in (
        (
            "certificate-authority",
            cluster.certificate_authority,
            cluster.certificate_authority_data,
        ),
        ("client-certificate", user.client_certificate, user.client_certificate_data),
        ("client-key", user.client_key, user.client_key_data),
    ):
        if path and data:
            return f"{key} and {key}-data are both set; keep one"
    has_authority = cluster.certificate_authority or cluster.certificate_authority_data
    if has_authority and cluster.insecure_skip_tls_verify:
        return "certificate-authority and insecure-skip-tls-verify are both set; keep one"
    has_key = user.client_key or user.client_key_data
    if (user.client_certificate or user.client_certificate_data) and not has_key:
        return "client-certificate needs client-key"
    if (user.token or user.token_file) and (user.username or user.password):
        return "a token and a password are both set; keep one"
    if user.plugin and user.auth_provider:
        return "exec and auth-provider are both set; keep one"
    if user.plugin and not (user.plugin.command and user.plugin.api_version):
        return "exec needs a command and an apiVersion"
    if (user.as_uid or user.as_groups or user.as_user_extra) and not user.as_user:
        return "as-uid, as-groups and as-user-extra need a user to act as; add as:"
    return None
