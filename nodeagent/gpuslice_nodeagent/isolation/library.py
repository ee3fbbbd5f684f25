"""A preloaded library, kept so that no upgrade changes it under a running process.

The agent copies it once, and each container gets a hard link to that copy. A new version replaces
the copy's name and never its bytes, and an old one goes with its last container.
"""

import contextlib
from collections.abc import Callable
from pathlib import Path

from gpuslice.domain.errors import UserError
from gpuslice_nodeagent.isolation.directories import create_for_all
from gpuslice_nodeagent.isolation.provider import IsolatedContainer
from gpuslice_nodeagent.kubelet.edits import Mount
from gpuslice_nodeagent.kubelet.plugin import Refused
from gpuslice_nodeagent.node.state import write_atomically

PRELOAD = "/etc/ld.so.preload"
# Both libraries have tables of this size.
MAX_CARDS = 16


class Library:
    def __init__(
        self,
        source: Path,
        state: Path,
        container_path: str,
        adapt: Callable[[bytes], bytes] = bytes,
    ) -> None:
        self._container_path = container_path
        self.copy = state / "library" / Path(container_path).name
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
            self.content = adapt(self.content)
        except UserError as error:
            raise UserError(f"cannot use the isolation library {source}: {error}") from None
        try:
            self.copy.parent.mkdir(0o700, parents=True, exist_ok=True)
            if not self.copy.exists() or self.copy.read_bytes() != self.content:
                write_atomically(self.copy, self.content, 0o755)
        except OSError as error:
            raise UserError(f"--state-dir: cannot write {self.copy}: {error.strerror}") from None

    def mounts(self, target: IsolatedContainer) -> list[Mount]:
        if len(target.slices) > MAX_CARDS:
            raise Refused(f"the isolation library limits at most {MAX_CARDS} cards a container")
        link = target.directory.folder("files") / self.copy.name
        with contextlib.suppress(FileExistsError):
            link.hardlink_to(self.copy)
        return [
            Mount(link, self._container_path, read_only=True),
            target.directory.file("ld.so.preload", f"{self._container_path}\n", PRELOAD),
        ]

    def shared_folder(self, name: str, file: str) -> Path:
        """One that every container of the node may write, as it may the file in it."""
        (folder := self.copy.with_name(name)).mkdir(exist_ok=True)
        folder.chmod(0o777)
        with contextlib.suppress(FileExistsError):
            create_for_all(folder / file)
        return folder
