"""What proves a kubeconfig's user to the API server, and until when."""

import asyncio
import base64
import contextlib
import json
import math
import os
import time
from asyncio.subprocess import DEVNULL, PIPE
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any
from urllib.parse import quote

import msgspec

from gpuslice.domain.errors import UserError
from gpuslice.formats.yaml_reader import load_document
from gpuslice.kube.kubeconfig import AuthProvider, Cluster, Plugin, Target, User
from gpuslice.kube.objects import Fields

# The kubelet replaces a pod's token file long before the token expires.
REREAD_SECONDS = 60
_PLUGIN_EXTENSION = "client.authentication.k8s.io/exec"


class CredentialError(UserError):
    """There is nothing to sign in with, so no request was sent."""


@dataclass(frozen=True)
class Credential:
    authorization: str = field(default="", repr=False)
    # A client certificate and its key, as PEM.
    key_pair: bytes = field(default=b"", repr=False)
    # By the wall clock, which goes on while a laptop sleeps.
    expires_at: float = field(default=math.inf, compare=False)


class _Status(Fields):
    token: str | None = None
    client_certificate_data: str | None = None
    client_key_data: str | None = None
    expiration_timestamp: datetime | None = None


class _ExecCredential(Fields):
    api_version: str
    status: _Status


async def load_credential(target: Target) -> Credential:
    user = target.user
    if target.cluster.server.lower().startswith("http://"):
        return Credential()  # Like kubectl, we send no secret in the clear.
    authorization, key_pair = _authorization(user), b""
    if certificate := pem(
        "client-certificate", user.client_certificate, user.client_certificate_data
    ):
        key_pair = certificate + b"\n" + pem("client-key", user.client_key, user.client_key_data)
    if user.plugin and not (authorization or key_pair):
        return await _run_plugin(user.plugin, target.cluster)
    return Credential(authorization, key_pair, time.time() + REREAD_SECONDS)


def impersonation(user: User) -> list[tuple[str, str]]:
    """The headers that make a request another user's. A name may come more than once."""
    headers = [("Impersonate-User", user.as_user), ("Impersonate-Uid", user.as_uid)]
    headers += [("Impersonate-Group", group) for group in user.as_groups]
    for key, values in user.as_user_extra.items():
        headers += [(f"Impersonate-Extra-{quote(key, safe='')}", value) for value in values]
    return [(name, value) for name, value in headers if value]


def pem(key: str, path: str, data: str) -> bytes:
    """What a kubeconfig gives as a file under `key`, or as base64 under `key`-data."""
    try:
        return _read(key, path) if path else base64.b64decode(data)
    except ValueError:
        raise CredentialError(f"the kubeconfig's {key}-data is not base64") from None


def _read(key: str, path: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise CredentialError(f"cannot read the {key} {path}: {error.strerror}") from None


def _authorization(user: User) -> str:
    if user.token_file and (not user.token or os.access(user.token_file, os.R_OK)):
        return _bearer(_read("token file", user.token_file).decode(errors="replace"))
    if user.token:
        return _bearer(user.token)
    if user.username:
        return "Basic " + base64.b64encode(f"{user.username}:{user.password}".encode()).decode()
    return _bearer(_id_token(user.auth_provider)) if user.auth_provider else ""


def _bearer(token: str) -> str:
    token = token.strip()
    if not (token and token.isascii() and token.isprintable()):
        raise CredentialError("the token is empty, or is not one line of ASCII")
    return f"Bearer {token}"


def _id_token(provider: AuthProvider) -> str:
    if provider.name != "oidc":
        raise CredentialError(
            f"kubectl no longer has the auth-provider {provider.name[:40]!r}; "
            "use its credential plugin, under exec:"
        )
    # Renewing it can spend the refresh token, which only kubectl would write back.
    if not (token := provider.config.get("id-token")):
        raise CredentialError("the auth-provider oidc has no id-token; run kubectl once to get one")
    return token


async def _run_plugin(plugin: Plugin, cluster: Cluster) -> Credential:
    name = f"the credential plugin {plugin.command}"
    interactive = plugin.interactive_mode != "Never" and os.isatty(0)
    if plugin.interactive_mode == "Always" and not interactive:
        raise CredentialError(f"{name} needs a terminal, and standard input is not one")
    spec: dict[str, Any] = {"interactive": interactive}
    if plugin.provide_cluster_info:
        spec["cluster"] = _cluster_info(cluster)
    question = {"apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": spec}
    environment = {**os.environ, **{each.name: each.value for each in plugin.env}}
    try:
        # Its standard error is ours, since that is where it asks the user to log in.
        process = await asyncio.create_subprocess_exec(
            plugin.command,
            *plugin.args,
            env=environment | {"KUBERNETES_EXEC_INFO": json.dumps(question)},
            stdin=None if interactive else DEVNULL,
            stdout=PIPE,
        )
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        hint = " ".join(plugin.install_hint.split())
        raise CredentialError(f"cannot run {name}: {cause}. {hint}".rstrip(". ")) from None
    try:
        output, _ = await process.communicate()
    except asyncio.CancelledError:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()
        raise
    if process.returncode:
        raise CredentialError(f"{name} failed with exit code {process.returncode}")
    try:
        return _printed(msgspec.convert(load_document(output), _ExecCredential), plugin)
    except (UserError, msgspec.ValidationError) as error:
        raise CredentialError(f"{name} printed no usable ExecCredential: {error}") from None


def _cluster_info(cluster: Cluster) -> dict[str, Any]:
    authority = pem(
        "certificate-authority", cluster.certificate_authority, cluster.certificate_authority_data
    )
    info = {
        "server": cluster.server,
        "tls-server-name": cluster.tls_server_name,
        "insecure-skip-tls-verify": cluster.insecure_skip_tls_verify,
        "certificate-authority-data": base64.b64encode(authority).decode(),
        "proxy-url": cluster.proxy_url,
        "disable-compression": cluster.disable_compression,
    }
    config = next((e.extension for e in cluster.extensions if e.name == _PLUGIN_EXTENSION), None)
    return {key: value for key, value in info.items() if value} | {"config": config}


def _printed(answer: _ExecCredential, plugin: Plugin) -> Credential:
    if answer.api_version != plugin.api_version:
        raise UserError(f"it is {answer.api_version[:80]}, and not {plugin.api_version[:80]}")
    status = answer.status
    certificate, key = status.client_certificate_data, status.client_key_data
    if bool(certificate) != bool(key) or not (status.token or key):
        raise UserError("it needs a token, or a certificate and its key")
    return Credential(
        _bearer(status.token) if status.token else "",
        f"{certificate}\n{key}".encode() if key else b"",
        status.expiration_timestamp.timestamp() if status.expiration_timestamp else math.inf,
    )
