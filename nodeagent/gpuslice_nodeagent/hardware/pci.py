"""Where a card sits in the machine, from sysfs."""

from pathlib import Path


def bus_id(nvml_bus_id: str) -> str:
    """NVML's `00000000:0F:00.0` as the kernel writes it: `0000:0f:00.0`."""
    domain, _, rest = nvml_bus_id.lower().partition(":")
    return f"{domain.lstrip('0').zfill(4)}:{rest}" if rest else ""


def numa_node(sysfs: Path, bus: str) -> int | None:
    try:
        node = int((sysfs / "bus/pci/devices" / bus / "numa_node").read_text())
    except (OSError, ValueError):
        return None
    return node if node >= 0 else None


def root_port(sysfs: Path, bus: str) -> str:
    """The port above the card and any switches, or the root bus if the card is right on it."""
    try:
        above = (sysfs / "bus/pci/devices" / bus).readlink().parts[:-1]
    except OSError:
        return ""
    # Such as devices/pci0000:00/0000:00:01.0/0000:01:00.0.
    chain = [part for part in above if ":" in part]
    return chain[:2][-1] if chain else ""
