"""The names of partitions: `1g.10gb` is a MIG profile, and `10gb` a share under MPS."""

import re

VENDOR_PREFIX = "nvidia.com/"
MIG_PREFIX = "nvidia.com/mig-"
MAX_MPS_CLIENTS = 48

_MPS_PREFIX = "nvidia.com/gpu-"
_MPS = re.compile(r"([1-9][0-9]{0,3})gb")
_MIG = re.compile(r"([0-9]{1,2}c\.)?[0-9]{1,2}g\.[0-9]{1,4}gb([.-][a-z0-9]{1,8}){0,3}")


def profile_name(nvml_name: str) -> str:
    """`MIG 1g.10gb+me` is `1g.10gb.me` everywhere, as in NVIDIA's resource names."""
    return re.sub("[+,]", ".", nvml_name.lower().removeprefix("mig").strip())


def is_profile(text: str) -> bool:
    return bool(_MPS.fullmatch(text) or _MIG.fullmatch(text))


def mps_gibibytes(profile: str) -> int:
    """Zero for a MIG profile."""
    match = _MPS.fullmatch(profile)
    return int(match[1]) if match else 0


def gigabytes(profile: str) -> int:
    """As its name gives them."""
    return mps_gibibytes(profile) or int(profile.partition("gb")[0].rpartition(".")[2])


def compute_slices(profile: str) -> int:
    """Of a MIG profile. `1c.3g.40gb` has one of its instance's three."""
    return int(re.split("[cg]", profile)[0])


def resource_of(profile: str) -> str:
    return (_MPS_PREFIX if mps_gibibytes(profile) else MIG_PREFIX) + profile


def profile_of(resource: str) -> str | None:
    profile = resource.removeprefix(MIG_PREFIX).removeprefix(_MPS_PREFIX)
    return profile if is_profile(profile) and resource_of(profile) == resource else None
