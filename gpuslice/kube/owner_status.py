"""Whether a workload of any kind still makes pods."""

import msgspec

from gpuslice.kube.objects import Condition, Fields, Metadata
from gpuslice.kube.salvage import UNREADABLE

# The conditions, or Volcano's phases, with which the kinds say that they make no more pods.
_ENDINGS = {
    *("Complete", "Completing", "Completed", "Succeeded", "SuccessCriteriaMet"),
    *("Failed", "FailureTarget", "Aborting", "Aborted", "Terminating", "Terminated"),
}


class _Phase(Fields):
    phase: str = ""


class _Status(Fields):
    conditions: list[Condition] | None = None
    # Text in a RayCluster.
    state: _Phase | str = ""

    @property
    def has_ended(self) -> bool:
        said = {it.type for it in self.conditions or () if it.status == "True"}
        said |= {self.state.phase} if isinstance(self.state, _Phase) else set()
        return not _ENDINGS.isdisjoint(said)


class _Suspendable(Fields):
    suspend: bool | None = None
    # Kubeflow's.
    run_policy: "_Suspendable | None" = None

    @property
    def is_suspended(self) -> bool:
        return bool(self.suspend or (self.run_policy and self.run_policy.suspend))


def is_live(metadata: Metadata, spec: msgspec.Raw, status: msgspec.Raw) -> bool:
    try:
        suspended = msgspec.json.decode(spec, type=_Suspendable).is_suspended
        ended = msgspec.json.decode(status, type=_Status).has_ended
    except UNREADABLE:  # Its size may be known all the same.
        return False
    return not (suspended or ended or metadata.deletion_timestamp)
