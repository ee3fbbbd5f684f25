"""The agent's own CDI spec. NVIDIA's nvidia-ctk knows the driver's files, so it writes the text."""

import re
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import structlog

from gpuslice.domain.names import CDI_KIND
from gpuslice_nodeagent.hardware.backend import UNKNOWN_MINOR
from gpuslice_nodeagent.hardware.mig import Instance
from gpuslice_nodeagent.host.driver import Driver
from gpuslice_nodeagent.host.root import HostError, Root
from gpuslice_nodeagent.node.state import write_atomically

_DIRECTORY = "/var/run/cdi"
# nvidia-ctk prints by way of a file, and the host's /tmp is read-only to us. Runtimes skip folders.
_SCRATCH = f"{_DIRECTORY}/.gpuslice"
_RETRY_SECONDS = 10

log = structlog.get_logger()


@dataclass(frozen=True, kw_only=True)
class Sources:
    """All that a spec depends on. It is written anew when any of this changes."""

    ctk: Path
    driver: Driver
    driver_version: str
    device_nodes: Collection[str]
    # The minors of the cards that answer, by UUID.
    minors: Mapping[str, int]
    instances: Mapping[str, Instance]


class _File(msgspec.Struct, rename="camel"):
    path: str = ""
    host_path: str = ""


class _Edits(msgspec.Struct, rename="camel"):
    device_nodes: list[_File] = []
    mounts: list[_File] = []
    hooks: list[_File] = []

    @property
    def host_paths(self) -> list[str]:
        return [it.host_path or it.path for it in (*self.device_nodes, *self.mounts, *self.hooks)]


class _Device(msgspec.Struct, rename="camel"):
    name: str
    container_edits: _Edits


class _Spec(msgspec.Struct, rename="camel"):
    devices: list[_Device]
    container_edits: _Edits = msgspec.field(default_factory=_Edits)


class OwnSpec:
    """After a failure the last spec stays, and serves the devices for which it is still true."""

    def __init__(self, host: Root) -> None:
        self.error = ""
        """Why the last try at writing it failed."""
        self._host = host
        self._tried: Sources | None = None
        self._written_for: Mapping[str, Instance] = {}
        self._next_try = 0.0

    async def renew(self, sources: Sources) -> frozenset[str]:
        """Returns the UUIDs of the cards and instances that it can attach."""
        wanted = {*sources.minors, *sources.instances}
        if not wanted:
            # As when MIG is on and nothing is cut yet. nvidia-ctk would fail.
            self.error = ""
            return frozenset()
        listed, is_sound = self._check(sources, wanted)
        if sources == self._tried and (is_sound or time.monotonic() < self._next_try):
            return listed
        try:
            self._host.resolve(_SCRATCH).mkdir(parents=True, exist_ok=True)
            self._write(await self._generate(sources))
            self._written_for, self.error = sources.instances, ""
        except (HostError, OSError) as error:
            # The text can differ at every try, and each change of it rewrites the Device.
            if not self.error or sources != self._tried:
                log.warning("CDI spec not written", error=str(error))
                self.error = str(error)
        self._tried = sources
        listed, is_sound = self._check(sources, wanted)
        self._next_try = 0 if is_sound else time.monotonic() + _RETRY_SECONDS
        return listed

    def _check(self, sources: Sources, wanted: set[str]) -> tuple[frozenset[str], bool]:
        """What the file can attach, and whether it needs no rewriting."""
        # An outdated spec could give a container the device nodes of another's card.
        nodes = self._device_nodes()
        cards = {
            uuid
            for uuid, minor in sources.minors.items()
            if uuid in nodes and (minor == UNKNOWN_MINOR or f"/dev/nvidia{minor}" in nodes[uuid])
        }
        # nvidia-ctk only warns of a missing node, and an instance needs two of these.
        instances = {
            uuid
            for uuid, instance in sources.instances.items()
            if self._written_for.get(uuid) == instance
            and sum("nvidia-caps" in node for node in nodes.get(uuid, ())) >= 2
        }
        listed = frozenset(cards | instances)
        return listed, listed == wanted and not self.error

    @property
    def _path(self) -> Path:
        return self._host.resolve(_DIRECTORY) / "gpuslice.json"

    def _device_nodes(self) -> dict[str, set[str]]:
        """Read from the file, since that is what the runtime will do."""
        try:
            spec = msgspec.json.decode(self._path.read_bytes(), type=_Spec)
        except (OSError, msgspec.DecodeError):
            return {}
        if not all(map(self._host.find, spec.container_edits.host_paths)):
            return {}
        return {
            device.name: {node.path for node in device.container_edits.device_nodes}
            for device in spec.devices
            if all(map(self._host.find, device.container_edits.host_paths))
        }

    async def _generate(self, sources: Sources) -> bytes:
        command = ["cdi", "generate", "--format=json", "--device-name-strategy=uuid"]
        command += [f"--vendor={CDI_KIND.partition('/')[0]}", *sources.driver.flags]
        # Toolkits before 1.16 have no such program, and find their hook by themselves.
        if self._host.find(hook := sources.ctk.with_name("nvidia-cdi-hook")):
            command.append(f"--nvidia-cdi-hook-path={hook}")
        try:
            return await self._host.run(sources.ctk, *command, TMPDIR=_SCRATCH)
        except HostError:
            # One lost card fails the whole list. From 1.19 the others can be named.
            named = (f"--device-id={uuid}" for uuid in (*sources.minors, *sources.instances))
            with suppress(HostError):
                return await self._host.run(sources.ctk, *command, *named, TMPDIR=_SCRATCH)
            raise

    def _write(self, text: bytes) -> None:
        try:
            spec: dict[str, Any] = msgspec.json.decode(text, type=dict)
            msgspec.convert(spec, _Spec)
        except msgspec.MsgspecError as error:
            raise HostError(f"nvidia-ctk printed no CDI spec: {error}") from None
        # No container is ever granted that.
        spec["devices"] = [device for device in spec["devices"] if device["name"] != "all"]
        write_atomically(self._path, msgspec.json.encode(spec))
        log.info("CDI spec written", devices=len(spec["devices"]))


def has_spec(host: Root, kind: str) -> bool:
    """Whether another program's spec, in YAML or JSON, is of this kind."""
    declares = re.compile(rf"""kind["']?\s*:\s*["']?{re.escape(kind)}(?![\w.-])""".encode())
    for directory in filter(None, map(host.find, ("/etc/cdi", _DIRECTORY))):
        for path in (*directory.glob("*.json"), *directory.glob("*.yaml")):
            with suppress(OSError):
                if kind != CDI_KIND and declares.search(path.read_bytes()):
                    return True
    return False
