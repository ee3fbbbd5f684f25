"""Redraw the manual's picture from what `gpuslice status` prints on the demo's cluster."""

import io
import os
import pty
import sys
from pathlib import Path

from rich.console import Console
from rich.text import Text

from gpuslice.sim.demo import EXAMPLES, demo_cluster, is_measured, outcome, seem_to_run, submit

COLUMNS = 84
# Rich's own template loads a font from the web, which a picture in a page may not.
SVG = """<svg viewBox="0 0 {width} {height}" xmlns="http://www.w3.org/2000/svg">
<style>
.{unique_id}-matrix {{font-family: monospace; font-size: {char_height}px; white-space: pre}}
.{unique_id}-title {{font-family: sans-serif; font-size: 18px}}
{styles}
</style>
<defs>{lines}</defs>
{chrome}
<g transform="translate({terminal_x}, {terminal_y})" class="{unique_id}-matrix">{matrix}</g>
</svg>
"""


def on_a_terminal(*arguments: str) -> str:
    output = bytearray()

    def keep(terminal: int) -> bytes:
        chunk = os.read(terminal, 4096)
        output.extend(chunk)
        return chunk

    os.environ.update(COLUMNS=str(COLUMNS), TERM="xterm", NO_COLOR="")
    if pty.spawn([sys.executable, "-m", "gpuslice", *arguments], keep):
        sys.exit("the command failed")
    return output.decode().replace("\r\n", "\n").rstrip()


with demo_cluster(print) as plane:
    for example in EXAMPLES:
        submit(plane.admin, example)
        while outcome(plane.admin, example) is None:
            pass
    seem_to_run(plane)
    while not is_measured(plane.admin):
        pass
    shown = on_a_terminal("status", f"--kubeconfig={plane.kubeconfig}")

console = Console(record=True, width=COLUMNS, file=io.StringIO())
console.print(Text.from_ansi(shown))
picture = console.export_svg(title="gpuslice status", code_format=SVG, unique_id="status")
Path(__file__).with_name("status.svg").write_text(picture)
