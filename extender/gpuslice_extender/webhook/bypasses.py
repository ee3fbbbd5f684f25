"""Ways for a GPU pod to reach cards that it was not given."""

from collections.abc import Container, Iterator

from gpuslice.domain import names
from gpuslice.domain.request import RequestError
from gpuslice_extender.webhook.new_pod import NewContainer, NewPod, Patch, Variable, add, remove

_OUR_VARIABLES = (names.VISIBLE_DEVICES_ENV, names.MEMORY_BYTES_ENV, names.CORE_PERCENT_ENV)
_LIMIT_SWITCHES = ("CUDA_DISABLE_CONTROL", "DISABLE_VGPU_CONTROL")
_DEVICE_LIST_DIRECTORY = "nvidia-container-devices"
# The runtime reads the first, and NVIDIA's NRI plugin the second.
_CDI_PREFIXES = ("cdi.k8s.io/", "nvidia.cdi.k8s.io/")


def refuse_bypasses(pod: NewPod, with_gpu: Container[str]) -> None:
    if pod.spec.node_name:
        raise RequestError(
            "a GPU pod cannot set nodeName, as no slice would be chosen for it; remove nodeName, "
            "and use a nodeSelector on kubernetes.io/hostname to pick the node"
        )
    for key, value in pod.metadata.annotations.items():
        if key.startswith(_CDI_PREFIXES) and ("nvidia.com/" in value or names.CDI_KIND in value):
            raise RequestError(f"annotation {key[:80]!r} picks GPUs by hand; remove it")
    for _, container in pod.containers():
        if override := _override(container, has_gpu=container.name in with_gpu):
            raise RequestError(
                f"container {container.name[:63]!r} {override}, which gpuslice sets; remove it, "
                f"and choose cards with the annotation {names.INCLUDE_UUIDS}"
            )


def hide_other_cards(pod: NewPod, with_gpu: Container[str]) -> Patch:
    """Many charts ask for all cards out of habit, and mean those of the container."""
    patch = []
    for path, container in pod.containers():
        for index, variable in reversed(list(enumerate(container.env))):
            if _shows_all_cards(variable):
                at = f"{path}/env/{index}"
                # Merely dropped, it would give way to the image's own, which is often "all" too.
                patch += remove(at) if container.name in with_gpu else add(f"{at}/value", "void")
    return patch


def unheeded_variables(pod: NewPod) -> Iterator[str]:
    for _, container in pod.containers():
        for variable in container.env:
            who = f"container {container.name[:63]!r}: {variable.name}"
            if _shows_all_cards(variable):
                yield f"{who}=all is dropped, and it sees only the cards that it asks for"
            elif variable.name in _LIMIT_SWITCHES:
                yield f"{who} has no effect here; ask for a whole card to run with no limit"


def _shows_all_cards(variable: Variable) -> bool:
    return (variable.name, variable.value) == (names.VISIBLE_DEVICES_ENV, "all")


def _override(container: NewContainer, *, has_gpu: bool) -> str | None:
    for variable in container.env:
        hides_gpus = variable.value in ("", "none", "void") and not variable.value_from
        harmless = _shows_all_cards(variable) or (hides_gpus and not has_gpu)
        if variable.name in _OUR_VARIABLES and not harmless:
            return f"sets {variable.name}"
    for mount in container.volume_mounts:
        if _DEVICE_LIST_DIRECTORY in mount.mount_path.split("/"):
            return f"mounts the device list in /var/run/{_DEVICE_LIST_DIRECTORY}"
    return None
