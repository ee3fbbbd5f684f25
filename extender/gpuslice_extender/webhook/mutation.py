"""What to change in a new pod, or why to refuse it."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec

from gpuslice.domain import names
from gpuslice.domain.demand import Demand
from gpuslice.domain.node_rules import Taint, Toleration
from gpuslice.domain.quantity import Quantity, QuantityError, parse_quantity
from gpuslice.domain.request import GpuRequest, RequestError, normal_form, parse_request
from gpuslice.domain.tokens import Tariff
from gpuslice.kube.objects import Container, Fields, Pod, PodSpec, Resources
from gpuslice.kube.pods import demand_of, resources_of
from gpuslice_extender.webhook.spellings import (
    FOREIGN_RESOURCES,
    foreign_request,
    translated_annotations,
    unheeded_annotations,
)

DEFAULT_SCHEDULER = "default-scheduler"
_OUR_RESOURCES = names.SLICE_RESOURCES | FOREIGN_RESOURCES | {names.NVIDIA_GPU}
_OUR_VARIABLES = (names.VISIBLE_DEVICES_ENV, names.MEMORY_BYTES_ENV, names.CORE_PERCENT_ENV)
_DEVICE_LIST_DIRECTORY = "/run/nvidia-container-devices"
# The runtime reads the first, and NVIDIA's NRI plugin the second.
_CDI_PREFIXES = ("cdi.k8s.io/", "nvidia.cdi.k8s.io/")
# MIG instances, MPS shares and renamed replicas. Any scheduler can place those.
_PARTITION_PREFIXES = ("nvidia.com/mig-", "nvidia.com/gpu-", "nvidia.com/gpu.")
_GPU_TAINT = Taint(key=names.NVIDIA_GPU, effect="NoSchedule")


class _Variable(Fields):
    name: str = ""
    value: str = ""
    value_from: msgspec.Raw = msgspec.Raw()


class _Mount(Fields):
    mount_path: str = ""


class _NewContainer(Container):
    env: list[_Variable] = []
    volume_mounts: list[_Mount] = []


class _NewSpec(PodSpec):
    init_containers: list[_NewContainer] | None = None  # type: ignore[assignment]
    containers: list[_NewContainer] | None = None  # type: ignore[assignment]
    tolerations: list[Toleration] | None = None


class NewPod(Pod):
    """A pod with the fields that only admission reads."""

    spec: _NewSpec = msgspec.field(default_factory=_NewSpec)


@dataclass(frozen=True)
class Mutation:
    demand: Demand
    patch: list[dict[str, Any]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    # Whether nvidia.com/gpu was taken out of the pod, so that a quota on it sees nothing.
    converted: bool = False


def asks_for_nvidia_gpu(pod: NewPod) -> bool:
    return any(names.NVIDIA_GPU in resources_of(container) for _, container in _containers(pod))


def own_choice_to_convert(pod: NewPod, scheduler_name: str) -> bool | None:
    """Whether the pod opts in to or out of converting nvidia.com/gpu. None: ask its namespace."""
    label = pod.metadata.labels.get(names.CONVERT_NVIDIA_GPU)
    if label is not None:
        return label == "true"
    return True if pod.spec.scheduler_name == scheduler_name != DEFAULT_SCHEDULER else None


def mutate(
    pod: NewPod, scheduler_name: str, runtime_class: str, *, convert_nvidia_gpu: bool
) -> Mutation:
    """Raises RequestError to refuse the pod. `runtime_class` is empty if no node needs one."""
    patch = [
        {"op": "remove", "path": _annotation_path(key)}
        for key in (names.ALLOCATION, names.KOORDINATOR_ALLOCATION)
        if key in pod.metadata.annotations
    ]
    normalised = copy.deepcopy(pod)
    for path, container in _containers(normalised):
        if request := _request(container, convert_nvidia_gpu):
            patch += _normalise(path, container, request)
    translated = translated_annotations(pod.metadata.annotations)
    normalised.metadata.annotations |= translated
    demand = demand_of(normalised) if _wants_us(normalised, scheduler_name) else Demand()
    if demand.containers or _asks_for_partition(pod):
        patch += _tolerate_gpu_nodes(pod.spec.tolerations)
        if runtime_class and not pod.spec.runtime_class_name:
            patch.append({"op": "add", "path": "/spec/runtimeClassName", "value": runtime_class})
    if not demand.containers:
        return Mutation(demand, patch)

    _refuse_bypasses(pod, demand)
    patch += [
        {"op": "add", "path": _annotation_path(key), "value": value}
        for key, value in translated.items()
    ]
    warnings = unheeded_annotations(pod.metadata.annotations)
    if pod.spec.scheduler_name != scheduler_name:
        patch.append({"op": "add", "path": "/spec/schedulerName", "value": scheduler_name})
        if pod.spec.scheduler_name not in ("", DEFAULT_SCHEDULER):
            warnings.append(f"schedulerName is now {scheduler_name}, which places GPU slices")
    converted = convert_nvidia_gpu or asks_for_nvidia_gpu(pod) != asks_for_nvidia_gpu(normalised)
    return Mutation(demand, patch, warnings, converted)


def check_tokens(pod: NewPod, demand: Demand, tariff: Tariff) -> None:
    """Raises RequestError if a container's tokens cannot pay for the share that it asks for."""
    requests = {container.name: container.request for container in demand.containers}
    for _, container in _containers(pod):
        request = requests.get(container.name, GpuRequest(count=0))
        try:
            tokens = int(parse_quantity(resources_of(container).get(tariff.resource, 0)))
            reason = tokens and tariff.shortfall(tokens, request.count, request.core)
        except QuantityError as error:
            reason = f"{tariff.resource}: {error}"
        if reason:
            raise RequestError(f"container {container.name[:63]!r}: {reason}")


def _asks_for_partition(pod: NewPod) -> bool:
    asked = (name for _, container in _containers(pod) for name in resources_of(container))
    return any(name.startswith(_PARTITION_PREFIXES) for name in asked)


def _tolerate_gpu_nodes(present: list[Toleration] | None) -> list[dict[str, Any]]:
    """Kubernetes does this only for a pod that asks for the very resource that the taint names."""
    if any(each.operator == "Exists" and each.tolerates(_GPU_TAINT) for each in present or ()):
        return []
    toleration = {"key": _GPU_TAINT.key, "operator": "Exists", "effect": _GPU_TAINT.effect}
    if present:
        return [{"op": "add", "path": "/spec/tolerations/-", "value": toleration}]
    return [{"op": "add", "path": "/spec/tolerations", "value": [toleration]}]


def _annotation_path(key: str) -> str:
    return f"/metadata/annotations/{key.replace('/', '~1')}"


def _containers(pod: NewPod) -> Iterator[tuple[str, _NewContainer]]:
    for index, container in enumerate(pod.spec.init_containers or ()):
        yield f"/spec/initContainers/{index}", container
    for index, container in enumerate(pod.spec.containers or ()):
        yield f"/spec/containers/{index}", container


def _wants_us(pod: NewPod, scheduler_name: str) -> bool:
    return pod.spec.scheduler_name == scheduler_name or any(
        names.GPU_SHARED in container.resources.limits for _, container in _containers(pod)
    )


def _request(container: Container, convert_nvidia_gpu: bool) -> GpuRequest | None:
    resources = resources_of(container)
    named = sorted((names.SLICE_RESOURCES | FOREIGN_RESOURCES) & resources.keys())
    if not named and not convert_nvidia_gpu:
        return None
    try:
        request = foreign_request(resources) or parse_request(
            resources, convert_nvidia_gpu=convert_nvidia_gpu
        )
        if request is None and named:
            raise RequestError(f"{named[0]}: 0 asks for nothing; remove it or write more than 0")
        for name in _OUR_RESOURCES & container.resources.requests.keys():
            if parse_quantity(container.resources.requests[name]) != parse_quantity(
                resources[name]
            ):
                raise RequestError(f"{name}: the request and the limit differ; set only the limit")
    except (RequestError, QuantityError) as error:
        raise RequestError(f"container {container.name[:63]!r}: {error}") from None
    return request


def _normalise(path: str, container: Container, request: GpuRequest) -> list[dict[str, Any]]:
    def rewritten(amounts: dict[str, Quantity]) -> dict[str, Quantity]:
        others = {name: amount for name, amount in amounts.items() if name not in _OUR_RESOURCES}
        return {**others, **normal_form(request)}

    old = container.resources
    new = container.resources = Resources(
        requests=rewritten(old.requests), limits=rewritten(old.limits)
    )
    sides = (("requests", old.requests, new.requests), ("limits", old.limits, new.limits))
    return [
        {"op": "add", "path": f"{path}/resources/{side}", "value": after}
        for side, before, after in sides
        if before != after
    ]


def _refuse_bypasses(pod: NewPod, demand: Demand) -> None:
    if pod.spec.node_name:
        raise RequestError(
            "a GPU pod cannot set nodeName, as no slice would be chosen for it; remove nodeName, "
            "and use a nodeSelector on kubernetes.io/hostname to pick the node"
        )
    for key, value in pod.metadata.annotations.items():
        if key.startswith(_CDI_PREFIXES) and ("nvidia.com/" in value or names.CDI_KIND in value):
            raise RequestError(f"annotation {key[:80]} picks GPUs by hand; remove it")
    with_gpu = {container.name for container in demand.containers}
    for _, container in _containers(pod):
        if override := _override(container, has_gpu=container.name in with_gpu):
            raise RequestError(
                f"container {container.name[:63]!r} {override}, which gpuslice sets; remove it, "
                f"and choose cards with the annotation {names.INCLUDE_UUIDS}"
            )


def _override(container: _NewContainer, *, has_gpu: bool) -> str | None:
    for variable in container.env:
        hides_gpus = variable.value in ("", "none", "void") and not variable.value_from
        if variable.name in _OUR_VARIABLES and (has_gpu or not hides_gpus):
            return f"sets {variable.name}"
    for mount in container.volume_mounts:
        if _DEVICE_LIST_DIRECTORY.rpartition("/")[2] in mount.mount_path.split("/"):
            return f"mounts the device list in /var{_DEVICE_LIST_DIRECTORY}"
    return None
