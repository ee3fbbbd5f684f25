"""Container images made of the host's own files: its static busybox, and its Python."""

import hashlib
import io
import json
import platform
import re
import subprocess
import sys
import sysconfig
import tarfile
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path

IMAGE = "localhost/busybox:test"
PYTHON_IMAGE = "localhost/python:test"
_APPLETS = {"sh", "sleep", "env", "ls", "cat", "cp", "mv", "chroot"}
_UNUSED = re.compile(r"/(test|site-packages|__pycache__|idlelib|ensurepip|config-3[^/]*)/")


@cache
def python_files() -> dict[str, Path]:
    """The interpreter, its standard library, and what they and compiled wheels link to."""
    python = Path(sys.executable).resolve()
    library = Path(sysconfig.get_path("stdlib", vars={"installed_base": sys.base_prefix}))
    files = [path for path in library.rglob("*.*") if not _UNUSED.search(str(path))]
    wheels = Path(sysconfig.get_path("platlib"))
    compiled = [python, *library.glob("lib-dynload/*.so"), *wheels.rglob("*.so")]
    linked = subprocess.run(["ldd", *compiled], capture_output=True, text=True, check=False).stdout
    shared = {Path(path) for path in re.findall(r"(/\S+) \(0x", linked)}
    files += [python, *(path for path in shared if not path.is_relative_to(wheels))]
    return {str(path): path for path in files if path.is_file()}


def write_busybox_image(
    busybox: Path,
    target: Path,
    name: str = IMAGE,
    files: Mapping[str, Path] | None = None,
    links: Iterable[tuple[str, str]] = (),
) -> None:
    """Write an archive that `ctr images import` reads. It sleeps, so it is the sandbox too."""
    applets = subprocess.run([busybox, "--list"], capture_output=True, text=True, check=True)
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as layer:
        _add(layer, "bin/busybox", busybox.read_bytes())
        for path, source in (files or {}).items():
            _add(layer, path.lstrip("/"), source.read_bytes())
        tools = ((f"bin/{it}", "busybox") for it in sorted(set(applets.stdout.split()) & _APPLETS))
        for path, leads_to in (*tools, *links):
            link = tarfile.TarInfo(path.lstrip("/"))
            link.type, link.linkname = tarfile.SYMTYPE, leads_to
            layer.addfile(link)
    digest = hashlib.sha256(buffer.getvalue()).hexdigest()
    config = {
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
        "os": "linux",
        "config": {"Env": ["PATH=/bin"], "Cmd": ["sleep", "86400"]},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{digest}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": [name], "Layers": ["layer.tar"]}]
    with tarfile.open(target, "w") as archive:
        _add(archive, "layer.tar", buffer.getvalue())
        _add(archive, "config.json", json.dumps(config).encode())
        _add(archive, "manifest.json", json.dumps(manifest).encode())


def _add(archive: tarfile.TarFile, name: str, content: bytes) -> None:
    entry = tarfile.TarInfo(name)
    entry.size, entry.mode = len(content), 0o755
    archive.addfile(entry, io.BytesIO(content))
