"""The stretch of time that a report covers."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime

from gpuslice.domain.duration import DAY, parse_duration
from gpuslice.domain.errors import UserError

# Gaps are found in steps of this length, so Prometheus must scrape at least as often.
STEP_SECONDS = 300
MAX_DAYS = 400


@dataclass(frozen=True)
class Period:
    """In seconds since 1970."""

    start: int
    end: int
    # Whether it is to begin at the first data after `start`.
    from_first_data: bool = False

    @property
    def seconds(self) -> int:
        return self.end - self.start

    def days(self) -> list["Period"]:
        """The earliest first, which alone may be short."""
        ends = range(self.end, self.start, -DAY)
        return [Period(max(self.start, end - DAY), end) for end in reversed(ends)]


def parse_period(since: str | None, until: str | None, now: int) -> Period:
    """A length of time counts back: from now for `until`, and from `until` for `since`."""
    end = now if until is None else _moment(until, "--until", now)
    start = min(end, now) - MAX_DAYS * DAY if since is None else _moment(since, "--since", end)
    period = Period(start, min(end, now), from_first_data=since is None)
    if period.seconds < STEP_SECONDS:
        raise UserError("--since must be at least 5m before now, and before --until")
    if period.seconds > MAX_DAYS * DAY or period.start < 0:
        raise UserError(f"--since: a report covers at most {MAX_DAYS}d, after 1970")
    return period


def _moment(text: str, flag: str, origin: int) -> int:
    with suppress(UserError):
        return origin - parse_duration(text, flag)
    with suppress(ValueError):
        moment = datetime.fromisoformat(text)
        return int(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp())
    raise UserError(
        f"{flag}: {text[:40]!r} is neither a length of time such as 30d or 12h, "
        "nor a date such as 2026-03-01"
    )


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
