"""TLS for our servers: self-signed certificates, and mounted ones that reload."""

import asyncio
import ipaddress
import re
import secrets
import ssl
import tempfile
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path

import structlog
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from prometheus_client import Gauge

from gpuslice.domain.errors import UserError

RELOAD_SECONDS = 2.0
_CLOCK_SKEW = timedelta(hours=1)
_PEM = re.compile(rb"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----")

_EXPIRY = Gauge(
    "gpuslice_certificate_expiry_seconds",
    "When a served certificate expires, since 1970.",
    ["role"],
)

log = structlog.get_logger()


def server_context() -> ssl.SSLContext:
    """Trusts no one yet: the system's CAs must never vouch for a client."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    return context


@dataclass(frozen=True)
class Certificate:
    pem: bytes
    key_pem: bytes = field(repr=False)
    hosts: frozenset[str]
    expires: datetime

    def load_into(self, context: ssl.SSLContext) -> None:
        _present(context, self.pem, self.key_pem)


def _present(context: ssl.SSLContext, pem: bytes, key_pem: bytes) -> None:
    """New connections get this certificate; open ones carry on."""
    with tempfile.NamedTemporaryFile() as file:  # The ssl module reads only files.
        file.write(key_pem + b"\n" + pem)
        file.flush()
        context.load_cert_chain(file.name, password="")
    if context.protocol == ssl.PROTOCOL_TLS_SERVER:
        expires = x509.load_pem_x509_certificate(pem).not_valid_after_utc
        _EXPIRY.labels("server").set(expires.timestamp())


def self_signed(hosts: frozenset[str], lifetime: timedelta) -> Certificate:
    key = ec.generate_private_key(ec.SECP256R1())
    # OpenSSL picks a trusted certificate by its name, so two in one bundle must not share it.
    name = x509.Name.from_rfc4514_string(f"CN=gpuslice-{secrets.token_hex(6)}")
    now = datetime.now(UTC)
    certificate = (
        x509.CertificateBuilder()
        .subject_name(name)
        .issuer_name(name)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - _CLOCK_SKEW)
        .not_valid_after(now + lifetime)
        .add_extension(x509.SubjectAlternativeName(map(_host_name, sorted(hosts))), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    key_pem = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return Certificate(certificate.public_bytes(pem), key_pem, hosts, now + lifetime)


def _host_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def unexpired(bundle: bytes) -> list[bytes]:
    """The distinct certificates of a PEM bundle that can be read and are still valid."""
    found = []
    for block in _PEM.findall(bundle):
        try:
            certificate = x509.load_pem_x509_certificate(block)
        except ValueError:
            continue
        if certificate.not_valid_after_utc > datetime.now(UTC):
            found.append(certificate.public_bytes(serialization.Encoding.PEM))
    return list(dict.fromkeys(found))


class MountedCertificate:
    """tls.crt and tls.key in a directory, as a Secret mounts them.

    With `verify_clients`, a client must show a certificate that the directory's ca.crt signed.
    """

    def __init__(
        self, directory: Path, context: ssl.SSLContext, *, verify_clients: bool = False
    ) -> None:
        self._directory = directory
        self._context = context
        self._files = ["tls.crt", "tls.key", *(["ca.crt"] if verify_clients else [])]
        self._loaded: list[bytes] = []
        if verify_clients:
            context.verify_mode = ssl.CERT_REQUIRED
        self._load()

    def why_untrusted(self) -> str | None:
        return None if unexpired(self._loaded[0]) else f"{self._directory}/tls.crt has expired"

    async def run(self) -> None:
        while True:
            await asyncio.sleep(RELOAD_SECONDS)
            try:
                self._load()
            except UserError as error:
                log.warning("keeping the last good certificate", error=str(error))

    def _load(self) -> None:
        try:
            contents = [(self._directory / name).read_bytes() for name in self._files]
            if contents == self._loaded:
                return
            # A failed load leaves a context half changed, so rehearse on another.
            for context in (server_context(), self._context):
                _present(context, contents[0], contents[1])
                for authority in contents[2:]:
                    context.load_verify_locations(cadata=authority.decode())
        except (OSError, ValueError) as error:
            files = ", ".join(self._files)
            raise UserError(f"cannot use {files} in {self._directory}: {error}") from None
        self._loaded = contents
