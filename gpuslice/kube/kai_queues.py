"""The spec of a KAI Queue, as a team."""

import re
from collections.abc import Iterator
from fractions import Fraction
from math import ceil
from typing import Any

import msgspec

from gpuslice.domain import names
from gpuslice.domain.team_quota import CARDS, TeamQuota
from gpuslice.domain.team_tree import BOUNDLESS, Fault
from gpuslice.kube.api import Json
from gpuslice.kube.objects import Metadata
from gpuslice.kube.quota_annotations import THE_REST
from gpuslice.kube.salvage import UNREADABLE, cause_of

_UNLIMITED = -1
_DEFAULT_PRIORITY = 100
_FIGURES = "quota", "limit", "overQuotaWeight"
_RUNTIMES = "preemptMinRuntime", "reclaimMinRuntime"
_SECONDS = {"h": 3600, "m": 60, "s": 1, "ms": 1e-3, "us": 1e-6, "µs": 1e-6, "ns": 1e-9}
_PART = re.compile(r"([0-9]{1,9}(?:\.[0-9]{0,9})?|\.[0-9]{1,9})(ms|us|µs|ns|h|m|s)")
_CLOSED = "until it is corrected the team's max of cards is 0, so new pods wait"


def read_queue(metadata: Metadata, text: msgspec.Raw) -> tuple[TeamQuota, list[Fault], list[str]]:
    """Also what is wrong with it, and the fields that have no effect here."""
    faults = [Fault(metadata.unreadable, _CLOSED)] if metadata.unreadable else []
    try:
        spec = msgspec.json.decode(text, type=Json | None) or {}
    except UNREADABLE as error:
        spec, faults = {}, [Fault(f"spec: {cause_of(error)}", _CLOSED)]
    resources = _mapping(spec.get("resources"), "spec.resources", faults)
    gpu = _mapping(resources.get("gpu"), "spec.resources.gpu", faults)
    least, most, weight = (_cards(gpu, field, faults) for field in _FIGURES)
    if most < least < BOUNDLESS and not faults:
        say, unwritten = CARDS.describe, "" if "limit" in gpu else " when none is written"
        cause = f"its quota of GPUs ({say(least)}) is above its limit ({say(most)}{unwritten})"
        faults.append(Fault(cause, "the limit holds, as in KAI, where -1 is no limit"))
    runtimes = [_seconds(spec, field, faults) for field in _RUNTIMES]
    team = TeamQuota(
        name=metadata.name,
        namespaces=(),
        min={CARDS: min(least, most)},
        max={CARDS: most} if most < BOUNDLESS else {},
        resources={names.NVIDIA_GPU: (CARDS, 100)},
        min_runtime=max((it for it in runtimes if it is not None), default=None),
        parent=str(spec.get("parentQueue") or ""),
        nameable=True,
        weight={CARDS: weight},
    )
    unheeded = [*_unheeded(spec, resources, gpu)]
    if len(set(runtimes)) > 1:
        unheeded.append(f"the difference between {' and '.join(_RUNTIMES)} (the longer counts)")
    return team, faults, unheeded


def _mapping(value: Any, where: str, faults: list[Fault]) -> Json:
    if not isinstance(value, dict | None):
        faults.append(Fault(f"{where} is not a mapping", _CLOSED))
    return value if isinstance(value, dict) else {}


def _cards(gpu: Json, field: str, faults: list[Fault]) -> Fraction:
    """In percent of a card. What is not written is 0, even a limit."""
    value, may_be_unlimited = gpu.get(field) or 0, field != "overQuotaWeight"
    if value == _UNLIMITED and may_be_unlimited:
        return BOUNDLESS
    if type(value) in (int, float) and value >= 0:
        return min(Fraction(str(value)) * 100, BOUNDLESS)
    wanted = "0 or more, or -1" if may_be_unlimited else "0 or more"
    cause = f"spec.resources.gpu.{field} is {repr(value)[:40]}, and must be a number: {wanted}"
    faults.append(Fault(cause, _CLOSED if field == "limit" else "it counts as 0"))
    return Fraction()


def _seconds(spec: Json, field: str, faults: list[Fault]) -> int | None:
    """Of a duration as Go writes it."""
    if spec.get(field) is None:
        return None
    text = str(spec[field]).strip()
    if text == "0" or (text and not _PART.sub("", text)):
        return ceil(sum(float(number) * _SECONDS[unit] for number, unit in _PART.findall(text)))
    cause = f"spec.{field}: {text[:40]!r} is not a length of time such as 30s or 1h30m"
    faults.append(Fault(cause, THE_REST))
    return None


def _unheeded(spec: Json, resources: Json, gpu: Json) -> Iterator[str]:
    for field in sorted(spec.keys() - {"displayName", "parentQueue", "resources", *_RUNTIMES}):
        if field != "priority" or spec[field] not in (None, _DEFAULT_PRIORITY):
            yield f"spec.{field[:80]}"
    for name, it in sorted(resources.items()):
        is_free = isinstance(it, dict) and it.get("limit") == _UNLIMITED
        if name != "gpu" and not (is_free and it.get("quota") in (None, 0, _UNLIMITED)):
            yield f"spec.resources.{name[:80]}"
    for field in sorted(gpu.keys() - {*_FIGURES}):
        yield f"spec.resources.gpu.{field[:80]}"
