"""What HAMi's, vgpu-manager's and Koordinator's pod annotations become here.

Each is translated, refused or warned of, always by the key that its author wrote.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec

from gpuslice.domain import gang, names, preemptibility
from gpuslice.domain.demand import CardFilter, Policy, Scope, parse_cards, parse_scope
from gpuslice.domain.request import RequestError
from gpuslice_extender.webhook.gpu_nodes import GpuNodes

_LISTS = {
    "nvidia.com/include-gpu-type": names.INCLUDE_MODELS,
    "nvidia.com/exclude-gpu-type": names.EXCLUDE_MODELS,
    "nvidia.com/include-gpu-uuid": names.INCLUDE_UUIDS,
    "nvidia.com/exclude-gpu-uuid": names.EXCLUDE_UUIDS,
    "nvidia.com/use-gputype": names.INCLUDE_MODELS,
    "nvidia.com/nouse-gputype": names.EXCLUDE_MODELS,
    "nvidia.com/use-gpuuuid": names.INCLUDE_UUIDS,
    "nvidia.com/nouse-gpuuuid": names.EXCLUDE_UUIDS,
}
_HAMI_CARD_POLICY = "hami.io/gpu-scheduler-policy"
_POLICIES = {
    "nvidia.com/node-scheduler-policy": names.NODE_POLICY,
    "nvidia.com/device-scheduler-policy": names.CARD_POLICY,
    "hami.io/node-scheduler-policy": names.NODE_POLICY,
    _HAMI_CARD_POLICY: names.CARD_POLICY,
}
# These ask for what we do anyway: several cards are always the best connected that are free.
_USUAL_POLICIES = ("none", "topology-aware", "numa")
_NUMA_BIND = "nvidia.com/numa-bind"
_TOPOLOGY_MODE = "nvidia.com/device-topology-mode"
_SHARING_MODE = "nvidia.com/vgpu-mode"
_SAME_NUMA_NODE = f'{{"gpu":{{"requiredTopologyScope":"{Scope.NUMA}"}}}}'
# As Go's strconv.ParseBool reads them.
_TRUE, _FALSE = ("1", "t", "true"), ("0", "f", "false")

_BEST_CONNECTED = "a container gets the best connected cards that are free"
_KEEP_KOORDINATOR = "to keep it, name koord-scheduler and list that in webhook.leaveSchedulers"
# The values that change nothing, and what to do about the others.
_UNHEEDED = {
    "nvidia.com/vgpu-compute-policy": (("fixed",), "ask for tokens to borrow idle compute"),
    "nvidia.com/memory-scheduler-policy": (
        (),
        "overcommit is set on nodes, so choose those with a nodeSelector",
    ),
    "nvidia.com/stuck-grace-period": ((), "remove it, as a slice is freed when its bind fails"),
    "nvidia.com/cross-pod-topology": (_FALSE, "use pod affinity to keep pods together"),
    "hami.io/device-scoring-weights": ((), f"choose a policy with {names.CARD_POLICY}"),
    "scheduling.koordinator.sh/gpu-partition-spec": ((), _BEST_CONNECTED),
    "scheduling.koordinator.sh/device-joint-allocate": ((), _KEEP_KOORDINATOR),
}
PEER_ANNOTATIONS = frozenset(
    {*_LISTS, *_POLICIES, *_UNHEEDED, _NUMA_BIND, _TOPOLOGY_MODE, _SHARING_MODE}
)
_HEEDED_BY_US = {
    names.ALLOCATE_HINT,
    names.KOORDINATOR_ALLOCATION,
    *gang.NAME_ANNOTATIONS,
    *gang.SIZE_KEYS,
    gang.JOINED,
    *names.TEAM_LABELS,
    preemptibility.KOORDINATOR_LABEL,
    # It changes nothing about when a gang starts.
    "gang.scheduling.koordinator.sh/total-number",
}


@dataclass
class Translation:
    """`annotations` are ours, to be added to the pod."""

    annotations: dict[str, str] = field(default_factory=dict)
    exclusive: bool = False
    warnings: list[str] = field(default_factory=list)


def translate(written: Mapping[str, str], nodes: GpuNodes, *, several_cards: bool) -> Translation:
    """Raises RequestError for a requirement that we cannot meet.

    `several_cards` says that some container asks for more than one.
    """
    _require_slices(written)
    wanted = [
        (key, ours, written[key]) for key, ours in _LISTS.items() if _names_cards(written, key)
    ]
    wanted += [
        (key, ours, policy) for key, ours in _POLICIES.items() if (policy := _policy(written, key))
    ]
    result = Translation(exclusive="mutex" in _words(written, _HAMI_CARD_POLICY))
    for key in _numa_requirements(written, several_cards=several_cards):
        if nodes.reports_numa:
            wanted.append((key, names.ALLOCATE_HINT, _SAME_NUMA_NODE))
        else:
            result.warnings.append(_no_effect(key, "no GPU node reports its cards' NUMA nodes"))

    source = {key: key for _, key, _ in wanted if key in written}
    for key, ours, value in wanted:
        if ours not in source:
            source[ours], result.annotations[ours] = key, value
        elif written.get(ours, result.annotations.get(ours)) != value:
            result.warnings.append(_no_effect(key, f"{source[ours]} overrides it, so remove one"))

    for path, value in _hint_fields(written):
        if (path, value) == ("gpu.exclusivePolicy", "DeviceLevel"):
            result.exclusive = True
        elif path not in ("gpu.requiredTopologyScope", "gpu.selector"):
            heeded = "gpu.selector, gpu.requiredTopologyScope and exclusivePolicy DeviceLevel"
            result.warnings.append(
                f"annotation {names.ALLOCATE_HINT}: {path[:60]!r} has no effect; only {heeded} do"
            )
    result.warnings += [*_unheeded(written), *_partial_matches(written, nodes.models)]
    return result


def read_by_koord_scheduler(keys: Mapping[str, str], where: str) -> Iterator[str]:
    """Its reservations, CPU binding, and the finer points of its gangs."""
    for key in sorted(keys.keys() - _HEEDED_BY_US - PEER_ANNOTATIONS):
        if key.partition("/")[0].endswith("scheduling.koordinator.sh"):
            yield f"{where} {key[:80]!r} has no effect here; {_KEEP_KOORDINATOR}"


def _no_effect(key: str, advice: str) -> str:
    return f"annotation {key} has no effect here; {advice}"


def _value(written: Mapping[str, str], key: str) -> str:
    return written.get(key, "").strip().lower()


def _words(written: Mapping[str, str], key: str) -> list[str]:
    return _value(written, key).replace(",", " ").split()


def _names_cards(written: Mapping[str, str], key: str) -> bool:
    return _value(written, key) != "none" and bool(parse_cards(written, key))


def _require_one_of(key: str, value: str, known: tuple[str, ...]) -> None:
    if value and value not in known:
        raise RequestError(f"annotation {key}: {value[:40]!r} is not one of {', '.join(known)}")


def _policy(written: Mapping[str, str], key: str) -> str:
    """HAMi takes a list, in which the first that sorts cards counts most."""
    known = (*Policy, *_USUAL_POLICIES, *(["mutex"] if key == _HAMI_CARD_POLICY else []))
    words = _words(written, key)
    for word in words:
        _require_one_of(key, word, known)
    return next((word for word in words if word in tuple(Policy)), "")


def _require_slices(written: Mapping[str, str]) -> None:
    modes = _words(written, _SHARING_MODE)
    if not modes or "hami-core" in modes:
        return
    _require_one_of(_SHARING_MODE, modes[0], ("hami-core", "mig", "mps"))
    kind, example = (
        ("a MIG instance", "nvidia.com/mig-1g.10gb")
        if modes[0] == "mig"
        else ("an MPS share", "nvidia.com/gpu-10gb")
    )
    raise RequestError(
        f"annotation {_SHARING_MODE}: this request would get a plain slice, not {kind}; "
        f"ask for a resource such as {example} instead, or remove the annotation"
    )


def _numa_requirements(written: Mapping[str, str], *, several_cards: bool) -> Iterator[str]:
    """The keys that require a container's cards to share a NUMA node."""
    mode, bind = _value(written, _TOPOLOGY_MODE), _value(written, _NUMA_BIND)
    _require_one_of(_TOPOLOGY_MODE, mode, ("none", "numa", "numa-strict", "link", "link-strict"))
    _require_one_of(_NUMA_BIND, bind, _TRUE + _FALSE)
    if not several_cards:
        return
    if mode == "link-strict":
        raise RequestError(
            f"annotation {_TOPOLOGY_MODE}: link-strict cannot be promised; write link, with which "
            f"{_BEST_CONNECTED}, and choose NVLink nodes with a nodeSelector"
        )
    if mode == "numa-strict":
        yield _TOPOLOGY_MODE
    if bind in _TRUE:
        yield _NUMA_BIND


def _hint_fields(written: Mapping[str, str]) -> Iterator[tuple[str, Any]]:
    parse_scope(written)  # Refuses what is too long, or not JSON.
    for device, hint in msgspec.json.decode(
        written.get(names.ALLOCATE_HINT, "").strip() or "{}"
    ).items():
        if isinstance(hint, dict):
            yield from ((f"{device}.{name}", value) for name, value in hint.items())
        elif hint is not None:
            yield device, hint


def _unheeded(written: Mapping[str, str]) -> Iterator[str]:
    for key, (usual, advice) in _UNHEEDED.items():
        if _value(written, key) not in ("", *usual):
            yield _no_effect(key, advice)


def _partial_matches(written: Mapping[str, str], models: frozenset[str]) -> Iterator[str]:
    """The peers match a part of a model's name, and we match whole words."""
    for key, ours in _LISTS.items():
        if ours in (names.INCLUDE_MODELS, names.EXCLUDE_MODELS) and _names_cards(written, key):
            entries = parse_cards(written, key)
            ours_match = CardFilter(include_models=entries).accepts_model
            for model in sorted(models):
                if not ours_match(model) and any(entry in model.lower() for entry in entries):
                    yield (
                        f"annotation {key} matches whole words here, so it does not cover "
                        f"{model[:63]!r}; add that to the list if you mean it"
                    )
