"""NVIDIA's two programs that MPS is driven through."""

import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import structlog

from gpuslice_nodeagent.mps.files import DaemonFiles, MpsError

PIPE_ENV = "CUDA_MPS_PIPE_DIRECTORY"
EXCLUSIVE = "EXCLUSIVE_PROCESS"

_CONTROL = "nvidia-cuda-mps-control"
_MODES = ("DEFAULT", "PROHIBITED", EXCLUSIVE)
_TIMEOUT_SECONDS = 10
_QUIT_SECONDS = 5

log = structlog.get_logger()


def start(files: DaemonFiles, cards: Sequence[str], *, multiuser: bool) -> None:
    try:
        for directory in (files.pipe, files.log):
            directory.mkdir(exist_ok=True)
    except OSError as error:
        raise MpsError(f"cannot make {error.filename}: {error.strerror}") from None
    # Without this the server would open every card of the node.
    visible = {"CUDA_VISIBLE_DEVICES": ",".join(cards)}
    if multiuser:
        # Before driver 555 the flag is unknown, and the program then fails as a client would.
        with suppress(MpsError):
            _control(files, "-d", "-multiuser-server", environment=visible)
            return
    _control(files, "-d", environment=visible)
    if multiuser:
        log.warning("this driver's MPS serves one user ID at a time, and other users' pods wait")


def why_silent(files: DaemonFiles) -> str | None:
    """None if the daemon answers."""
    try:
        answer = _control(files, text="get_default_active_thread_percentage\n")
    except MpsError as error:
        return str(error)
    return None if re.fullmatch(r"[0-9.]+", answer) else f"{_CONTROL} answered {answer!r}"


def stop(files: DaemonFiles) -> None:
    if why_silent(files) is None:
        _control(files, text=f"quit -t {_QUIT_SECONDS}\n")


def compute_mode(card: str) -> str:
    answer = _run(["nvidia-smi", "-i", card, "--query-gpu=compute_mode", "--format=csv,noheader"])
    if answer.upper() not in _MODES:
        raise MpsError(f"nvidia-smi gives {answer!r} as the compute mode of {card}")
    return answer.upper()


def set_compute_mode(card: str, mode: str) -> None:
    _run(["nvidia-smi", "-i", card, "-c", mode])


def _control(
    files: DaemonFiles, *flags: str, environment: Mapping[str, str] | None = None, text: str = ""
) -> str:
    # Relative, since the whole path may not fit the 108 bytes of a socket's address.
    places = {PIPE_ENV: files.pipe.name, "CUDA_MPS_LOG_DIRECTORY": str(files.log)}
    return _run([_CONTROL, *flags], places | dict(environment or {}), text, files.directory)


def _run(
    command: list[str],
    environment: Mapping[str, str] | None = None,
    text: str = "",
    directory: Path | None = None,
) -> str:
    try:
        # A file, since a daemon that kept a pipe open would hold us until the timeout.
        with os.fdopen(os.memfd_create("output"), "w+b") as output:
            status = subprocess.run(
                command,
                cwd=directory,
                input=text.encode(),
                stdout=output,
                stderr=output,
                env={**os.environ, **(environment or {})},
                timeout=_TIMEOUT_SECONDS,
                check=False,
            ).returncode
            output.seek(0)
            answer = " ".join(output.read(300).decode(errors="replace").split())
    except OSError as error:
        raise MpsError(f"cannot run {command[0]}: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise MpsError(f"{command[0]} did not answer in {_TIMEOUT_SECONDS} s") from None
    if status:
        raise MpsError(f"{command[0]} failed with status {status}: {answer}")
    return answer
