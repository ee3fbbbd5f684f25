"""What is remembered of a running gang."""

from collections import Counter
from dataclasses import dataclass, field

from gpuslice.domain.gang import Membership


@dataclass
class Run:
    """What a gang has been since its members first held cards."""

    # By UID: the bound members that hold cards, each with the terms that its Binding recorded.
    holders: dict[str, str | None] = field(default_factory=dict)
    # The most members that it has had bound, or was bound for, since its size last changed.
    reached: int = 0
    # Members that succeeded and were then deleted.
    cleaned_up: Counter[Membership] = field(default_factory=Counter)
    # Whether we are evicting all its holders.
    evicted: bool = False

    @property
    def outdated(self) -> list[str]:
        """The holders whose terms count on a member that is gone without a trace."""
        is_traced = all(it.unit.job for it in self.cleaned_up)
        return [] if is_traced else [uid for uid, terms in self.holders.items() if terms]
