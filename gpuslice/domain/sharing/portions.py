"""How much of a card a replica, a MIG instance or an MPS share is."""

from fractions import Fraction
from typing import NamedTuple

from gpuslice.domain.demand import names_model
from gpuslice.domain.inventory import Gpu
from gpuslice.domain.quantity import GI
from gpuslice.domain.sharing.profiles import compute_slices, gigabytes, mps_gibibytes

_WHOLE = Fraction(1)
_MEMORY_SLICES = 8
# Every other card with MIG has seven slices of compute.
_HAVE_FOUR_SLICES = ("A30", "RTX")


class Portion(NamedTuple):
    """Each is a fraction of the card."""

    core: Fraction
    memory: Fraction

    @property
    def gpus(self) -> Fraction:
        return max(self.core, self.memory)


def portion_of(gpu: Gpu, profile: str = "", replicas: int = 1) -> Portion:
    """Of one replica of a partition, or with no profile of the whole card."""
    core = memory = _WHOLE
    if profile and gpu.memory_bytes:
        core = memory = Fraction(gigabytes(profile) * GI, gpu.memory_bytes)
    if profile and not mps_gibibytes(profile):
        core = Fraction(compute_slices(profile), 4 if _has_four_slices(gpu) else 7)
        # The name gives the memory only roughly: half of an H200 is 3g.71gb.
        eighths = max(1, round(memory * _MEMORY_SLICES))
        memory = Fraction(eighths, _MEMORY_SLICES) if gpu.memory_bytes else core
    return Portion(min(core, _WHOLE) / replicas, min(memory, _WHOLE) / replicas)


def _has_four_slices(gpu: Gpu) -> bool:
    return names_model(_HAVE_FOUR_SLICES, gpu.model)
