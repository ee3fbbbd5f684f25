"""The scheduler's time: that of Kubernetes' timestamps, but never set back."""

import time

_EPOCH = time.time() - time.monotonic()


def now() -> float:
    """In seconds since 1970."""
    return _EPOCH + time.monotonic()
