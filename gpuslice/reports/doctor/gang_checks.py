"""`doctor`'s checks of gangs."""

from collections import Counter
from collections.abc import Iterator
from datetime import UTC, datetime

from gpuslice.kube.gangs import named_membership
from gpuslice.reports.doctor.cluster_checks import check_listed, older_than_patience
from gpuslice.reports.doctor.findings import Finding, fault, warning
from gpuslice.reports.snapshot import Snapshot
from gpuslice.scheduling.state.roster import Shortfall


def check_gangs(snapshot: Snapshot) -> Iterator[Finding]:
    roster, now = snapshot.scheduler.gangs.roster, datetime.now(UTC)
    waiting = [
        (membership.name, pod.metadata)
        for pod in snapshot.pods.values()
        if not (pod.spec.node_name or pod.metadata.deletion_timestamp)
        if (membership := named_membership(pod.metadata))
    ]
    counts = Counter(name for name, _ in waiting)
    for gang in sorted(roster, key=str):
        short = roster.shortfall(gang)
        if not (isinstance(short, Shortfall) and short.is_part_bound):
            continue
        problem = (
            f"Gang {gang} is stuck part-bound: it holds cards with {len(short.placed):,} of its "
            f"{short.minimum:,} members bound"
        )
        if absent := (short.needs - counts).total():
            fix = "Create the missing pods, or delete the others to free their cards."
            yield fault(f"{problem}, and {absent:,} do not exist.", fix)
            continue
        pods = [metadata for name, metadata in waiting if name in gang.names]
        fix = f"Run gpuslice explain {pods[0].key}"
        # Its Bindings may be on their way.
        lasting = any(older_than_patience(it.creation_timestamp, now) for it in pods)
        yield (fault if lasting else warning)(f"{problem}.", fix)
    yield from check_listed(snapshot, "podgroups")
