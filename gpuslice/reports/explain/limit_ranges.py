"""What a namespace's LimitRanges do to a new pod's containers."""

from collections.abc import Iterator, Sequence

from gpuslice.domain.quantity import Quantity
from gpuslice.kube.api import Json
from gpuslice.kube.limit_ranges import DEFAULTS_ANNOTATION, LimitRange
from gpuslice.kube.objects import Pod
from gpuslice.kube.pod_requests import pod_requests
from gpuslice.kube.pods import containers_of
from gpuslice.kube.resource_quotas import thousandths


def fill_in(pod: Json, ranges: Sequence[LimitRange]) -> None:
    """Add the defaults, and the API server's record of them, which the webhook reads."""
    defaults: dict[str, dict[str, Quantity]] = {"request": {}, "limit": {}}
    for rule in (rule for each in reversed(ranges) for rule in each.for_containers):
        defaults["limit"] |= rule.max | rule.default
        defaults["request"] |= rule.min | rule.max | rule.default | rule.default_request
    record = []
    for key, noun in (("containers", "container"), ("initContainers", "init container")):
        for container in pod["spec"].get(key, ()):
            own = container.setdefault("resources", {})
            # A container's own limit is its request, before any default is.
            own["requests"] = own.setdefault("limits", {}) | own.get("requests", {})
            for side, amounts in defaults.items():
                if added := sorted(amounts.keys() - own[f"{side}s"].keys()):
                    own[f"{side}s"] = amounts | own[f"{side}s"]
                    record.append(f"{', '.join(added)} {side} for {noun} {container.get('name')}")
    if record:
        annotations = pod["metadata"].setdefault("annotations", {})
        annotations[DEFAULTS_ANNOTATION] = f"LimitRanger plugin set: {'; '.join(record)}"


def out_of_range(pod: Pod, ranges: Sequence[LimitRange]) -> Iterator[str]:
    rules = [(each.metadata.name, rule) for each in ranges for rule in each.for_containers]
    for container, _ in containers_of(pod):
        own = container.resources
        for name, rule in rules:
            who = f"container {container.name[:63]!r}: the LimitRange {name}"
            for resource, most in rule.max.items():
                amounts = (own.requests.get(resource, 0), own.limits.get(resource, 0))
                if max(map(thousandths, amounts)) > thousandths(most):
                    yield f"{who} allows at most {most} of {resource}"
            for resource, least in rule.min.items():
                if thousandths(own.requests.get(resource, 0)) < thousandths(least):
                    yield f"{who} requires at least {least} of {resource}"
    yield from _out_of_range_in_all(pod, ranges)


def _out_of_range_in_all(pod: Pod, ranges: Sequence[LimitRange]) -> Iterator[str]:
    """By its requests, which for a GPU are its limits too."""
    for each in ranges:
        for rule in (it for it in each.spec.limits or () if it.type == "Pod"):
            who, requests = f"the LimitRange {each.metadata.name}", pod_requests(pod)
            for resource, most in rule.max.items():
                if requests.get(resource, 0) > thousandths(most):
                    yield f"{who} allows a pod at most {most} of {resource}"
            for resource, least in rule.min.items():
                if requests.get(resource, 0) < thousandths(least):
                    yield f"{who} requires of a pod at least {least} of {resource}"
