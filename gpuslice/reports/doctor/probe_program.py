"""What `doctor --probe` runs in its pod, as `python3 -c TEXT BYTES FILE`.

It uses the standard library alone, so any image with Python will do. It writes what it saw to
FILE as JSON.
"""

import ctypes
import json
import sys
import uuid
from pathlib import Path

# In pieces, since a library that counts nothing still refuses one piece over the limit.
PIECE_BYTES = 64 << 20
OUT_OF_MEMORY = 2


class CudaError(Exception):
    pass


def look(grant_bytes: int, seen: dict[str, object]) -> None:
    cuda = ctypes.CDLL("libcuda.so.1")

    def call(name: str, *arguments: object, allowed: int = 0) -> bool:
        status = getattr(cuda, name)(*arguments)
        if status not in (0, allowed):
            raise CudaError(f"{name} failed with CUDA error {status}")
        return not status

    count, device, context = ctypes.c_int(), ctypes.c_int(), ctypes.c_void_p()
    call("cuInit", 0)
    call("cuDeviceGetCount", ctypes.byref(count))
    cards, name = [], ctypes.create_string_buffer(16)
    for index in range(count.value):
        call("cuDeviceGet", ctypes.byref(device), index)
        call("cuDeviceGetUuid", name, device)
        cards.append(f"GPU-{uuid.UUID(bytes=name.raw)}")
    seen["cards"] = cards
    # Any other card is someone else's.
    if len(cards) != 1:
        return
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    call("cuCtxSetCurrent", context)
    allocated, address, size = 0, ctypes.c_uint64(), ctypes.c_size_t(PIECE_BYTES)
    while allocated <= grant_bytes and call(
        "cuMemAlloc_v2", ctypes.byref(address), size, allowed=OUT_OF_MEMORY
    ):
        allocated += PIECE_BYTES
    seen["allocatedBytes"] = allocated


if __name__ == "__main__":
    result: dict[str, object] = {"nodes": sorted(map(str, Path("/dev").glob("nvidia[0-9]*")))}
    try:
        look(int(sys.argv[1]), result)
    except (OSError, AttributeError, CudaError) as error:
        result["error"] = str(error)
    Path(sys.argv[2]).write_text(json.dumps(result))
