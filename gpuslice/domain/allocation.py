"""Which slices of which cards each of a pod's containers holds, and how that is stored.

The record names its pod and node, so a copy on another pod is worthless.
"""

import msgspec
from msgspec import Struct

from gpuslice.domain.demand import Demand, Role
from gpuslice.domain.inventory import NOTHING, SLOTS_PER_GPU, Share
from gpuslice.domain.request import MAX_MEMORY_BYTES

RECORD_VERSION = 1


class RecordError(ValueError):
    """An allocation annotation that cannot be trusted."""


class Slice(Struct, frozen=True, rename="camel", omit_defaults=True, gc=False):
    uuid: str
    # Zero means that no compute is reserved.
    core: int
    memory_bytes: int
    exclusive: bool = False

    @property
    def share(self) -> Share:
        return Share(self.core, self.memory_bytes, SLOTS_PER_GPU if self.exclusive else 1)


class Grant(Struct, frozen=True, gc=False):
    container: str
    role: Role
    slices: tuple[Slice, ...]


class Allocation(Struct, frozen=True, kw_only=True, rename="camel"):
    version: int = RECORD_VERSION
    pod_uid: str
    node: str
    # In the order in which the containers start.
    grants: tuple[Grant, ...]

    def grant_for(self, container: str) -> Grant | None:
        return next((grant for grant in self.grants if grant.container == container), None)


def peak_shares(grants: tuple[Grant, ...]) -> dict[str, Share]:
    """The most that a pod ever uses of each card, by Kubernetes' rule.

    An init container runs alone but for the sidecars started before it.
    """
    running: dict[str, Share] = {}
    peak: dict[str, Share] = {}
    for grant in grants:
        for piece in grant.slices:
            total = running.get(piece.uuid, NOTHING) + piece.share
            peak[piece.uuid] = peak.get(piece.uuid, NOTHING).peak(total)
            if grant.role is not Role.INIT:
                running[piece.uuid] = total
    return peak


def encode_allocation(allocation: Allocation) -> str:
    return msgspec.json.encode(allocation).decode()


class _Versioned(Struct):
    version: int


def decode_allocation(text: str) -> Allocation:
    try:
        version = msgspec.json.decode(text, type=_Versioned).version
        if version != RECORD_VERSION:
            raise RecordError(f"its format version is {version}, not {RECORD_VERSION}")
        return msgspec.json.decode(text, type=Allocation)
    except (msgspec.DecodeError, RecursionError) as error:
        raise RecordError(f"it is malformed: {error}") from None


def check_allocation(allocation: Allocation, pod_uid: str, node: str, demand: Demand) -> None:
    """Annotations can be edited and a pod's resources cannot, so hold the one to the other."""
    if (allocation.pod_uid, allocation.node) != (pod_uid, node):
        raise RecordError("it was made for another pod or node")
    granted = [(grant.container, grant.role) for grant in allocation.grants]
    if granted != [(container.name, container.role) for container in demand.containers]:
        raise RecordError("it does not list the containers that ask for a GPU")
    for grant, container in zip(allocation.grants, demand.containers, strict=True):
        request = container.request
        cards = {piece.uuid for piece in grant.slices if piece.uuid}
        least = 0 if request.memory_ratio == 100 else 1  # A card of unknown size has 0 bytes.
        if not len(cards) == len(grant.slices) == request.count or any(
            piece.core != request.core
            or not least <= piece.memory_bytes <= MAX_MEMORY_BYTES
            or (request.memory_bytes and piece.memory_bytes != request.memory_bytes)
            for piece in grant.slices
        ):
            raise RecordError(f"it differs from what container {container.name} asks for")
