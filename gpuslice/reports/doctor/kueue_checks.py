"""`doctor`'s check of Kueue, by what Kueue itself says. That holds wherever it is installed."""

import re
from collections.abc import Iterator, Sequence

import msgspec

from gpuslice.domain import names
from gpuslice.kube.api import Api
from gpuslice.kube.objects import Condition, Fields, KubeObject
from gpuslice.reports.base import listed
from gpuslice.reports.doctor.cluster_checks import check_listed
from gpuslice.reports.doctor.findings import Finding, fault
from gpuslice.reports.snapshot import Snapshot, list_optional
from gpuslice_extender.webhook.kueue import WORKLOADS
from gpuslice_extender.webhook.spellings import FOREIGN_RESOURCES

_UNCOVERED = re.compile(r"resource (\S+) unavailable in ClusterQueue")
_OURS = names.SLICE_RESOURCES | FOREIGN_RESOURCES | {names.GANG_MEMBER}


class _Spec(Fields):
    queue_name: str = ""


class _Status(Fields):
    conditions: list[Condition] = []


class _Workload(KubeObject):
    spec: _Spec = msgspec.field(default_factory=_Spec)
    status: _Status = msgspec.field(default_factory=_Status)


async def check_kueue(api: Api, snapshot: Snapshot) -> list[Finding]:
    workloads = await list_optional(api, WORKLOADS, _Workload, snapshot)
    return [*_uncovered(workloads), *check_listed(snapshot, WORKLOADS.plural)]


def _uncovered(workloads: Sequence[_Workload]) -> Iterator[Finding]:
    stuck: dict[str, dict[str, set[str]]] = {}
    for each in workloads:
        waits = (it for it in each.status.conditions if it.type == "QuotaReserved")
        said = " ".join(it.message for it in waits if it.status == "False")
        if resources := _OURS.intersection(_UNCOVERED.findall(said)):
            queue = f"{each.metadata.namespace}/{each.spec.queue_name}"
            stuck.setdefault(queue, {})[each.metadata.name] = set(resources)
    stored = ", ".join(sorted(names.NORMAL_RESOURCES))
    for queue, waiting in sorted(stuck.items()):
        lacking = listed(sorted(set().union(*waiting.values())), 5)
        yield fault(
            f"Kueue cannot admit {listed(sorted(waiting), 3)} from LocalQueue {queue}, whose "
            f"ClusterQueue does not cover {lacking}.",
            f"Cover the names that a slice is stored with ({stored}), "
            "or map them in resources.transformations of Kueue's configuration.",
        )
