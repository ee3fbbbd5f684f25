"""Let a pod's own manifest be applied again.

That puts back what we rewrote, and the API server refuses to change it in a pod. So an update that
means what the pod already has is rewritten as the pod was. Any other is left to be refused.
"""

from collections.abc import Mapping
from contextlib import suppress

from gpuslice.domain import names
from gpuslice.domain.quantity import Quantity
from gpuslice.domain.request import RequestError, normal_form, parse_request
from gpuslice.kube.objects import Container
from gpuslice.kube.pods import resources_of
from gpuslice_extender.webhook.bypasses import DROPPED_VALUES
from gpuslice_extender.webhook.gang_members import is_marked
from gpuslice_extender.webhook.hiding import is_hidden, show_own_cards, visibility
from gpuslice_extender.webhook.kai.translation import is_taken_over
from gpuslice_extender.webhook.new_pod import (
    GPU_TAINT,
    STARTING_TAINT,
    NewPod,
    Patch,
    add,
    remove,
    set_resources,
    tolerate,
    with_gpu_amounts,
)
from gpuslice_extender.webhook.offers import reserved_part
from gpuslice_extender.webhook.spellings import GPU_RESOURCES, read_request


def restore(pod: NewPod, stored: NewPod, scheduler_name: str) -> Patch:
    patch = tolerate(pod, filter(stored.tolerates, (GPU_TAINT, STARTING_TAINT)))
    before = {container.name: _gpu_amounts(container) for _, container in stored.containers()}
    for path, container in pod.containers():
        kept, applied = before.get(container.name, {}), _gpu_amounts(container)
        if applied != kept and _means_the_same(applied, kept, pod.metadata.labels):
            restored = with_gpu_amounts(container.resources, kept)
            patch += set_resources(path, container.resources, restored)
    with_gpu = {name for name, amounts in before.items() if names.GPU_SHARED in amounts}
    is_ours = with_gpu or is_marked(stored) or is_taken_over(pod)
    was_routed = is_ours and stored.spec.scheduler_name == scheduler_name
    if was_routed and is_taken_over(pod) and (kept_class := stored.spec.priority_class_name):
        patch += add("/spec/priorityClassName", kept_class)
    if was_routed and pod.spec.scheduler_name != scheduler_name:
        patch += add("/spec/schedulerName", scheduler_name)
    return patch + restore_visibility(pod, stored)


def restore_visibility(pod: NewPod, stored: NewPod) -> Patch:
    """The variable's place in `env` counts too."""
    patch, before = [], {container.name: container for _, container in stored.containers()}
    for path, container in pod.containers():
        old = before.get(container.name, container)
        kept, applied = visibility(old), visibility(container)
        if not kept:
            patch += show_own_cards([(path, container)], DROPPED_VALUES)
        elif kept != applied and is_hidden(old):
            patch += [] if container.env else add(f"{path}/env", [])
            for index in reversed(applied):
                patch += remove(f"{path}/env/{index}")
            # With other variables added or gone, the update is refused anyway.
            length = len(container.env) - len(applied)
            for count, (index, variable) in enumerate(kept.items()):
                entry = {"name": variable.name, "value": variable.value}
                patch += add(f"{path}/env/{min(index, length + count)}", entry)
    return patch


def _gpu_amounts(container: Container) -> dict[str, Quantity]:
    return {name: each for name, each in resources_of(container).items() if name in GPU_RESOURCES}


def _means_the_same(
    applied: Mapping[str, Quantity], kept: Mapping[str, Quantity], labels: Mapping[str, str]
) -> bool:
    """The manifest's resources come merged with the pod's, so each way to part them is tried."""
    edited = {name: amount for name, amount in applied.items() if kept.get(name) != amount}
    count = {name: amount for name, amount in applied.items() if name == names.GPU_SHARED}
    for written in (edited, edited | count, applied):
        with suppress(RequestError):
            wanted, granted = read_request(written, labels, convert=True), parse_request(kept)
            wanted = wanted and reserved_part(wanted, labels)
            if (wanted and normal_form(wanted)) == (granted and normal_form(granted)):
                # Where nothing was rewritten, a plain nvidia.com/gpu must not be taken for ours.
                return bool(granted) or names.NVIDIA_GPU not in kept
    return False
