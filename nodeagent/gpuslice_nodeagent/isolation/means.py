"""Which provider holds a node's new containers: the one that was named, or the best that works."""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import structlog

from gpuslice.domain.errors import UserError
from gpuslice.domain.inventory import SIMULATED_NOTE
from gpuslice_nodeagent.isolation import hami_core
from gpuslice_nodeagent.isolation.driver import DriverLimits
from gpuslice_nodeagent.isolation.hami_core import HamiCore
from gpuslice_nodeagent.isolation.provider import Provider
from gpuslice_nodeagent.isolation.vgpu_manager import VgpuManager
from gpuslice_nodeagent.metering.cgroups import is_unified
from gpuslice_nodeagent.node.latest import Latest
from gpuslice_nodeagent.pods.watch import NodePods
from gpuslice_nodeagent.settings.agent import AgentSettings
from gpuslice_nodeagent.settings.isolation import AUTO, HAMI_CORE, MPS, NONE, VGPU_MANAGER

_LIBRARY_POD = "gpuslice-library"
_PULLING = "HAMi-core's image is being pulled"
_PULL_SECONDS = 120
_RETRY_SECONDS = 60

log = structlog.get_logger()


@dataclass(frozen=True, slots=True)
class Choice:
    provider: Provider | None = None
    # Whether it has been seen to work on this node, apart from any container.
    proven: bool = False
    # Why there is nothing better.
    note: str = ""

    @property
    def name(self) -> str:
        return self.provider.name if self.provider else NONE


class Means:
    def __init__(
        self,
        settings: AgentSettings,
        state: Path,
        pods: NodePods,
        driver: DriverLimits,
        mps: Provider,
    ) -> None:
        self.chosen = Latest(Choice())
        self.settled = asyncio.Event()
        """Not while the library is on its way: a new node's first pods would never get it."""
        self._settings = settings
        self._state = state
        self._pods = pods
        self._driver = driver
        self._mps = mps
        self._is_auto = settings.isolation.provider == AUTO and settings.simulate is None
        # The file that was last tried, what came of that, and when to try it again.
        self._tried: tuple[object, HamiCore | str, float] = None, "", 0

    async def prepare(self) -> None:
        """Raises `UserError` if a provider was named, and its library cannot be used."""
        if self._is_auto:
            await self._driver.prove()
            self._set(await self._best())
        else:
            self._set(await self._named())
            self.settled.set()

    async def run(self) -> None:
        deadline = time.monotonic() + _PULL_SECONDS
        while self._is_auto:
            self._set(choice := await self._best())
            may_come = _PULLING in choice.note or not self._pods.synced.is_set()
            if choice.provider or not may_come or time.monotonic() > deadline:
                self.settled.set()
            await asyncio.sleep(self._settings.scan_seconds if self.settled.is_set() else 0.5)

    def why_unsettled(self) -> str | None:
        return None if self.settled.is_set() else self.chosen.value.note

    def _set(self, choice: Choice) -> None:
        if choice != self.chosen.value:
            log.info("isolation chosen", provider=choice.name, note=choice.note)
        self.chosen.set(choice)

    async def _named(self) -> Choice:
        settings, isolation = self._settings, self._settings.isolation
        if isolation.provider == HAMI_CORE:
            library = HamiCore(isolation.library, self._state, asked_for=True)
            problem = await library.why_unproven() if settings.simulate is None else SIMULATED_NOTE
            return Choice(library, not problem, problem)
        if isolation.provider == VGPU_MANAGER:
            unified = is_unified(settings.metering.cgroup_root)
            return Choice(VgpuManager(isolation.library, self._state, cgroup_v2=unified))
        if isolation.provider == MPS:
            return Choice(self._mps)
        return Choice(note=SIMULATED_NOTE if settings.simulate else "isolation is switched off")

    async def _best(self) -> Choice:
        if not self._driver.problem:
            return Choice(self._driver, proven=True)
        library = await self._library()
        if isinstance(library, str):
            return Choice(note=f"{self._driver.problem}, and {library}")
        return Choice(library, proven=True, note=self._driver.problem)

    async def _library(self) -> HamiCore | str:
        """Or why it cannot be used. It can arrive, or be replaced, at any time."""
        path = self._settings.isolation.library or hami_core.USUAL_PATH
        with suppress(OSError):
            found = path.stat()
            version = found.st_ino, found.st_mtime_ns
            tried, outcome, again = self._tried
            if version != tried or (isinstance(outcome, str) and time.monotonic() > again):
                outcome = await self._try_library(path)
                self._tried = version, outcome, time.monotonic() + _RETRY_SECONDS
            return outcome
        return self._why_undelivered() or f"HAMi-core is not at {path}"

    async def _try_library(self, path: Path) -> HamiCore | str:
        try:
            library = HamiCore(path, self._state, asked_for=False)
        except UserError as error:
            return str(error)
        return library.why_unportable() or await library.why_unproven() or library

    def _why_undelivered(self) -> str:
        """The chart's pod that copies the library to this node may be in trouble."""
        for pod in (record.stored for record in self._pods.live.value.values()):
            if any(owner.name == _LIBRARY_POD for owner in pod.metadata.owner_references):
                reason = pod.waiting_reason
                if reason in ("", "ContainerCreating"):
                    return _PULLING
                trouble = "pull HAMi-core's image" if "Image" in reason else "copy HAMi-core"
                return f"pod {pod.metadata.key} cannot {trouble}"
        return ""
