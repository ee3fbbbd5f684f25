"""Stack waiting pods on cards that do not exist yet.

An autoscaler adds up requests, and would put thirteen pods of 60% on eight cards. So the first pod
of each stack asks for its whole cards, and those that fit beside it ask for none.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from msgspec.structs import replace

from gpuslice.domain.allocation import peak_shares
from gpuslice.domain.demand import ContainerDemand, Demand, Scope
from gpuslice.domain.inventory import MAX_GPUS_PER_NODE, NOTHING, Gpu, Inventory, Share
from gpuslice.domain.node_state import NodeState
from gpuslice.domain.placement import place
from gpuslice.domain.refusal import Refusal
from gpuslice.scheduling.need import Need
from gpuslice.scheduling.packing.levels import TIGHTEST

# Larger than any real one, so that a count made on it is never too high.
UNKNOWN_CARD = Gpu(uuid="", minor=0, memory_bytes=1 << 50)


@dataclass(slots=True)
class _Stack:
    first: Need
    free: list[Share]
    has_member: bool = False

    def take(self, need: Need) -> bool:
        free, taken = self.free.copy(), []
        for share in need.shares:
            roomy = [each for each in free if share.within(each)]
            if not roomy:
                return False
            free.remove(tightest := min(roomy, key=lambda it: (it.memory_bytes, it.core)))
            taken.append(tightest - share)
        self.free = free + taken
        self.has_member |= bool(need.pod.membership)
        return True

    def percent(self, *, is_last: bool) -> int:
        """Other pods may share the last card. A gang must not come up short, though."""
        capacity = self.first.card.capacity
        if not is_last or self.has_member or len(self.free) > 1 or not capacity.memory_bytes:
            return capacity.core * len(self.free)
        return _percent(self.first.card, capacity - self.free[0])


def shares_on(card: Gpu, demand: Demand) -> tuple[Share, ...]:
    """What the pod takes of idle cards of this kind. Nothing, if they could not hold it."""
    return _shares_on(card, demand.containers, demand.scope is Scope.CARD)


def stacked(needs: Iterable[Need]) -> list[Need]:
    """Each with its `percent`."""
    groups: dict[Hashable, list[Need]] = {}
    for need in needs:
        groups.setdefault((need.card, need.models, need.domain, need.pod.rules), []).append(need)
    return [need for group in groups.values() for need in _first_fit_decreasing(group)]


def _first_fit_decreasing(needs: Sequence[Need]) -> list[Need]:
    stacks, beside = list[_Stack](), list[Need]()
    # A stack that has refused one pod refuses all that are like it.
    resume_at: dict[tuple[Share, ...], int] = {}
    for need in sorted(needs, key=_size, reverse=True):
        untried = range(resume_at.get(need.shares, 0), len(stacks))
        at = next((at for at in untried if stacks[at].take(need)), len(stacks))
        resume_at[need.shares] = at
        if at < len(stacks):
            beside.append(need)
        else:
            stacks.append(_Stack(need, [need.card.capacity] * len(need.shares)))
            stacks[at].take(need)
    firsts = [replace(it.first, percent=it.percent(is_last=it is stacks[-1])) for it in stacks]
    return firsts + beside


def _size(need: Need) -> tuple[int, int]:
    return len(need.shares), _percent(need.card, need.shares[0])


def _percent(card: Gpu, share: Share) -> int:
    size = card.capacity
    parts = zip((share.memory_bytes, share.slots), (size.memory_bytes, size.slots), strict=True)
    return max(share.core, *(-(-size.core * part // max(whole, 1)) for part, whole in parts))


@lru_cache(maxsize=4_096)
def _shares_on(
    card: Gpu, containers: tuple[ContainerDemand, ...], on_one_card: bool
) -> tuple[Share, ...]:
    count = min(sum(each.request.count for each in containers), MAX_GPUS_PER_NODE)
    gpus = tuple(
        replace(card, uuid=str(minor), minor=minor) for minor in range(1 if on_one_card else count)
    )
    node = NodeState(name="", inventory=Inventory(gpus=gpus), used=(NOTHING,) * len(gpus))
    placement = place(node, Demand(containers=containers), TIGHTEST)
    shares = () if isinstance(placement, Refusal) else peak_shares(placement).values()
    return tuple(sorted(shares, key=lambda it: (it.memory_bytes, it.core), reverse=True))
