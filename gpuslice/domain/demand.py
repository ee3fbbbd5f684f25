"""What a whole pod needs from a node."""

import re
from collections.abc import Iterable, Mapping
from enum import StrEnum
from functools import lru_cache

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from gpuslice.domain import names
from gpuslice.domain.inventory import Gpu
from gpuslice.domain.memory_limit import MemoryLimit
from gpuslice.domain.request import GpuRequest, RequestError
from gpuslice.domain.selectors import Requirement, Selector

MAX_GPU_CONTAINERS = 100
MAX_LIST_LENGTH = 16_384
_OPERATORS = ("In", "NotIn", "Exists", "DoesNotExist")

# How many of each of NVIDIA's resources: replicas, MIG instances and MPS shares.
Partitions = tuple[tuple[str, int], ...]


class Role(StrEnum):
    INIT = "init"
    SIDECAR = "sidecar"
    APP = "app"


class Policy(StrEnum):
    TIGHT = "tight"
    BINPACK = "binpack"
    SPREAD = "spread"


class Scope(StrEnum):
    """What all of a pod's cards must share, by Koordinator's names."""

    CARD = "Device"
    PCIE = "PCIe"
    NUMA = "NUMANode"


class ContainerDemand(Struct, frozen=True, gc=False):
    name: str
    role: Role
    request: GpuRequest


class CardFilter(Struct, frozen=True, kw_only=True, cache_hash=True):
    """Which cards a pod accepts. An empty include list accepts all; UUIDs are in lower case."""

    include_models: frozenset[str] = frozenset()
    exclude_models: frozenset[str] = frozenset()
    include_uuids: frozenset[str] = frozenset()
    exclude_uuids: frozenset[str] = frozenset()
    # Of the card's labels in its Device.
    selector: tuple[Requirement, ...] = ()
    # The model and size of the cards that would cost its team too much.
    exclude_kinds: frozenset[tuple[str, int]] = frozenset()

    def accepts(self, gpu: Gpu) -> bool:
        uuid = gpu.uuid.lower()
        if uuid in self.exclude_uuids or (self.include_uuids and uuid not in self.include_uuids):
            return False
        return self.accepts_kind(gpu) and self.accepts_labels(gpu)

    def accepts_kind(self, gpu: Gpu) -> bool:
        kind = gpu.model, gpu.memory_bytes
        return kind not in self.exclude_kinds and self.accepts_model(gpu.model)

    def accepts_labels(self, gpu: Gpu) -> bool:
        return not self.selector or all(rule.matches(gpu.all_labels) for rule in self.selector)

    def accepts_model(self, model: str) -> bool:
        if self.include_models and not names_model(self.include_models, model):
            return False
        return not (self.exclude_models and names_model(self.exclude_models, model))


ANY_CARD = CardFilter()


class ModelSet(Struct, frozen=True):
    """The named models, or all but those."""

    names: frozenset[str] = frozenset()
    all_but: bool = False

    def __contains__(self, model: str) -> bool:
        return (model in self.names) != self.all_but

    def __invert__(self) -> "ModelSet":
        return ModelSet(self.names, not self.all_but)

    def __and__(self, other: "ModelSet") -> "ModelSet":
        if self.all_but and other.all_but:
            return ModelSet(self.names | other.names, all_but=True)
        named = self.names | other.names
        return ModelSet(frozenset(name for name in named if name in self and name in other))

    def __or__(self, other: "ModelSet") -> "ModelSet":
        return ~(~self & ~other)


ANY_MODEL = ModelSet(all_but=True)


class Demand(Struct, frozen=True, kw_only=True, cache_hash=True):
    # Only the containers that ask for a GPU, in the order in which they start.
    containers: tuple[ContainerDemand, ...] = ()
    partitions: Partitions = ()
    cards: CardFilter = ANY_CARD
    scope: Scope | None = None
    # The largest of its containers'. Placement only weighs it.
    memory_limit: MemoryLimit | None = None
    # The isolation provider that the node must have, in lower case.
    isolation: str = ""
    # kube-scheduler checks these three; we only weigh them, since they can strand GPUs.
    node_models: ModelSet = ANY_MODEL
    cpu_millis: int = 0
    ram_bytes: int = 0
    # None leaves the choice to the cluster's setting.
    node_policy: Policy | None = None
    card_policy: Policy | None = None
    # Whether every GPU container asks for gpu.shared, without which the kubelet skips our agent.
    reaches_agent: bool = True
    names_runtime_class: bool = False
    # The node name and UUID of each card that already holds a replica of the pod's controller.
    replica_cards: frozenset[tuple[str, str]] = frozenset()

    @property
    def takes_cards(self) -> bool:
        return bool(self.containers or self.partitions)

    @property
    def compute(self) -> int:
        """In percent of a card, while its containers run together."""
        lasting = (it.request for it in self.containers if it.role is not Role.INIT)
        return sum(it.count * it.core for it in lasting)

    @property
    def only_partitions(self) -> Partitions:
        """Beside a slice they are charged, but finding them is left to kube-scheduler."""
        return () if self.containers else self.partitions


def with_exclusive_cards(
    containers: tuple[ContainerDemand, ...], annotations: Mapping[str, str]
) -> tuple[ContainerDemand, ...]:
    text = annotations.get(names.EXCLUSIVE, "").lower()
    if not text or not containers:
        return containers
    named, known = set(text.replace(",", " ").split()), {each.name for each in containers}
    if not named <= known:
        if named not in ({"true"}, {"false"}):
            raise RequestError(
                f"annotation {names.EXCLUSIVE}: no container {min(named - known)[:63]!r} asks for "
                "a GPU; write true, or the names of some that do"
            )
        named = known if named == {"true"} else set()
    return tuple(
        replace(each, request=replace(each.request, exclusive=each.name in named))
        for each in containers
    )


def parse_card_filter(annotations: Mapping[str, str]) -> CardFilter:
    cards = CardFilter(
        include_models=parse_cards(annotations, names.INCLUDE_MODELS),
        exclude_models=parse_cards(annotations, names.EXCLUDE_MODELS),
        include_uuids=parse_cards(annotations, names.INCLUDE_UUIDS),
        exclude_uuids=parse_cards(annotations, names.EXCLUDE_UUIDS),
        selector=_card_selector(annotations),
    )
    return ANY_CARD if cards == ANY_CARD else cards


def parse_policy(annotations: Mapping[str, str], key: str) -> Policy | None:
    text = annotations.get(key, "").strip().lower()
    if not text:
        return None
    try:
        return Policy(text)
    except ValueError:
        raise RequestError(
            f"annotation {key}: {text[:40]!r} is not one of {', '.join(Policy)}"
        ) from None


class _Hint(Struct, rename="camel"):
    required_topology_scope: str | None = None
    selector: Selector | None = None


class _Hints(Struct):
    gpu: _Hint | None = None


def _gpu_hint(annotations: Mapping[str, str]) -> _Hint | None:
    key = names.ALLOCATE_HINT
    text = annotations.get(key, "").strip()
    if not text:
        return None
    if len(text) > MAX_LIST_LENGTH:
        raise RequestError(f"annotation {key} is longer than {MAX_LIST_LENGTH} characters")
    try:
        return msgspec.json.decode(text, type=_Hints).gpu
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        example = '{"gpu":{"requiredTopologyScope":"PCIe"}}'
        raise RequestError(f"annotation {key}: {error}; write JSON such as {example}") from None


def _card_selector(annotations: Mapping[str, str]) -> tuple[Requirement, ...]:
    hint = _gpu_hint(annotations)
    if not (hint and hint.selector):
        return ()
    equal = [Requirement(key, "In", (text,)) for key, text in hint.selector.match_labels.items()]
    for rule in hint.selector.match_expressions:
        if rule.operator not in _OPERATORS:
            raise RequestError(
                f"annotation {names.ALLOCATE_HINT}: operator {rule.operator[:40]!r} "
                f"is not one of {', '.join(_OPERATORS)}"
            )
    return (*equal, *hint.selector.match_expressions)


def parse_scope(annotations: Mapping[str, str]) -> Scope | None:
    key, hint = names.ALLOCATE_HINT, _gpu_hint(annotations)
    scope = hint and hint.required_topology_scope
    # Every placement is within one node.
    if not scope or scope == "Node":
        return None
    try:
        return Scope(scope)
    except ValueError:
        raise RequestError(
            f"annotation {key}: requiredTopologyScope {scope[:40]!r} "
            f"is not one of {', '.join(Scope)}, Node"
        ) from None


def parse_cards(annotations: Mapping[str, str], key: str) -> frozenset[str]:
    text = annotations.get(key)
    if not text:
        return frozenset()
    if len(text) > MAX_LIST_LENGTH:
        raise RequestError(f"annotation {key} is longer than {MAX_LIST_LENGTH} characters")
    entries = frozenset(filter(None, (part.strip() for part in re.split("[,\n]", text.lower()))))
    for entry in entries:
        if not _words(entry):
            raise RequestError(
                f"annotation {key}: {entry[:40]!r} names no card; write a list such as 'A100,T4'"
            )
    return entries


def names_model(patterns: Iterable[str], model: str) -> bool:
    # Whole words, so that "A100" finds "A100-SXM4-80GB" and "A10" does not.
    return any(_words(pattern) <= _words(model) for pattern in patterns)


@lru_cache(maxsize=1024)
def _words(model: str) -> frozenset[str]:
    return frozenset(re.findall("[a-z0-9]+", model.lower())) - {"nvidia"}
