"""Where a server listens."""

import ipaddress
from dataclasses import dataclass

from gpuslice.domain.errors import UserError


@dataclass(frozen=True)
class Address:
    # Empty means every address, of IPv4 and IPv6 alike.
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        host, colon, port = text.rpartition(":")
        if not (colon and port.isascii() and port.isdecimal() and len(port) <= 5) or (
            int(port) > 65535
        ):
            raise UserError(f"{text[:80]!r} is not HOST:PORT, such as 127.0.0.1:8888")
        return cls(host.strip("[]"), int(port))

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
