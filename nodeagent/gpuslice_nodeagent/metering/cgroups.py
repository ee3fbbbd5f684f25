"""Containers as the kernel sees them: cgroup v1 and v2, containerd and CRI-O, either driver."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_CONTAINER = re.compile(r"(?:.*:|(?:cri-containerd|crio|docker)-)?([0-9a-f]{64})(?:\.scope)?")


def container_in(cgroup_file: str) -> str:
    """The container ID in a /proc/<pid>/cgroup, or "" for a process of the host."""
    for line in cgroup_file.splitlines():
        # The outermost, since a container may name the groups below its own as it likes.
        for part in line.split(":", 2)[-1].split("/"):
            if found := _CONTAINER.fullmatch(part):
                return found[1]
    return ""


def container_of(proc_root: Path, pid: int) -> str | None:
    """None if the process has ended, or is hidden from us."""
    try:
        return container_in((proc_root / str(pid) / "cgroup").read_text(errors="replace"))
    except OSError:
        return None


def is_mps_server(proc_root: Path, pid: int) -> bool:
    try:
        # The kernel keeps 15 characters of nvidia-cuda-mps-server.
        return (proc_root / str(pid) / "comm").read_bytes() == b"nvidia-cuda-mps\n"
    except OSError:
        return False


def is_unified(cgroup_root: Path) -> bool:
    return (cgroup_root / "cgroup.controllers").exists()


@dataclass(frozen=True, slots=True)
class CpuGroup:
    """One container's CPU controller. Its methods raise OSError once the container has gone."""

    root: Path
    path: Path

    def used_seconds(self) -> float:
        if is_unified(self.root):
            lines = (self.root / self.path / "cpu.stat").read_text().splitlines()
            return int(dict(line.split() for line in lines)["usage_usec"]) / 1e6
        return int((self.root / "cpuacct" / self.path / "cpuacct.usage").read_text()) / 1e9

    def limit(self, percent: int) -> None:
        if is_unified(self.root):
            file = self.root / self.path / "cpu.max"
            period = int(file.read_text().split()[1])
            wanted = f"{_quota(percent, period)} {period}"
        else:
            file = self.root / "cpu" / self.path / "cpu.cfs_quota_us"
            wanted = str(_quota(percent, int(file.with_name("cpu.cfs_period_us").read_text())))
        # Each write refills the group's quota.
        if file.read_text().strip() != wanted:
            file.write_text(wanted)


def _quota(percent: int, period: int) -> int:
    # The kernel takes nothing under a millisecond.
    return max(1000, percent * period // 100)


def find_cpu_group(cgroup_root: Path, container_id: str) -> CpuGroup | None:
    top = cgroup_root if is_unified(cgroup_root) else cgroup_root / "cpu"
    group = container_groups(top).get(container_id)
    return CpuGroup(cgroup_root, group.relative_to(top)) if group else None


def container_groups(top: Path) -> dict[str, Path]:
    """By ID. Searched for: in a cgroup namespace, the paths in /proc are relative to our own."""
    groups = {}
    for directory, children, _ in os.walk(top):
        for name in list(children):
            if found := _CONTAINER.fullmatch(name):
                groups[found[1]] = Path(directory, name)
                children.remove(name)
    return groups


def with_runtimes_leaf(group: Path) -> list[Path]:
    """crun keeps a container's processes one level down."""
    return [group, *filter(Path.exists, [group / "container"])]


def group_of(top: Path, pid: int) -> Path | None:
    """None for a process in the root, which is everybody's."""
    groups = (Path(directory, it) for directory, children, _ in os.walk(top) for it in children)
    return next((group for group in groups if str(pid) in _processes(group)), None)


def mounts_in(group: Path, proc_root: Path) -> str:
    """The mountinfo of a container's first process, or nothing while it has none."""
    for pid in (pid for leaf in with_runtimes_leaf(group) for pid in _processes(leaf)):
        with suppress(OSError):
            return (proc_root / pid / "mountinfo").read_text(errors="replace")
    return ""


def _processes(group: Path) -> list[str]:
    try:
        return (group / "cgroup.procs").read_text().split()
    except OSError:
        return []
