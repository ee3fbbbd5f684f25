"""The `version: v1` config of NVIDIA's device plugin."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from difflib import get_close_matches

import yaml

from gpuslice.domain import names
from gpuslice.domain.inventory import MAX_GPUS_PER_NODE
from gpuslice.domain.sharing.profiles import MAX_MPS_CLIENTS, MIG_PREFIX, VENDOR_PREFIX
from gpuslice.formats.sharing_document import ConfigError, Value, read_document

CONFIG_LABEL = "nvidia.com/device-plugin.config"
DEFAULT_KEY = "default"
MAX_REPLICAS = 10_000
_MAX_WARNINGS = 16

_UUID = "[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_DEVICE = re.compile(
    rf"\d{{1,4}}(:\d{{1,4}})?|(gpu|mig)-{_UUID}|mig-gpu-{_UUID}/\d{{1,4}}/\d{{1,4}}", re.ASCII
)
_SUBDOMAIN = re.compile(r"[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*")
_MIG_STRATEGIES = ("none", "single", "mixed")
_LIST_STRATEGIES = ("envvar", "volume-mounts", "cdi-annotations", "cdi-cri")
_POLICY = "sharedDevicesAllocationPolicy"
# Each has a flag such as gdsEnabled, and NVIDIA's runtime reads a variable such as NVIDIA_GDS.
_FEATURES = ("gdrcopy", "gds", "mofed")
_NO_DISCOVERY = "only GPU feature discovery reads it"
# NVIDIA's keys that can have no effect here, and why.
_IGNORED = {
    "resources": "NVIDIA's plugin ignores it too, and sharing's rename does the same job",
    "mpsRoot": "MPS keeps its files in the agent's state directory",
    "useNodeFeatureAPI": _NO_DISCOVERY,
    "gfd": _NO_DISCOVERY,
    "nvidiaCTKPath": "the agent finds nvidia-ctk on the host",
    "containerDriverRoot": "the agent finds the driver on the host",
}
# All of NVIDIA's keys, by the section that has them.
_KEYS = {
    "the top level": ("version", "flags", "resources", "sharing", "imex"),
    "flags": (
        *("migStrategy", "failOnInitError", "mpsRoot", "nvidiaDriverRoot", "nvidiaDevRoot"),
        *(f"{feature}Enabled" for feature in _FEATURES),
        *("useNodeFeatureAPI", "deviceDiscoveryStrategy", "plugin", "gfd"),
    ),
    "flags.plugin": (
        *("passDeviceSpecs", "deviceListStrategy", "deviceIDStrategy", "cdiAnnotationPrefix"),
        *("nvidiaCTKPath", "containerDriverRoot", _POLICY),
    ),
    "imex": ("channelIDs", "required"),
    "sharing": ("mps", "timeSlicing"),
    "timeSlicing or mps": ("renameByDefault", "failRequestsGreaterThanOne", "resources"),
    "an entry of resources": ("name", "rename", "replicas", "devices"),
}


@dataclass(frozen=True, kw_only=True)
class Rule:
    """One entry of `sharing.timeSlicing.resources` or `sharing.mps.resources`."""

    name: str
    advertised_as: str
    replicas: int
    # None is all of them, and a number the first so many. Indexes and UUIDs are in lower case.
    devices: int | tuple[str, ...] | None = None
    mps: bool = False
    one_only: bool = False
    # Its line and key, for messages.
    origin: str = ""


@dataclass(frozen=True, kw_only=True)
class Flags:
    """None where the config does not say."""

    list_strategies: frozenset[str] | None = None
    pass_device_specs: bool | None = None
    dev_root: str | None = None
    packed: bool = False
    mig_strategy: str | None = None
    features: frozenset[str] = frozenset()


@dataclass(frozen=True, kw_only=True)
class Config:
    rules: tuple[Rule, ...] = ()
    flags: Flags = Flags()
    warnings: tuple[str, ...] = ()


def parse_config(content: bytes) -> Config:
    """Raises ConfigError, naming the line and the key."""
    return _Reader().config(read_document(content))


def time_slicing_config(replicas: int, *, rename: bool, one_only: bool) -> str:
    """Only what NVIDIA's own plugin honours too."""
    time_slicing = {
        "renameByDefault": rename,
        "failRequestsGreaterThanOne": one_only,
        "resources": [{"name": names.NVIDIA_GPU, "replicas": replicas}],
    }
    config = {
        "version": "v1",
        "flags": {"migStrategy": "none"},
        "sharing": {"timeSlicing": time_slicing},
    }
    return yaml.safe_dump(config, sort_keys=False)


class _Reader:
    def __init__(self) -> None:
        self._warnings: list[str] = []

    def config(self, document: Value) -> Config:
        if kind := document.fields(("kind",))[0].get("kind"):
            raise kind.error("belongs to a Kubernetes object; give the config inside it")
        top = self._fields(document, "the top level")
        if document.node.value and not top:
            raise document.error("has none of the keys version, flags and sharing")
        if "version" in top and top["version"].text():
            top["version"].choice(("v1",))
        self._ignore_unused(top)
        flags = self._flags(top.get("flags"))
        with self._leniently():
            channels = self._fields(top.get("imex"), "imex").get("channelIDs")
            if channels and channels.items():
                self._ignore(channels, "the agent passes no IMEX channel to containers")
        sharing = self._fields(top.get("sharing"), "sharing")
        rules = [
            rule for key in sorted(sharing) for rule in self._rules(sharing[key], key == "mps")
        ]
        return Config(rules=tuple(rules), flags=flags, warnings=self._first_warnings())

    def _first_warnings(self) -> tuple[str, ...]:
        first, rest = self._warnings[:_MAX_WARNINGS], self._warnings[_MAX_WARNINGS:]
        return (*first, f"{len(rest):,} more keys are ignored") if rest else tuple(first)

    def _fields(self, value: Value | None, section: str) -> dict[str, Value]:
        found, others = value.fields(_KEYS[section]) if value else ({}, [])
        for other in others:
            shown = len(self._warnings) < _MAX_WARNINGS
            self._ignore(other, _why_unknown(other.key, section) if shown else "")
        return found

    def _ignore(self, value: Value, why: str) -> None:
        self._warnings.append(value.remark(f"is ignored: {why}"))

    @contextmanager
    def _leniently(self) -> Iterator[None]:
        """For keys that 0.1.0 did not read, so that a config which it stored still opens."""
        try:
            yield
        except ConfigError as error:
            self._warnings.append(f"{error}, so it is ignored")

    def _ignore_unused(self, fields: dict[str, Value]) -> None:
        for key, value in fields.items():
            if key in _IGNORED and value.node.value:
                self._ignore(value, _IGNORED[key])

    def _flags(self, value: Value | None) -> Flags:
        flags = self._fields(value, "flags")
        flags |= self._fields(flags.get("plugin"), "flags.plugin")
        self._ignore_unused(flags)
        if (fail := flags.get("failOnInitError")) and not fail.boolean():
            self._ignore(fail, "the agent waits for the driver with --host-root, and else exits")
        discovery = flags.get("deviceDiscoveryStrategy")
        if discovery and discovery.node.value not in ("auto", "nvml"):
            self._ignore(discovery, "cards are always found through NVML")
        if (ids := flags.get("deviceIDStrategy")) and ids.choice(("uuid", "index")) == "index":
            self._ignore(ids, "containers are always given UUIDs")
        if (prefix := flags.get("cdiAnnotationPrefix")) and prefix.node.value != "cdi.k8s.io/":
            self._ignore(prefix, "the prefix is always cdi.k8s.io/")
        roots = [_path(flags[key]) for key in ("nvidiaDevRoot", "nvidiaDriverRoot") if key in flags]
        strategy, specs = flags.get("deviceListStrategy"), flags.get("passDeviceSpecs")
        policy, mig = flags.get(_POLICY), flags.get("migStrategy")
        features = set()
        for name in _FEATURES:
            with self._leniently():
                if (enabled := flags.get(f"{name}Enabled")) and enabled.boolean():
                    features.add(name)
        return Flags(
            list_strategies=_strategies(strategy) if strategy else None,
            pass_device_specs=specs.boolean() if specs else None,
            dev_root=next(filter(None, roots), None),
            packed=policy is not None and policy.choice(("distributed", "packed")) == "packed",
            mig_strategy=mig.choice(_MIG_STRATEGIES) if mig else None,
            features=frozenset(features),
        )

    def _rules(self, section: Value, mps: bool) -> list[Rule]:
        fields = self._fields(section, "timeSlicing or mps")
        suffix = "renameByDefault" in fields and fields["renameByDefault"].boolean()
        limit = fields.get("failRequestsGreaterThanOne")
        one_only = limit.boolean() if limit else mps
        if limit and mps and not one_only:
            self._warnings.append(
                limit.remark("gives a container one card at most: each has its own MPS daemon")
            )
        entries = fields["resources"].items() if "resources" in fields else []
        if not entries and not (fields or section.node.value):
            return []
        if not entries:
            raise section.error("needs a list 'resources' with at least one entry")
        return [self._rule(entry, mps, suffix, one_only) for entry in entries]

    def _rule(self, entry: Value, mps: bool, suffix: bool, one_only: bool) -> Rule:
        fields = self._fields(entry, "an entry of resources")
        for key in ("name", "replicas"):
            if key not in fields:
                raise entry.error(f"needs the key {key!r}")
        name = advertised_as = _resource(fields["name"])
        if "rename" in fields and fields["rename"].text():
            advertised_as = _resource(fields["rename"])
        elif suffix:
            advertised_as = _resource(fields["name"], ".shared")
        devices = _devices(fields["devices"]) if "devices" in fields else None
        listed = devices if isinstance(devices, tuple) else ()
        if mps and (name.startswith(MIG_PREFIX) or any(map(_is_instance, listed))):
            raise entry.error("names MIG devices, which MPS cannot share")
        return Rule(
            name=name,
            advertised_as=advertised_as,
            replicas=fields["replicas"].integer(1, MAX_MPS_CLIENTS if mps else MAX_REPLICAS),
            devices=devices,
            mps=mps,
            one_only=one_only,
            origin=entry.remark("").strip(),
        )


def _why_unknown(key: str, section: str) -> str:
    # From the innermost, as the top level has a `resources` of its own.
    for other, keys in reversed(_KEYS.items()):
        if key.lower() in map(str.lower, keys):
            return f"it belongs in {other}"
    close = get_close_matches(key, _KEYS[section], n=1)
    return "NVIDIA's plugin has no such key" + (f", but it has {close[0]}" if close else "")


def _is_instance(device: str) -> bool:
    return ":" in device or device.startswith("mig-")


def _resource(value: Value, suffix: str = "") -> str:
    short = value.text().removeprefix(VENDOR_PREFIX) + suffix
    if len(VENDOR_PREFIX + short) > 63 or not _SUBDOMAIN.fullmatch(short):
        raise value.error(
            f"gives {short[:80]!r}, but a resource is {VENDOR_PREFIX} and then lower-case "
            "letters, digits, '-' and '.', at most 63 characters in all"
        )
    return VENDOR_PREFIX + short


def _devices(value: Value) -> int | tuple[str, ...] | None:
    if value.is_integer:
        return value.integer(1, 8 * MAX_GPUS_PER_NODE)
    if not value.is_list:
        if value.text() != "all":
            raise value.error("must be all, a count, or a list of indexes and UUIDs")
        return None
    if not value.items():
        raise value.error("lists no device")
    for item in value.items():
        if not _DEVICE.fullmatch(item.text().lower()):
            raise item.error(
                f"must be an index such as 0, a MIG index such as '0:1', or a GPU- or MIG- UUID, "
                f"not {item.text()[:80]!r}"
            )
    return tuple(item.text().lower() for item in value.items())


def _strategies(value: Value) -> frozenset[str] | None:
    items = value.items() if value.is_list else [value]
    return frozenset(item.choice(_LIST_STRATEGIES) for item in items) or None


def _path(value: Value) -> str:
    path = value.text()
    if path and not (path.startswith("/") and path.isprintable() and len(path) <= 255):
        raise value.error("must be an absolute path of at most 255 characters")
    return path
