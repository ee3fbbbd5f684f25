"""Tell Ray how many cards a pod has.

KubeRay, and Ray's autoscaler, take the first limit whose name ends in "gpu" for that number.
"""

import re
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass

from gpuslice.domain.request import GpuRequest
from gpuslice.kube.api import Json
from gpuslice_extender.webhook.documents import mapping_at, mappings_at, slice_in, value_at
from gpuslice_extender.webhook.new_pod import NewPod, Patch, add

_IS_RAY_NODE = "ray.io/is-ray-node"
# KubeRay leaves its command here too, for a container that has one of its own.
_COMMAND_VARIABLE = "KUBERAY_GEN_RAY_START_CMD"
_RAY_START = re.compile(r"\bray start\b[^;&|\n]*")
_COUNT = re.compile(r"(?<=--num-gpus[= ])[0-9]{1,20}\b")


def correct_command(pod: NewPod, requests: Mapping[str, GpuRequest]) -> Patch:
    """Lower `ray start --num-gpus` to the cards. With no such flag, Ray counts them itself."""
    # Ray runs in the first container.
    ray = next(iter(pod.spec.containers or ()), None)
    if not (ray and ray.name in requests and _IS_RAY_NODE in pod.metadata.labels):
        return []
    cards, patch = requests[ray.name].count, []

    def lowered(text: str) -> str:
        return _RAY_START.sub(
            lambda start: _COUNT.sub(lambda it: str(min(int(it[0]), cards)), start[0]), text
        )

    for field, words in (("command", ray.command), ("args", ray.args)):
        if words and words != (new := [*map(lowered, words)]):
            patch += add(f"/spec/containers/0/{field}", new)
    for index, variable in enumerate(ray.env):
        if variable.name == _COMMAND_VARIABLE and variable.value != lowered(variable.value):
            patch += add(f"/spec/containers/0/env/{index}/value", lowered(variable.value))
    return patch


@dataclass(frozen=True)
class _Group:
    path: str
    spec: Json

    @property
    def resources(self) -> Json:
        containers = mappings_at(self.spec, "template", "spec", "containers")
        return mapping_at(containers[0], "resources") if containers else {}

    @property
    def cards(self) -> str | None:
        request = slice_in(self.resources, mapping_at(self.spec, "template", "metadata", "labels"))
        return str(request.count) if request else None

    @property
    def place(self) -> tuple[str, str]:
        """Where its count belongs. KubeRay refuses one in rayStartParams beside `resources`."""
        if not (own := mapping_at(self.spec, "resources")):
            return "rayStartParams", "num-gpus"
        return "resources", next((it for it in own if it.lower().endswith("gpu")), "GPU")

    @property
    def stated(self) -> object:
        return value_at(self.spec, *self.place)


def count_for_autoscaler(
    spec: object, stored: object, leave_schedulers: Container[str] = ()
) -> tuple[Patch, list[str]]:
    """The autoscaler reads the RayCluster, and not its pods. `stored` is None for a new one.

    A stored group gets no count while its request stays, as KubeRay may restart it for any change.
    """
    patch: Patch = []
    warnings, before = [], dict(_groups(stored))
    for name, group in _groups(spec) if value_at(spec, "enableInTreeAutoscaling") is True else ():
        old, (field, key), cards = before.get(name), group.place, group.cards
        scheduler = str(value_at(group.spec, "template", "spec", "schedulerName"))
        if cards is None or group.stated == cards or scheduler in leave_schedulers:
            continue
        if old and group.stated is old.stated is None and group.resources == old.resources:
            warnings.append(
                f"Ray's autoscaler miscounts the GPUs of group {name[:63]!r}; "
                f'set its {field}.{key} to "{cards}"'
            )
        # A count that was that of the cards follows them.
        elif group.stated is None or (old and group.stated == old.stated == old.cards):
            patch += add(f"{group.path}/{field}", mapping_at(group.spec, field) | {key: cards})
    return patch, warnings


def _groups(spec: object) -> Iterator[tuple[str, _Group]]:
    yield "headgroup", _Group("/spec/headGroupSpec", mapping_at(spec, "headGroupSpec"))
    for index, group in enumerate(mappings_at(spec, "workerGroupSpecs")):
        yield str(group.get("groupName")), _Group(f"/spec/workerGroupSpecs/{index}", group)
