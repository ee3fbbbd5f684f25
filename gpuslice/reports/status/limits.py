"""What holds a node's slices to their limits, in words."""

from gpuslice.domain.inventory import SIMULATED_NOTE, Control, Enforcement

_NAMES = {"driver": "the driver", "hami-core": "HAMi-core", "mps": "MPS"}


def _means_of(limits: Enforcement) -> str:
    return _NAMES.get(limits.provider, limits.provider)


def by_means(limits: Enforcement) -> str:
    return "enforced" if limits.provider == "none" else f"enforced by {_means_of(limits)}"


def why_not_better(limits: Enforcement) -> str:
    """A sentence, or nothing where there is no better means to be had."""
    if limits.note in ("", SIMULATED_NOTE):
        return ""
    if limits.memory is Control.ENFORCED:
        return f"The driver does not enforce them, as {limits.note}."
    if limits.provider != "none":
        return f"{_means_of(limits)} is set up, but {limits.note}."
    return f"Nothing refuses memory past a slice, as {limits.note}."
