"""From one reading: how high each container may go, and its limits until the next. No I/O."""

from collections import Counter
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from gpuslice.domain.allocation import Grant, Slice, peak_shares
from gpuslice.domain.inventory import Gpu
from gpuslice.domain.lending import Borrower, is_covered, next_limits
from gpuslice.kube.pods import containers_of, memory_limits_of, resize_on
from gpuslice_nodeagent.metering.lasting import CONTEXT_BYTES, without_context
from gpuslice_nodeagent.metering.reading import ContainerKey, MeteredContainer, Reading

# Bytes, by container and the card's UUID.
Sizes = Mapping[tuple[ContainerKey, str], int]


@dataclass
class Round:
    limits: dict[ContainerKey, tuple[Slice, ...]] = field(default_factory=dict)
    """Of the containers that have ceilings."""
    short: set[str] = field(default_factory=set)
    """The cards on which a burst may still be in granted memory."""
    settled: set[ContainerKey] = field(default_factory=set)
    """Those that were within their ceilings, under limits that were no higher."""


def ceilings_of(container: MeteredContainer, sizes: Mapping[str, int]) -> dict[str, int]:
    """By UUID. Empty for one that has no memory limit and was never resized."""
    limit, resize = memory_limits_of(container.pod).get(container.name), resize_on(container.pod)
    pending = resize.pending if resize else None
    new = pending.memory_bytes if pending and pending.container == container.name else 0
    return {
        it.uuid: new
        if 0 < new < it.memory_bytes
        else max(it.memory_bytes, limit.on(sizes.get(it.uuid, 0)) if limit else 0)
        for it in container.slices
        if it.memory_bytes and (limit or resize)
    }


def next_round(
    reading: Reading,
    gpus: Iterable[Gpu],
    ceilings: Sizes,
    limits: Sizes,
    at_grant: Container[tuple[ContainerKey, str]] = (),
    under_a_library: Container[ContainerKey] = (),
) -> Round:
    """`limits` are those in force. A container that is left out of them is only watched.

    One that is held `at_grant` has been lent nothing, so a little more use is only its context.
    """
    result, new, unsettled = Round(), {}, set()
    granted = _granted(reading)
    for gpu in gpus:
        card, borrowers = reading.cards.get(gpu.uuid), dict[ContainerKey, Borrower]()
        outsiders = (card.total.memory_bytes if card else 0) - sum(
            it.memory_bytes for it in (card.granted.values() if card else ())
        )
        for key, container in reading.containers.items():
            for size in (it.memory_bytes for it in container.slices if it.uuid == gpu.uuid):
                use = reading.use(container, gpu.uuid) if card and not card.unseen else None
                used = use.memory_bytes if use else 0
                if (key, gpu.uuid) not in ceilings:
                    outsiders += max(used - size, 0)
                    continue
                own = without_context(used, size) if (key, gpu.uuid) in at_grant else used
                ceiling, limit = ceilings[key, gpu.uuid], limits.get((key, gpu.uuid), own)
                # A loan must also cover what the library lets past the limit.
                may_borrow = ceiling > size and (key, gpu.uuid) in limits
                outsiders += CONTEXT_BYTES if may_borrow and key in under_a_library else used - own
                borrowers[key] = Borrower(size, ceiling, limit, own if use else None)
                if ceiling < size and (use is None or max(used, limit) > ceiling):
                    unsettled.add(key)
        unsold, some = gpu.memory_bytes - granted[gpu.uuid], [*borrowers.values()]
        if not is_covered(unsold, some):
            result.short.add(gpu.uuid)
        for key, limit in zip(borrowers, next_limits(unsold, outsiders, some), strict=True):
            new[key, gpu.uuid], it = limit, borrowers[key]
            if limit < min(it.granted, it.ceiling):
                unsettled.add(key)
    for key in {key for key, _ in new}:
        result.limits[key] = tuple(
            replace(it, memory_bytes=new.get((key, it.uuid), it.memory_bytes))
            for it in reading.containers[key].slices
        )
    result.settled = result.limits.keys() - unsettled
    return result


def _granted(reading: Reading) -> Counter[str]:
    granted = Counter[str]()
    for uid, pod in {uid: it.pod for (uid, _), it in reading.containers.items()}.items():
        grants = tuple(
            Grant(it.name, role, reading.containers[uid, it.name].slices)
            for it, role in containers_of(pod)
        )
        granted.update({uuid: it.memory_bytes for uuid, it in peak_shares(grants).items()})
    return granted
