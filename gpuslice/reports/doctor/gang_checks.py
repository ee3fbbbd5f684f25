"""`doctor`'s checks of gangs."""

from collections import Counter
from collections.abc import Iterator
from datetime import UTC, datetime

from gpuslice.kube.gangs import named_membership
from gpuslice.reports.doctor.cluster_checks import check_listed, older_than_patience
from gpuslice.reports.doctor.findings import Finding, fault, warning
from gpuslice.reports.snapshot import Snapshot


def check_gangs(snapshot: Snapshot) -> Iterator[Finding]:
    now = datetime.now(UTC)
    waiting = [
        (membership.name, pod.metadata)
        for pod in snapshot.pods.values()
        if not (pod.spec.node_name or pod.metadata.deletion_timestamp)
        if (membership := named_membership(pod.metadata))
    ]
    counts = Counter(name for name, _ in waiting)
    for gang in snapshot.view.part_bound_gangs():
        problem = (
            f"Gang {gang.title} is stuck part-bound: it holds cards with {gang.bound:,} of its "
            f"{gang.minimum:,} members bound"
        )
        if absent := (Counter(gang.needs) - counts).total():
            fix = "Create the missing pods, or delete the others to free their cards."
            yield fault(f"{problem}, and {absent:,} do not exist.", fix)
            continue
        pods = [metadata for name, metadata in waiting if name in gang.names]
        fix = f"Run gpuslice explain {pods[0].key}"
        # Its Bindings may be on their way.
        lasting = any(older_than_patience(it.creation_timestamp, now) for it in pods)
        yield (fault if lasting else warning)(f"{problem}.", fix)
    for group in sorted(snapshot.unheeded.keys() & snapshot.view.pod_groups_in_use()):
        fix = "If you rely on them, say the same on its pods, or with an ElasticQuota."
        yield warning(f"{snapshot.unheeded[group]}.", fix)
    yield from check_listed(snapshot, "podgroups")
