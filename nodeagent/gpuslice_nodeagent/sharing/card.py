"""Carries out one card's moves."""

import math
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import structlog
from msgspec.structs import replace

from gpuslice.domain.errors import UserError
from gpuslice.domain.inventory import Gpu, Mode
from gpuslice.domain.quantity import GI
from gpuslice.domain.sharing.annotations import CardReport
from gpuslice.domain.sharing.geometry import Layout, Profile, Shape, arrange
from gpuslice_nodeagent.hardware.mig import Instance, InstancesHidden, Mig, MigCard, MigError
from gpuslice_nodeagent.hardware.watchdog import Watchdog
from gpuslice_nodeagent.mps.daemon import MpsDaemon
from gpuslice_nodeagent.mps.files import MpsError
from gpuslice_nodeagent.settings.agent import AgentSettings
from gpuslice_nodeagent.sharing import units
from gpuslice_nodeagent.sharing.goals import fallback_goal
from gpuslice_nodeagent.sharing.modes import CardState, Goal, Move, next_move
from gpuslice_nodeagent.sharing.usage import DeviceUsage

# After the driver or the daemon has failed a plan, so that the planner tries other cards.
_LOCK_SECONDS = 60
_MPS_START_SECONDS = 30
# A change of MIG mode may reset the card.
_MIG_CHANGE_SECONDS = 90

log = structlog.get_logger()


class _Conflict(UserError):
    """The plan does not suit the card as it is now. The card itself is fine."""


@dataclass(frozen=True, kw_only=True)
class CardContext:
    settings: AgentSettings
    state_dir: Path
    mig: Mig
    watchdog: Watchdog
    usage: DeviceUsage
    # By model, for drivers that list profiles only while MIG is on.
    profiles: dict[str, tuple[Profile, ...]]
    # Called at once after each change of a card's state.
    changed: Callable[[], None]
    shows_draining: Callable[[str], Awaitable[bool]]


class CardController:
    def __init__(self, gpu: Gpu, state: CardState, context: CardContext) -> None:
        self.gpu = gpu
        self.state = state
        self.daemon = MpsDaemon(context.state_dir, gpu.uuid)
        # Whether the goal is reached or given up.
        self.settled = False
        # Why it cannot serve or reach its goal now, and why the latest plan failed.
        self.trouble = ""
        self.error = ""
        self._context = context
        self._usage = context.usage
        self._mig = MigCard()
        self._hidden = ""
        self._failed: object = None
        self._next_refresh = self._next_probe = self._next_try = self._locked_until = 0.0
        self._drained_at = math.inf
        self._grace_until = time.monotonic() + _MPS_START_SECONDS * (not state.units)

    @property
    def shape(self) -> Shape:
        gibibytes = self.gpu.memory_bytes // GI
        profiles = self._context.profiles.get(self.gpu.model, ())
        if self._mig.mode_is_fixed:
            return Shape(0, profiles) if self._mig.enabled else Shape(gibibytes)
        return Shape(gibibytes, profiles)

    @property
    def instances(self) -> dict[str, Instance]:
        return {instance.uuid: instance for instance in self._mig.instances if instance.uuid}

    @property
    def awaits_mig_mode(self) -> bool:
        return self._mig.mode_is_fixed and not self._mig.enabled

    @property
    def why_unusable(self) -> str:
        """Why CUDA could not use the units that it has."""
        if self._mig.enabled and self.state.mode in (Mode.TIME_SLICING, Mode.MPS):
            return "MIG was turned on while the card was shared; turn it off, or unshare the card"
        return self._hidden

    @property
    def is_troubled(self) -> bool:
        """An MPS daemon may take a moment to start or stop before that is worth reporting."""
        return bool(self.trouble) and time.monotonic() >= self._grace_until

    def report(self, goal: Goal, shape: int) -> CardReport:
        state, used = self.state, self._usage.used(self.state)
        reasons = {
            "unhealthy": not self.gpu.healthy or bool(self._hidden),
            "shared by config": goal.rule is not None or goal.single,
            "in use": not used and self._usage.is_busy(self.gpu, state),
            "failed lately": time.monotonic() < self._locked_until,
        }
        return CardReport(
            uuid=self.gpu.uuid,
            shape=shape,
            used=tuple(sorted(used)),
            free=tuple(sorted(state.layout - used)) if self.gpu.healthy and not goal.single else (),
            locked=next((reason for reason, holds in reasons.items() if holds), ""),
            error=self.error,
        )

    async def refresh(self) -> None:
        """Notice what others have done to MIG."""
        if time.monotonic() < self._next_refresh:
            return
        self._next_refresh = time.monotonic() + self._context.settings.scan_seconds
        try:
            await self._read_mig()
            self._hidden = ""
        except InstancesHidden as error:
            self._mig, self._hidden = replace(self._mig, enabled=True), str(error)
        except MigError as error:
            log.debug("MIG state not read", error=str(error))
            return
        if self._mig.mode_is_fixed and self.state.mode is Mode.MIG:
            self._set(replace(self.state, adopted=True))
        if self._mig.enabled and self.state.mode is Mode.SLICES:
            self._set(CardState(mode=Mode.MIG, adopted=True))
        elif self.state.adopted and not self._mig.enabled:
            self._set(CardState())

    async def step(self, goal: Goal) -> None:
        attempt = (goal.plan, goal.pieces)
        if attempt == self._failed:
            goal = fallback_goal(self.state, goal)
        elif time.monotonic() >= self._locked_until:
            self._failed, self.error = None, ""
        if time.monotonic() < self._next_try:
            self.settled = goal.plan is None
            return
        try:
            self.settled = await self._advance(goal) or goal.plan is None
        except (_Conflict, MigError, MpsError) as error:
            self.settled, self._next_refresh = True, 0
            if goal.plan is None:
                self.trouble = str(error)
                self._next_try = time.monotonic() + self._context.settings.scan_seconds
                return
            self._failed, self.error = attempt, str(error)
            if not isinstance(error, _Conflict):
                self._locked_until = time.monotonic() + _LOCK_SECONDS

    async def _advance(self, goal: Goal) -> bool:
        if not self.gpu.healthy or self._hidden:
            if goal.plan is not None and goal.pieces != fallback_goal(self.state, goal).pieces:
                raise _Conflict(f"{self.gpu.uuid} is unhealthy")
            return True
        move = self._move(goal)
        if move is Move.SWITCH:
            await self._usage.confirm()
            move = self._move(goal)
        match move:
            case Move.GIVE_UP:
                raise _Conflict(f"{self.gpu.uuid} is in use, so it stays in {self.state.mode} mode")
            case Move.DRAIN:
                await self._drain(goal)
            case Move.SWITCH:
                await self._switch(goal)
            case Move.MAINTAIN:
                return await self._maintain(goal)
        return False

    def _move(self, goal: Goal) -> Move:
        busy = goal.mode is not self.state.mode and self._usage.is_busy(self.gpu, self.state)
        return next_move(self.state, goal, busy=busy, waited=time.monotonic() >= self._drained_at)

    async def _drain(self, goal: Goal) -> None:
        if goal.pieces:
            # Before any slice is turned away for a plan that cannot work.
            self._arrange(goal.pieces, Layout())
        if not self._offer([]):
            return
        used = self._usage.used(self.state)
        self._set(replace(self.state, leaving=True, layout=used))
        if self.state.mode is Mode.MIG and used and not self.state.adopted:
            await self._cut(used)
        elif self.state.mode is Mode.MPS and self.state.units:
            await self._probe_mps()
        untimed = self.state.mode is Mode.SLICES and self._drained_at == math.inf
        if untimed and await self._context.shows_draining(self.gpu.uuid):
            self._drained_at = time.monotonic() + self._context.settings.drain_seconds

    async def _switch(self, goal: Goal) -> None:
        """From slices this never waits, so no slice is handed over after the last check."""
        if self.state.mode is Mode.MIG:
            for instance in (await self._read_mig()).instances:
                await self._change(self._context.mig.destroy, instance.piece)
            if self._mig.enabled:
                await self._change(self._context.mig.set_enabled, False)
        elif self.state.mode is Mode.MPS and not self.daemon.release():
            self.trouble = "waiting for `gpuslice mps-daemon` to restore the compute mode"
            return
        log.info("mode changed", uuid=self.gpu.uuid, before=self.state.mode, mode=goal.mode)
        self.trouble, self._next_probe = "", 0
        self._set(CardState(mode=goal.mode))

    async def _maintain(self, goal: Goal) -> bool:
        self._set(replace(self.state, leaving=False))
        if goal.mode is Mode.MPS:
            return await self._maintain_mps(goal)
        if goal.mode is Mode.MIG:
            done = await self._maintain_mig(goal)
        else:
            done = self._offer(units.replica_units(self.gpu, goal.rule) if goal.rule else [])
        self.trouble = ""
        return done

    async def _maintain_mps(self, goal: Goal) -> bool:
        await self._probe_mps()
        if self.trouble and not self.state.units:
            if self.is_troubled:
                raise MpsError(self.trouble)
            return False
        layout = (
            self._arrange(goal.pieces, self._usage.used(self.state)) if goal.pieces else Layout()
        )
        rule = goal.rule
        wanted = (
            units.replica_units(self.gpu, rule) if rule else units.share_units(self.gpu, layout)
        )
        if not self._offer(wanted):
            return False
        offered = Layout(unit.piece for unit in self.state.units if unit.piece)
        self._set(replace(self.state, layout=offered))
        self._grace_until = 0
        if not layout <= offered:
            raise _Conflict(f"{self.gpu.uuid} is in use by replicas")
        return True

    async def _probe_mps(self) -> None:
        self.daemon.request([self.gpu.uuid])
        if self.trouble or time.monotonic() >= self._next_probe:
            self.trouble = await self.daemon.objection() or ""
            self._next_probe = time.monotonic() + self._context.settings.scan_seconds

    async def _maintain_mig(self, goal: Goal) -> bool:
        if goal.pieces is None:
            layout = Layout(it.piece for it in self.instances.values())
        else:
            layout = self._arrange(goal.pieces, self._usage.used(self.state))
            if not await self._cut(layout):
                return False
        adopted = self.state.adopted and (goal.pieces is None or self._mig.mode_is_fixed)
        instances = tuple(self.instances.values())
        self._set(replace(self.state, adopted=adopted, layout=layout, instances=instances))
        if self._context.settings.nvidia_plugin_label:
            return self._offer([])
        # A new instance waits one pass, until the config has been matched against it.
        rules = goal.instance_rules
        known = [instance for instance in instances if instance.uuid in rules]
        wanted = [
            unit
            for it in known
            for unit in units.instance_units(self.gpu, it, rules[it.uuid], single=goal.single)
        ]
        return self._offer(wanted) and len(known) == len(instances)

    async def _cut(self, layout: Layout) -> bool:
        """Make the hardware match `layout`. False if that must wait."""
        if not self._mig.enabled:
            await self._change(self._context.mig.set_enabled, True)
        # One without a UUID was left half made.
        doomed = {it.piece for it in self._mig.instances if it.piece not in layout or not it.uuid}
        if doomed:
            if not self._offer([unit for unit in self.state.units if unit.piece in layout]):
                return False
            await self._usage.confirm()
            if (doomed - layout) & self._usage.used(self.state):
                return False
        for piece in sorted(doomed):
            await self._change(self._context.mig.destroy, piece)
        for piece in sorted(layout - {instance.piece for instance in self._mig.instances}):
            await self._change(self._context.mig.create, piece)
        return True

    def _arrange(self, pieces: Counter[str], used: Layout) -> Layout:
        present = self.state.layout or Layout(it.piece for it in self._mig.instances)
        layout = arrange(self.shape, pieces, used, present)
        if layout is None:
            asked = ", ".join(f"{number} x {name}" for name, number in sorted(pieces.items()))
            beside = " beside the partitions in use" if used else ""
            raise _Conflict(f"{self.gpu.uuid} cannot hold {asked}{beside}")
        return layout

    def _offer(self, wanted: Sequence[units.Unit]) -> bool:
        """False while a pod that is on its way to the kubelet may need a unit that would go."""
        if tuple(wanted) == self.state.units:
            return True
        after = units.succeeding(self.state.units, wanted, self._usage.held())
        going = {unit.key for unit in self.state.units} - {unit.key for unit in after}
        if {resource for resource, _ in going} & self._usage.arriving():
            return False
        self._set(replace(self.state, units=after))
        return True

    async def _change(self, call: Callable[..., None], argument: object) -> None:
        await self._context.watchdog.call(
            partial(call, self.gpu.uuid, argument), _MIG_CHANGE_SECONDS
        )
        log.info("MIG changed", uuid=self.gpu.uuid, call=call.__name__, argument=str(argument))
        await self._read_mig()

    async def _read_mig(self) -> MigCard:
        self._mig = await self._context.watchdog.call(
            partial(self._context.mig.read, self.gpu.uuid)
        )
        if self._mig.profiles:
            self._context.profiles[self.gpu.model] = self._mig.profiles
        return self._mig

    def _set(self, state: CardState) -> None:
        if not state.leaving:
            self._drained_at = math.inf
        if (state.mode, state.leaving) != (self.state.mode, self.state.leaving):
            self._grace_until = time.monotonic() + _MPS_START_SECONDS * (state.mode is Mode.MPS)
        if state != self.state:
            self.state = state
            self._context.changed()
