"""The one reader of YAML, and so of JSON that people write. PyYAML finds the encoding."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import yaml

from gpuslice.domain.errors import UserError
from gpuslice.domain.quantity import exact_bytes

TAG = "tag:yaml.org,2002:"
# Counted with aliases expanded, since a few lines of them can stand for billions of values.
MAX_VALUES = 500_000
_NOT_TEXT = {TAG + kind for kind in ("int", "float", "bool", "null", "binary")}


class YamlError(UserError):
    def __init__(self, problem: str, mark: Any = None) -> None:
        super().__init__(f"line {mark.line + 1}: {problem}" if mark else problem)


@dataclass(frozen=True)
class YamlLimits:
    size: int = 4 << 20
    depth: int = 64
    aliases: float = math.inf


class _Loader(yaml.SafeLoader):
    def __init__(self, content: bytes, limits: YamlLimits) -> None:
        super().__init__(content)
        self._limits, self._depth, self._aliases = limits, 0, 0

    def check_printable(self, data: str) -> None:
        if found := self.NON_PRINTABLE.search(data):
            line = data.count("\n", 0, found.start()) + 1
            raise YamlError(f"line {line}: not valid YAML or JSON: a control character")

    def scan_to_next_token(self) -> None:
        """Unlike PyYAML, YAML allows tabs where no block is open to indent, as in JSON."""
        super().scan_to_next_token()
        while self.peek() in "\t\ufeff" and (self.flow_level or self.indent < 0):
            self.forward()
            super().scan_to_next_token()

    def compose_node(self, parent: Any, index: Any) -> yaml.Node:
        event, most = self.peek_event(), self._limits  # type: ignore[no-untyped-call]
        nests = isinstance(event, yaml.CollectionStartEvent)
        self._depth += nests
        self._aliases += isinstance(event, yaml.AliasEvent)
        if self._depth > most.depth:
            raise YamlError(f"it is nested deeper than {most.depth} levels", event.start_mark)
        if self._aliases > most.aliases:
            raise YamlError(f"it has more than {most.aliases} aliases", event.start_mark)
        node = super().compose_node(parent, index)
        self._depth -= nests
        return node


# Kubernetes leaves dates as text.
_Loader.add_constructor(TAG + "timestamp", lambda _, node: str(node.value))


def compose_documents(content: bytes, limits: YamlLimits) -> list[yaml.Node]:
    """Nodes know their line, and keep each scalar as it was written."""
    if len(content) > limits.size:
        raise YamlError(f"it is larger than the limit of {exact_bytes(limits.size)}B")
    loader: Any = partial(_Loader, limits=limits)
    with _plain_errors(content):
        return list(yaml.compose_all(content, loader))


def load_documents(content: bytes) -> list[Any]:
    """As JSON would have them: every key is text."""
    limits = YamlLimits()
    nodes = compose_documents(content, limits)
    pending, values = [(node, 0) for node in nodes], 0
    while pending:
        node, depth = pending.pop()
        if depth > limits.depth:
            raise YamlError(f"it is nested deeper than {limits.depth} levels", node.start_mark)
        if (values := values + 1) > MAX_VALUES:
            raise YamlError(f"it has more than {MAX_VALUES:,} values")
        if isinstance(node, yaml.SequenceNode):
            pending += [(each, depth + 1) for each in node.value]
        for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
            if key.tag in _NOT_TEXT:
                raise YamlError(f"put the key {key.value[:40]!r} in quotes", key.start_mark)
            pending.append((value, depth + 1))
    with _plain_errors(content):
        return list(map(_Loader(b"", limits).construct_document, nodes))


def load_document(content: bytes) -> Any:
    if len(documents := load_documents(content)) != 1:
        raise YamlError(f"it must have one document, and has {len(documents)}")
    return documents[0]


@contextmanager
def _plain_errors(content: bytes) -> Iterator[None]:
    try:
        yield
    except yaml.MarkedYAMLError as error:
        failure = YamlError(f"not valid YAML or JSON: {error.problem}", error.problem_mark)
        before, found, _ = getattr(error.problem_mark, "buffer", "").partition("\xa0")
        line = before.count("\n") + 1
        hint = f"line {line}: replace the no-break space with a plain one; " if found else ""
        raise YamlError(f"{hint}{failure}") from None
    except yaml.reader.ReaderError as error:
        line = content.count(b"\n", 0, error.position) + 1
        raise YamlError(f"line {line}: the text is not UTF-8") from None
    except (ValueError, OverflowError, LookupError) as error:
        raise YamlError(f"not valid YAML or JSON: {str(error)[:200]}") from None
