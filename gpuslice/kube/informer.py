"""Keep up with one kind of object: list, watch, resume, and relist when the watch is too old.

No one object stops a list or a watch. One that cannot be decoded, or for which a handler raises,
is still reported, with the cause in `metadata.unreadable`. Its reader then takes the safe side.
"""

import asyncio
import contextlib
import random
from collections.abc import AsyncIterator, Callable
from typing import Generic, TypeVar

import msgspec
import structlog

from gpuslice.kube.api import MAX_RETRY_AFTER_SECONDS, Api, ApiError, KubeError
from gpuslice.kube.objects import Fields, KubeObject
from gpuslice.kube.resources import Resource
from gpuslice.kube.salvage import UNREADABLE, cause_of, decode_object, elements, members

# Each page is in memory twice while it is decoded, and a process keeps its peak.
PAGE_SIZE = 200
WATCH_SECONDS = 60
MAX_BACKOFF_SECONDS = 3.0
# Fewer in a row are routine: an API server restarts, or a version is compacted away.
FAILURES_UNTIL_STALE = 5

T = TypeVar("T", bound=KubeObject)
log = structlog.get_logger()


class _ListMetadata(Fields):
    resource_version: str = ""
    continue_: str = msgspec.field(default="", name="continue")


class _Page(Fields, Generic[T]):
    metadata: _ListMetadata
    items: list[T] | None = None


class _Event(Fields):
    type: str
    object: msgspec.Raw


class _Status(Fields):
    code: int = 500
    message: str = ""


def decode_page(body: bytes, kind: type[T]) -> _Page[T]:
    try:
        return msgspec.json.decode(body, type=_Page[kind])  # type: ignore[valid-type]
    except UNREADABLE:
        page = members(body)
    return _Page(
        metadata=msgspec.json.decode(page.get("metadata", b""), type=_ListMetadata),
        items=[decode_object(item, kind) for item in elements(page.get("items", b""))],
    )


def _decode_event(line: bytes) -> _Event:
    try:
        return msgspec.json.decode(line, type=_Event)
    except UNREADABLE:
        event = members(line)
    return _Event(
        type=msgspec.json.decode(event.get("type", b""), type=str),
        object=msgspec.Raw(event.get("object", b"")),
    )


def deliver(item: T, handler: Callable[[T], object]) -> None:
    """If `handler` raises, it is given the object once more, as one that cannot be read."""
    try:
        handler(item)
    except Exception as error:
        log.exception("object not handled", key=item.metadata.key)
        try:
            handler(item.as_unreadable(f"{type(error).__name__}: {cause_of(error)[:200]}"))
        except Exception:
            log.exception("object passed over", key=item.metadata.key)


async def pages(
    api: Api, resource: Resource, kind: type[T], namespace: str = "", field_selector: str = ""
) -> AsyncIterator[tuple[list[T], str]]:
    """A consistent list, a page at a time, each with the list's resource version."""
    query = {"limit": str(PAGE_SIZE), "fieldSelector": field_selector}
    while True:
        page = decode_page(await api.list_page(resource, namespace, query), kind)
        yield page.items or [], page.metadata.resource_version
        if not page.metadata.continue_:
            return
        query["continue"] = page.metadata.continue_


async def list_all(
    api: Api, resource: Resource, kind: type[T], namespace: str = "", field_selector: str = ""
) -> list[T]:
    listing = pages(api, resource, kind, namespace, field_selector)
    return [item async for items, _ in listing for item in items]


class Informer(Generic[T]):
    """Calls `on_update(object)` and `on_delete(key, uid)`, and stores only keys and UIDs.

    An object recreated under its old name is always reported as a delete and then an update.
    """

    def __init__(
        self,
        api: Api,
        resource: Resource,
        kind: type[T],
        on_update: Callable[[T], None],
        on_delete: Callable[[str, str], None],
        *,
        namespace: str = "",
        field_selector: str = "",
    ) -> None:
        self.synced = asyncio.Event()
        self.error = ""
        """Why the watch keeps failing, if it does."""
        self._api = api
        self._resource = resource
        self._kind = kind
        self._on_update = on_update
        self._on_delete = on_delete
        self._namespace = namespace
        self._field_selector = field_selector
        self._uids: dict[str, str] = {}
        self._version = ""
        self._failures = 0
        self._catching_up: list[asyncio.Event] = []
        self._interruption: asyncio.Timeout | None = None

    def why_stale(self) -> str | None:
        if self.error:
            return f"cannot watch {self._resource.plural}: {self.error}"
        return None if self.synced.is_set() else f"still listing {self._resource.plural}"

    async def run(self) -> None:
        while True:
            try:
                while not self._version or self._catching_up:
                    await self._list()
                await self._watch_until_interrupted()
                # A server that closes every watch at once must not be called in a tight loop.
                await asyncio.sleep(0.05)
            except (KubeError, msgspec.DecodeError) as error:
                await self._back_off(error)

    async def catch_up(self) -> None:
        """Return once everything written before this call has been reported."""
        listed = asyncio.Event()
        self._catching_up.append(listed)
        if self._interruption and not self._interruption.expired():
            self._interruption.reschedule(0)
        await listed.wait()

    async def _list(self) -> None:
        waiting = list(self._catching_up)
        missing = set(self._uids)
        listing = pages(
            self._api, self._resource, self._kind, self._namespace, self._field_selector
        )
        version = ""
        async for items, version in listing:  # noqa: B007
            for item in items:
                missing.discard(item.metadata.key)
                self._update(item)
        for key in missing:
            self._delete(key)
        self._version = version
        self.synced.set()
        for listed in waiting:
            self._catching_up.remove(listed)
            listed.set()

    async def _watch_until_interrupted(self) -> None:
        with contextlib.suppress(TimeoutError):
            try:
                async with asyncio.timeout(None) as self._interruption:
                    await self._watch()
            finally:
                self._interruption = None

    async def _watch(self) -> None:
        seconds = random.randint(WATCH_SECONDS, 2 * WATCH_SECONDS)
        query = {
            "watch": "true",
            "allowWatchBookmarks": "true",
            "resourceVersion": self._version,
            "timeoutSeconds": str(seconds),
            "fieldSelector": self._field_selector,
        }
        path = self._resource.path(namespace=self._namespace)
        # Our own deadline ends a connection that died without a word.
        async for lines in self._api.stream(path, query, timeout=seconds + 5):
            self.error = ""
            for line in filter(None, lines):
                self._apply(_decode_event(line))
                self._failures = 0
        self._failures = 0

    def _apply(self, event: _Event) -> None:
        if event.type == "ERROR":
            status = msgspec.json.decode(event.object, type=_Status)
            raise ApiError(status.code, status.message)
        if event.type == "BOOKMARK":
            metadata = msgspec.json.decode(event.object, type=KubeObject).metadata
            self._version = metadata.resource_version
            return
        item = decode_object(event.object, self._kind)
        if event.type == "DELETED":
            self._delete(item.metadata.key)
        else:
            self._update(item)
        self._version = item.metadata.resource_version

    def _update(self, item: T) -> None:
        key, uid = item.metadata.key, item.metadata.uid
        if self._uids.get(key, uid) != uid:
            self._delete(key)
        self._uids[key] = uid
        if cause := item.metadata.unreadable:
            log.warning("unreadable object", resource=self._resource.plural, key=key, cause=cause)
        deliver(item, self._on_update)

    def _delete(self, key: str) -> None:
        if (uid := self._uids.pop(key, None)) is not None:
            try:
                self._on_delete(key, uid)
            except Exception:
                log.exception("deletion not handled", resource=self._resource.plural, key=key)

    async def _back_off(self, error: Exception) -> None:
        # 410: our version is compacted away. 504: it is ahead of a restored server.
        if isinstance(error, msgspec.DecodeError) or (
            isinstance(error, ApiError) and error.status in (410, 504)
        ):
            self._version = ""
        self._failures += 1
        if self._failures >= FAILURES_UNTIL_STALE:
            self.error = str(error)
        if self._failures & (self._failures - 1) == 0:
            log.warning("watch failed", resource=self._resource.plural, error=str(error))
        delay = min(MAX_BACKOFF_SECONDS, 0.1 * 2 ** min(self._failures, 8)) * random.uniform(0.5, 1)
        asked = error.retry_after if isinstance(error, ApiError) else None
        await asyncio.sleep(max(delay, min(asked or 0, MAX_RETRY_AFTER_SECONDS)))


class Store(Informer[T]):
    """An informer that keeps its objects, by key, and calls `on_change(key)`."""

    def __init__(
        self,
        api: Api,
        resource: Resource,
        kind: type[T],
        on_change: Callable[[str], None] = lambda key: None,
        *,
        namespace: str = "",
        field_selector: str = "",
    ) -> None:
        super().__init__(
            api,
            resource,
            kind,
            self._keep,
            self._discard,
            namespace=namespace,
            field_selector=field_selector,
        )
        self.objects: dict[str, T] = {}
        self._on_change = on_change

    def _keep(self, item: T) -> None:
        self.objects[item.metadata.key] = item
        self._on_change(item.metadata.key)

    def _discard(self, key: str, uid: str) -> None:
        del self.objects[key]
        self._on_change(key)


def field_equals(field: str, value: str) -> str:
    """A field selector in which `value` is only text."""
    for special in "\\,=":
        value = value.replace(special, "\\" + special)
    return f"{field}={value}"
