"""etcd, kube-apiserver and kube-scheduler as child processes on loopback."""

import hashlib
import http.client
import secrets
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Self

import yaml
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from gpuslice.formats.yaml_reader import load_document
from gpuslice.sim.cluster.admin import Admin, AdminError
from gpuslice.sim.cluster.binaries import KUBERNETES_VERSION, ensure_binaries
from gpuslice.sim.cluster.processes import Child, free_port

# Only a controller manager would lift a new node's taint, or make service accounts.
_WITHOUT_CONTROLLERS = "--disable-admission-plugins=TaintNodesByCondition,ServiceAccount"


class ControlPlane:
    """A throwaway cluster with no nodes. Its state, credentials and logs live in `directory`."""

    admin: Admin

    def __init__(
        self,
        directory: Path,
        *,
        controllers: bool = False,
        version: str = KUBERNETES_VERSION,
        api_server_flags: Sequence[str] = (),
        binaries: Path | None = None,
        feature_gates: str = "",
    ) -> None:
        """With `controllers`, kube-controller-manager runs too, and Deployments get pods.

        The programs are those in `binaries`, or else those of `version`, which are fetched.
        """
        self.version = version
        self._given_binaries = binaries
        self.gate_flags = [f"--feature-gates={feature_gates}"] if feature_gates else []
        self._controllers = controllers
        self._api_server_flags = api_server_flags
        self.directory = directory.absolute()
        self.port = free_port()
        self.url = f"https://127.0.0.1:{self.port}"
        self.kubeconfig = self.directory / "kubeconfig"
        self.ca_file = self.directory / "certs" / "apiserver.crt"
        self._token = secrets.token_hex(16)
        self._schedulers: list[Child] = []
        self._schedulers_started = 0
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        self.binaries = self._given_binaries or ensure_binaries(self.version)
        self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._write_credentials()
        try:
            self._start_etcd()
            self._start_api_server()
            if self._controllers:
                self._start_controller_manager()
        except BaseException:
            self._cleanup.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        with self._cleanup:
            self.stop_schedulers()

    def start_scheduler(self, config_yaml: str, launcher: Sequence[str] = ()) -> Child:
        """Run kube-scheduler with no port of its own, by default as an administrator."""
        config = load_document(config_yaml.encode())
        config.setdefault("clientConnection", {}).setdefault("kubeconfig", str(self.kubeconfig))
        config.setdefault("leaderElection", {"leaderElect": False})
        self._schedulers_started += 1
        path = self.directory / f"kube-scheduler-{self._schedulers_started}.yaml"
        path.write_text(yaml.safe_dump(config))
        flags = [f"--config={path}", "--secure-port=0", *self.gate_flags]
        scheduler = Child(
            [*launcher, self.binaries / "kube-scheduler", *flags], path.with_suffix(".log")
        )
        self._schedulers.append(scheduler)
        # With no port to probe, this line is the sign that the config was accepted.
        scheduler.wait_until(lambda: "Starting Kubernetes Scheduler" in scheduler.output())
        return scheduler

    def stop_schedulers(self) -> None:
        while self._schedulers:
            self._schedulers.pop().kill()

    def restart_api_server(self) -> None:
        """Kill the API server and bring it back on the same port, with the same data."""
        self._api_server.kill()
        self._start_api_server()

    def kubeconfig_for(self, token: str) -> Path:
        """A kubeconfig file that signs in with `token`, such as a ServiceAccount's."""
        path = self.directory / f"kubeconfig-{hashlib.sha256(token.encode()).hexdigest()[:12]}"
        _write_private(path, self._kubeconfig_text(token))
        return path

    def _kubeconfig_text(self, token: str) -> str:
        cluster = {"server": self.url, "certificate-authority": str(self.ca_file)}
        return yaml.safe_dump(
            {
                "apiVersion": "v1",
                "kind": "Config",
                "clusters": [{"name": "local", "cluster": cluster}],
                "users": [{"name": "local", "user": {"token": token}}],
                "contexts": [{"name": "local", "context": {"cluster": "local", "user": "local"}}],
                "current-context": "local",
            }
        )

    def _write_credentials(self) -> None:
        key = ec.generate_private_key(ec.SECP256R1()).private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.TraditionalOpenSSL,
            serialization.NoEncryption(),
        )
        _write_private(self.directory / "service-accounts.key", key.decode())
        _write_private(self.directory / "tokens.csv", f"{self._token},admin,admin,system:masters\n")
        _write_private(self.kubeconfig, self._kubeconfig_text(self._token))

    def _start_etcd(self) -> None:
        port = free_port()
        self._etcd_url = f"http://127.0.0.1:{port}"
        peer_url = f"http://127.0.0.1:{free_port()}"
        etcd = Child(
            [
                self.binaries / "etcd",
                f"--data-dir={self.directory / 'etcd'}",
                f"--listen-client-urls={self._etcd_url}",
                f"--advertise-client-urls={self._etcd_url}",
                f"--listen-peer-urls={peer_url}",
                f"--initial-advertise-peer-urls={peer_url}",
                f"--initial-cluster=default={peer_url}",
                "--unsafe-no-fsync",
                "--log-level=warn",
            ],
            self.directory / "etcd.log",
        )
        self._cleanup.callback(etcd.kill)
        etcd.wait_until(lambda: _etcd_is_healthy(port))

    def _start_api_server(self) -> None:
        key = self.directory / "service-accounts.key"
        self._api_server = Child(
            [
                self.binaries / "kube-apiserver",
                f"--etcd-servers={self._etcd_url}",
                f"--cert-dir={self.ca_file.parent}",
                f"--secure-port={self.port}",
                "--bind-address=127.0.0.1",
                "--advertise-address=127.0.0.1",
                "--endpoint-reconciler-type=none",
                f"--token-auth-file={self.directory / 'tokens.csv'}",
                "--authorization-mode=RBAC",
                f"--service-account-key-file={key}",
                f"--service-account-signing-key-file={key}",
                "--service-account-issuer=https://kubernetes.default.svc",
                "--service-cluster-ip-range=10.96.0.0/16",
                "--allow-privileged",
                *([] if self._controllers else [_WITHOUT_CONTROLLERS]),
                *self.gate_flags,
                *self._api_server_flags,
            ],
            self.directory / "kube-apiserver.log",
        )
        self._cleanup.callback(self._api_server.kill)
        self._api_server.wait_until(self._api_server_is_ready, timeout=120)

    def _start_controller_manager(self) -> None:
        manager = Child(
            [
                self.binaries / "kube-controller-manager",
                f"--kubeconfig={self.kubeconfig}",
                f"--root-ca-file={self.ca_file}",
                f"--flex-volume-plugin-dir={self.directory / 'volume-plugins'}",
                "--leader-elect=false",
                "--secure-port=0",
                *self.gate_flags,
            ],
            self.directory / "kube-controller-manager.log",
        )
        self._cleanup.callback(manager.kill)
        manager.wait_until(lambda: self.admin.list("/api/v1/namespaces/default/serviceaccounts"))

    def _api_server_is_ready(self) -> bool:
        try:
            # The server writes its certificate as it starts.
            admin = Admin(self.port, self.ca_file, self._token)
            admin.get("/readyz")
            admin.get("/api/v1/namespaces/default")
        except (OSError, AdminError):
            return False
        self.admin = admin
        return True


def _etcd_is_healthy(port: int) -> bool:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=2)
    try:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    except (OSError, http.client.HTTPException):
        return False
    finally:
        connection.close()


def _write_private(path: Path, text: str) -> None:
    path.touch(mode=0o600)
    path.write_text(text)
