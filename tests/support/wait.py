"""Waiting for a cluster to catch up."""

import asyncio
import time
from collections.abc import Callable
from typing import TypeVar

from gpuslice.sim.cluster import AdminError

T = TypeVar("T")


def eventually(check: Callable[[], T], timeout: float = 15, interval: float = 0.05) -> T:
    """Return the first true result of `check`.

    A failed assertion, a missing key and a 404 all mean "not yet"; the last one is reported.
    """
    start = time.monotonic()
    while True:
        cause: Exception | None = None
        try:
            if result := check():
                return result
        except (AssertionError, LookupError, AdminError) as error:
            if isinstance(error, AdminError) and error.status != 404:
                raise
            cause = error
        if (waited := time.monotonic() - start) > timeout:
            last = repr(cause) if cause else repr(result)
            raise AssertionError(f"still not true after {timeout:g} s: {last}") from cause
        # A long wait would otherwise spend more CPU on asking than the cluster does on working.
        time.sleep(max(interval, min(waited / 25, 0.4)))


async def eventually_async(check: Callable[[], T], timeout: float = 15) -> T:
    """`eventually` for a test whose event loop must keep running."""
    return await asyncio.to_thread(eventually, check, timeout)
