"""Who may see the page: the names that it answers to, and its token, password or sign-in."""

import base64
import re
import secrets
from dataclasses import dataclass, field
from pathlib import Path

from gpuslice.domain.errors import UserError
from gpuslice.runtime.address import Address

# Nothing slows a guesser down, so the length must.
MIN_PASSWORD_LENGTH = 16
_HOST = re.compile(r"(?:\[(?P<v6>[0-9a-f:.]+)\]|(?P<name>[a-z0-9._-]+))(?::[0-9]{1,5})?")


@dataclass(frozen=True)
class Access:
    listen: Address
    other_hosts: tuple[str, ...] = ()
    password: bytes | None = field(default=None, repr=False)
    tls: bool = False
    plain_http: bool = False
    # Each person shows a token of the cluster's, so the page itself has no secret.
    sign_in: bool = False
    _token: str = field(default_factory=lambda: secrets.token_hex(16), init=False, repr=False)

    def __post_init__(self) -> None:
        for host in self.other_hosts:
            if _name_in(host) is None:
                raise UserError(f"--allow-host: {host[:80]!r} is not a host name")
        if self.sign_in and self.password is not None:
            raise UserError("give --password-file or --sign-in, not both")
        needs = "it needs --password-file or --sign-in"
        if self._has_secret_path and not self.listen.is_loopback:
            raise UserError(f"{self.listen} is not loopback, so {needs}")
        if self._has_secret_path and self.other_hosts:
            raise UserError(f"--allow-host lets others in, so {needs}")
        if self.tls and self.plain_http:
            raise UserError("give --tls-dir or --plain-http, not both")
        if not (self.tls or self.plain_http or self.listen.is_loopback or self.sign_in):
            raise UserError(
                f"on {self.listen} the password and the page would travel in clear; "
                "pass --tls-dir, or --plain-http behind a proxy that adds TLS"
            )

    @property
    def _has_secret_path(self) -> bool:
        return self.password is None and not self.sign_in

    @property
    def makes_certificate(self) -> bool:
        """People's tokens never travel in clear unless --plain-http says so."""
        return self.sign_in and not (self.tls or self.plain_http)

    @property
    def root(self) -> str:
        """The page's path, which is the secret if there is no other.

        A cookie would also be sent to every other port of this host, whoever listens there.
        """
        return f"/{self._token}/" if self._has_secret_path else "/"

    def knows_path(self, path: str) -> bool:
        given = path[: len(self.root)].encode(errors="replace")
        return secrets.compare_digest(given, self.root.encode())

    def knows_host(self, header: str, local_address: str) -> bool:
        """Any other name may be a web site's, pointed here so that its scripts can read us.

        The port is free to differ, as it does through a tunnel. A browser sends no sign-in to
        another name, so then any name will do.
        """
        if self.sign_in and not self.other_hosts:
            return True
        name = _name_in(header)
        own = self.listen.host.lower(), local_address.removeprefix("::ffff:")
        return name is not None and (
            Address(name, 0).is_loopback or name in (*own, *map(_name_in, self.other_hosts))
        )

    def admits(self, authorization: str) -> bool:
        """By HTTP's Basic scheme, under any user name."""
        if self.password is None:
            return True
        scheme, _, encoded = authorization.partition(" ")
        try:
            given = base64.b64decode(encoded, validate=True).partition(b":")[2]
        except ValueError:
            return False
        return scheme.lower() == "basic" and secrets.compare_digest(given, self.password)


def read_password(file: Path) -> bytes:
    try:
        with file.open("rb") as lines:
            password = lines.readline(1024).strip()
    except OSError as error:
        raise UserError(f"cannot read {file}: {error.strerror}") from None
    if len(password) < MIN_PASSWORD_LENGTH:
        raise UserError(f"the password in {file} needs at least {MIN_PASSWORD_LENGTH} characters")
    return password


def _name_in(host: str) -> str | None:
    found = _HOST.fullmatch(host.lower())
    return found and (found["v6"] or found["name"])
