"""Users' text carries no control character out of a process."""

import json
import subprocess
import sys

import msgspec

from gpuslice.domain.inventory import Gpu, Inventory
from gpuslice.kube.devices import device_manifest, inventory_of
from gpuslice.kube.objects import Device

TEXT = "é\x1b[2J\r\n\x9b\u202e"
SHOWN = r"é\x1b[2J\r\n\x9b\u202e"
LOGGER = f"""
import logging, structlog
from gpuslice.runtime.logs import configure_logging
configure_logging()
text = {TEXT!a}
structlog.get_logger().warning(text, pod=text, ids=[text], exc_info=ValueError(text))
logging.getLogger("library").warning("bad request %s", text)
"""


def test_a_device_spells_them_out():
    gpu = Gpu(uuid="GPU-a", minor=0, memory_bytes=1, healthy=False, note=TEXT)
    inventory = Inventory(gpus=(gpu,), findings=(TEXT,), warnings=(TEXT,))
    manifest = msgspec.json.encode(device_manifest("node", "uid", inventory, "now"))

    read = inventory_of(msgspec.json.decode(manifest, type=Device))

    assert (read.gpus[0].note, *read.findings, *read.warnings) == (SHOWN,) * 3


def test_logs_spell_them_out_even_once_decoded():
    run = subprocess.run([sys.executable, "-c", LOGGER], capture_output=True, check=True)

    ours, librarys = map(json.loads, run.stderr.splitlines())

    assert (ours["event"], ours["pod"], *ours["ids"]) == (SHOWN,) * 3
    assert all(line.isprintable() for line in ours["exception"].split("\n"))
    assert (librarys["level"], librarys["event"]) == ("warning", f"bad request {SHOWN}")
