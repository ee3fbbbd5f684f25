"""Stand-ins for nvidia-cuda-mps-control and nvidia-smi. As a program, this file is both.

The daemon is a real process that answers on `control` in its pipe directory. It refuses what the
programs of drivers 535, 550 and 555 were seen to refuse.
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
    def __init__(self, directory: Path, driver: int = 555, records: str = "") -> None:
        """`records` is where the programs keep their state, if they see another file system."""
        self.directory = directory
        directory.mkdir(parents=True, exist_ok=True)
        self.set_driver(driver, records)

    def set_driver(self, driver: int, records: str = "") -> None:
        directory = self.directory
        for name in (_CONTROL, "nvidia-smi"):
            program = f'"{sys.executable}" -ISB "{__file__}" "{records or directory}" {driver}'
            command = f'exec {program} {name} "$@"'
            (directory / name).write_text(f"#!/bin/sh\n{command}\n")
            (directory / name).chmod(0o755)

    def compute_mode(self, card: str) -> str:
        return _mode(self.directory, card)

    def set_compute_mode(self, card: str, mode: str) -> None:
        (self.directory / f"{card}.mode").write_text(mode)

    def break_daemon(self, broken: bool = True) -> None:
        (self.directory / "broken").write_text("yes" * broken)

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
    if flags == ["-L"]:
        return
    if flags[0] != "-i" or flags[1] == "GPU-lost":
        sys.exit("No devices were found")
    if flags[2] == "-c":
        if flags[3] not in ("DEFAULT", "PROHIBITED", "EXCLUSIVE_PROCESS"):
            sys.exit("Invalid compute mode")
        if flags[1] == "GPU-stubborn" and flags[3] != "DEFAULT":
            sys.exit("Unable to set the compute mode: Insufficient Permissions")
        (directory / f"{flags[1]}.mode").write_text(flags[3].title())
    else:
        print(_mode(directory, flags[1]))  # noqa: T201


def _control(directory: Path, driver: int, flags: list[str]) -> None:
    pipe = os.environ["CUDA_MPS_PIPE_DIRECTORY"]
    known = [["-d"], *([["-d", "-multiuser-server"]] if driver >= 555 else [])]
    fits = len(f"{pipe}/control_privileged") < 108
    with socket.socket(socket.AF_UNIX) as link:
        answered = fits and link.connect_ex(f"{pipe}/control") == 0
        # With a flag that it does not know, it is a client.
        if flags in known:
            if answered:
                sys.exit("An instance of this daemon is already running")
            if not fits or ((it := directory / "broken").exists() and it.read_text()):
                sys.exit(1)
            os.chdir(pipe)
            _daemon(directory, flags)
        elif answered:
            link.sendall(sys.stdin.buffer.read() or b"\n")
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
            command = link.recv(100)
            if command.startswith(b"quit"):
                Path("control").unlink()
                (directory / f"{os.getpid()}.daemon").unlink()
                return
            is_known = command == b"get_default_active_thread_percentage\n"
            link.sendall(b"100.0\n" if is_known else b"Unknown command\n")


if __name__ == "__main__":
    if sys.argv[3] == _CONTROL:
        _control(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[4:])
    else:
        _smi(Path(sys.argv[1]), sys.argv[4:])
