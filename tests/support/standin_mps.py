"""Stand-ins for nvidia-cuda-mps-control and nvidia-smi. As a program, this file is both.

The daemon is a real process that answers on `control` in its pipe directory.
"""

import contextlib
import json
import os
import signal
import socket
import sys
from pathlib import Path

_CONTROL = "nvidia-cuda-mps-control"


class StandInMps:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        directory.mkdir()
        for name in (_CONTROL, "nvidia-smi"):
            command = f'exec "{sys.executable}" -ISB "{__file__}" "{directory}" {name} "$@"'
            (directory / name).write_text(f"#!/bin/sh\n{command}\n")
            (directory / name).chmod(0o755)

    def compute_mode(self, card: str) -> str:
        return _mode(self.directory, card)

    def set_compute_mode(self, card: str, mode: str) -> None:
        (self.directory / f"{card}.mode").write_text(mode)

    def daemons(self) -> list[dict]:
        """The PID, cards and flags of each running daemon."""
        return [json.loads(path.read_text()) for path in self.directory.glob("*.daemon")]

    def kill_daemons(self) -> None:
        for path in self.directory.glob("*.daemon"):
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(path.stem), signal.SIGKILL)
            path.unlink()


def _mode(directory: Path, card: str) -> str:
    path = directory / f"{card}.mode"
    return path.read_text() if path.exists() else "Default"


def _smi(directory: Path, flags: list[str]) -> None:
    if flags[2] == "-c":
        (directory / f"{flags[1]}.mode").write_text(flags[3].title())
    else:
        print(_mode(directory, flags[1]))  # noqa: T201


def _control(directory: Path, flags: list[str]) -> None:
    if not Path(os.environ["CUDA_MPS_PIPE_DIRECTORY"]).is_dir():
        sys.exit("Cannot find MPS control daemon process")
    with socket.socket(socket.AF_UNIX) as link:
        # From within the directory, whose path may be too long for a socket.
        os.chdir(os.environ["CUDA_MPS_PIPE_DIRECTORY"])
        answered = link.connect_ex("control") == 0
        if "-d" in flags:
            if answered:
                sys.exit("An instance of this daemon is already running")
            _daemon(directory, flags)
        elif answered:
            link.sendall(sys.stdin.buffer.read())
            sys.stdout.write(link.recv(100).decode())
        else:
            sys.exit("Cannot find MPS control daemon process")


def _daemon(directory: Path, flags: list[str]) -> None:
    Path("control").unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind("control")
    listener.listen()
    if pid := os.fork():
        record = {"pid": pid, "cards": os.environ["CUDA_VISIBLE_DEVICES"], "flags": flags}
        (directory / "draft").write_text(json.dumps(record))
        (directory / "draft").replace(directory / f"{pid}.daemon")
        return
    os.setsid()
    while True:
        with listener.accept()[0] as link, contextlib.suppress(OSError):
            if link.recv(100).startswith(b"quit"):
                Path("control").unlink()
                (directory / f"{os.getpid()}.daemon").unlink()
                return
            link.sendall(b"100.0\n")


if __name__ == "__main__":
    (_control if sys.argv[2] == _CONTROL else _smi)(Path(sys.argv[1]), sys.argv[3:])
