"""Ways for a GPU pod to reach cards that it was not given."""

from collections.abc import Iterator

from gpuslice.domain import names
from gpuslice.domain.request import RequestError
from gpuslice_extender.webhook.hiding import (
    Containers,
    asks_for_a_card,
    mounts_device_list,
    picking_annotation,
    shows_no_card,
)
from gpuslice_extender.webhook.new_pod import NewContainer, NewPod

# Many charts ask for all cards out of habit, and mean those of the container.
DROPPED_VALUES = ("all", "void")
_OUR_VARIABLES = (names.VISIBLE_DEVICES_ENV, names.MEMORY_BYTES_ENV, names.CORE_PERCENT_ENV)
_LIMIT_SWITCHES = ("CUDA_DISABLE_CONTROL", "DISABLE_VGPU_CONTROL")


def refuse_bypasses(pod: NewPod, cardless: Containers) -> None:
    if pod.spec.node_name:
        raise RequestError(
            "a GPU pod cannot set nodeName, as no slice would be chosen for it; remove nodeName, "
            "and use a nodeSelector on kubernetes.io/hostname to pick the node"
        )
    if key := picking_annotation(pod.metadata.annotations.items()):
        raise RequestError(f"annotation {key[:80]!r} picks GPUs by hand; remove it")
    with_card = (each for each in pod.containers() if asks_for_a_card(each[1]))
    for _, container in (*with_card, *cardless):
        if override := _override(container):
            raise RequestError(
                f"container {container.name[:63]!r} {override}, which gpuslice sets; remove it, "
                f"and choose cards with the annotation {names.INCLUDE_UUIDS}"
            )


def unheeded_variables(pod: NewPod) -> Iterator[str]:
    for _, container in pod.containers():
        for variable in container.env:
            who = f"container {container.name[:63]!r}: {variable.name}"
            shows_all = (variable.name, variable.value) == (names.VISIBLE_DEVICES_ENV, "all")
            if shows_all and asks_for_a_card(container):
                yield f"{who}=all is dropped, and it sees only the cards that it asks for"
            elif variable.name in _LIMIT_SWITCHES:
                yield (
                    f"{who} at most switches a limit library off; the container must still keep "
                    "to its GPU memory"
                )


def _override(container: NewContainer) -> str | None:
    for variable in container.env:
        if variable.name in _OUR_VARIABLES:
            dropped = (
                variable.name == names.VISIBLE_DEVICES_ENV and variable.value in DROPPED_VALUES
            )
            if not (dropped or (shows_no_card(variable) and not asks_for_a_card(container))):
                return f"sets {variable.name}"
    if mounts_device_list(container):
        return "mounts the device list in /var/run/nvidia-container-devices"
    return None
