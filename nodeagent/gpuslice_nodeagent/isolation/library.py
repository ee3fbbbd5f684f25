"""A preloaded library, kept so that no upgrade changes it under a running process.

The agent copies it once, and each container gets a hard link to that copy. A new version replaces
the copy's name and never its bytes, and an old one goes with its last container.
"""

import contextlib
from pathlib import Path

from gpuslice.domain.errors import UserError
from gpuslice_nodeagent.isolation.provider import IsolatedContainer
from gpuslice_nodeagent.kubelet.edits import Mount
from gpuslice_nodeagent.kubelet.plugin import Refused
from gpuslice_nodeagent.node.state import write_atomically

PRELOAD = "/etc/ld.so.preload"
# Both libraries have tables of this size.
MAX_CARDS = 16


class Library:
    def __init__(self, source: Path, state: Path, container_path: str) -> None:
        self._container_path = container_path
        self._copy = state / "library" / Path(container_path).name
        try:
            self.content = source.read_bytes()
        except OSError as error:
            raise UserError(
                f"cannot read the isolation library {source}: {error.strerror}; install it "
                "there, or name it with --isolation-library"
            ) from None
        if not self.content:
            raise UserError(f"the isolation library {source} is empty")
        try:
            self._copy.parent.mkdir(0o700, parents=True, exist_ok=True)
            if not self._copy.exists() or self._copy.read_bytes() != self.content:
                write_atomically(self._copy, self.content, 0o755)
        except OSError as error:
            raise UserError(f"--state-dir: cannot write {self._copy}: {error.strerror}") from None

    def mounts(self, target: IsolatedContainer) -> list[Mount]:
        if len(target.slices) > MAX_CARDS:
            raise Refused(f"the isolation library limits at most {MAX_CARDS} cards a container")
        link = target.directory.folder("files") / self._copy.name
        with contextlib.suppress(FileExistsError):
            link.hardlink_to(self._copy)
        return [
            Mount(link, self._container_path, read_only=True),
            target.directory.file("ld.so.preload", f"{self._container_path}\n", PRELOAD),
        ]

    def shared_folder(self, name: str) -> Path:
        """One that every container of the node may write."""
        (folder := self._copy.with_name(name)).mkdir(exist_ok=True)
        folder.chmod(0o777)
        return folder
