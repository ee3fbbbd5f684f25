"""The Kubernetes and etcd programs, fetched once from conda-forge into the user's cache."""

import fcntl
import os
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

from gpuslice.sim.cluster.processes import Child, ClusterError

KUBERNETES_VERSION = "1.34.3"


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
        raise ClusterError("fetching Kubernetes needs py-rattler: pip install 'gpuslice[demo]'")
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
