"""How a Deployment replaces its pods."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from gpuslice.domain.errors import UserError
from gpuslice.kube.api import Json
from gpuslice.kube.resource_quotas import thousandths
from gpuslice.reports.explain.dry_run import DryRun
from gpuslice.reports.explain.newcomer import Newcomer, Placed
from gpuslice.reports.explain.pods import ExplainedPod
from gpuslice_extender.webhook.documents import mapping_at

# Maps from which a key that is left out has no default.
_WHOLE_MAPS = ("limits", "requests", "nodeSelector")


@dataclass(frozen=True)
class Pace:
    """How far the number of pods may be over, and the number that run under, what is wanted."""

    surge: int
    unavailable: int


ALL_AT_ONCE = Pace(0, 1 << 31)


def pace_of(deployment: Json, replicas: int) -> Pace:
    strategy = mapping_at(deployment, "spec", "strategy")
    if strategy.get("type") == "Recreate":
        return ALL_AT_ONCE
    limits = mapping_at(strategy, "rollingUpdate")
    surge = -(-_hundredths(limits, "maxSurge", replicas) // 100)
    unavailable = _hundredths(limits, "maxUnavailable", replicas) // 100
    return Pace(surge, unavailable if surge or unavailable else 1)


def _hundredths(limits: Json, key: str, replicas: int) -> int:
    value = limits.get(key, "25%")
    if type(value) is int and value >= 0:
        return 100 * value
    if isinstance(value, str) and re.fullmatch("[0-9]{1,9}%", value):
        return int(value[:-1]) * replicas
    raise UserError(
        f"a Deployment's {key} must be a number of pods or a percentage, not {str(value)[:40]!r}"
    )


def is_applied(written: Any, stored: Any, key: str = "") -> bool:
    """Whether the API server has what a file says, and has added only defaults."""
    if isinstance(written, dict):
        stored = stored if isinstance(stored, dict) else {}
        if key in _WHOLE_MAPS:
            return written.keys() == stored.keys() and all(
                str(each) == stored[name] or _same_amount(each, stored[name], key)
                for name, each in written.items()
            )
        lost = any(name in stored and name not in written for name in _WHOLE_MAPS)
        return not lost and all(
            is_applied(it, stored.get(name), name) for name, it in written.items()
        )
    if isinstance(written, list):
        stored = stored if isinstance(stored, list) else []
        return len(written) == len(stored) and all(map(is_applied, written, stored))
    # The API server leaves out most fields that are empty, zero or false.
    return bool(written == stored or (not written and stored is None))


def _same_amount(written: Any, stored: Any, key: str) -> bool:
    return key != "nodeSelector" and thousandths(written) == thousandths(stored)


@dataclass
class Rollout:
    """New pods come and old ones go, as far as the pace and the room allow."""

    dry_run: DryRun
    queue: Sequence[Newcomer]
    # The first to go is last.
    old: list[ExplainedPod]
    placed: list[Placed] = field(default_factory=list)

    @property
    def blocked(self) -> Newcomer | None:
        return self.queue[len(self.placed)] if len(self.placed) < len(self.queue) else None

    async def run(self, pace: Pace) -> None:
        nodes = list(self.dry_run.snapshot.nodes)
        if pace is ALL_AT_ONCE:
            self._remove_old()
        while new := self.blocked:
            left = len(self.queue) - len(self.placed)
            excess = len(self.old) - left
            may_add = new.exists or excess < pace.surge
            if may_add and (placed := await self.dry_run.place(new, nodes, left)):
                self.placed.append(placed)
            elif self.old and excess > -pace.unavailable:
                self.dry_run.remove(self.old.pop())
            else:
                return
        self._remove_old()

    def _remove_old(self) -> None:
        self.dry_run.remove(*self.old)
        self.old = []

    async def way_out(self) -> str | None:
        """The gentlest change of strategy that lets a stalled rollout finish."""
        for pace, setting in (
            (Pace(0, 1), "strategy.rollingUpdate to maxSurge: 0 and maxUnavailable: 1"),
            (ALL_AT_ONCE, "strategy.type to Recreate"),
        ):
            other = Rollout(self.dry_run, self.queue, [*self.old], [*self.placed])
            with self.dry_run.what_if():
                await other.run(pace)
            if not other.blocked:
                return (
                    "The new pods wait for room that the old ones hold. "
                    f"Set the Deployment's {setting}, so that old pods go first."
                )
        return None
