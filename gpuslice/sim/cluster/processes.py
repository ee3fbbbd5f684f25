"""Child processes that log to a file and never outlive their parent."""

import os
import socket
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Self

# Leads the child's process group and kills it once its stdin closes, which the kernel does
# even when we die by SIGKILL. PR_SET_PDEATHSIG would tie the child to one thread, on Linux only.
_WATCHDOG = ("/bin/sh", "-c", "read -r _; kill -s KILL 0")


class ClusterError(Exception):
    """A part of the local cluster could not be fetched or started."""


def free_port() -> int:
    """A loopback TCP port that is kept for a minute, for a server that sets SO_REUSEADDR."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        with socket.create_connection(probe.getsockname()):
            # The side that closes first waits in TIME_WAIT, and the kernel deals out no such port.
            probe.accept()[0].close()
        return int(probe.getsockname()[1])


class Child:
    """A running program, in its own process group so that Ctrl-C leaves the clean-up to us.

    Output is appended to `log`, or shares our standard error if that is None.
    """

    def __init__(
        self,
        argv: Sequence[str | Path],
        log: Path | None,
        env: Mapping[str, str] | None = None,
    ) -> None:
        self.name = log.stem if log else Path(argv[0]).name
        self.log = log
        output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600) if log else os.dup(2)
        self._watchdog = subprocess.Popen(_WATCHDOG, stdin=subprocess.PIPE, process_group=0)
        try:
            self._process = subprocess.Popen(
                argv,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env={**os.environ, **(env or {})},
                process_group=self._watchdog.pid,
            )
        except OSError as error:
            self._watchdog.communicate()
            raise ClusterError(f"cannot start {argv[0]}: {error.strerror}") from error
        finally:
            os.close(output)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def running(self) -> bool:
        return self._process.poll() is None

    def output(self) -> str:
        return self.log.read_text(errors="replace") if self.log else ""

    def wait(self, timeout: float | None = None) -> int:
        """Wait for the program to end by itself, and return its exit status."""
        return self._process.wait(timeout)

    def wait_until(self, ready: Callable[[], object], timeout: float = 60) -> None:
        """Poll `ready`; if the program dies or time runs out, raise with the end of its log."""
        deadline = time.monotonic() + timeout
        while not ready():
            if not self.running:
                raise self._failure(f"exited with status {self._process.returncode}")
            if time.monotonic() > deadline:
                raise self._failure(f"was not ready after {timeout:g} s")
            time.sleep(0.05)

    def stop(self, grace: float = 5) -> int:
        """Send SIGTERM, and after `grace` seconds kill what is left. Safe to repeat."""
        try:
            if grace > 0:
                self._process.terminate()
                self._process.wait(grace)
        except subprocess.TimeoutExpired:
            pass
        finally:
            self._process.kill()
            if self._watchdog.returncode is None:
                self._watchdog.communicate()
        return self._process.wait()

    def kill(self) -> None:
        """End the program as a crash would."""
        self.stop(grace=0)

    def _failure(self, what: str) -> ClusterError:
        tail = "\n".join(self.output().splitlines()[-15:])
        return ClusterError(f"{self.name} {what}; its log ends:\n{tail}")
