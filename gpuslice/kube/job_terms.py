"""What a Job's spec makes of an evicted pod."""

from enum import StrEnum

import msgspec

from gpuslice.domain.selectors import Selector
from gpuslice.kube.objects import Fields

DEFAULT_BACKOFF_LIMIT = 6
# A container that is evicted ends by SIGKILL or SIGTERM.
_EXIT_CODES = (137, 143)
_CONDITIONS = {
    ("DisruptionTarget", "True"),
    ("PodScheduled", "True"),
    ("Ready", "False"),
    ("ContainersReady", "False"),
}
_FIRST_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 10.0, 600.0


class Outcome(StrEnum):
    IGNORED = "Ignore"
    COUNTED = "Count"
    FATAL = "Fail"


class _ExitCodes(Fields):
    operator: str = ""
    values: list[int] = []


class _Pattern(Fields):
    type: str = ""
    status: str = "True"


class _Rule(Fields):
    action: str = ""
    on_exit_codes: _ExitCodes | None = None
    on_pod_conditions: list[_Pattern] | None = None

    def matches_eviction(self, exit_code: int) -> bool:
        if codes := self.on_exit_codes:
            return (exit_code in codes.values) == (codes.operator == "In")
        return any((it.type, it.status) in _CONDITIONS for it in self.on_pod_conditions or ())


class _FailurePolicy(Fields):
    rules: list[_Rule] | None = None


class JobSpec(Fields):
    backoff_limit: int = DEFAULT_BACKOFF_LIMIT
    backoff_limit_per_index: int | None = None
    pod_failure_policy: _FailurePolicy | None = None
    suspend: bool = False
    selector: Selector = msgspec.field(default_factory=Selector)

    @property
    def has_own_terms(self) -> bool:
        """The API server fills the default in, so a limit of 6 cannot be told from none."""
        return (
            self.backoff_limit != DEFAULT_BACKOFF_LIMIT
            or self.backoff_limit_per_index is not None
            or self.pod_failure_policy is not None
        )

    @property
    def on_eviction(self) -> Outcome:
        """The first rule that matches decides. The exit code is not known, so take the worse."""
        rules = (self.pod_failure_policy and self.pod_failure_policy.rules) or []
        actions = {
            next((it.action for it in rules if it.matches_eviction(code)), Outcome.COUNTED)
            for code in _EXIT_CODES
        }
        if actions - {Outcome.IGNORED, Outcome.COUNTED}:
            return Outcome.FATAL
        return Outcome.COUNTED if Outcome.COUNTED in actions else Outcome.IGNORED


def backoff_seconds(failures: int) -> float:
    """How long the Job controller waits after so many failures in a row."""
    doublings = min(failures - 1, 10)
    return min(_FIRST_BACKOFF_SECONDS * 2.0**doublings, _MAX_BACKOFF_SECONDS) if failures else 0.0
