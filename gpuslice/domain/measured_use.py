"""What a node's agent has measured of its pods, and how that is stored on the node's Device."""

from typing import Annotated

import msgspec
from msgspec import Meta, Struct

VERSION = 1
# A kubelet is seldom allowed more than 250 pods.
MAX_PODS = 500
MAX_PERIOD_SECONDS = 3_600
_MAX_LENGTH = 128 << 10
# For a slow write, and for clocks that differ a little.
_SLACK_SECONDS = 30
_Amount = Annotated[int, Meta(ge=0, le=1 << 40)]


class PodUse(Struct, frozen=True, kw_only=True, rename="camel", omit_defaults=True):
    # Its mean compute in the last period, in percent, on the busiest of its cards.
    core: Annotated[int, Meta(ge=0, le=100)] = 0
    # How long it has done no compute. Less than a period shows as 0.
    quiet_seconds: _Amount = 0
    # It has lacked compute beside opportunistic pods, and has not been quiet since.
    starved: bool = False
    # Of an opportunistic pod that must go: the UID of the pod that lacks compute.
    yields_to: str = ""
    # For people. By container, the percent and MiB of each slice at the last reading.
    slices: dict[str, tuple[tuple[_Amount, _Amount], ...]] = {}


class UseRecord(Struct, frozen=True, kw_only=True, rename="camel"):
    version: int
    # Of the last reading, in seconds since 1970.
    time: _Amount
    # Another record follows within this time.
    period_seconds: Annotated[int, Meta(ge=1, le=MAX_PERIOD_SECONDS)]
    # By UID. The use of any other pod is unknown.
    pods: Annotated[dict[str, PodUse], Meta(max_length=MAX_PODS)] = {}

    def current_until(self, now: float) -> float:
        """For one that is first seen now. One from the future is never current."""
        if self.time > now + _SLACK_SECONDS:
            return now
        return min(self.time, now) + self.period_seconds + _SLACK_SECONDS


def encode_use(record: UseRecord) -> str:
    return msgspec.json.encode(record).decode()


def decode_use(text: str | None) -> UseRecord | None:
    """None if there is none that can be read, which leaves all use unknown."""
    if text is None or len(text) > _MAX_LENGTH:
        return None
    try:
        record = msgspec.json.decode(text, type=UseRecord)
    except (msgspec.DecodeError, RecursionError, UnicodeError):
        return None
    return record if record.version == VERSION else None
