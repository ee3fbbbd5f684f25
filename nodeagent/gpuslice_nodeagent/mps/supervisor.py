"""`gpuslice mps-daemon`: runs the daemons that the agent asks for, and restores their cards."""

import asyncio
import fcntl
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import structlog
from msgspec.structs import replace

from gpuslice_nodeagent.host.driver import DriverLoader
from gpuslice_nodeagent.host.root import HostError, Root
from gpuslice_nodeagent.host.selinux import share_with_containers
from gpuslice_nodeagent.mps import commands, shared_memory
from gpuslice_nodeagent.mps.files import (
    DaemonFiles,
    DaemonRequest,
    MpsError,
    Takeover,
    load,
    mps_root,
    store,
)

_POLL_SECONDS = 1
_RETRY_SECONDS = 5
log = structlog.get_logger()


async def supervise(
    state_dir: Path, *, multiuser: bool, host_root: Path | None = None, shm_dir: Path | None = None
) -> None:
    """Run until cancelled, and then stop every daemon."""
    root = mps_root(state_dir)
    try:
        root.mkdir(parents=True, exist_ok=True)
        lock = (root / "supervisor.lock").open("w")
    except OSError as error:
        raise MpsError(f"cannot write to {root}: {error.strerror}") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise MpsError(f"another gpuslice mps-daemon is using {root}") from None
        shared_memory.offer(root, shm_dir)
        if host_root and shm_dir:
            share_with_containers(Root(host_root), Path("/dev/shm"))
        supervisor = _Supervisor(
            root, multiuser, DriverLoader(Root(host_root)) if host_root else None
        )
        try:
            # A round blocks on purpose: a signal must not cut one short.
            while True:
                supervisor.round(closing=False)
                await asyncio.sleep(_POLL_SECONDS)
        finally:
            supervisor.round(closing=True)


class _Supervisor:
    def __init__(self, root: Path, multiuser: bool, loader: DriverLoader | None) -> None:
        self._root = root
        self._loader = loader
        # A predecessor may have died between starting a daemon and setting the mode.
        self._started: set[Path] = set()
        self._next_try: dict[Path, float] = {}
        self._multiuser = multiuser
        self._errors: dict[str, str] = {}

    def round(self, *, closing: bool) -> None:
        records = (*self._root.glob("*/request.json"), *self._root.glob("*/takeover.json"))
        # The shared memory is its clients' to write.
        directories = {path.parent for path in records} - {self._root / shared_memory.DEFAULT}
        for files in map(DaemonFiles, sorted(directories)):
            name = files.directory.name
            try:
                self._maintain(files, None if closing else load(files.request, DaemonRequest))
            except MpsError as error:
                if self._errors.get(name) != str(error):
                    log.error("MPS failed", daemon=name, error=str(error))
                self._errors[name] = str(error)

    def _maintain(self, files: DaemonFiles, request: DaemonRequest | None) -> None:
        taken = load(files.takeover, Takeover) or Takeover()
        try:
            if self._loader:
                self._loader.load()
            if request is None or (taken.modes and set(taken.modes) != set(request.cards)):
                _give_back(files, taken)
                return
            if time.monotonic() < self._next_try.get(files.directory, 0):
                return
            if not taken.modes:
                taken = Takeover(
                    modes={card: commands.compute_mode(card) for card in request.cards}
                )
                store(files.takeover, taken)
            # Read again: an agent that withdrew before the takeover existed has moved on.
            if load(files.request, DaemonRequest) == request:
                self._keep_running(files, taken)
            store(files.takeover, replace(taken, error=""))
            self._errors.pop(files.directory.name, None)
        except (MpsError, HostError) as error:
            self._next_try[files.directory] = time.monotonic() + _RETRY_SECONDS
            store(files.takeover, replace(taken, error=str(error)))
            raise MpsError(str(error)) from None

    def _keep_running(self, files: DaemonFiles, taken: Takeover) -> None:
        """Exclusive mode comes last. Without a daemon it lets just one process use the card."""
        is_silent = commands.why_silent(files)
        if not is_silent and files.directory in self._started:
            return
        try:
            if is_silent:
                commands.start(files, tuple(taken.modes), multiuser=self._multiuser)
                if silent := commands.why_silent(files):
                    raise MpsError(silent)
            for card in taken.modes:
                commands.set_compute_mode(card, commands.EXCLUSIVE)
        except MpsError:
            # A daemon that crashed has left its cards exclusive too.
            with suppress(MpsError):
                _restore(files, taken)
            raise
        self._started.add(files.directory)
        log.info("MPS daemon started", daemon=files.directory.name)


def _give_back(files: DaemonFiles, taken: Takeover) -> None:
    _restore(files, taken)
    store(files.takeover, None)
    log.info("MPS daemon stopped", daemon=files.directory.name)


def _restore(files: DaemonFiles, taken: Takeover) -> None:
    """One step's failure does not keep the other cards in exclusive mode."""
    modes = (partial(commands.set_compute_mode, *each) for each in taken.modes.items())
    failures = []
    for step in (partial(commands.stop, files), *modes):
        try:
            step()
        except MpsError as error:
            failures.append(error)
    if failures:
        raise failures[0]
