"""Drives the stand-in NVML library."""

import ctypes
import subprocess
from collections.abc import Sequence
from pathlib import Path

from gpuslice.domain.sharing.geometry import Profile

SWITCH, DOWN, EVERY_CARD, HANG = -1, -2, -1, -1
SOURCE = Path(__file__).with_name("standin_nvml.c")


def compile_library(source: Path, library: Path, soname: str, *flags: str) -> None:
    flags = ("-shared", "-fPIC", "-Wall", "-Werror", f"-Wl,-soname,{soname}", *flags)
    subprocess.run(["gcc", *flags, "-o", library, source], check=True)


class StandIn:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        library = directory / "libnvidia-ml.so.1"
        compile_library(SOURCE, library, library.name)
        # Once it is loaded, pynvml's own dlopen finds it by that soname.
        self._library = ctypes.CDLL(str(library))

    @property
    def users(self) -> int:
        return int(self._library.standin_users())

    def reset(self) -> None:
        self._library.standin_reset()

    def add(
        self, uuid: str, name: str, minor: int, bus: int, total: int, reserved: int = 0
    ) -> None:
        sizes = ctypes.c_ulonglong(total), ctypes.c_ulonglong(reserved)
        self._library.standin_add(uuid.encode(), name.encode(), minor, bus, *sizes)

    def link(self, index: int, *peer_buses: int) -> None:
        for bus in peer_buses:
            self._library.standin_link(index, bus)

    def fail(self, function: str, code: int, index: int = EVERY_CARD) -> None:
        self._library.standin_fail(function.encode(), index, code)

    def architecture(self, index: int, number: int) -> None:
        """Hopper unless set."""
        self._library.standin_architecture(index, number)

    def xid(self, index: int, number: int) -> None:
        self._library.standin_xid(index, number)

    def process(self, index: int, pid: int, memory: int, percent: int) -> None:
        self._library.standin_process(index, pid, ctypes.c_ulonglong(memory), percent)

    def untraced(self, index: int, memory: int) -> None:
        self._library.standin_untraced(index, ctypes.c_ulonglong(memory))

    def end_soon(self, index: int) -> None:
        self._library.standin_end_soon(index)

    def ecc(self, index: int, count: int) -> None:
        self._library.standin_ecc(index, count)

    def support_mig(self, index: int, profiles: Sequence[Profile]) -> None:
        """Names are NVML's. As on real cards, a profile's id is not its number."""
        for number, it in enumerate(profiles):
            starts = sum(1 << start for start in it.starts)
            details = (it.name.encode(), it.compute, it.size, starts, it.most)
            self._library.standin_profile(index, number, 30 - number, *details)

    def busy(self, index: int, start: int, busy: bool = True) -> None:
        self._library.standin_busy(index, start, busy)

    def needs_reset(self, index: int, needs: bool = True) -> None:
        self._library.standin_needs_reset(index, needs)

    def mig_pending(self, index: int) -> bool:
        return bool(self._library.standin_pending(index))

    def reboot(self) -> None:
        self._library.standin_reboot()

    def heal(self) -> None:
        self._library.standin_heal()
