"""What a waiting pod needs of a node that an autoscaler has yet to add."""

from msgspec import Struct

from gpuslice.domain.demand import ANY_MODEL, ModelSet
from gpuslice.domain.inventory import Gpu, Share
from gpuslice.scheduling.pods import UnboundPod


class Domain(Struct, frozen=True):
    """Where all of a gang has to be."""

    topology_key: str
    # None leaves the choice to the autoscaler.
    value: str | None
    gang: str


class Need(Struct, frozen=True, kw_only=True):
    """What a waiting pod needs of a new node."""

    pod: UnboundPod
    # The card that the pod is counted on, and its share of each, largest first.
    card: Gpu
    shares: tuple[Share, ...]
    models: ModelSet = ANY_MODEL
    domain: Domain | None = None
    # Of koordinator.sh/gpu.
    percent: int = 0
