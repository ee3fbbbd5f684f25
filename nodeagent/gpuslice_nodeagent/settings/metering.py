"""How use is measured, and what follows from it."""

from dataclasses import dataclass
from pathlib import Path

from gpuslice.domain.errors import UserError
from gpuslice.domain.measured_use import MAX_PERIOD_SECONDS


@dataclass(frozen=True, kw_only=True)
class MeterSettings:
    interval_seconds: float = 2
    # How long something must stay wrong before it is reported or acted on.
    grace_seconds: float = 30
    # How often the extender is told what pods use.
    report_seconds: float = 120
    # Whether the extender is to evict a pod over its grant even where it harms nobody.
    evict: bool = False
    proc_root: Path = Path("/proc")
    cgroup_root: Path = Path("/sys/fs/cgroup")

    def __post_init__(self) -> None:
        if not 0.05 <= self.interval_seconds <= 3600:
            raise UserError(f"--meter-seconds: {self.interval_seconds} is not from 0.05 to 3600")
        if not 1 <= self.report_seconds <= MAX_PERIOD_SECONDS:
            raise UserError(
                f"--report-seconds: {self.report_seconds} is not from 1 to {MAX_PERIOD_SECONDS}"
            )
        if not 0 <= self.grace_seconds <= 86400:
            raise UserError(f"--grace-seconds: {self.grace_seconds} is not from 0 to 86400")
