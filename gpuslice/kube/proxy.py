"""Which proxy leads to the API server. As for kubectl, NO_PROXY may name address ranges."""

from collections.abc import Mapping
from contextlib import suppress
from ipaddress import ip_address, ip_network
from urllib.parse import urlsplit


def proxy_for(server: str, proxies: Mapping[str, str]) -> str | None:
    """`proxies` is as `urllib.request.getproxies` returns it, with NO_PROXY under `no`."""
    url = urlsplit(server)
    exempt = ["localhost", "127.0.0.0/8", "::1", *proxies.get("no", "").lower().split(",")]
    proxy = proxies.get(url.scheme)
    if not proxy or any(_covers(rule.strip(), url.hostname or "", url.port) for rule in exempt):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _covers(rule: str, host: str, port: int | None) -> bool:
    with suppress(ValueError):
        return ip_address(host) in ip_network(rule, strict=False)
    domain = rule.removesuffix(f":{port or 443}").lstrip("*.")
    return rule == "*" or bool(domain and f".{host}".endswith(f".{domain}"))
