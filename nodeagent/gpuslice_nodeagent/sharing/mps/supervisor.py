"""`gpuslice mps-daemon`: runs the daemons that the agent asks for, and restores their cards."""

import asyncio
import fcntl
from pathlib import Path

import structlog
from msgspec.structs import replace

from gpuslice_nodeagent.sharing.mps import commands
from gpuslice_nodeagent.sharing.mps.files import (
    DaemonFiles,
    MpsError,
    Request,
    Takeover,
    load,
    mps_root,
    store,
)

_POLL_SECONDS = 1
log = structlog.get_logger()


async def supervise(state_dir: Path, *, multiuser: bool) -> None:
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
        supervisor = _Supervisor(root, multiuser)
        try:
            # A round blocks on purpose: a signal must not cut one short.
            while True:
                supervisor.round(closing=False)
                await asyncio.sleep(_POLL_SECONDS)
        finally:
            supervisor.round(closing=True)


class _Supervisor:
    def __init__(self, root: Path, multiuser: bool) -> None:
        self._root = root
        self._multiuser = multiuser
        self._errors: dict[str, str] = {}

    def round(self, *, closing: bool) -> None:
        records = (*self._root.glob("*/request.json"), *self._root.glob("*/takeover.json"))
        # The shared memory is its clients' to write.
        directories = {path.parent for path in records} - {self._root / "shm"}
        for files in map(DaemonFiles, sorted(directories)):
            name = files.directory.name
            try:
                self._tend(files, None if closing else load(files.request, Request))
                self._errors.pop(name, None)
            except MpsError as error:
                if self._errors.get(name) != str(error):
                    log.error("MPS failed", daemon=name, error=str(error))
                self._errors[name] = str(error)

    def _tend(self, files: DaemonFiles, request: Request | None) -> None:
        taken = load(files.takeover, Takeover) or Takeover()
        try:
            if request is None or (taken.modes and set(taken.modes) != set(request.cards)):
                _give_back(files, taken)
                return
            if not taken.modes:
                taken = Takeover(
                    modes={card: commands.compute_mode(card) for card in request.cards}
                )
                store(files.takeover, taken)
            # Read again: an agent that withdrew before the takeover existed has moved on.
            if commands.why_silent(files) and load(files.request, Request) == request:
                for card in request.cards:
                    commands.set_compute_mode(card, commands.EXCLUSIVE)
                commands.start(files, request.cards, multiuser=self._multiuser)
                log.info("MPS daemon started", daemon=files.directory.name)
            store(files.takeover, replace(taken, error=""))
        except MpsError as error:
            store(files.takeover, replace(taken, error=str(error)))
            raise


def _give_back(files: DaemonFiles, taken: Takeover) -> None:
    commands.stop(files)
    for card, mode in taken.modes.items():
        commands.set_compute_mode(card, mode)
    store(files.takeover, None)
    log.info("MPS daemon stopped", daemon=files.directory.name)
