"""What the labels and annotations of any kind of quota add to its spec."""

import re
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from gpuslice.domain import names
from gpuslice.domain.errors import UserError
from gpuslice.domain.offers import parse_idle_timeout
from gpuslice.domain.pod_labels import LABEL_KEY
from gpuslice.domain.quota_entries import QuotaError, parse_min_runtime, read_entries
from gpuslice.domain.team_quota import ANY_NAMESPACE, TeamQuota
from gpuslice.domain.team_tree import Fault
from gpuslice.domain.text import is_name
from gpuslice.kube.objects import Metadata

THE_REST = "the rest of it stays in force"
ROOT_QUOTA = "koordinator-root-quota"
MAX_LENGTH = 64 << 10

_KOORDINATOR = "quota.scheduling.koordinator.sh/"
# What its scheduler writes of a quota's state.
_FIGURES = "runtime request child-request guaranteed allocated non-preemptible-request"
_HEEDED_ANNOTATIONS = {
    *(_KOORDINATOR + it for it in (*_FIGURES.split(), "non-preemptible-used")),
    *(names.SHARED_WEIGHT, names.MIN_RUNTIME, names.IDLE_TIMEOUT, names.LAST_GOOD),
    *(names.OPEN_TO, names.USER_LABEL, names.USER_MAX),
}
# These say what we do anyway.
_HARMLESS_LABELS = {
    (f"{_KOORDINATOR}allow-lent-resource", "true"),
    (f"{_KOORDINATOR}tree-id", ""),
    (names.QUOTA_IS_PARENT, "false"),
}
# Lists are typed as JSON, as YAML, or bare. No name or quantity has any of these characters.
_PUNCTUATION = re.compile(r"""[\s,;\[\]{}"'\u2018\u2019\u201c\u201d\ufeff]+""")
_COMMENT = re.compile(r"(?:^|\s)#.*")


def annotated(quota: TeamQuota, metadata: Metadata) -> tuple[TeamQuota, list[Fault]]:
    """What cannot be read allows less, and never more."""
    faults: list[Fault] = []
    if parent := metadata.labels.get(names.QUOTA_PARENT):
        quota = replace(quota, parent=quota.parent or ("" if parent == ROOT_QUOTA else parent))
    for key, read in _READERS.items():
        if (text := metadata.annotations.get(key)) is not None:
            quota = read(quota, text, faults)
    return quota, faults


def unheeded_metadata(metadata: Metadata, *, is_koordinators: bool) -> Iterator[str]:
    """Those of Koordinator's and our labels and annotations that do nothing on this quota."""
    labels, annotations = {names.QUOTA_PARENT}, _HEEDED_ANNOTATIONS
    if is_koordinators:
        labels, annotations = (
            labels | {names.QUOTA_IS_PARENT},
            annotations | {names.QUOTA_NAMESPACES},
        )
    for key, value in sorted(metadata.labels.items()):
        if _is_for_quotas(key) and key not in labels and (key, value) not in _HARMLESS_LABELS:
            yield f"label {key}"
    for key in sorted(metadata.annotations.keys() - annotations):
        if _is_for_quotas(key):
            yield f"annotation {key}"


def words_in(text: str) -> list[str]:
    if len(text) > MAX_LENGTH:
        return [f"more than {MAX_LENGTH:,} characters"]
    return [it for it in _PUNCTUATION.split(_COMMENT.sub("", text)) if it not in ("", "-")]


def _is_for_quotas(key: str) -> bool:
    return key.startswith((_KOORDINATOR, "gpuslice.io/"))


def _resources_in(text: str) -> dict[str, str]:
    words = words_in(re.sub("[:=]", " ", text))
    entries = dict(zip(words[::2], words[1::2], strict=False))
    if len(words) % 2 or any(name[0].isdigit() and "/" not in name for name in entries):
        raise QuotaError(
            f"{text[:80]!r} is not a list of resources and quantities such as "
            f'"{names.NVIDIA_GPU}: 2, {names.GPU_MEMORY}: 80Gi"'
        )
    if len(entries) < len(words) // 2:
        raise QuotaError("it names a resource twice")
    return entries


def _min_runtime(quota: TeamQuota, text: str, faults: list[Fault]) -> TeamQuota:
    try:
        return replace(quota, min_runtime=parse_min_runtime(text))
    except QuotaError as error:
        faults.append(Fault(str(error), THE_REST))
        return quota


def _idle_timeout(quota: TeamQuota, text: str, faults: list[Fault]) -> TeamQuota:
    try:
        return replace(quota, idle_timeout=parse_idle_timeout(text))
    except UserError as error:
        faults.append(Fault(str(error), THE_REST))
        return quota


def _weight(quota: TeamQuota, text: str, faults: list[Fault]) -> TeamQuota:
    """As in Koordinator, a list of nothing but zeros is no weight."""
    try:
        entries = _resources_in(text)
        reading = read_entries(quota.name, (), entries, {})
        if reading.faults:
            raise QuotaError(reading.faults[0].removeprefix("min of "))
    except QuotaError as error:
        faults.append(Fault(f"annotation {names.SHARED_WEIGHT}: {error}", THE_REST))
        return quota
    if not (reading.quota.min and any(it.strip("0.") for it in entries.values())):
        return quota
    return replace(quota, weight=reading.quota.min)


def _open_to(quota: TeamQuota, text: str, faults: list[Fault]) -> TeamQuota:
    words = words_in(text)
    if wrong := [it for it in words if not (it == ANY_NAMESPACE or is_name(it))]:
        cause = f"annotation {names.OPEN_TO}: {wrong[0][:80]!r} is neither a namespace nor *"
        faults.append(Fault(cause, "the team is open only to the namespaces that can be read"))
    return replace(quota, nameable=True, open_to=frozenset(words).difference(wrong))


def _user_label(quota: TeamQuota, text: str, faults: list[Fault]) -> TeamQuota:
    words = words_in(text)
    return replace(quota, user_label=words[0]) if _is_one_key(words) else quota


def _is_one_key(words: list[str]) -> bool:
    return len(words) == 1 and LABEL_KEY.fullmatch(words[0]) is not None


def _user_max(quota: TeamQuota, text: str, faults: list[Fault]) -> TeamQuota:
    try:
        reading = read_entries(quota.name, (), {}, _resources_in(text))
        causes = [it.removeprefix("max of ") for it in reading.faults]
        if not causes and (reading.quota.ignored or not reading.quota.max):
            others = ", ".join(reading.quota.ignored)[:80]
            causes = [f"it must name only GPU resources, and names {others or 'nothing'}"]
    except QuotaError as error:
        reading, causes = read_entries(quota.name, (), {}, None), [str(error)]
    if not reading.quota.max:
        reading = read_entries(quota.name, (), {}, None)
    if causes:
        closed = "until it is corrected each user's max is 0, so new pods wait"
        faults.append(
            Fault(f"annotation {names.USER_MAX}: {causes[0]}", closed if reading.held else THE_REST)
        )
    if not quota.user_label:
        cause = f"annotation {names.USER_LABEL} must name the pod label that tells users apart"
        faults.append(Fault(cause, "until it does the whole team counts as one user"))
        # No pod has this label.
        quota = replace(quota, user_label=names.USER_LABEL)
    return replace(quota, user_max=reading.quota.max)


_READERS: dict[str, Callable[[TeamQuota, str, list[Fault]], TeamQuota]] = {
    names.MIN_RUNTIME: _min_runtime,
    names.IDLE_TIMEOUT: _idle_timeout,
    names.SHARED_WEIGHT: _weight,
    names.OPEN_TO: _open_to,
    names.USER_LABEL: _user_label,
    names.USER_MAX: _user_max,
}
