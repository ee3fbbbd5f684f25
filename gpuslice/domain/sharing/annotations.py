"""Plans and their results on a Node: nos's annotations, and one of ours for what they lack."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from gpuslice.domain.errors import UserError
from gpuslice.domain.inventory import MAX_GPUS_PER_NODE
from gpuslice.domain.sharing.geometry import Piece, Shape, count
from gpuslice.domain.sharing.profiles import MAX_MPS_CLIENTS, is_profile, mps_gibibytes

PARTITIONING_LABEL = "nos.nebuly.com/gpu-partitioning"
SPEC_PLAN = "nos.nebuly.com/spec-partitioning-plan"
STATUS_PLAN = "nos.nebuly.com/status-partitioning-plan"
REPORT = "gpuslice.io/partitions"
REPORT_VERSION = 1

_SPEC_PREFIX = "nos.nebuly.com/spec-gpu-"
_STATUS_PREFIX = "nos.nebuly.com/status-gpu-"
_SPEC_KEY = re.compile(r"(0|[1-9][0-9]?)-(.+)")
_Pieces = Annotated[tuple[Piece, ...], Meta(max_length=MAX_MPS_CLIENTS)]

# By card index, how many of each profile.
Spec = Mapping[int, Counter[str]]
Patch = dict[str, str | None]


class AnnotationError(UserError):
    """A plan or a report that cannot be read."""


class CardReport(Struct, frozen=True, kw_only=True, omit_defaults=True):
    uuid: str
    # An index into the report's shapes, which a node's cards mostly have in common.
    shape: int
    used: _Pieces = ()
    free: _Pieces = ()
    # Why a plan may not change this card now.
    locked: str = ""
    # Why the latest plan failed on it.
    error: str = ""


class PartitionReport(Struct, frozen=True, kw_only=True):
    version: int = REPORT_VERSION
    shapes: Annotated[tuple[Shape, ...], Meta(max_length=MAX_GPUS_PER_NODE)] = ()
    # In index order.
    cards: Annotated[tuple[CardReport, ...], Meta(max_length=MAX_GPUS_PER_NODE)] = ()


class _Versioned(Struct):
    version: int


def is_partitioned(labels: Mapping[str, str]) -> bool:
    return labels.get(PARTITIONING_LABEL) in ("mig", "mps", "hybrid")


def allows(partitioning: str, profile: str) -> bool:
    """Whether a node with this value of the label may have the profile."""
    return partitioning in ("hybrid", "mps" if mps_gibibytes(profile) else "mig")


def read_spec(annotations: Mapping[str, str]) -> dict[int, Counter[str]]:
    spec: dict[int, Counter[str]] = {}
    for key, text in annotations.items():
        if not key.startswith(_SPEC_PREFIX):
            continue
        match = _SPEC_KEY.fullmatch(key.removeprefix(_SPEC_PREFIX))
        if not (match and is_profile(match[2])):
            raise AnnotationError(f"annotation {key} does not end in <index>-<profile>")
        if not re.fullmatch("[0-9]{1,2}", text) or int(text) > MAX_MPS_CLIENTS:
            raise AnnotationError(
                f"annotation {key}: {text[:40]!r} is not a count from 0 to {MAX_MPS_CLIENTS}"
            )
        if int(text):
            spec.setdefault(int(match[1]), Counter())[match[2]] = int(text)
    return spec


def spec_patch(annotations: Mapping[str, str], spec: Spec, now: int) -> Patch:
    """What to change so that the node has `spec`, under a new plan id. Empty if it has."""
    wanted = {
        f"{_SPEC_PREFIX}{index}-{profile}": str(number)
        for index, profiles in spec.items()
        for profile, number in profiles.items()
    }
    patch = _difference(annotations, wanted, (_SPEC_PREFIX,))
    last = annotations.get(SPEC_PLAN, "")
    # nos's ids are Unix seconds, and two plans can be made within one.
    plan = max(now, int(last) + 1 if re.fullmatch("[0-9]{1,18}", last) else 0)
    return patch and patch | {SPEC_PLAN: str(plan)}


def read_report(annotations: Mapping[str, str]) -> PartitionReport | None:
    if REPORT not in annotations:
        return None
    try:
        version = msgspec.json.decode(annotations[REPORT], type=_Versioned).version
        if version != REPORT_VERSION:
            raise AnnotationError(f"annotation {REPORT} has version {version}")
        report = msgspec.json.decode(annotations[REPORT], type=PartitionReport)
    except (msgspec.DecodeError, RecursionError) as error:
        raise AnnotationError(f"annotation {REPORT} is malformed: {error}") from None
    for card in report.cards:
        named = count((*card.used, *card.free))
        if not (0 <= card.shape < len(report.shapes) and all(map(is_profile, named))):
            raise AnnotationError(f"annotation {REPORT} misdescribes {card.uuid[:80]}")
    return report


def status_patch(
    annotations: Mapping[str, str], report: PartitionReport | None, plan: str
) -> Patch:
    """What to change so that the node shows `report`, and `plan` as the last one finished."""
    wanted = {}
    if report is not None:
        wanted = {
            f"{_STATUS_PREFIX}{index}-{profile}-{state}": str(number)
            for index, card in enumerate(report.cards)
            for state, pieces in (("used", card.used), ("free", card.free))
            for profile, number in count(pieces).items()
        }
        wanted[REPORT] = msgspec.json.encode(report).decode()
        if plan:
            wanted[STATUS_PLAN] = plan
    return _difference(annotations, wanted, (_STATUS_PREFIX, STATUS_PLAN, REPORT))


def _difference(
    current: Mapping[str, str], wanted: Mapping[str, str], ours: tuple[str, ...]
) -> Patch:
    keys = wanted.keys() | {key for key in current if key.startswith(ours)}
    return {key: wanted.get(key) for key in keys if current.get(key) != wanted.get(key)}
