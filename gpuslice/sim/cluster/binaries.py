"""The Kubernetes and etcd programs: those on the PATH, or else fetched once from conda-forge."""

import fcntl
import os
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from gpuslice.runtime.extras import install_command
from gpuslice.sim.cluster.processes import Child, ClusterError

KUBERNETES_VERSION = "1.34.3"
_OLDEST = (1, 31)
_KUBERNETES = ("kube-apiserver", "kube-scheduler")
_NEEDED = ("etcd", *_KUBERNETES)
_ON_THE_PATH = "etcd, and kube-apiserver and kube-scheduler {}.{} or later, on the PATH".format(
    *_OLDEST
)


def link_installed(directory: Path) -> Path | None:
    """Gathers the PATH's programs in `directory`. None unless they make a control plane."""
    found = {name: Path(it).absolute() for name in _NEEDED if (it := shutil.which(name))}
    if len(found) < len(_NEEDED) or min(_version(found[it]) for it in _KUBERNETES) < _OLDEST:
        return None
    directory.mkdir()
    for name, program in found.items():
        (directory / name).symlink_to(program)
    return directory


def _version(program: Path) -> tuple[int, ...]:
    """Empty for one that does not tell."""
    try:
        said = subprocess.run([program, "--version"], capture_output=True, timeout=60, check=False)
    except (OSError, subprocess.TimeoutExpired):
        return ()
    match = re.search(rb"v([0-9]{1,3})\.([0-9]{1,3})\.", said.stdout)
    return tuple(map(int, match.groups())) if match else ()


def ensure_binaries(version: str = KUBERNETES_VERSION) -> Path:
    """The directory that holds etcd, kube-apiserver, kube-scheduler, kubelet, kubectl and helm."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gpuslice"
    prefix = cache / f"kubernetes-{version}"
    # A conda prefix cannot be renamed into place, so this file is what makes it count.
    complete = prefix / ".complete"
    if not complete.exists():
        try:
            cache.mkdir(parents=True, exist_ok=True)
            with (cache / "fetch.lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if not complete.exists():
                    _fetch(version, prefix, cache / "downloads")
                    complete.touch()
        except OSError as error:
            raise ClusterError(
                f"cannot write to {cache} ({error.strerror}); set XDG_CACHE_HOME to another place"
            ) from error
    return prefix / "bin"


def _fetch(version: str, prefix: Path, downloads: Path) -> None:
    if find_spec("rattler") is None:
        raise ClusterError(
            f"the demo needs {_ON_THE_PATH}, or py-rattler to fetch them; "
            f"install that with: {install_command('py-rattler')}"
        )
    sys.stderr.write(f"Fetching Kubernetes {version} and etcd into {prefix} (once)\n")
    sys.stderr.flush()
    shutil.rmtree(prefix, ignore_errors=True)
    script = Path(__file__).with_name("fetch.py")
    packages = [f"kubernetes-{part}=={version}" for part in ("server", "node", "client")]
    packages += ["etcd", "kubernetes-helm"]
    with Child([sys.executable, "-P", script, prefix, downloads, *packages], log=None) as fetcher:
        status = fetcher.wait()
    if status != 0:
        raise ClusterError(
            f"could not fetch Kubernetes {version} from conda-forge. The first run "
            "needs the network; check the connection or HTTPS_PROXY, and run it again"
        )
    # Kept until now, so that an interrupted fetch resumes.
    shutil.rmtree(downloads, ignore_errors=True)
