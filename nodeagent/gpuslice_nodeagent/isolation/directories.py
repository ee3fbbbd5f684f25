"""Each container's directory on the host, named by pod UID and container.

    limits/limits.json  its cards and limits; mounted read-only
    scratch/*           what its library writes; emptied before each start
    the rest            its library's files; mounted read-only

The agent opens nothing in the folders of scratch/, where a container could leave a link.
"""

import asyncio
import os
import re
import shutil
from pathlib import Path

import msgspec
import structlog

from gpuslice.domain.allocation import Slice
from gpuslice.kube.objects import Fields
from gpuslice_nodeagent.kubelet.edits import Mount
from gpuslice_nodeagent.kubelet.plugin import Refused
from gpuslice_nodeagent.node.state import write_atomically
from gpuslice_nodeagent.pods.watch import NodePods

LIMITS_DIRECTORY = "/var/run/gpuslice"
_LIMITS_VERSION = 1
_NAME = re.compile(r"[a-z0-9][-a-z0-9]{0,62}")

log = structlog.get_logger()


class TokenLimits(Fields):
    budget: int
    cpu_percent: int
    # False means that the figure is only advice.
    cpu_applied: bool = False
    gpu_applied: bool = False


class _Limits(Fields, omit_defaults=True):
    version: int
    gpus: tuple[Slice, ...]
    tokens: TokenLimits | None = None


class ContainerDirectory:
    def __init__(self, root: Path, pod_uid: str, container: str) -> None:
        if not (_NAME.fullmatch(pod_uid) and _NAME.fullmatch(container)):
            raise Refused(f"{pod_uid[:80]!r} and {container[:80]!r} cannot name a directory")
        self.path = root / f"{pod_uid}_{container}"
        self.limits = self.path / "limits" / "limits.json"

    def write_limits(self, slices: tuple[Slice, ...], tokens: TokenLimits | None = None) -> None:
        content = msgspec.json.encode(_Limits(_LIMITS_VERSION, slices, tokens)) + b"\n"
        if not self.limits.exists() or self.limits.read_bytes() != content:
            self.folder("limits")
            write_atomically(self.limits, content)

    def read_limits(self) -> tuple[Slice, ...]:
        """Empty if they cannot be read."""
        try:
            return msgspec.json.decode(self.limits.read_bytes(), type=_Limits).gpus
        except (OSError, msgspec.DecodeError):
            return ()

    def limits_mount(self) -> Mount:
        # The directory, since a mounted file would stay the old one once it is replaced.
        return Mount(self.limits.parent, LIMITS_DIRECTORY, read_only=True)

    def folder(self, name: str, mode: int = 0o755) -> Path:
        self.path.parent.parent.mkdir(exist_ok=True)
        # Keeps the host's users away from the folders that any user of a container may write.
        self.path.parent.mkdir(0o700, exist_ok=True)
        (folder := self.path / name).mkdir(parents=True, exist_ok=True)
        folder.chmod(mode)
        return folder

    def scratch(self, name: str, container_path: str) -> Mount:
        return Mount(self.folder(f"scratch/{name}", 0o777), container_path)

    def scratch_file(self, name: str, container_path: str) -> Mount:
        """Whichever of the container's users comes first, the others can write it too."""
        if not (path := self.folder("scratch") / name).exists():
            create_for_all(path)
        return Mount(path, container_path)

    def file(self, name: str, content: str, container_path: str) -> Mount:
        write_atomically(path := self.folder("files") / name, content.encode())
        return Mount(path, container_path, read_only=True)

    def empty_scratch(self) -> None:
        for path in list(self.path.glob("scratch/*")):
            if path.is_dir():
                shutil.rmtree(path)
                self.folder(f"scratch/{path.name}", 0o777)
            else:
                path.unlink()
                create_for_all(path)


def create_for_all(path: Path) -> None:
    """An empty file that anyone may write. It follows no link that a container has left."""
    with path.open("xb") as file:
        os.fchmod(file.fileno(), 0o666)


async def remove_orphans(root: Path, pods: NodePods) -> None:
    """Remove the directories of pods that are gone, those from before a crash too."""
    await pods.synced.wait()
    async for _ in pods.live.follow():
        # Listed first: a pod is known here before it has a directory.
        for path in await asyncio.to_thread(lambda: list(root.glob("*_*"))):
            if path.name.partition("_")[0] not in pods.live.value:
                try:
                    await asyncio.to_thread(shutil.rmtree, path)
                except (OSError, RecursionError) as error:
                    log.warning("directory not removed", path=str(path), error=str(error))
