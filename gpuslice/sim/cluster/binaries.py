"""The Kubernetes and etcd programs, fetched once from conda-forge into the user's cache."""

import fcntl
import os
import shutil
import sys
from pathlib import Path

from gpuslice.sim.cluster.processes import Child, ClusterError

KUBERNETES_VERSION = "1.34.3"

_PACKAGES = (
    f"kubernetes-server=={KUBERNETES_VERSION}",
    f"kubernetes-node=={KUBERNETES_VERSION}",
    f"kubernetes-client=={KUBERNETES_VERSION}",
    "etcd",
    "kubernetes-helm",
)


def ensure_binaries() -> Path:
    """The directory that holds etcd, kube-apiserver, kube-scheduler, kubelet, kubectl and helm."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gpuslice"
    prefix = cache / f"kubernetes-{KUBERNETES_VERSION}"
    # A conda prefix cannot be renamed into place, so this file is what makes it count.
    complete = prefix / ".complete"
    if not complete.exists():
        try:
            cache.mkdir(parents=True, exist_ok=True)
            with (cache / "fetch.lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if not complete.exists():
                    _fetch(prefix, cache / "downloads")
                    complete.touch()
        except OSError as error:
            raise ClusterError(
                f"cannot write to {cache} ({error.strerror}); set XDG_CACHE_HOME to another place"
            ) from error
    return prefix / "bin"


def _fetch(prefix: Path, downloads: Path) -> None:
    sys.stderr.write(f"Fetching Kubernetes {KUBERNETES_VERSION} and etcd into {prefix} (once)\n")
    sys.stderr.flush()
    shutil.rmtree(prefix, ignore_errors=True)
    script = Path(__file__).with_name("fetch.py")
    with Child([sys.executable, "-P", script, prefix, downloads, *_PACKAGES], log=None) as fetcher:
        status = fetcher.wait()
    if status != 0:
        raise ClusterError(
            f"could not fetch Kubernetes {KUBERNETES_VERSION} from conda-forge. The first run "
            "needs the network; check the connection or HTTPS_PROXY, and run it again"
        )
    # Kept until now, so that an interrupted fetch resumes.
    shutil.rmtree(downloads, ignore_errors=True)
