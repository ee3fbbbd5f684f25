"""A server's life: its loops run together, and a signal or one loop's failure ends them all."""

import asyncio
import signal
from collections.abc import Coroutine
from typing import Any

import uvloop

Job = Coroutine[Any, Any, object]


async def run_together(*jobs: Job) -> None:
    """Run until all end or one fails, and raise that failure itself, not a group."""
    try:
        async with asyncio.TaskGroup() as group:
            for job in jobs:
                group.create_task(job)
    except BaseExceptionGroup as failures:
        raise failures.exceptions[0] from None


def run_until_signalled(job: Job) -> None:
    """SIGTERM and SIGINT cancel the job once, so that its clean-up runs, and exit with 0."""

    async def main() -> None:
        task = asyncio.create_task(job)
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(
                number, lambda: task.cancelling() or task.cancel()
            )
        await asyncio.wait([task])
        if not task.cancelled():
            task.result()

    uvloop.run(main())
