"""The system's Chromium, and the page's server on a thread."""

import asyncio
import contextlib
import queue
import shutil
import threading

from playwright.sync_api import sync_playwright

from gpuslice.runtime.address import Address
from gpuslice.runtime.http import serve
from gpuslice.ui.access import Access
from gpuslice.ui.app import page_app
from gpuslice.ui.people.viewers import AsTheKubeconfig, explain_nothing

_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]


def find_chromium():
    return next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)


@contextlib.contextmanager
def chromium():
    if not (program := find_chromium()):
        raise SystemExit("chromium is not on PATH")
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=program, args=_FLAGS)
        with contextlib.closing(browser):
            yield browser


@contextlib.contextmanager
def serving(board, port=0, password=None, explain=explain_nothing):
    """Yields the page's URL."""
    address, started = Address("127.0.0.1", port), queue.Queue()
    access = Access(address, password=password)

    async def run():
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        app = page_app(AsTheKubeconfig(board, explain), access)
        with contextlib.suppress(asyncio.CancelledError):
            await serve(app, address, announce=lambda bound: started.put((loop, task, bound)))

    thread = threading.Thread(target=lambda: asyncio.run(run()), daemon=True)
    thread.start()
    loop, task, bound = started.get(timeout=30)
    try:
        yield f"http://{bound}{access.root}"
    finally:
        loop.call_soon_threadsafe(task.cancel)
        thread.join()
