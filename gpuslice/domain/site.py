"""Cards of one node, as a pod's reservation or a request to move names them."""

import msgspec
from msgspec import Struct

from gpuslice.domain.footprint import Footprint

_VERSION = 1
_MAX_LENGTH = 8_192


class Site(Struct, frozen=True):
    node: str
    # UUIDs. Without any, the whole node is meant.
    cards: tuple[str, ...] = ()
    version: int = _VERSION


def site_of(footprint: Footprint) -> Site:
    return Site(footprint.node, tuple(dict(footprint.shares)))


def encode_site(site: Site) -> str:
    return msgspec.json.encode(site).decode()


def decode_site(text: str) -> Site | None:
    """None if it cannot be read."""
    try:
        site = msgspec.json.decode(text[:_MAX_LENGTH], type=Site)
    except (msgspec.DecodeError, RecursionError):
        return None
    return site if site.version == _VERSION else None
