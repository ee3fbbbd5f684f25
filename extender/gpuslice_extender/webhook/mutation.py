"""What to change in a new pod, what to warn its author of, or why to refuse it."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice

from msgspec.structs import replace

from gpuslice.domain import names
from gpuslice.domain.demand import Demand
from gpuslice.domain.quantity import QuantityError, parse_quantity
from gpuslice.domain.request import GpuRequest, RequestError
from gpuslice.domain.tokens import Tariff
from gpuslice.kube.autoscalers import NEVER, SCALE_UP_DELAY, speaks_for_itself
from gpuslice.kube.limit_ranges import LimitRange
from gpuslice.kube.pods import demand_of, resources_of
from gpuslice_extender.webhook import gang_members, hiding
from gpuslice_extender.webhook.bypasses import DROPPED_VALUES, refuse_bypasses, unheeded_variables
from gpuslice_extender.webhook.disruption import unheeded_value
from gpuslice_extender.webhook.frameworks import frameworks_of, unheeded_sizing
from gpuslice_extender.webhook.gpu_nodes import GpuNodes
from gpuslice_extender.webhook.kai import limits
from gpuslice_extender.webhook.kai.unheeded import unheeded_keys, unheeded_on_a_slice
from gpuslice_extender.webhook.limit_range import LimitRanges
from gpuslice_extender.webhook.misspellings import (
    ANNOTATION,
    LABEL,
    POD_ANNOTATIONS,
    RESOURCE,
    misspellings,
)
from gpuslice_extender.webhook.new_pod import (
    GPU_TAINT,
    STARTING_TAINT,
    NewPod,
    Patch,
    add,
    annotate,
    annotation_path,
    label,
    remove,
    tolerate,
)
from gpuslice_extender.webhook.offers import checked_offers, unheeded_offers
from gpuslice_extender.webhook.peer_annotations import read_by_koord_scheduler, translate
from gpuslice_extender.webhook.ray import correct_command
from gpuslice_extender.webhook.respelling import Respelling, respell
from gpuslice_extender.webhook.spellings import KOORDINATOR_DEVICES, PARTITION_PREFIXES

DEFAULT_SCHEDULER = "default-scheduler"
MAX_WARNINGS = 12
# With these, the peers' own webhooks leave a pod alone.
_HAMI_OPT_OUT, _VGPU_MANAGER_OPT_OUT = "hami.io/webhook", "vgpu-manager.io/ignore-webhook"
# No new pod may bring these along.
_WRITTEN_BY_US = (
    *(names.ALLOCATION, names.KOORDINATOR_ALLOCATION, names.EVICTING),
    *(names.PROTECTED, names.TEAM, names.DEPARTMENT, names.REPLACES_IDLE),
    *(names.RESIZE, names.RESIZE_REFUSED),
)


@dataclass(frozen=True, kw_only=True)
class Rules:
    scheduler_name: str = names.SCHEDULER_NAME
    # Pods that name one of these are neither changed nor refused.
    leave_schedulers: frozenset[str] = frozenset()
    # Where neither a pod nor its namespace says.
    convert_nvidia_gpu: bool = False
    tariff: Tariff = field(default_factory=Tariff)
    autoscaler: bool = False


@dataclass(frozen=True)
class Mutation:
    demand: Demand = field(default_factory=Demand)
    patch: Patch = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    # Why the pod is left to a peer that is installed.
    left: str = ""


def choice_by_label(labels: Mapping[str, str]) -> bool | None:
    """Whether a pod or a namespace opts in to converting nvidia.com/gpu, or out, or neither."""
    if names.CONVERT_NVIDIA_GPU in labels:
        return labels[names.CONVERT_NVIDIA_GPU] == "true"
    return False if labels.get(_HAMI_OPT_OUT) == "ignore" else None


def own_choice_to_convert(pod: NewPod, rules: Rules) -> bool | None:
    choice = choice_by_label(pod.metadata.labels)
    if choice is None and pod.spec.scheduler_name == rules.scheduler_name != DEFAULT_SCHEDULER:
        return True
    return choice


def mutate(
    pod: NewPod,
    rules: Rules,
    nodes: GpuNodes,
    limit_ranges: Sequence[LimitRange] = (),
    namespace_labels: Mapping[str, str] = {},
    card_claims: Collection[str] | None = (),
) -> Mutation:
    """Raises RequestError to refuse the pod.

    `card_claims` names its claims that are for a card. It is None if its namespace hides no cards.
    """
    metadata, resources = pod.metadata, pod.resource_names()
    in_our_gang = gang_members.is_ours(pod, rules.scheduler_name, namespace_labels)
    choice = own_choice_to_convert(pod, rules)
    choice = choice_by_label(namespace_labels) if choice is None else choice
    # To be sent to our scheduler is to opt in, as naming it is.
    convert = rules.convert_nvidia_gpu or in_our_gang if choice is None else choice
    respelt = respell(pod, LimitRanges(limit_ranges, metadata.annotations), convert=convert)
    _check_tokens(pod, respelt.requests, rules.tariff)
    patch = respelt.patch + correct_command(pod, respelt.requests)
    containers = list(respelt.pod.containers())
    cardless = [] if card_claims is None else hiding.cardless(pod, containers, card_claims)
    partitioned = any(name.startswith(PARTITION_PREFIXES) for name in resources)
    has_stand_in = rules.autoscaler and respelt.requests and not speaks_for_itself(pod)
    if respelt.requests or partitioned:
        # Karpenter launches our nodes only for pods that tolerate their startup taint.
        starting = [STARTING_TAINT] if rules.autoscaler and not has_stand_in else []
        patch += tolerate(pod, [GPU_TAINT, *starting])
        if nodes.runtime_class and not pod.spec.runtime_class_name:
            patch += add("/spec/runtimeClassName", nodes.runtime_class)
    warnings: Iterable[str] = chain(
        misspellings(resources, RESOURCE),
        misspellings(metadata.annotations, ANNOTATION),
        misspellings(metadata.labels, LABEL),
        unheeded_value(metadata.labels),
        respelt.warnings,
    )
    demand = Demand()
    if respelt.requests or in_our_gang:
        gang_members.check_gang(pod)
    if respelt.requests:
        refuse_bypasses(respelt.pod, cardless)
        _refuse_other_devices(resources)
        demand, annotations, unheeded = _translated(respelt, nodes)
        annotations |= checked_offers(metadata, respelt.unreserved_core)
        annotations |= {SCALE_UP_DELAY: NEVER} if has_stand_in else {}
        # An autoscaler puts daemons on its templates too, where no stand-in would then fit.
        if rules.autoscaler and not metadata.is_daemon:
            patch += label(pod, names.HAS_SLICES, "true")
        patch += annotate(pod, annotations) + hiding.show_own_cards(containers, DROPPED_VALUES)
        if pod.spec.scheduler_name != rules.scheduler_name:
            patch += add("/spec/schedulerName", rules.scheduler_name)
        sizing = unheeded_sizing(pod, frameworks_of(pod), respelt.requests)
        warnings = chain(warnings, unheeded, sizing, _about_a_slice_pod(pod, rules))
    else:
        if card_claims is not None:
            hiding.refuse_picked_cards(pod, metadata.annotations.items())
        if names.FRAMEWORKS in metadata.annotations and partitioned:
            warnings = chain(warnings, [f"{names.FRAMEWORKS} has an effect only on a slice"])
        if in_our_gang:
            patch += gang_members.mark(respelt.pod)
            if pod.spec.scheduler_name != rules.scheduler_name:
                patch += add("/spec/schedulerName", rules.scheduler_name)
        if in_our_gang or pod.spec.scheduler_name == rules.scheduler_name:
            _refuse_other_devices(resources)
            demand_of(respelt.pod)  # Refuses what the extender would.
        # Another scheduler may well know what to do with it.
        elif respelt.keeps_nvidia_gpu and pod.spec.scheduler_name in ("", DEFAULT_SCHEDULER):
            warnings = chain(warnings, _how_to_opt_in(pod, nodes.only_slices and choice is None))
    patch += hiding.hide_cards(cardless)
    warnings = chain(warnings, hiding.overruled(cardless))
    for key in _WRITTEN_BY_US:
        if key in metadata.annotations:
            patch += remove(annotation_path(key))
    return Mutation(demand, patch, list(islice(warnings, MAX_WARNINGS)))


def _translated(respelt: Respelling, nodes: GpuNodes) -> tuple[Demand, dict[str, str], list[str]]:
    """The pod's demand, the annotations that state it in our words, and the warnings."""
    pod, requests = respelt.pod, respelt.requests
    several = any(request.count > 1 for request in requests.values())
    translation = translate(pod.metadata.annotations, nodes, several_cards=several)
    ours = translation.annotations | limits.as_ours(pod.metadata.annotations, requests)
    already = [each.name for each in demand_of(pod).containers if each.request.exclusive]
    alone = [
        name
        for name, request in requests.items()
        if request.exclusive or translation.exclusive or name in already
    ]
    if alone != already:
        ours[names.EXCLUSIVE] = ",".join(alone)
    metadata = replace(pod.metadata, annotations=pod.metadata.annotations | ours)
    return demand_of(replace(pod, metadata=metadata)), ours, translation.warnings


def _about_a_slice_pod(pod: NewPod, rules: Rules) -> Iterator[str]:
    metadata, named = pod.metadata, pod.spec.scheduler_name
    if named not in ("", DEFAULT_SCHEDULER, rules.scheduler_name):
        yield (
            f"schedulerName {named[:63]!r} is replaced by {rules.scheduler_name}, which places "
            "GPU slices; the chart's webhook.leaveSchedulers lists those to leave alone"
        )
    for key in (_HAMI_OPT_OUT, _VGPU_MANAGER_OPT_OUT):
        if key in metadata.labels or key in metadata.annotations:
            yield f"{key} has no effect on a pod that asks for a slice; remove it"
    yield from gang_members.unheeded_workload(pod)
    yield from unheeded_variables(pod)
    yield from unheeded_offers(metadata)
    yield from unheeded_on_a_slice(pod)
    yield from unheeded_keys(metadata.labels, metadata.annotations)
    yield from read_by_koord_scheduler(metadata.annotations, ANNOTATION)
    yield from read_by_koord_scheduler(metadata.labels, LABEL)


def _how_to_opt_in(pod: NewPod, likely_to_wait: bool) -> Iterator[str]:
    how = f'label the pod or its namespace {names.CONVERT_NVIDIA_GPU}: "true"'
    if keys := sorted(POD_ANNOTATIONS & pod.metadata.annotations.keys()):
        yield from (f"{key} has no effect on a plain {names.NVIDIA_GPU}; {how}" for key in keys)
    elif likely_to_wait:
        yield (
            f"gpuslice offers no card as {names.NVIDIA_GPU}; to use its cards, {how} "
            '("false" ends this warning)'
        )


def _refuse_other_devices(resources: set[str]) -> None:
    if asked := sorted(KOORDINATOR_DEVICES & resources):
        raise RequestError(
            f"{asked[0]} would get no device, as gpuslice chooses only GPUs; ask for a device "
            "plugin's resource instead, such as rdma/hca_shared_devices_a, or name koord-scheduler "
            "and list that in the chart's webhook.leaveSchedulers"
        )


def _check_tokens(pod: NewPod, requests: Mapping[str, GpuRequest], tariff: Tariff) -> None:
    """Raises RequestError if a container's tokens cannot pay for the share that it asks for."""
    for _, container in pod.containers():
        if (quantity := resources_of(container).get(tariff.resource)) is None:
            continue
        request = requests.get(container.name, GpuRequest(count=0))
        try:
            tokens = int(parse_quantity(quantity))
            reason = tokens and tariff.shortfall(tokens, request.count, request.core)
        except QuantityError as error:
            reason = f"{tariff.resource}: {error}"
        if reason:
            raise RequestError(f"container {container.name[:63]!r}: {reason}")
