"""Which container is the kubelet asking about? Allocate does not say.

The kubelet admits one pod at a time, lists that pod while it does so, and checkpoints each
container before it asks for the next. So the container being served is the first one missing
from the checkpoint, in the one listed pod that has any missing.

The list has names and no UIDs. After a forced deletion a name may stand for the deleted pod or
for its successor, so pods deleted a short while ago take part too. Kubelets before 1.34 also
list pods that they have rejected or that have finished, and those hold nothing either.

So candidates are ranked, and only the best rank counts. Should a deleted pod be the one that is
being admitted after all, it must never run anyway, and PreStartContainer sees to that.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum, auto

from gpuslice_nodeagent.kubelet.checkpoint import CheckpointEntry
from gpuslice_nodeagent.kubelet.pod_resources import ListedPod

_Held = Mapping[tuple[str, str], frozenset[str]]


@dataclass(frozen=True, slots=True)
class KnownPod:
    """A pod that the API server has, or had, on this node."""

    uid: str
    namespace: str
    name: str
    slots: Mapping[str, int]
    """How many IDs each container asks for, in the kubelet's order: init containers first."""
    started: bool = False
    gone: bool = False
    """Deleted or finished."""


@dataclass(frozen=True, slots=True)
class Identified:
    pod: KnownPod
    container: str


@dataclass(frozen=True, slots=True)
class Unidentified:
    reason: str


class _Rank(IntEnum):
    CERTAIN = auto()
    LIKELY = auto()
    POSSIBLE = auto()
    GONE = auto()


def identify(
    count: int,
    listed: Iterable[ListedPod],
    checkpoint: Iterable[CheckpointEntry],
    known: Iterable[KnownPod],
) -> Identified | Unidentified:
    """The container for which the kubelet is allocating `count` IDs."""
    held = {(entry.pod_uid, entry.container): entry.device_ids for entry in checkpoint}
    by_name: dict[tuple[str, str], list[KnownPod]] = defaultdict(list)
    for pod in known:
        by_name[pod.namespace, pod.name].append(pod)

    ranked: dict[_Rank, list[Identified]] = defaultdict(list)
    for listing in listed:
        owners = [p for p in by_name[listing.namespace, listing.name] if _may_be(p, listing, held)]
        waiting = [found for pod in owners if (found := _waiting(pod, count, held))]
        if waiting:
            choice = min(waiting, key=lambda found: found.pod.gone)
            ranked[_rank(choice.pod, owners, held)].append(choice)
    return _only(ranked[min(ranked)] if ranked else [], count)


def _rank(pod: KnownPod, owners: Iterable[KnownPod], held: _Held) -> _Rank:
    if pod.gone:
        return _Rank.GONE
    namesakes = [other for other in owners if other is not pod]
    if not namesakes:
        return _Rank.CERTAIN
    # The kubelet holds nothing for such a pod, and from 1.34 no longer lists it.
    ended = all(other.gone and _first_missing(other, held) for other in namesakes)
    return _Rank.LIKELY if ended else _Rank.POSSIBLE


def _may_be(pod: KnownPod, listing: ListedPod, held: _Held) -> bool:
    """Whether `listing` could describe this pod, and not only another of the same name."""
    return all(
        container in pod.slots and ids == held.get((pod.uid, container), frozenset())
        for container, ids in listing.device_ids.items()
    )


def _waiting(pod: KnownPod, count: int, held: _Held) -> Identified | None:
    # A pod that started without an entry was admitted before the resource existed.
    container = None if pod.started else _first_missing(pod, held)
    return Identified(pod, container) if container and pod.slots[container] == count else None


def _first_missing(pod: KnownPod, held: _Held) -> str | None:
    missing = (name for name, slots in pod.slots.items() if slots and (pod.uid, name) not in held)
    return next(missing, None)


def _only(candidates: Sequence[Identified], count: int) -> Identified | Unidentified:
    if len(candidates) == 1:
        return candidates[0]
    if not candidates:
        return Unidentified(f"no pod that the kubelet lists is waiting for {count} GPU slot(s)")
    names = ", ".join(sorted(f"{c.pod.namespace}/{c.pod.name}" for c in candidates))
    return Unidentified(f"it could be any of {names}")
