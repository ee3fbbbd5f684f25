"""Which gang a pod belongs to, read from our spelling or another scheduler's."""

import re
from collections.abc import Mapping
from enum import Enum, auto

import msgspec
from msgspec import Struct

from gpuslice.domain import names
from gpuslice.domain.gang_topology import (
    NO_LEVELS,
    NO_WISHES,
    Levels,
    Wishes,
    parse_levels,
    parse_required,
)
from gpuslice.domain.gang_unit import (
    LWS_EXCLUSIVE,
    VOLCANO_TASK,
    Controller,
    OwnerKind,
    Unit,
    unit_of,
)
from gpuslice.domain.request import RequestError

MAX_GANG_SIZE = 10_000
MAX_JOINED = 64
# As a gang's size: as many pods as its owner runs.
ALL = "all"
# Written on each member's Binding: the terms under which its gang was bound.
BOUND_UNDER = "gpuslice.io/gang-terms"

SCHEDULER_PLUGINS = "scheduling.x-k8s.io"
KOORDINATOR = "scheduling.sigs.k8s.io"
VOLCANO = "scheduling.volcano.sh"
KAI = "scheduling.run.ai"
KUBERNETES = "scheduling.k8s.io"

JOINED = "gang.scheduling.koordinator.sh/groups"
_KUEUE = "kueue.x-k8s.io/pod-group-name"
# Each key that names a gang, and the API group of the PodGroup that has its minimum.
NAME_LABELS = {
    "scheduling.x-k8s.io/pod-group": SCHEDULER_PLUGINS,
    "pod-group.scheduling.sigs.k8s.io": KOORDINATOR,
    "pod-group.scheduling.sigs.k8s.io/name": KOORDINATOR,
    _KUEUE: "",
}
NAME_ANNOTATIONS = {
    "gang.scheduling.koordinator.sh/name": KOORDINATOR,
    "scheduling.k8s.io/group-name": VOLCANO,
    "scheduling.volcano.sh/group-name": VOLCANO,
    names.GANG_NAME: "",
    "pod-group-name": KAI,
}
SIZE_KEYS = (
    names.GANG_SIZE,
    "gang.scheduling.koordinator.sh/min-available",
    "pod-group.scheduling.sigs.k8s.io/min-available",
    "kueue.x-k8s.io/pod-group-total-count",
)

_NAME = r"[A-Za-z0-9][\w.-]{0,252}"
_NO_CONTROLLER = Controller()


class PodGroup(Struct, frozen=True):
    minimum: int
    joined: frozenset[str] = frozenset()
    # The minimum of each role, by `Membership.task`.
    roles: tuple[tuple[str, int], ...] = ()
    topology: Wishes = NO_WISHES
    generation: int = 0


class Membership(Struct, frozen=True, kw_only=True, cache_hash=True):
    # NAMESPACE/NAME. Members count by this, so the roster adds #ROLE where a role has a minimum.
    name: str
    # Zero leaves it to the PodGroup of that name in `api_group`.
    minimum: int = 0
    api_group: str = ""
    # Whether the owner states the size. A `minimum` then serves only if there is no owner to read.
    whole: bool = False
    # Its role, as a PodGroup names it.
    task: str = ""
    unit: Unit = Unit()
    # Whether the gang is that unit, and not one that the pod names.
    by_unit: bool = False
    # The gangs that start only together with it, itself among them.
    joined: frozenset[str] = frozenset()
    # A node label of which all members must have the same value.
    topology_key: str = ""
    levels: Levels = NO_LEVELS
    # What of those the roster has taken from its PodGroup or its owner.
    inherited: Wishes = NO_WISHES
    # The UID of what would replace the pod.
    controller: str = ""
    # Members that have the same topology key and rule here keep apart. No key means the node.
    apart: tuple[tuple[str, str], ...] = ()
    # Why the gang cannot be read. It then waits.
    error: str = ""

    @property
    def gang(self) -> str:
        return self.name.partition("#")[0]

    @property
    def run(self) -> str:
        return self.unit.run or self.controller

    @property
    def scope(self) -> str:
        """It keeps a Deployment or a JobSet apart from a Job of the same name."""
        kind = self.unit.owner[0] if self.by_unit and self.unit.owner else ""
        return kind if kind in (OwnerKind.DEPLOYMENT, OwnerKind.JOBSET) else ""


def parse_membership(
    namespace: str,
    labels: Mapping[str, str],
    annotations: Mapping[str, str],
    controller: Controller = _NO_CONTROLLER,
    pod_name: str = "",
    pod_group: str = "",
) -> Membership | None:
    """`pod_group` is the pod's spec.schedulingGroup.podGroupName."""
    named = [
        (key, written[key].strip(), api_group)
        for written, keys in ((labels, NAME_LABELS), (annotations, NAME_ANNOTATIONS))
        for key, api_group in keys.items()
        if written.get(key)
    ]
    named += [("spec.schedulingGroup.podGroupName", pod_group, KUBERNETES)] if pod_group else []
    # Kueue's sign for a group whose next pod is made only once the one before it is ready.
    one_by_one = annotations.get("kueue.x-k8s.io/pod-group-fast-admission") == "true"
    if not ((named and not one_by_one) or names.GANG_SIZE in annotations):
        return None
    unit_name, unit = unit_of(namespace, pod_name, labels, annotations, controller)
    key, name, api_group = named[0] if named else (names.GANG_NAME, unit_name, "")
    title = f"{namespace}/{name[:253]}"
    try:
        whole = annotations.get(names.GANG_SIZE, "").strip() == ALL
        if whole:
            minimum = _size_without_owner(unit, controller, annotations)
        else:
            minimum = _stated_minimum({**labels, **annotations})
        is_lws = unit.owner and unit.owner[0] is OwnerKind.LEADER_WORKER_SET
        if key == _KUEUE and is_lws and names.GANG_SIZE not in annotations:
            # Kueue counts workers that may be made only once their leader runs. The owner tells.
            whole, minimum = True, 1
        if not name:
            raise RequestError(f"a pod with no controller needs the annotation {key} too")
        if not re.fullmatch(_NAME, name, re.ASCII):
            raise RequestError(f"{key}: {name[:40]!r} is not a name")
        if not (minimum or api_group or whole):
            size_key = names.GANG_SIZE if key == names.GANG_NAME else SIZE_KEYS[-1]
            raise RequestError(f"{key} needs the annotation {size_key} too")
        task_key = "kai.scheduler/subgroup-name" if api_group == KAI else VOLCANO_TASK
        return Membership(
            name=title,
            minimum=minimum,
            api_group=api_group,
            whole=whole,
            task=(annotations.get(task_key) or labels.get(task_key, "")) if api_group else "",
            unit=unit,
            by_unit=not named or bool(is_lws and key == _KUEUE),
            controller=controller.uid,
            joined=parse_joined(title, annotations),
            topology_key=parse_required(annotations),
            levels=parse_levels(labels, annotations),
        )
    except RequestError as error:
        return Membership(name=title.replace("#", "?"), controller=controller.uid, error=str(error))


def _size_without_owner(unit: Unit, controller: Controller, annotations: Mapping[str, str]) -> int:
    """What the pod itself tells of `all`, or 0."""
    # A template that is only tried out has a controller with no API version.
    if not unit.owner and (controller.api_version or not controller.name):
        owner = f"a {controller.kind[:63]}" if controller.name else "no controller"
        raise RequestError(
            f"{names.GANG_SIZE}: {ALL} cannot take a size from {owner}; write a number of pods"
        )
    return 0 if LWS_EXCLUSIVE in annotations else unit.most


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
                + f", or {ALL}" * (key == names.GANG_SIZE)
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
