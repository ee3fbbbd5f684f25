"""Redraw the README's picture of the page, on the demo's cluster: python -m docs.draw_ui"""

import io
from pathlib import Path

from PIL import Image

from gpuslice.sim.demo import EXAMPLES, demo_cluster, demo_page, outcome, seem_to_run, submit
from tests.support.browser import chromium

with demo_cluster(print) as plane:
    for example in EXAMPLES:
        submit(plane.admin, example)
        while outcome(plane.admin, example) is None:
            pass
    seem_to_run(plane)
    with demo_page(plane) as url, chromium() as browser:
        page = browser.new_page(viewport={"width": 1180, "height": 600}, device_scale_factor=1.5)
        page.set_default_timeout(120_000)
        page.goto(url)
        page.wait_for_selector("#waiting dd")
        page.wait_for_selector("#idle li")
        page.wait_for_selector("#cards .slice.unknown", state="detached")
        page.wait_for_selector(".slice.excess")
        shot = page.screenshot(full_page=True)

# A palette makes the file a third of the size.
picture = Image.open(io.BytesIO(shot)).convert("RGB").quantize(method=Image.Quantize.MAXCOVERAGE)
picture.save(Path(__file__).with_name("ui.png"), optimize=True)
