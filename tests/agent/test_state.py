"""A file outlasts a power cut. A damaged one stops nothing, and is kept."""

import os
from pathlib import Path

import pytest

from gpuslice_nodeagent.mps.files import DaemonRequest, MpsError, load
from gpuslice_nodeagent.node.state import StateFile

DAMAGED = pytest.mark.parametrize(
    "content",
    [b"", b'{"version": 1, "node": "\xff"', b'{"version": 2}', b'{"x": ' + b"[" * 100_000],
    ids=["empty", "not UTF-8", "later version", "deep"],
)


@DAMAGED
def test_a_damaged_state_file_is_set_aside(tmp_path: Path, content: bytes) -> None:
    (tmp_path / "counts.json").write_bytes(content)
    assert StateFile(tmp_path, "counts.json", "node", dict[str, int], 1).load() is None
    assert (tmp_path / "counts.ignored").read_bytes() == content


@DAMAGED
def test_a_damaged_mps_record_is_named(tmp_path: Path, content: bytes) -> None:
    (path := tmp_path / "request.json").write_bytes(content)
    with pytest.raises(MpsError, match=r"request\.json"):
        load(path, DaemonRequest)


def test_a_file_is_on_the_disk_before_it_has_its_name_and_its_name_soon_after(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    flushed = []
    target = tmp_path / "state" / "counts.json"

    def fsync(descriptor: int) -> None:
        flushed.append((Path(f"/proc/self/fd/{descriptor}").readlink().name, target.exists()))

    monkeypatch.setattr(os, "fsync", fsync)
    StateFile(target.parent, target.name, "node", dict[str, int], 1).save({"a": 1})
    assert flushed == [(tmp_path.name, False), (".counts.json.new", False), ("state", True)]
