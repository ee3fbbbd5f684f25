"""Which gang a pod belongs to, read from our spelling or another scheduler's."""

import re
from collections.abc import Mapping
from enum import Enum, auto

import msgspec
from msgspec import Struct

from gpuslice.domain import names
from gpuslice.domain.gang_topology import NO_LEVELS, Levels, parse_levels, parse_required
from gpuslice.domain.request import RequestError

MAX_GANG_SIZE = 10_000
MAX_JOINED = 64

SCHEDULER_PLUGINS = "scheduling.x-k8s.io"
KOORDINATOR = "scheduling.sigs.k8s.io"
VOLCANO = "scheduling.volcano.sh"

JOINED = "gang.scheduling.koordinator.sh/groups"
# Each key that names a gang, and the API group of the PodGroup that has its minimum.
NAME_LABELS = {
    "scheduling.x-k8s.io/pod-group": SCHEDULER_PLUGINS,
    "pod-group.scheduling.sigs.k8s.io": KOORDINATOR,
    "pod-group.scheduling.sigs.k8s.io/name": KOORDINATOR,
    "kueue.x-k8s.io/pod-group-name": "",
}
NAME_ANNOTATIONS = {
    "gang.scheduling.koordinator.sh/name": KOORDINATOR,
    "scheduling.k8s.io/group-name": VOLCANO,
    "scheduling.volcano.sh/group-name": VOLCANO,
    names.GANG_NAME: "",
}
SIZE_KEYS = (
    names.GANG_SIZE,
    "gang.scheduling.koordinator.sh/min-available",
    "pod-group.scheduling.sigs.k8s.io/min-available",
    "kueue.x-k8s.io/pod-group-total-count",
)

_NAME = r"[A-Za-z0-9][\w.-]{0,252}"


class PodGroup(Struct, frozen=True):
    minimum: int
    joined: frozenset[str] = frozenset()


class Membership(Struct, frozen=True, kw_only=True, cache_hash=True):
    # NAMESPACE/NAME.
    name: str
    # Zero leaves it to the PodGroup of that name in `api_group`.
    minimum: int = 0
    api_group: str = ""
    # The gangs that start only together with it, itself among them.
    joined: frozenset[str] = frozenset()
    # A node label of which all members must have the same value.
    topology_key: str = ""
    levels: Levels = NO_LEVELS
    # The UID of what would replace the pod.
    controller: str = ""
    # Members that have the same topology key and rule here keep apart. No key means the node.
    apart: tuple[tuple[str, str], ...] = ()
    # Why the gang cannot be read. It then waits.
    error: str = ""


def parse_membership(
    namespace: str,
    labels: Mapping[str, str],
    annotations: Mapping[str, str],
    controller_name: str = "",
) -> Membership | None:
    named = [
        (key, written[key].strip(), api_group)
        for written, keys in ((labels, NAME_LABELS), (annotations, NAME_ANNOTATIONS))
        for key, api_group in keys.items()
        if written.get(key)
    ]
    # Kueue's sign for a group whose next pod is made only once the one before it is ready.
    one_by_one = annotations.get("kueue.x-k8s.io/pod-group-fast-admission") == "true"
    if not ((named and not one_by_one) or names.GANG_SIZE in annotations):
        return None
    key, name, api_group = named[0] if named else (names.GANG_NAME, controller_name, "")
    title = f"{namespace}/{name[:253]}"
    try:
        minimum = _stated_minimum({**labels, **annotations})
        if not name:
            raise RequestError(f"a pod with no controller needs the annotation {key} too")
        if not re.fullmatch(_NAME, name, re.ASCII):
            raise RequestError(f"{key}: {name[:40]!r} is not a name")
        if not (minimum or api_group):
            size_key = names.GANG_SIZE if key == names.GANG_NAME else SIZE_KEYS[-1]
            raise RequestError(f"{key} needs the annotation {size_key} too")
        return Membership(
            name=title,
            minimum=minimum,
            api_group=api_group,
            joined=parse_joined(title, annotations),
            topology_key=parse_required(annotations),
            levels=parse_levels(labels, annotations),
        )
    except RequestError as error:
        return Membership(name=title, error=str(error))


def parse_joined(name: str, annotations: Mapping[str, str]) -> frozenset[str]:
    text = annotations.get(JOINED, "").strip()
    try:
        joined = frozenset(msgspec.json.decode(text or "[]", type=list[str]))
        readable = all(re.fullmatch(f"{_NAME}/{_NAME}", each, re.ASCII) for each in joined)
    except (msgspec.DecodeError, UnicodeError):
        readable = False
    if not readable or len(joined) > MAX_JOINED:
        raise RequestError(
            f"annotation {JOINED}: write JSON such as "
            f'["NAMESPACE/NAME"], with at most {MAX_JOINED} gangs'
        )
    return joined and joined | {name}


def _stated_minimum(written: Mapping[str, str]) -> int:
    for key in filter(written.__contains__, SIZE_KEYS):
        text = written[key].strip()
        if not (re.fullmatch("[0-9]{1,9}", text) and 1 <= int(text) <= MAX_GANG_SIZE):
            raise RequestError(
                f"{key}: {text[:40]!r} is not a number of pods from 1 to {MAX_GANG_SIZE:,}"
            )
        return int(text)
    return 0


class Wait(Enum):
    UNREADABLE = auto()
    POD_GROUP = auto()
    MEMBERS = auto()
    TEAM_MAX = auto()
    ROOM = auto()
    TURN = auto()
    FAILED_TURN = auto()


class Holdup(Struct, frozen=True):
    """Why a gang waits. The sentence has no count that changes with each member."""

    wait: Wait
    detail: str = ""

    def __str__(self) -> str:
        return {
            Wait.UNREADABLE: "{}",
            Wait.POD_GROUP: "there is no {}",
            Wait.MEMBERS: "it has fewer than {} members",
            Wait.TEAM_MAX: "with all of it, {}",
            Wait.ROOM: "there is no room for all {} members at once",
            Wait.TURN: "its turn is about to come",
            Wait.FAILED_TURN: "{}, and it will be tried again",
        }[self.wait].format(self.detail)
