"""Under SELinux a container may use a host path only if it has the containers' label."""

import os
from pathlib import Path

from gpuslice_nodeagent.host.root import HostError, Root

_LABEL = b"system_u:object_r:container_file_t:s0\0"
_ATTRIBUTE = "security.selinux"


def share_with_containers(host: Root, directory: Path) -> None:
    """Label `directory` and what is in it. What is made there later inherits the label."""
    if not _policy_knows_label(host):
        return
    try:
        for parent, _, files in os.walk(directory):
            for name in ("", *files):
                os.setxattr(Path(parent, name), _ATTRIBUTE, _LABEL, follow_symlinks=False)
    except OSError as error:
        raise HostError(
            f"cannot give {directory} an SELinux label that containers may read: "
            f"{error.strerror}; run chcon -R -t container_file_t {directory} on the node"
        ) from None


def _policy_knows_label(host: Root) -> bool:
    """Bottlerocket's and Talos's do not, and a file with an unknown label is closed to all."""
    if (checker := host.find("/sys/fs/selinux/context")) is None:
        return False
    try:
        checker.write_bytes(_LABEL)
    except OSError:
        return False
    return True
