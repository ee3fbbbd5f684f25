"""A value that several loops follow."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Latest(Generic[T]):
    def __init__(self, value: T) -> None:
        self.value = value
        self._changed = asyncio.Event()

    def set(self, value: T) -> None:
        if value != self.value:
            self.value = value
            self._changed.set()
            self._changed = asyncio.Event()

    async def follow(self) -> AsyncIterator[T]:
        """The value now, and the latest one after each change."""
        while True:
            changed = self._changed
            yield self.value
            await changed.wait()


async def follow_any(*values: Latest[Any]) -> AsyncIterator[None]:
    """Yields now, and after each change of any of `values`."""
    while True:
        changes = [value._changed for value in values]
        yield
        waits = [asyncio.create_task(change.wait()) for change in changes]
        try:
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for wait in waits:
                wait.cancel()
