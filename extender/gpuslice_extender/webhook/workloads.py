"""The pod templates in a workload.

A warning about a pod goes to the controller that makes it, which nobody reads. So its author gets
the warnings when the workload is applied.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec

from gpuslice.kube.objects import Metadata
from gpuslice.runtime.http import BadRequestError, decode_json
from gpuslice_extender.webhook.kai import fractions
from gpuslice_extender.webhook.kai.translation import WORKLOAD_KEYS, is_ours, speaks_kai
from gpuslice_extender.webhook.misspellings import POD_ANNOTATIONS, POD_LABELS
from gpuslice_extender.webhook.new_pod import NewPod

MAX_TEMPLATES = 10
_TEMPLATE_KEYS = ("template", "leaderTemplate", "workerTemplate")


@dataclass(frozen=True)
class WorkloadTemplate:
    pod: NewPod
    # The object whose `template` it is.
    group: dict[str, Any]


def templates_in(spec: object) -> Iterator[WorkloadTemplate]:
    """A template that is no pod is left for its controller to refuse."""
    pending = [spec]
    while pending:
        value = pending.pop()
        if isinstance(value, list):
            pending += reversed(value)
        elif isinstance(value, dict):
            pods = [pod for key in _TEMPLATE_KEYS if (pod := _pod(value.get(key)))]
            yield from (WorkloadTemplate(pod, value) for pod in pods)
            if not pods:
                pending += reversed(value.values())


def left_on_the_workload(workload: Metadata, pods: list[NewPod]) -> Iterator[str]:
    is_unread = any(map(is_ours, pods)) and not any(map(speaks_kai, pods))
    kais = {*fractions.KEYS, *(WORKLOAD_KEYS if is_unread else ())}
    keys = (POD_ANNOTATIONS | POD_LABELS | kais) & {*workload.annotations, *workload.labels}
    for pod in pods:
        keys -= {*pod.metadata.annotations, *pod.metadata.labels}
    for key in sorted(keys):
        yield f"{key} has no effect on the workload itself; move it to the pod template's metadata"


def _pod(template: object) -> NewPod | None:
    spec = template.get("spec") if isinstance(template, dict) else None
    if not isinstance(spec, dict) or "containers" not in spec:
        return None
    try:
        return decode_json(msgspec.json.encode(template), NewPod)
    except (BadRequestError, RecursionError):
        return None
