"""A call into a sick driver may never return, and nothing can interrupt it."""

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")

_LAST_CALLS_SECONDS = 2


class Watchdog:
    """Every NVML call goes through here, so that a hang in any of them is seen."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        # When each call that is under way will count as hung.
        self._deadlines: dict[threading.Thread, float] = {}

    def why_hung(self) -> str | None:
        now = time.monotonic()
        hung = any(deadline < now for deadline in list(self._deadlines.values()))
        return f"an NVML call has hung for over {self._seconds:g} s" if hung else None

    async def call(self, function: Callable[[], T], extra_seconds: float = 0) -> T:
        """Waits for as long as the call takes, so that threads do not pile up behind a hang."""
        outcome = Future[T]()
        outcome.set_running_or_notify_cancel()

        def work() -> None:
            try:
                outcome.set_result(function())
            except Exception as error:
                outcome.set_exception(error)
            finally:
                del self._deadlines[thread]

        # An executor's thread would keep the process from exiting.
        thread = threading.Thread(target=work, daemon=True)
        self._deadlines[thread] = time.monotonic() + self._seconds + extra_seconds
        thread.start()
        return await asyncio.wrap_future(outcome)

    def when_idle(self, function: Callable[[], None]) -> None:
        """For shutting NVML down, which is left undone beside a call that does not end."""
        for thread in list(self._deadlines):
            thread.join(_LAST_CALLS_SECONDS)
            if thread.is_alive():
                return
        function()
