"""Each namespace's ConfigMap of evictions.

A record has a key of its own and is written by merge patch, so writers never undo each other.
"""

from collections.abc import Collection, Iterable, Mapping
from datetime import UTC, datetime

from gpuslice.kube.api import Api, unless_gone
from gpuslice.kube.history_records import Record, changes_to_add, decode_record
from gpuslice.kube.informer import field_equals, list_all
from gpuslice.kube.objects import ConfigMap
from gpuslice.kube.resources import CONFIG_MAPS
from gpuslice.kube.salvage import decode_object

NAME = "gpuslice-history"

# By namespace and key. Text says why one cannot be read.
Records = dict[tuple[str, str], Record | str]


async def add_records(
    api: Api, namespace: str, records: Mapping[str, Record], replacing: Collection[str] = ()
) -> None:
    body = await api.find(CONFIG_MAPS, NAME, namespace) or await _create(api, namespace)
    stored = decode_object(body, ConfigMap).data
    others = {key: text for key, text in stored.items() if key not in replacing}
    data = dict.fromkeys(replacing) | changes_to_add(others, records, datetime.now(UTC))
    # Binary data is none of ours, and would count against the size limit.
    await api.patch(CONFIG_MAPS, NAME, {"data": data, "binaryData": None}, namespace)


async def remove_records(api: Api, namespace: str, keys: Iterable[str]) -> None:
    await unless_gone(api.patch(CONFIG_MAPS, NAME, {"data": dict.fromkeys(keys)}, namespace))


async def read_records(api: Api, namespace: str | None) -> Records:
    """Those that have not expired, of one namespace or of all."""
    if namespace is None:
        selector = field_equals("metadata.name", NAME)
        found = await list_all(api, CONFIG_MAPS, ConfigMap, field_selector=selector)
    else:
        body = await api.find(CONFIG_MAPS, NAME, namespace)
        found = [decode_object(body, ConfigMap)] if body else []
    now = datetime.now(UTC)
    return {
        (each.metadata.namespace, key): record
        for each in found
        for key, text in each.data.items()
        if isinstance(record := decode_record(text, now), str) or not record.has_expired(now)
    }


async def _create(api: Api, namespace: str) -> bytes:
    """By server-side apply: two writers may both do it, and RBAC can confine it to one name."""
    return await api.request(
        "PATCH",
        CONFIG_MAPS.path(NAME, namespace),
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": NAME}},
        query={"fieldManager": NAME},
        content_type="application/apply-patch+yaml",
    )
