"""Rewrite each container's GPU request to the normal form."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from msgspec.structs import replace

from gpuslice.domain import names
from gpuslice.domain.demand import MAX_GPU_CONTAINERS
from gpuslice.domain.quantity import QuantityError, parse_quantity
from gpuslice.domain.request import GpuRequest, RequestError, normal_form, parse_request
from gpuslice.kube.pods import resources_of
from gpuslice_extender.webhook.kai import fractions
from gpuslice_extender.webhook.limit_range import LimitRanges, WrittenAmounts, blame
from gpuslice_extender.webhook.new_pod import (
    NewContainer,
    NewPod,
    Patch,
    set_resources,
    with_gpu_amounts,
)
from gpuslice_extender.webhook.offers import reserved_part
from gpuslice_extender.webhook.spellings import (
    FOREIGN_RESOURCES,
    GPU_RESOURCES,
    HAMI_PRIORITY,
    PARTITION_PREFIXES,
    read_request,
    unheeded_resources,
)


@dataclass
class Respelling:
    pod: NewPod
    # By container.
    requests: dict[str, GpuRequest] = field(default_factory=dict)
    patch: Patch = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    keeps_nvidia_gpu: bool = False
    # The compute that an opportunistic pod's containers ask for, and do not reserve.
    unreserved_core: int = 0


def respell(pod: NewPod, ranges: LimitRanges, *, convert: bool) -> Respelling:
    """Raises RequestError to refuse the pod."""
    spec = replace(
        pod.spec,
        init_containers=[*map(replace, pod.spec.init_containers or ())],
        containers=[*map(replace, pod.spec.containers or ())],
    )
    result, slices = Respelling(replace(pod, spec=spec)), 0
    annotated, result.warnings = _annotated(pod, ranges)
    for path, container in result.pod.containers():
        if annotated and annotated.container == container.name:
            sources = WrittenAmounts({}, ranges.sources(container).zeros, {})
            request: GpuRequest | None = annotated.request
        elif GPU_RESOURCES.isdisjoint(resources_of(container)):
            continue
        else:
            sources, request = _read(container, ranges, pod.metadata.labels, convert=convert)
        asks_nvidia = bool(parse_quantity(sources.asked.get(names.NVIDIA_GPU, 0)))
        old, who = container.resources, f"container {container.name[:63]!r}"
        if request:
            if (slices := slices + 1) > MAX_GPU_CONTAINERS:
                raise RequestError(
                    f"at most {MAX_GPU_CONTAINERS} containers of a pod can ask for a GPU"
                )
            asked, request = request, reserved_part(request, pod.metadata.labels)
            result.unreserved_core += asked.core - request.core
            amounts = sources.zeros | normal_form(request)
            ranges.check(container.name, amounts)
            container.resources = with_gpu_amounts(old, amounts)
            result.requests[container.name] = request
            if sources.defaults and sources.defaults.keys() == sources.asked.keys():
                result.warnings.append(f"{who} gets a slice by default{blame(sources.defaults)}")
        elif HAMI_PRIORITY in sources.asked:
            container.resources = with_gpu_amounts(old, sources.zeros)
        else:
            result.keeps_nvidia_gpu |= asks_nvidia
        result.patch += set_resources(path, old, container.resources)
        result.warnings += [f"{who}: {each}" for each in unheeded_resources(sources.asked, request)]
    return result


def _annotated(pod: NewPod, ranges: LimitRanges) -> tuple[fractions.Annotated | None, list[str]]:
    """KAI's request, unless the pod asks by its resources, as it does once we have respelt it."""
    if not (key := fractions.amount_key(pod.metadata.annotations)):
        return None, list(fractions.without_an_amount(pod.metadata.annotations))
    try:
        sources = {it.name: ranges.sources(it) for _, it in pod.containers()}
    except QuantityError as error:
        raise RequestError(str(error)) from None
    own = {name: it.asked for name, it in sources.items() if it.asked.keys() - it.defaults.keys()}
    if not (own or any(name.startswith(PARTITION_PREFIXES) for name in pod.resource_names())):
        annotated = fractions.annotated_request(pod)
        return annotated, list(annotated.warnings if annotated else ())
    if key.endswith(".limit"):
        return None, []
    with suppress(RequestError):
        it = fractions.annotated_request(pod)
        if it and parse_request(own.get(it.container, {})) == it.request:
            return None, []
    return None, [f"annotation {key} has no effect beside a GPU in resources; remove one"]


def _read(
    container: NewContainer, ranges: LimitRanges, labels: Mapping[str, str], *, convert: bool
) -> tuple[WrittenAmounts, GpuRequest | None]:
    sources = WrittenAmounts({}, {}, {})
    try:
        sources = ranges.sources(container)
        request = read_request(sources.asked, labels, convert=convert)
        named = sorted((names.SLICE_RESOURCES | FOREIGN_RESOURCES) & sources.asked.keys())
        if request is None and named:
            raise RequestError(f"{named[0]}: 0 asks for nothing; remove it or write more than 0")
        for name, amount in sources.asked.items() if request else ():
            if not ranges.is_default(container.name, "request", name) and parse_quantity(
                container.resources.requests.get(name, amount)
            ) != parse_quantity(amount):
                raise RequestError(f"{name}: the request and the limit differ; set only the limit")
    except (RequestError, QuantityError) as error:
        cause = blame(sources.defaults) if sources.defaults else ""
        raise RequestError(f"container {container.name[:63]!r}: {error}{cause}") from None
    return sources, request
