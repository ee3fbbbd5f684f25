"""The node labels of NVIDIA's GPU feature discovery, on which pods and other tools select.

mig.capable and mps.capable are left out on purpose. The GPU Operator answers them with its MIG
manager and its MPS daemon, which would undo the agent's work.
"""

import re
from collections import defaultdict
from collections.abc import Sequence

from gpuslice.domain.inventory import Inventory, Mode, Offer, Traits
from gpuslice.domain.names import NVIDIA_GPU
from gpuslice.domain.quantity import MI
from gpuslice.domain.sharing.profiles import MIG_PREFIX, is_profile

PREFIXES = (f"{NVIDIA_GPU}.", MIG_PREFIX, "nvidia.com/mig.strategy", "nvidia.com/cuda.")
REPLICAS_LABEL = f"{NVIDIA_GPU}.replicas"

_DRIVER = re.compile(r"([0-9]+)\.([0-9]+)(?:\.([0-9]+))?")
# By major compute capability. Turing and Ada Lovelace share theirs with the family before.
_FAMILIES = {
    3: "kepler",
    5: "maxwell",
    6: "pascal",
    7: "volta",
    8: "ampere",
    9: "hopper",
    10: "blackwell",
    12: "blackwell",
    13: "rubin",
}
_LATER_FAMILIES = {(7, 5): "turing", (8, 9): "ada-lovelace"}

# None is a fact that is unknown, or that differs between cards.
_Facts = dict[str, object]


def discovery_labels(inventory: Inventory) -> dict[str, str]:
    if inventory.vendor not in ("", "nvidia"):
        return {}
    groups = {NVIDIA_GPU: _cards(inventory), "nvidia.com/cuda": _versions(inventory)}
    instances = defaultdict[str, list[Offer]](list)
    for offer in inventory.offers:
        # It becomes part of a key, and a Device can say anything.
        if is_profile(offer.profile):
            instances[NVIDIA_GPU if offer.single else MIG_PREFIX + offer.profile].append(offer)
    for resource, offers in instances.items():
        groups[resource] = groups.get(resource, {}) | _instances(inventory, offers)
    if instances:
        groups["nvidia.com/mig"] = {"strategy": "single" if NVIDIA_GPU in instances else "mixed"}
    return {
        f"{prefix}.{key}": str(value)
        for prefix, facts in groups.items()
        for key, value in facts.items()
        if value is not None
    }


def _cards(inventory: Inventory) -> _Facts:
    gpus, shared = inventory.gpus, [it for it in inventory.offers if not it.profile]
    # Where some cards stay in slices, pods that select the plain product still have a place.
    all_shared = sum(offer.count for offer in shared) == len(gpus)
    smallest = min((gpu.memory_bytes for gpu in gpus if gpu.memory_bytes), default=0)
    facts: _Facts = {
        "product": _product(inventory, "", shared if all_shared else ()),
        "count": len(gpus),
        "memory": (inventory.traits.memory_mib or smallest // MI or None)
        if inventory.model
        else None,
        **_architecture(inventory.traits),
    }
    modes = {gpu.mode for gpu in gpus}
    if shared:
        return facts | _sharing(shared)
    # Another publisher, or an older agent, does not say how it shares.
    if not inventory.served_by_agent or Mode.TIME_SLICING in modes:
        return facts
    return facts | {"replicas": int(modes != {Mode.MIG}), "sharing-strategy": "none"}


def _instances(inventory: Inventory, offers: Sequence[Offer]) -> _Facts:
    profile = offers[0].profile
    slices = profile.partition("g")[0].rpartition(".")[2]
    return {
        "product": _product(inventory, f"-MIG-{profile}", offers),
        "count": sum(offer.count for offer in offers),
        "memory": offers[0].memory_mib or None,
        "slices.gi": slices,
        "slices.ci": slices,
        **_sharing(offers),
    }


def _sharing(offers: Sequence[Offer]) -> _Facts:
    def strategy(offer: Offer) -> str:
        return "mps" if offer.mps else "time-slicing" if offer.replicas > 1 else "none"

    found: dict[str, set[object]] = {
        "replicas": {offer.replicas for offer in offers},
        "sharing-strategy": set(map(strategy, offers)),
    }
    return {key: values.pop() if len(values) == 1 else None for key, values in found.items()}


def _product(inventory: Inventory, suffix: str, offers: Sequence[Offer]) -> str | None:
    if not (model := inventory.model):
        return None
    # NVML's names start with a brand, and the Device's have lost the usual one.
    brand = "" if model.startswith(("Tesla", "Quadro", "GRID", "NVIDIA")) else "NVIDIA-"
    shared = bool(offers) and all(it.replicas > 1 and not it.renamed for it in offers)
    return f"{brand}{model}{suffix}{'-SHARED' if shared else ''}"


def _architecture(traits: Traits) -> _Facts:
    if not (capability := traits.compute_capability):
        return {}
    major, minor = capability
    family = _LATER_FAMILIES.get(capability) or _FAMILIES.get(major, "undefined")
    return {"family": family, "compute.major": major, "compute.minor": minor}


def _versions(inventory: Inventory) -> _Facts:
    """Each under its present name and its deprecated one."""
    facts: _Facts = {}
    if driver := _DRIVER.fullmatch(inventory.driver_version):
        full, major, minor, revision = driver.group(0, 1, 2, 3)
        facts |= _named("driver-version", full=full, major=major, minor=minor, revision=revision)
        facts |= _named("driver", major=major, minor=minor, rev=revision)
    if cuda := inventory.traits.cuda_version:
        facts |= _named(
            "runtime-version", full=f"{cuda[0]}.{cuda[1]}", major=cuda[0], minor=cuda[1]
        )
        facts |= _named("runtime", major=cuda[0], minor=cuda[1])
    return facts


def _named(prefix: str, **facts: object) -> _Facts:
    return {f"{prefix}.{key}": value for key, value in facts.items()}
