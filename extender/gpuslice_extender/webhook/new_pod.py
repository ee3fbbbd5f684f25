"""A pod as admission reads it, and the JSON Patch operations that change one."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import msgspec

from gpuslice.domain import names
from gpuslice.domain.node_rules import Taint, Toleration
from gpuslice.domain.quantity import Quantity, QuantityError, parse_quantity
from gpuslice.kube.dra import PodClaim
from gpuslice.kube.objects import Container, Fields, Pod, PodSpec, Resources
from gpuslice_extender.webhook.spellings import GPU_RESOURCES

Patch = list[dict[str, Any]]

GPU_TAINT = Taint(key=names.NVIDIA_GPU, effect="NoSchedule")
STARTING_TAINT = Taint(key=names.STARTUP_TAINT, effect="NoSchedule")


class Variable(Fields):
    name: str = ""
    value: str = ""
    value_from: msgspec.Raw = msgspec.Raw()


class _Named(Fields):
    name: str = ""


class _Mount(_Named):
    mount_path: str = ""


class _HostPath(Fields):
    path: str = ""


class _Volume(_Named):
    host_path: _HostPath | None = None


class _Capabilities(Fields):
    add: list[str] | None = None


class _SecurityContext(Fields):
    privileged: bool | None = None
    capabilities: _Capabilities | None = None


class _Resources(Resources):
    claims: list[_Named] | None = None


class NewContainer(Container):
    resources: _Resources = msgspec.field(default_factory=_Resources)
    security_context: _SecurityContext | None = None
    command: list[str] | None = None
    args: list[str] | None = None
    env: list[Variable] = []
    volume_mounts: list[_Mount] = []


class _NewSpec(PodSpec):
    init_containers: list[NewContainer] | None = None  # type: ignore[assignment]
    containers: list[NewContainer] | None = None  # type: ignore[assignment]
    ephemeral_containers: list[NewContainer] | None = None
    resource_claims: list[PodClaim] | None = None  # type: ignore[assignment]
    tolerations: list[Toleration] | None = None
    volumes: list[_Volume] | None = None
    # Only Kubernetes 1.35 has it.
    workload_ref: Fields | None = None


class NewPod(Pod):
    spec: _NewSpec = msgspec.field(default_factory=_NewSpec)

    def containers(self) -> Iterator[tuple[str, NewContainer]]:
        """Each with its path."""
        for index, container in enumerate(self.spec.init_containers or ()):
            yield f"/spec/initContainers/{index}", container
        for index, container in enumerate(self.spec.containers or ()):
            yield f"/spec/containers/{index}", container

    def debug_containers(self) -> Iterator[tuple[str, NewContainer]]:
        for index, container in enumerate(self.spec.ephemeral_containers or ()):
            yield f"/spec/ephemeralContainers/{index}", container

    def resource_names(self) -> set[str]:
        return {
            name
            for _, container in self.containers()
            for name in (*container.resources.limits, *container.resources.requests)
        }

    def asks_for(self, resources: Collection[str]) -> bool:
        """For more than 0 of any."""
        for _, container in self.containers():
            for name, amount in (container.resources.requests | container.resources.limits).items():
                with suppress(QuantityError):
                    if name in resources and parse_quantity(amount):
                        return True
        return False

    def tolerates(self, taint: Taint) -> bool:
        """Whatever its value."""
        present = self.spec.tolerations or ()
        return any(each.operator == "Exists" and each.tolerates(taint) for each in present)


def add(path: str, value: object) -> Patch:
    return [{"op": "add", "path": path, "value": value}]


def remove(path: str) -> Patch:
    return [{"op": "remove", "path": path}]


def annotation_path(key: str) -> str:
    return f"/metadata/annotations/{key.replace('/', '~1')}"


def annotate(pod: NewPod, annotations: Mapping[str, str]) -> Patch:
    if annotations and not pod.metadata.annotations:
        return add("/metadata/annotations", dict(annotations))
    return [step for key, text in annotations.items() for step in add(annotation_path(key), text)]


def label(pod: NewPod, key: str, value: str) -> Patch:
    if not pod.metadata.labels:
        return add("/metadata/labels", {key: value})
    path = f"/metadata/labels/{key.replace('/', '~1')}"
    return [] if pod.metadata.labels.get(key) == value else add(path, value)


def label_all(pod: NewPod, labels: Mapping[str, str]) -> Patch:
    if labels and not pod.metadata.labels:
        return add("/metadata/labels", dict(labels))
    return [step for key, value in labels.items() for step in label(pod, key, value)]


def tolerate(pod: NewPod, taints: Iterable[Taint]) -> Patch:
    """Kubernetes does this only for a pod that asks for the very resource that the taint names."""
    tolerations = [
        {"key": taint.key, "operator": "Exists", "effect": taint.effect}
        for taint in taints
        if not pod.tolerates(taint)
    ]
    if tolerations and not pod.spec.tolerations:
        return add("/spec/tolerations", tolerations)
    return [step for each in tolerations for step in add("/spec/tolerations/-", each)]


def with_gpu_amounts(resources: _Resources, amounts: Mapping[str, Quantity]) -> _Resources:
    """With these in place of its GPU requests and limits."""
    requests, limits = (
        {name: amount for name, amount in side.items() if name not in GPU_RESOURCES} | {**amounts}
        for side in (resources.requests, resources.limits)
    )
    return _Resources(requests=requests, limits=limits, claims=resources.claims)


def set_resources(path: str, old: _Resources, new: _Resources) -> Patch:
    if not (old.requests or old.limits or old.claims):  # A pod in a file may lack the field.
        return (
            add(f"{path}/resources", {"requests": new.requests, "limits": new.limits})
            if new.limits
            else []
        )
    sides = (("requests", old.requests, new.requests), ("limits", old.limits, new.limits))
    return [
        step
        for side, before, after in sides
        if before != after
        for step in add(f"{path}/resources/{side}", after)
    ]
