"""The one reader of the YAML and JSON that people write. It reads what kubectl reads.

libyaml parses, since kubectl's parser is a port of it. Limits are checked on its events, before
anything is built from them.
"""

import json
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import yaml

from gpuslice.domain.errors import UserError
from gpuslice.domain.quantity import exact_bytes
from gpuslice.formats.yaml_scalars import TAG as TAG
from gpuslice.formats.yaml_scalars import number, scalar_value

# Counted with aliases expanded, since a few lines of them can stand for billions of values.
MAX_VALUES = 500_000
# Aliases may make a file this many times its size limit.
_MAX_GROWTH = 2

_SPACE = re.compile(r"\s*")
# kubectl splits at these lines first, so each document may have a byte order mark of its own.
_SEPARATOR = re.compile(r"^---[^\S\n]*(?:#[^\r\n]*\r?)?\n\ufeff?", re.MULTILINE)
# kubectl allows "it\'s" and [host:], and libyaml neither. A private-use character gets them past
# it, and is then taken out of each scalar. Outside double quotes its escape stays as written.
_FILLER, _FILLER_ESCAPE = "\U000ff27b", r"\U000FF27B"
_LAST_COLON = re.compile(r"""(?<=[^\s"']:)(?=[,\]}])""")


class YamlError(UserError):
    def __init__(self, problem: str, mark: Any = None) -> None:
        super().__init__(f"line {mark.line + 1}: {problem}" if mark else problem)


@dataclass(frozen=True)
class YamlLimits:
    size: int = 16 << 20
    depth: int = 64
    aliases: float = math.inf

    def too_deep(self, mark: Any = None) -> YamlError:
        return YamlError(f"it is nested deeper than {self.depth} levels", mark)


def compose_documents(content: bytes, limits: YamlLimits) -> list[yaml.Node]:
    """Nodes know their line, and keep each scalar as it was written."""
    text = _text(content, limits)
    if text.lstrip().startswith("{"):
        text = text.replace("\t", " ")  # JSON allows tabs anywhere.
    with _plain_errors(text, limits):
        for _ in _events(text, limits):
            pass
        return list(yaml.compose_all(text, yaml.CSafeLoader))


def load_documents(content: bytes) -> list[Any]:
    """As JSON would have them: every key is text."""
    limits = YamlLimits()
    documents, text = _leading_json(_text(content, limits), limits)
    text = _LAST_COLON.sub(_FILLER, text).replace("\\'", f"{_FILLER_ESCAPE}'")
    with _plain_errors(text, limits):
        events = _events(text, limits)
        return documents + [
            _value(next(events), events, {})
            for event in events
            if isinstance(event, yaml.DocumentStartEvent)
        ]


def load_document(content: bytes) -> Any:
    if len(documents := load_documents(content)) != 1:
        raise YamlError(f"it must have one document, and has {len(documents)}")
    return documents[0]


def _text(content: bytes, limits: YamlLimits) -> str:
    if len(content) > limits.size:
        raise YamlError(f"it is larger than the limit of {exact_bytes(limits.size)}B")
    text = content.decode(json.detect_encoding(content), "replace")
    # kubectl ends the last line, which shows in a block of text there.
    return _SEPARATOR.sub("---\n", text.lstrip("\ufeff").removesuffix("\n") + "\n")


def _leading_json(text: str, limits: YamlLimits) -> tuple[list[Any], str]:
    """The JSON objects that the text starts with, and the rest with its lines where they were."""
    if sum(map(text.count, ",[{")) > MAX_VALUES:
        return [], text  # Only as YAML are its values counted while they are read.
    decoder = json.JSONDecoder(parse_int=number, parse_float=number, parse_constant=str)
    documents, end = [], 0
    while text.startswith("{", start := _end_of_space(text, end)):
        try:
            document, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError:
            break  # YAML has braces too.
        except RecursionError:
            raise limits.too_deep() from None
        documents.append(_from_json(document, limits.depth, limits))
    rest = text[start:] if start == len(text) else text[end:]
    return documents, "\n" * text.count("\n", 0, end) + rest


def _end_of_space(text: str, start: int) -> int:
    space = _SPACE.match(text, start)
    return space.end() if space else start


def _from_json(value: Any, levels: int, limits: YamlLimits) -> Any:
    if isinstance(value, str) and not value.isascii():
        # An escape may stand for half a surrogate pair, which nothing can encode.
        return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if not isinstance(value, dict | list):
        return value
    if not levels:
        raise limits.too_deep()
    if isinstance(value, list):
        return [_from_json(each, levels - 1, limits) for each in value]
    return {
        _from_json(key, 0, limits): _from_json(each, levels - 1, limits)
        for key, each in value.items()
    }


@dataclass(slots=True)
class _Extent:
    """How much a value stands for, with its aliases expanded."""

    values: int = 0
    characters: int = 0
    levels: int = 0
    is_open: bool = False


def _events(text: str, limits: YamlLimits) -> Iterator[yaml.Event]:
    total, aliases = _Extent(), 0
    anchors: dict[str | None, _Extent] = {}
    parents = [_Extent()]
    for event in yaml.parse(text, yaml.CSafeLoader):
        mark = event.start_mark
        if isinstance(event, yaml.DocumentStartEvent):
            anchors.clear()
        elif isinstance(event, yaml.CollectionEndEvent):
            closed = parents.pop()
            closed.is_open = False
            _include(parents[-1], closed)
        elif isinstance(event, yaml.NodeEvent):
            if isinstance(event, yaml.AliasEvent):
                extent, aliases = _aliased(event, anchors), aliases + 1
            elif isinstance(event, yaml.ScalarEvent):
                extent = anchors[event.anchor] = _Extent(1, len(event.value))
            else:
                extent = anchors[event.anchor] = _Extent(1, levels=1, is_open=True)
            _include(total, extent)
            if len(parents) - 1 + extent.levels > limits.depth:
                raise limits.too_deep(mark)
            if aliases > limits.aliases:
                raise YamlError(f"it has more than {limits.aliases} aliases", mark)
            if total.values > MAX_VALUES:
                raise YamlError(f"it has more than {MAX_VALUES:,} values", mark)
            if total.values + total.characters > (most := _MAX_GROWTH * limits.size):
                raise YamlError(f"its aliases expand to more than {exact_bytes(most)}B", mark)
            if extent.is_open:
                parents.append(extent)
            else:
                _include(parents[-1], extent)
        yield event


def _include(parent: _Extent, child: _Extent) -> None:
    parent.values += child.values
    parent.characters += child.characters
    parent.levels = max(parent.levels, child.levels + 1)


def _aliased(alias: yaml.AliasEvent, anchors: dict[str | None, _Extent]) -> _Extent:
    name = str(alias.anchor)[:40]
    if alias.anchor not in anchors:
        raise YamlError(f"the alias *{name} has no anchor before it", alias.start_mark)
    if anchors[alias.anchor].is_open:
        raise YamlError(f"&{name} contains or merges itself", alias.start_mark)
    return anchors[alias.anchor]


def _value(event: Any, events: Iterator[yaml.Event], anchors: dict[str | None, Any]) -> Any:
    """The value that starts with `event`. Aliases share theirs, and an anchor may be used again."""
    if isinstance(event, yaml.AliasEvent):
        return anchors[event.anchor]
    if isinstance(event, yaml.ScalarEvent):
        anchors[event.anchor] = scalar = _scalar(event)
        return scalar
    collection: Any = [] if isinstance(event, yaml.SequenceStartEvent) else {}
    anchors[event.anchor] = collection
    while not isinstance(first := next(events), yaml.CollectionEndEvent):
        item = _value(first, events, anchors)
        if isinstance(collection, list):
            collection.append(item)
        else:
            collection |= _entries(first, item, _value(next(events), events, anchors))
    return collection


def _scalar(event: yaml.ScalarEvent) -> Any:
    text = event.value.replace(_FILLER, "").replace(_FILLER_ESCAPE, "\\")
    try:
        return scalar_value(text, event.tag, plain=not event.style)
    except ValueError as error:
        raise YamlError(f"not valid YAML or JSON: {error}", event.start_mark) from None


def _entries(event: yaml.Event, key: Any, value: Any) -> dict[str, Any]:
    """What one key adds to its mapping. As in kubectl, the last one wins, even if it is `<<`."""
    if key == "<<" and isinstance(event, yaml.ScalarEvent) and not event.style:
        sources = value if isinstance(value, list) else [value]
        if not all(isinstance(source, dict) for source in sources):
            raise YamlError("<< can merge only mappings", event.start_mark)
        return {name: each for source in reversed(sources) for name, each in source.items()}
    if key is None or isinstance(key, dict | list):
        hint = "; if this is a {{ template }}, render it first" if isinstance(key, dict) else ""
        raise YamlError(f"a key must be text or a number{hint}", event.start_mark)
    return {key if isinstance(key, str) else json.dumps(key): value}


@contextmanager
def _plain_errors(text: str, limits: YamlLimits) -> Iterator[None]:
    try:
        yield
    except yaml.MarkedYAMLError as error:
        # libyaml has a limit of its own, and looks far enough ahead to reach it first.
        if "nesting depth" in str(error.problem):
            raise limits.too_deep(error.problem_mark) from None
        problem, mark = str(error.problem), error.problem_mark
        if mark and problem.endswith("cannot start any token"):
            culprit = text[mark.index : mark.index + 1]
            problem = "indent with spaces, not tabs" if culprit == "\t" else f"found {culprit!r}"
        failure = YamlError(f"not valid YAML or JSON: {problem}", mark)
        before, found, _ = text.partition("\xa0")
        line = before.count("\n") + 1
        hint = f"line {line}: replace the no-break space with a plain one; " if found else ""
        raise YamlError(f"{hint}{failure}") from None
    except yaml.reader.ReaderError as error:
        line = text.encode().count(b"\n", 0, error.position) + 1
        raise YamlError(f"line {line}: not valid YAML or JSON: a control character") from None
