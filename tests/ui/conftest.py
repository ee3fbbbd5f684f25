import os

import pytest
from playwright.sync_api import expect

from tests.cli.conftest import gpuslice
from tests.support.browser import chromium, find_chromium

__all__ = ["gpuslice"]

expect.set_options(timeout=30_000)


# Not for the session: the driver's event loop would be in the way of asynchronous tests.
@pytest.fixture(scope="module")
def browser():
    if not find_chromium():
        if os.environ.get("CI", "").lower() == "true":
            pytest.fail("the page's tests must run in CI, but chromium is not on PATH")
        pytest.skip("chromium is not on PATH")
    with chromium() as running:
        yield running


@pytest.fixture(scope="module")
def tab(browser):
    return browser.new_page()


@pytest.fixture
def page(tab):
    """A script error, a breach of the page's policy or a second origin fails the test."""
    faults, origins = [], set()
    listeners = {
        "pageerror": lambda error: faults.append(error),
        "console": lambda line: "ERR_CONNECTION" in line.text or faults.append(line.text),
        "request": lambda request: origins.add(request.url.split("/")[2].rpartition("@")[2]),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)
    tab.set_viewport_size({"width": 1300, "height": 700})
    tab.emulate_media(color_scheme="light")
    yield tab
    tab.evaluate("localStorage.clear()")
    tab.goto("about:blank")
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert (faults, len(origins)) == ([], 1)
