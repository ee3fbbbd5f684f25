"""A card's way from one mode to another.

    serving ----DRAIN----> leaving --SWITCH--> serving the next mode
       ^                      |
       +--MAINTAIN, GIVE_UP---+

The state is saved before the hardware is set up and after it is torn down, and both are safe to
repeat. So after a crash the same moves finish the change, or undo it if the goal has changed.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from msgspec import Struct

from gpuslice.domain.inventory import Mode
from gpuslice.domain.sharing.geometry import Layout
from gpuslice.formats.sharing_config import Rule
from gpuslice_nodeagent.hardware.mig import Instance
from gpuslice_nodeagent.sharing.units import Unit


class CardState(Struct, frozen=True, kw_only=True, omit_defaults=True):
    mode: Mode = Mode.SLICES
    leaving: bool = False
    # MIG mode is someone else's, so the instances stay as they are until a plan names the card.
    adopted: bool = False
    # The partitions of the last plan that succeeded.
    layout: Layout = frozenset()
    instances: tuple[Instance, ...] = ()
    units: tuple[Unit, ...] = ()

    @property
    def shown(self) -> Mode:
        return Mode.DRAINING if self.leaving and self.mode is Mode.SLICES else self.mode


@dataclass(frozen=True, kw_only=True)
class Goal:
    mode: Mode = Mode.SLICES
    # The config's rule for the whole card, and for each instance known when it was read.
    rule: Rule | None = None
    instance_rules: Mapping[str, Rule | None] = field(default_factory=dict)
    # Whether its instances go by the name nvidia.com/gpu.
    single: bool = False
    # The partitions to have. None leaves a MIG card's as they are.
    pieces: Counter[str] | None = None
    # The id of the plan that asks for them.
    plan: str | None = None


class Move(Enum):
    MAINTAIN = auto()
    DRAIN = auto()
    SWITCH = auto()
    GIVE_UP = auto()


def next_move(state: CardState, goal: Goal, *, busy: bool, waited: bool) -> Move:
    """`waited`: no slice that was promised before the card showed as draining can still come."""
    if goal.mode is state.mode:
        return Move.MAINTAIN
    if busy:
        # A config can wait for the pods to end. A plan's pods are better served elsewhere.
        return Move.DRAIN if goal.plan is None else Move.GIVE_UP
    if state.leaving and (waited or state.mode is not Mode.SLICES):
        return Move.SWITCH
    return Move.DRAIN
