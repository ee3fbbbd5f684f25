"""What KAI would read from a pod, its owners and its PodGroup, written on the pod in our words.

No label is overwritten, as a controller disowns a pod that its selector no longer matches.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from gpuslice.domain import names, preemptibility
from gpuslice.domain.gang_topology import KAI_PREFERRED, KAI_REQUIRED
from gpuslice.domain.request import RequestError
from gpuslice.domain.text import is_name
from gpuslice.kube.api import Json
from gpuslice.kube.gangs import named_membership
from gpuslice_extender.webhook.hiding import has_a_card
from gpuslice_extender.webhook.kai import fractions, gangs
from gpuslice_extender.webhook.kai.owners import Owner, top_owner
from gpuslice_extender.webhook.kai.unheeded import POD_GROUP, unheeded_keys
from gpuslice_extender.webhook.new_pod import NewPod, Patch, add, annotate, label_all
from gpuslice_extender.webhook.peers import KAI_SCHEDULERS

_OUTRANKING, QUEUE, RUN_AI_QUEUE = names.TEAM_LABELS
_NODE_POOL = "kai.scheduler/node-pool"
_PRIORITY, _RAY_PRIORITY = "priorityClassName", "ray.io/priority-class-name"
# KAI's chart installs these classes, and removes them with itself.
_STOCK_CLASSES = {"train": 50, "build-preemptible": 75, "build": 100, "inference": 125}
_DEFAULT_CLASSES = {
    ("apps", "Deployment"): "inference",
    ("serving.knative.dev", "Service"): "inference",
    ("kubeflow.org", "Notebook"): "build",
}
_PROTECTED_FROM = 100
_MAX_LABEL_LENGTH = 63
_TOPOLOGY = (KAI_REQUIRED, KAI_PREFERRED)
# What a workload may have in place of its pods.
WORKLOAD_KEYS = frozenset({QUEUE, RUN_AI_QUEUE, preemptibility.KAI_LABEL, *_TOPOLOGY})


@dataclass(frozen=True)
class PriorityClass:
    value: int
    preemption_policy: str = "PreemptLowerPriority"


@dataclass(frozen=True, kw_only=True)
class Surroundings:
    # The nearest first.
    owners: Sequence[Owner] = ()
    # The spec of the PodGroup that the pod names. None if there is none.
    pod_group: Json | None = None
    # Those of `classes_named` that exist.
    classes: Mapping[str, PriorityClass] = field(default_factory=dict)
    # The Queue to which it falls if it names none.
    fallback_queue: str = ""


@dataclass(frozen=True)
class Translated:
    pod: NewPod
    patch: Patch = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def is_taken_over(pod: NewPod) -> bool:
    return pod.spec.scheduler_name in KAI_SCHEDULERS


def is_ours(pod: NewPod, scheduler_name: str = names.SCHEDULER_NAME) -> bool:
    return pod.spec.scheduler_name == scheduler_name or pod.asks_for(names.SLICE_RESOURCES)


def speaks_kai(pod: NewPod, scheduler_name: str = names.SCHEDULER_NAME) -> bool:
    """Whether it is for us to place, and has a sign of KAI. Only then are its owners read."""
    if is_taken_over(pod) or fractions.amount_key(pod.metadata.annotations):
        return True
    keys = (*pod.metadata.labels, *pod.metadata.annotations)
    return is_ours(pod, scheduler_name) and any(
        key in (POD_GROUP, RUN_AI_QUEUE) or key.startswith("kai.scheduler/") for key in keys
    )


def classes_named(pod: NewPod, near: Surroundings) -> list[str]:
    """The first of these that exists is the pod's. The last is the default for its kind."""
    top = _top(pod, near)
    labelled = [top.labels.get(_RAY_PRIORITY), top.labels.get(_PRIORITY)]
    named = [(near.pod_group or {}).get(_PRIORITY), *labelled, pod.metadata.labels.get(_PRIORITY)]
    named.append(pod.spec.priority_class_name)
    stated = [it for it in named if isinstance(it, str) and is_name(it)]
    return [*stated, _DEFAULT_CLASSES.get(top.type, "train")]


def translate(pod: NewPod, near: Surroundings, scheduler_name: str) -> Translated:
    """Raises RequestError to refuse the pod."""
    top, own, spec = _top(pod, near), pod.metadata, pod.spec
    annotations, warnings = _gang(pod, top, near.owners)
    in_a_gang = names.GANG_SIZE in annotations or bool(named_membership(own))
    by_default = is_taken_over(pod) and (in_a_gang or _has_gpu(pod))
    priority, patch, missing = _priority(pod, near, by_default=by_default)
    labels, warnings = _queue(pod, near), warnings + missing
    protected = _stated_protection(top, near)
    if is_taken_over(pod):
        _refuse_as_kai_does(pod)
        spec = replace(spec, scheduler_name=scheduler_name)
        patch += add("/spec/schedulerName", scheduler_name)
        if protected is None and not preemptibility.deciding_label(own.labels):
            protected = priority >= _PROTECTED_FROM
    differs = protected is not None and protected != preemptibility.is_protected(own.labels)
    if differs and names.PREEMPTIBLE not in own.labels:
        labels[names.PREEMPTIBLE] = "false" if protected else "true"
    if POD_GROUP in own.annotations and near.pod_group is None:
        warnings.append(
            f"annotation {POD_GROUP}: there is no such PodGroup yet, so the pod does not get its "
            "queue, priorityClassName or preemptibility; create the PodGroup first"
        )
    warnings += unheeded_keys(top.labels | own.labels, top.annotations | own.annotations)
    patch += label_all(pod, labels) + annotate(pod, annotations)
    metadata = replace(own, labels=own.labels | labels, annotations=own.annotations | annotations)
    return Translated(replace(pod, metadata=metadata, spec=spec), patch, warnings)


def _top(pod: NewPod, near: Surroundings) -> Owner:
    own = Owner(labels=pod.metadata.labels, annotations=pod.metadata.annotations)
    return top_owner(own, near.owners)


def _has_gpu(pod: NewPod) -> bool:
    return bool(fractions.amount_key(pod.metadata.annotations)) or has_a_card(pod)


def _refuse_as_kai_does(pod: NewPod) -> None:
    for reason in fractions.without_an_amount(pod.metadata.annotations):
        raise RequestError(reason)
    key = fractions.amount_key(pod.metadata.annotations)
    if key and pod.asks_for({names.NVIDIA_GPU}):
        raise RequestError(f"annotation {key} cannot be combined with {names.NVIDIA_GPU}; keep one")


def _queue(pod: NewPod, near: Surroundings) -> dict[str, str]:
    own = pod.metadata.labels
    if _OUTRANKING in own:
        return {}
    queue = stated_queue(pod, near) or near.fallback_queue
    has = own.get(QUEUE, own.get(RUN_AI_QUEUE))
    if not queue or queue == has:
        return {}
    if not (is_name(queue) and len(queue) <= _MAX_LABEL_LENGTH):
        raise RequestError(
            f"its queue {queue[:80]!r} is not a name of at most {_MAX_LABEL_LENGTH} characters"
        )
    return {_OUTRANKING if QUEUE in own else QUEUE: queue}


def project_queue(pod: NewPod, near: Surroundings) -> str:
    own = pod.metadata.labels
    project, pool = _top(pod, near).labels.get("project", own.get("project")), own.get(_NODE_POOL)
    return f"{project}-{pool}" if project and pool else project or ""


def stated_queue(pod: NewPod, near: Surroundings) -> str:
    places = (_top(pod, near).labels, pod.metadata.labels)
    labelled = (labels.get(key) for labels in places for key in (QUEUE, RUN_AI_QUEUE))
    return str(next(filter(None, ((near.pod_group or {}).get("queue"), *labelled)), ""))


def _stated_protection(top: Owner, near: Surroundings) -> bool | None:
    key = preemptibility.KAI_LABEL
    protects, _ = known = preemptibility.VALUES[key]
    labelled = (it.labels.get(key) for it in (top, *near.owners))
    stated = ((near.pod_group or {}).get("preemptibility"), *labelled)
    return next((it == protects for it in stated if it in known), None)


def _priority(pod: NewPod, near: Surroundings, *, by_default: bool) -> tuple[int, Patch, list[str]]:
    """Its value in KAI, the steps that give the pod its class, and warnings.

    `by_default` says whether a pod that names no class gets one. With it, a pod that asks for no
    GPU would preempt the cluster's ordinary pods, which KAI never does.
    """
    *stated, default = classes_named(pod, near)
    name = next((it for it in stated if it in near.classes or it in _STOCK_CLASSES), default)
    missing = [
        f"there is no PriorityClass {it}, so it does not set the pod's priority; create it"
        for it in stated[:1]
        if it not in near.classes
    ]
    if name not in stated and not by_default:
        return 0, [], missing
    if (found := near.classes.get(name)) is None:
        return _STOCK_CLASSES[name], [], missing
    # The API server has filled in the last two already, and checks that all three agree.
    fields = {_PRIORITY: name, "priority": found.value, "preemptionPolicy": found.preemption_policy}
    steps = [step for key, value in fields.items() for step in add(f"/spec/{key}", value)]
    return found.value, steps if name != pod.spec.priority_class_name else [], missing


def _gang(pod: NewPod, top: Owner, owners: Sequence[Owner]) -> tuple[dict[str, str], list[str]]:
    """The annotations to add, and warnings."""
    own, warnings = pod.metadata.annotations, []
    added = {it: top.annotations[it] for it in _TOPOLOGY if it in top.annotations and it not in own}
    levels = [it for it in _TOPOLOGY if (own | added).get(it)]
    if top.type[0] == "ray.io":
        warnings += [
            f"annotation {key} cannot be for one of Ray's groups alone; the gang gets one level"
            for key in levels
            if own.get(key, top.annotations.get(key)) != top.annotations.get(key)
        ]
    if named_membership(pod.metadata):
        return added, warnings
    if is_taken_over(pod):
        size = gangs.gang_size(pod.metadata, owners)
        if size := size or (gangs.size_for_topology(top) if levels else ""):
            return added | {names.GANG_SIZE: size}, warnings
        if unsized := gangs.unsized_owner(owners):
            warnings.append(
                f"KAI makes gangs of a {unsized.kind[:63]}, and gpuslice does not; give its pods "
                f"the annotations {names.GANG_NAME} and {names.GANG_SIZE}"
            )
    advice = f"has no effect on a pod that is in no gang; add the annotation {names.GANG_SIZE}"
    return {}, [*warnings, *(f"annotation {key} {advice}" for key in levels)]
