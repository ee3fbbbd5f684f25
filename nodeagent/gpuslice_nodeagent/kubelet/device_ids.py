"""The device IDs that the kubelet counts: `<uuid>::<n>`, or a MIG instance's bare UUID."""

from gpuslice.domain.inventory import SLOTS_PER_GPU


def slot_ids(uuid: str) -> list[str]:
    return [f"{uuid}::{number}" for number in range(SLOTS_PER_GPU)]


def device_of(device_id: str) -> str:
    """The UUID of the card or instance. NVIDIA's plugin spells its IDs the same way."""
    return device_id.partition("::")[0]
