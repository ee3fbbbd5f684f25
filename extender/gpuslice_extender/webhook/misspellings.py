"""Keys that were meant for us or a peer, but are misspelt or in the wrong place."""

import re
from collections.abc import Iterable, Iterator
from difflib import SequenceMatcher, get_close_matches
from functools import lru_cache
from itertools import islice

from gpuslice.domain import names
from gpuslice.domain.gang_topology import PREFERRED_TOPOLOGY
from gpuslice.domain.preemptibility import KOORDINATOR_LABEL
from gpuslice_extender.webhook.hiding import HIDE_CARDS
from gpuslice_extender.webhook.kai import fractions
from gpuslice_extender.webhook.peer_annotations import PEER_ANNOTATIONS
from gpuslice_extender.webhook.spellings import ALIYUN_COUNT, GPU_RESOURCES, KOORDINATOR_DEVICES

RESOURCE, LABEL, ANNOTATION = "resource", "label", "annotation"
_ON_NAMESPACE, _ON_QUOTA = "namespace", "quota"
# Of each of those, only this many are looked at.
MAX_KEYS = 200
_MAX_KEY_LENGTH = 317

POD_ANNOTATIONS = PEER_ANNOTATIONS | {
    names.INCLUDE_MODELS,
    names.EXCLUDE_MODELS,
    names.INCLUDE_UUIDS,
    names.EXCLUDE_UUIDS,
    names.NODE_POLICY,
    names.CARD_POLICY,
    names.EXCLUSIVE,
    names.ALLOCATE_HINT,
    names.GANG_SIZE,
    names.GANG_NAME,
    names.GANG_TOPOLOGY,
    PREFERRED_TOPOLOGY,
    names.FRAMEWORKS,
    names.IDLE_TIMEOUT,
    names.OPPORTUNISTIC_CORE,
    names.MEMORY_LIMIT,
}
POD_LABELS = frozenset(
    {
        names.CONVERT_NVIDIA_GPU,
        names.ISOLATION_PROVIDER,
        names.MOVABLE,
        names.PREEMPTIBLE,
        names.OPPORTUNISTIC,
        ALIYUN_COUNT,
        names.TEAM_LABELS[0],
        KOORDINATOR_LABEL,
    }
)
_PLACES = (
    dict.fromkeys(sorted(GPU_RESOURCES | KOORDINATOR_DEVICES), RESOURCE)
    | dict.fromkeys(sorted(POD_LABELS), LABEL)
    | dict.fromkeys(sorted(POD_ANNOTATIONS), ANNOTATION)
    | {names.QUOTA_EXEMPT: _ON_NAMESPACE, HIDE_CARDS: _ON_NAMESPACE, names.MIN_RUNTIME: _ON_QUOTA}
)
_HOMES = {
    RESOURCE: "a container's resources.limits",
    LABEL: "the pod's labels",
    ANNOTATION: "the pod's annotations",
    _ON_NAMESPACE: "the namespace's labels",
    _ON_QUOTA: "the annotations of the team's ElasticQuota",
}
_HOW_TO_ASK = f"a slice is asked for with limits such as {names.GPU_MEMORY}: 8Gi"
_DOMAINS = sorted({key.partition("/")[0] for key in _PLACES})
# What we, the peers and NVIDIA's plugin write themselves.
_RIGHT_AS_IT_IS = re.compile(
    r"gpuslice\.io/(allocation|enforcement|retry|gang-member|move-to|move-refused|moved-from)"
    r"|gpuslice\.io/(has-slices|protected|evicting|team|department|replaces-idle)"
    r"|.*/device-allocated|koordinator\.sh/priority|hami\.io/vgpu-(node|time|devices-.*|mig-.*)|nvidia\.com/(mig-.*|gpu\..*|gpu-\d+gb)"
    r"|gpuslice\.io/(resize|resize-refused)"
    r"|nvidia\.com/container\..*\.gpu-memory\.(request|limit)"
)
# Other projects' shares of a card, which no node of ours offers.
_UNREAD_SHARES = re.compile(
    r"volcano\.sh/v?gpu-.*|tencent\.com/vcuda-.*|tke\.cloud\.tencent\.com/qgpu-.*"
)


def misspellings(keys: Iterable[str], place: str) -> Iterator[str]:
    for key in islice(sorted(keys), MAX_KEYS):
        if len(key) <= _MAX_KEY_LENGTH and (advice := _advice(key, place)):
            yield f"{place} {key[:80]!r} means nothing to gpuslice; {advice}"


@lru_cache(maxsize=4096)
def _advice(key: str, place: str) -> str:
    if _PLACES.get(key) == place or _RIGHT_AS_IT_IS.fullmatch(key):
        return ""
    if key in _PLACES:
        return f"move it to {_HOMES[_PLACES[key]]}"
    if key in fractions.KEYS:
        return "" if place == ANNOTATION else f"move it to {_HOMES[ANNOTATION]}"
    if place == ANNOTATION and (close := get_close_matches(key.lower(), fractions.KEYS, 1, 0.85)):
        return f"did you mean {close[0]}?"
    if place == RESOURCE and _UNREAD_SHARES.fullmatch(key):
        return _HOW_TO_ASK
    if meant := _nearest(key, place):
        home = "" if _PLACES[meant] == place else f", in {_HOMES[_PLACES[meant]]}"
        return f"did you mean {meant}{home}?"
    if key.startswith("gpuslice.io/") or (place, key[:18]) == (RESOURCE, "koordinator.sh/gpu"):
        return _HOW_TO_ASK
    return ""


def _nearest(key: str, place: str) -> str:
    domain, _, name = key.lower().rpartition("/")
    if not get_close_matches(domain, _DOMAINS, 1, 0.8):
        return ""
    # Kubernetes' own keys are many, and only its old GPU resources are ours.
    if domain.endswith("kubernetes.io") and not name.startswith("gpu"):
        return ""
    scored = []
    for known, home in _PLACES.items():
        known_domain, _, known_name = known.partition("/")
        likeness = SequenceMatcher(None, _letters(name), _letters(known_name)).ratio()
        # vgpu-manager's names are a letter from the others', and the rarer.
        likeness -= 0.1 * (known_name[0] == "v" != name[:1])
        if likeness >= 0.8 and known not in names.RESOURCE_ALIASES:
            # A key in the author's own dialect is the likelier one.
            scored.append((home == place, likeness + (domain == known_domain) / 4, known))
    return max(scored)[-1] if scored else ""


def _letters(name: str) -> str:
    return re.sub("[^a-z0-9]", "", name)
