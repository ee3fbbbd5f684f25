"""A YAML or JSON document whose every value knows its key and line."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import yaml

from gpuslice.domain.errors import UserError
from gpuslice.formats.yaml_reader import TAG, YamlError, YamlLimits, compose_documents

MAX_BYTES = 64 * 1024
_LIMITS = YamlLimits(size=MAX_BYTES, depth=16, aliases=16)


class ConfigError(UserError):
    """A config that cannot be used."""


class EmptyConfig(ConfigError):
    """Nothing but blank lines and comments."""


@dataclass(frozen=True)
class Value:
    node: yaml.Node
    path: str
    line: int

    def remark(self, text: str) -> str:
        return f"line {self.line}: {self.path or 'the config'} {text}"

    def error(self, text: str) -> ConfigError:
        return ConfigError(self.remark(text))

    @property
    def key(self) -> str:
        return self.path.rpartition(".")[2]

    @property
    def is_list(self) -> bool:
        return isinstance(self.node, yaml.SequenceNode)

    @property
    def is_integer(self) -> bool:
        return self._is("int")

    def fields(self, known: Collection[str]) -> tuple[dict[str, "Value"], list["Value"]]:
        """The known keys and the others. As in Go, case is ignored and null means absent."""
        spelled = {key.lower(): key for key in known}
        entries = self._entries((), set())
        given = {key: value for key, value in entries.items() if not value._is("null")}
        return (
            {spelled[key]: value for key, value in given.items() if key in spelled},
            [value for key, value in given.items() if key not in spelled],
        )

    def items(self) -> list["Value"]:
        if not self.is_list:
            raise self._expected("a list")
        return [
            Value(node, f"{self.path}[{index}]", node.start_mark.line + 1)
            for index, node in enumerate(self.node.value)
        ]

    def text(self) -> str:
        """Any scalar, as written: YAML alone would read the MIG index 1:0 as sixty."""
        if not isinstance(self.node, yaml.ScalarNode):
            raise self._expected("a single value")
        return str(self.node.value).strip()

    def choice(self, choices: Sequence[str]) -> str:
        if self.text() not in choices:
            raise self._expected(f"one of {', '.join(choices)}")
        return self.text()

    def boolean(self) -> bool:
        if not self._is("bool"):
            raise self._expected("true or false, without quotes")
        return self.text().lower() in ("true", "yes", "on")

    def integer(self, least: int, most: int) -> int:
        text = self.text() if self.is_integer else ""
        # A leading zero would be octal to NVIDIA's plugin.
        plain = text.isdecimal() and len(text) < 10 and text == str(int(text))
        if not (plain and least <= int(text) <= most):
            raise self._expected(f"a whole number from {least} to {most}, without quotes")
        return int(text)

    def _is(self, kind: str) -> bool:
        return isinstance(self.node, yaml.ScalarNode) and self.node.tag == TAG + kind

    def _expected(self, what: str) -> ConfigError:
        scalar = isinstance(self.node, yaml.ScalarNode)
        return self.error(f"must be {what}" + (f", not {self.node.value[:40]!r}" if scalar else ""))

    def _entries(self, within: tuple[yaml.Node, ...], merged: set[yaml.Node]) -> dict[str, "Value"]:
        if not isinstance(self.node, yaml.MappingNode):
            raise self._expected("a mapping of keys to values")
        if self.node in within:
            raise self.error("merges itself")
        # The first merge of a mapping wins. Repeating it would take exponential time.
        if self.node in merged:
            return {}
        merged.add(self.node)
        inherited: dict[str, Value] = {}
        own: dict[str, Value] = {}
        for key, node in self.node.value:
            line = key.start_mark.line + 1
            if key.tag == TAG + "merge":
                for source in node.value if isinstance(node, yaml.SequenceNode) else [node]:
                    more = Value(source, self.path, line)._entries((*within, self.node), merged)
                    inherited = more | inherited
                continue
            name = Value(key, self.path, line).text()[:80]
            value = Value(node, f"{self.path}.{name}" if self.path else name, line)
            if earlier := own.get(name.lower()):
                raise value.error(f"is given twice, first on line {earlier.line}")
            own[name.lower()] = value
        return inherited | own


def read_document(content: bytes) -> Value:
    try:
        nodes = [node for node in compose_documents(content, _LIMITS) if node.value != ""]
    except YamlError as error:
        raise ConfigError(str(error)) from None
    if not nodes:
        # Also what a file looks like while it is being rewritten.
        raise EmptyConfig("the config is empty; to share nothing, write 'version: v1'")
    if len(nodes) > 1:
        raise ConfigError(f"line {nodes[1].start_mark.line + 1}: only one document is allowed")
    return Value(nodes[0], "", nodes[0].start_mark.line + 1)
