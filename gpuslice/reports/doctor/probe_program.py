"""What `doctor --probe` runs in its pod, as `python3 -c TEXT ROLE BYTES FILE FOLDER`.

The `greedy` container allocates past its grant, while its `neighbour` works on the same card. They
take turns by files in FOLDER. One that is `alone` has no neighbour. It uses the standard library
alone, so any image with Python will do. It writes what it saw to FILE as JSON.
"""

import ctypes
import json
import os
import sys
import time
import uuid
from pathlib import Path

# In pieces, since a library that counts nothing still refuses one piece over the limit.
PIECE_BYTES = 64 << 20
OUT_OF_MEMORY = 2
PATIENCE_SECONDS = 30


class CudaError(Exception):
    pass


class Cuda:
    def __init__(self) -> None:
        self._library = ctypes.CDLL("libcuda.so.1")
        self._device = ctypes.c_int()
        self.call("cuInit", 0)

    def call(self, name: str, *arguments: object, allowed: int = 0) -> bool:
        status = getattr(self._library, name)(*arguments)
        if status not in (0, allowed):
            raise CudaError(f"{name} failed with CUDA error {status}")
        return not status

    def cards(self) -> list[str]:
        count, name, cards = ctypes.c_int(), ctypes.create_string_buffer(16), []
        self.call("cuDeviceGetCount", ctypes.byref(count))
        for index in range(count.value):
            self.call("cuDeviceGet", ctypes.byref(self._device), index)
            self.call("cuDeviceGetUuid", name, self._device)
            cards.append(f"GPU-{uuid.UUID(bytes=name.raw)}")
        return cards

    def open_card(self) -> int:
        """Returns the total of which a framework takes its fraction."""
        context, free, total = ctypes.c_void_p(), ctypes.c_size_t(), ctypes.c_size_t()
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), self._device)
        self.call("cuCtxSetCurrent", context)
        self.call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
        return total.value

    def allocate(self, allowed: int = 0) -> bool:
        address, size = ctypes.c_uint64(), ctypes.c_size_t(PIECE_BYTES)
        return self.call("cuMemAlloc_v2", ctypes.byref(address), size, allowed=allowed)


def wait_for(file: Path) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not file.exists():
        if time.monotonic() > deadline:
            raise CudaError("the pod's other container did not take its turn")
        time.sleep(0.05)


def look(role: str, grant_bytes: int, folder: Path, seen: dict[str, object]) -> None:
    if role == "greedy":
        wait_for(folder / "at-work")
    cuda = Cuda()
    cards = seen["cards"] = cuda.cards()
    # Any other card is someone else's.
    if len(cards) != 1:
        return
    fraction = float(os.getenv("GPUSLICE_MEMORY_FRACTION", "0"))
    seen["fractionBytes"] = int(cuda.open_card() * fraction)
    if role == "neighbour":
        cuda.allocate()
        (folder / "at-work").touch()
        wait_for(folder / "sated")
        cuda.allocate()
        seen["allocatedBytes"] = 2 * PIECE_BYTES
        return
    allocated = 0
    while allocated <= grant_bytes and cuda.allocate(allowed=OUT_OF_MEMORY):
        allocated += PIECE_BYTES
    seen["allocatedBytes"] = allocated
    if role == "greedy":
        (folder / "sated").touch()
        # It keeps its memory meanwhile.
        wait_for(folder / "done")


if __name__ == "__main__":
    own_role, size, target, meeting = sys.argv[1:]
    result: dict[str, object] = {"nodes": sorted(map(str, Path("/dev").glob("nvidia[0-9]*")))}
    try:
        look(own_role, int(size), Path(meeting), result)
    except (OSError, AttributeError, CudaError) as error:
        result["error"] = str(error)
    Path(target).write_text(json.dumps(result))
    # Whatever became of this one, the other need not wait.
    for turn in ("at-work", "done") if own_role == "neighbour" else ("sated",):
        Path(meeting, turn).touch()
