"""The models of card that we know of without having seen one."""

from dataclasses import dataclass

from gpuslice.domain.sharing.geometry import Profile

_A30_PROFILES = (
    Profile("1g.6gb", 1, 1, (0, 1, 2, 3), 4),
    Profile("2g.12gb", 2, 2, (0, 2), 2),
    Profile("4g.24gb", 4, 4, (0,), 1),
)


def _seven_slices(eighth: int, quarter: int, half: int, whole: int) -> tuple[Profile, ...]:
    """The profiles of an A100 and its successors, from the gigabytes in their names."""
    return (
        Profile(f"1g.{eighth}gb", 1, 1, tuple(range(7)), 7),
        Profile(f"1g.{eighth}gb.me", 1, 1, tuple(range(7)), 1),
        Profile(f"1g.{quarter}gb", 1, 2, (0, 2, 4, 6), 4),
        Profile(f"2g.{quarter}gb", 2, 2, (0, 2, 4), 3),
        Profile(f"3g.{half}gb", 3, 4, (0, 4), 2),
        Profile(f"4g.{half}gb", 4, 4, (0,), 1),
        Profile(f"7g.{whole}gb", 7, 8, (0,), 1),
    )


@dataclass(frozen=True, slots=True)
class Model:
    name: str
    memory_mib: int
    compute_capability: tuple[int, int]
    nvswitch_links: int = 0
    mig: tuple[Profile, ...] = ()


_H100 = Model("H100-80GB-HBM3", 81559, (9, 0), 18, _seven_slices(10, 20, 40, 80))
MODELS = {
    "t4": Model("Tesla-T4", 15360, (7, 5)),
    "a10": Model("A10", 23028, (8, 6)),
    "a10g": Model("A10G", 23028, (8, 6)),
    "a30": Model("A30", 24576, (8, 0), mig=_A30_PROFILES),
    "l4": Model("L4", 23034, (8, 9)),
    "l40s": Model("L40S", 46068, (8, 9)),
    "a100-40gb": Model("A100-SXM4-40GB", 40960, (8, 0), 12, _seven_slices(5, 10, 20, 40)),
    "a100-80gb": Model("A100-SXM4-80GB", 81920, (8, 0), 12, _seven_slices(10, 20, 40, 80)),
    "h100": _H100,
    "h100-80gb": _H100,
    "gb10": Model("GB10", 0, (12, 1)),
    "h200": Model("H200", 143771, (9, 0), 18, _seven_slices(18, 35, 71, 141)),
    "b200": Model("B200", 183359, (10, 0), 18, _seven_slices(23, 45, 90, 180)),
}
