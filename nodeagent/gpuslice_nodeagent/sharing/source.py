"""The config in force: the last good one, from a file or from a ConfigMap's entry."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import structlog

from gpuslice.formats.sharing_config import CONFIG_LABEL, DEFAULT_KEY, Config, Flags, parse_config
from gpuslice.formats.sharing_document import MAX_BYTES, ConfigError, EmptyConfig
from gpuslice.kube.api import Api
from gpuslice.kube.informer import Store, field_equals
from gpuslice.kube.objects import ConfigMap
from gpuslice.kube.resources import CONFIG_MAPS
from gpuslice_nodeagent.node.latest import Latest
from gpuslice_nodeagent.node.state import StateFile
from gpuslice_nodeagent.settings.agent import AgentSettings
from gpuslice_nodeagent.settings.handover import HandOver, Strategy

_NOTHING_SHARED = b"version: v1"
_FLAG = "--default-config"

log = structlog.get_logger()


def pick_entry(
    data: Mapping[str, str], labels: Mapping[str, str], default: str | None = None
) -> str | None:
    """As NVIDIA's config manager does: the label's key, the named default, `default`, the only."""
    choices = {f"the node's label {CONFIG_LABEL}": labels.get(CONFIG_LABEL), _FLAG: default}
    for chooser, key in choices.items():
        if key and key not in data:
            raise ConfigError(f"it has no key {key!r}, which {chooser} names")
        if key:
            return key
    if DEFAULT_KEY in data:
        return DEFAULT_KEY
    return next(iter(data)) if len(data) == 1 else None


def _none_chosen(data: Mapping[str, str]) -> str:
    return (
        f"none of its keys ({', '.join(sorted(data))[:200]}) is chosen, so no card is shared; "
        f"name one with the node's label {CONFIG_LABEL}, or with the chart's agent.defaultConfig"
    )


def with_flags(own: HandOver, flags: Flags) -> HandOver:
    """The config sets what the command line has left at its default, or at NVIDIA's."""
    default = HandOver()
    if flags.list_strategies and own.strategies <= {Strategy.ENVVAR}:
        own = replace(own, strategies=frozenset(map(Strategy, flags.list_strategies)))
    if flags.dev_root and own.dev_root == default.dev_root:
        own = replace(own, dev_root=Path(flags.dev_root))
    specs = own.pass_device_specs or bool(flags.pass_device_specs)
    return replace(own, pass_device_specs=specs, features=flags.features)


class ConfigSource:
    def __init__(self, api: Api, settings: AgentSettings, hand_over: Latest[HandOver]) -> None:
        """Raises ConfigError for a bad file, unless an earlier run had a good config."""
        self.config = Config()
        self._hand_over = hand_over
        self.error = ""
        # Where the config in force is from, for messages.
        self.origin = "the last good config"
        self._unchosen: list[str] = []
        self._settings = settings
        self._content = self._last_read = _NOTHING_SHARED
        namespace, name = settings.config_map
        self._maps = Store(
            api,
            CONFIG_MAPS,
            ConfigMap,
            namespace=namespace,
            field_selector=field_equals("metadata.name", name),
        )
        self._file = StateFile(settings.state_path, "config.json", settings.node_name, bytes)
        last_good = self._file.load()
        if last_good:
            self._use(last_good)
        if settings.config:
            # Twice, as a file counts only once it has held still.
            self.poll({})
            self.poll({})
            if self.error and not last_good:
                raise ConfigError(self.error)

    @property
    def warnings(self) -> list[str]:
        return [*self._unchosen, *self.config.warnings]

    async def run(self) -> None:
        if self._settings.config is None:
            await self._maps.run()

    def poll(self, labels: Mapping[str, str]) -> None:
        path, reference = self._settings.config, "/".join(self._settings.config_map)
        origin = str(path or f"ConfigMap {reference}")
        try:
            if path:
                before, self._last_read = self._last_read, _read(path)
                # Half of a file that is being written can be a valid config.
                if before == self._last_read:
                    self._use(before)
                    self.origin = origin
            elif self._maps.synced.is_set():
                data = self._maps.objects.get(reference, ConfigMap()).data
                self._unchosen = []
                if key := pick_entry(data, labels, self._settings.default_config):
                    origin += f", key {key}"
                    self._use_entry(data[key])
                else:
                    self._use(_NOTHING_SHARED)
                    self._unchosen = [_none_chosen(data)] if data else []
                self.origin = origin
        except ConfigError as error:
            self.error = f"{origin}: {error}"

    def _use_entry(self, text: str) -> None:
        try:
            self._use(text.encode())
        except EmptyConfig:
            # Unlike a file, an entry is never half written. To NVIDIA's plugin it is valid.
            self._use(_NOTHING_SHARED)

    def _use(self, content: bytes) -> None:
        if content != self._content:
            self.config, self._content = parse_config(content), content
            self._hand_over.set(with_flags(self._settings.hand_over, self.config.flags))
            self._file.save(content)
            log.info("config loaded", rules=len(self.config.rules))
        self.error = ""


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot read it: {error.strerror}") from None
