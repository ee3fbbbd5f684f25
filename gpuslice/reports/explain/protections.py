"""Name the pods that a search for room had to leave, by what protects them."""

from collections.abc import Iterator, Mapping

from gpuslice.reports.base import listed
from gpuslice.reports.snapshot import Snapshot
from gpuslice.scheduling.plan import Protection


def protection_advice(
    snapshot: Snapshot, protected: Mapping[str, Protection], opening: str
) -> Iterator[str]:
    """`opening` comes before the names, as in "It does not evict"."""
    by_reason: dict[Protection, list[str]] = {}
    for uid in protected.keys() & snapshot.pods.keys():
        by_reason.setdefault(protected[uid], []).append(snapshot.pods[uid].metadata.key)
    for why, keys in sorted(by_reason.items(), key=lambda it: (-len(it[1]), it[0].name)):
        start = "No plan counts on the room of" if why is Protection.OVERDUE else opening
        which = "each of which" if keys[1:] else "which"
        yield f"{start} {listed(sorted(keys), 3)}, {which} {why.value}."
