"""Which proxy leads to the API server, by the rules that kubectl has from Go."""

from collections.abc import Mapping
from contextlib import suppress
from ipaddress import ip_address, ip_network

from yarl import URL

from gpuslice.domain.errors import UserError

_SOCKS_PORT = 1080
_LOOPBACK = ("127.0.0.0/8", "::1")


def proxy_for(server: URL, proxy_url: str, environ: Mapping[str, str]) -> URL | None:
    """The kubeconfig's `proxy_url` applies to any server, and the environment's to those afar."""

    def variable(name: str) -> str:
        return environ.get(name.upper()) or environ.get(name, "")

    if proxy_url:
        return _parse(proxy_url, "the kubeconfig's proxy-url")
    name, host = f"{server.scheme}_proxy", server.host or ""
    proxy, exempt = variable(name), (*_LOOPBACK, *variable("no_proxy").lower().split(","))
    if (
        not proxy
        or host == "localhost"
        or any(_covers(r.strip(), host, server.port) for r in exempt)
    ):
        return None
    return _parse(proxy if "://" in proxy else f"http://{proxy}", name.upper())


def _parse(text: str, source: str) -> URL:
    with suppress(ValueError):
        url = URL(text)
        if url.host and url.scheme in ("http", "https"):
            return url
        # Under either name, the proxy looks the server up.
        if url.host and url.scheme in ("socks5", "socks5h"):
            return url.with_scheme("socks5").with_port(url.port or _SOCKS_PORT)
    # The text is left out, since it may hold a password.
    raise UserError(f"{source} is not an http://, https:// or socks5:// URL")


def _covers(rule: str, host: str, port: int | None) -> bool:
    # An IPv6 address has a port only after brackets.
    has_port = rule.count(":") == 1 or "]:" in rule
    domain = rule.removesuffix(f":{port}").strip("[]") if has_port else rule
    with suppress(ValueError):
        return ip_address(host) in ip_network(domain, strict=False)
    if domain.startswith((".", "*.")):
        return host.endswith(domain.lstrip("*"))
    return rule == "*" or bool(domain and f".{host}".endswith(f".{domain}"))
