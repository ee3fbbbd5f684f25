"""The latest of each report, encoded once for all the browsers that ask."""

import asyncio
import hashlib
import time
from collections.abc import Collection, Mapping
from typing import Literal

import msgspec

# An open page asks every second.
_LOOKING_SECONDS = 30

Topic = Literal["cluster", "usage", "use", "waiting", "evictions", "own", "viewer"]


class _Notice(msgspec.Struct):
    version: str
    value: msgspec.Raw


def _notice(topic: Topic, value: object) -> _Notice:
    encoded = msgspec.json.encode(value)
    # By content, so that what has not changed is not sent again.
    return _Notice(f"{topic}-{hashlib.sha256(encoded).hexdigest()[:16]}", msgspec.Raw(encoded))


class Board:
    def __init__(self) -> None:
        self._notices: dict[Topic, _Notice] = {}
        self._asked = asyncio.Event()
        self._asked_at = float("-inf")
        self._confirmed_at: float | None = None

    def post(self, topic: Topic, value: object) -> None:
        self._notices[topic] = _notice(topic, value)

    def confirm(self, seconds_ago: float = 0) -> None:
        """What is posted was true of the cluster then."""
        self._confirmed_at = time.monotonic() - seconds_ago

    @property
    def age(self) -> float | None:
        return None if self._confirmed_at is None else time.monotonic() - self._confirmed_at

    def news(
        self,
        known_versions: Collection[str],
        viewer: object = None,
        instead: Mapping[Topic, object] | None = None,
    ) -> bytes:
        """Another viewer is sent everything, and the browser then drops all that it had.

        `instead` replaces the topics that this viewer may not see.
        """
        self._asked_at = time.monotonic()
        self._asked.set()
        own: dict[Topic, object] = {**(instead or {}), "viewer": viewer}
        notices = self._notices | {topic: _notice(topic, it) for topic, it in own.items()}
        known = known_versions if notices["viewer"].version in known_versions else ()
        news = {topic: it for topic, it in notices.items() if it.version not in known}
        return msgspec.json.encode(news)

    async def until_wanted(self, topic: Topic) -> None:
        """Return when a page is open. Meanwhile the topic is taken down, as it would go stale."""
        if time.monotonic() - self._asked_at > _LOOKING_SECONDS:
            self.post(topic, None)
            self._asked.clear()
            await self._asked.wait()
