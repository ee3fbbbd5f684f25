"""The /dev/shm that every MPS server and every client must share.

The agent names it in replies that the kubelet keeps, perhaps before the supervisor has said where
it is. So the agent names a link, and the supervisor points that link at its own /dev/shm.
"""

from contextlib import suppress
from pathlib import Path

from gpuslice_nodeagent.kubelet.edits import Mount
from gpuslice_nodeagent.mps.files import MpsError

# In the MPS root. It serves a supervisor that names no other.
DEFAULT = "shm"
_SHM = Path("/dev/shm")
_LINKS = "links"
_CONTAINER_LINKS = "/var/run/gpuslice-mps"


def offer(root: Path, host_directory: Path | None) -> None:
    """For the supervisor. `host_directory` is where the host has our own /dev/shm."""
    make_links(root)
    link, draft = root / _LINKS / "source", root / _LINKS / ".source.new"
    try:
        (root / DEFAULT).mkdir(exist_ok=True)
        (_SHM if host_directory else root / DEFAULT).chmod(0o1777)
        draft.unlink(missing_ok=True)
        draft.symlink_to(host_directory or Path("..", DEFAULT))
        draft.replace(link)
    except OSError as error:
        raise MpsError(f"cannot make {error.filename}: {error.strerror}") from None


def make_links(root: Path) -> None:
    try:
        (root / _LINKS).mkdir(exist_ok=True)
        for name, target in (("source", Path("..", DEFAULT)), ("target", _SHM)):
            with suppress(FileExistsError):
                (root / _LINKS / name).symlink_to(target)
    except OSError as error:
        raise MpsError(f"cannot make {error.filename}: {error.strerror}") from None


def mounts(root: Path) -> list[Mount]:
    """A pod's own volume at /dev/shm would hide ours, as the kubelet lists it later.

    But runtimes mount deeper paths last, and follow links. So ours goes in once more, by way of
    a link to /dev/shm.
    """
    source = root / _LINKS / "source"
    return [
        Mount(source, str(_SHM)),
        Mount(root / _LINKS, _CONTAINER_LINKS, read_only=True),
        Mount(source, f"{_CONTAINER_LINKS}/target"),
    ]
