"""The kinds of object that we use, and where the API server keeps them."""

from dataclasses import dataclass
from urllib.parse import quote


@dataclass(frozen=True)
class Resource:
    prefix: str
    plural: str

    def path(self, name: str = "", namespace: str = "", subresource: str = "") -> str:
        parts = [self.prefix]
        if namespace:
            parts += ["namespaces", _segment(namespace)]
        parts.append(self.plural)
        if name:
            parts.append(_segment(name))
        if subresource:
            parts.append(subresource)
        return "/".join(parts)


def _segment(name: str) -> str:
    # URL libraries resolve dots and decode slashes, which would turn a name into another path.
    if name in (".", "..") or "/" in name or "%" in name:
        raise ValueError(f"{name[:80]!r} is not the name of a Kubernetes object")
    return quote(name, safe="")


CONFIG_MAPS = Resource("/api/v1", "configmaps")
EVENTS = Resource("/api/v1", "events")
NAMESPACES = Resource("/api/v1", "namespaces")
NODES = Resource("/api/v1", "nodes")
PODS = Resource("/api/v1", "pods")
DEVICES = Resource("/apis/scheduling.koordinator.sh/v1alpha1", "devices")
