"""Keep every card from a container that asks for none.

NVIDIA's runtime gives a container the cards that its NVIDIA_VISIBLE_DEVICES names, and CUDA images
name them all. A value in the container's `env` outranks the image's and any from `envFrom`. It also
outranks a device plugin's, so a container that asks for a card must not have one.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress

from gpuslice.domain import names
from gpuslice.domain.quantity import QuantityError, parse_quantity
from gpuslice.domain.request import RequestError
from gpuslice.kube.dra import ClaimSpec
from gpuslice.kube.pods import resources_of
from gpuslice_extender.webhook.new_pod import NewContainer, NewPod, Patch, Variable, add, remove

# A label of namespaces.
HIDE_CARDS = "gpuslice.io/hide-cards"
_EXEMPTION = f'to exempt its namespace, label that {HIDE_CARDS}: "false"'
_VOID = {"name": names.VISIBLE_DEVICES_ENV, "value": "void"}
# NVIDIA's plugin can give its cards any name under nvidia.com, where its NICs are too.
_CARD_RESOURCE = re.compile(r"(?i)gpu|cuda|^nvidia\.com/(?!.*(hostdev|mlnx|rdma|sriov))")
_CARD_CLASS = re.compile(r"gpu|mig")
# What the toolkit takes for privileged.
_PRIVILEGES = frozenset({"SYS_ADMIN", "CAP_SYS_ADMIN", "ALL"})
# NVIDIA's device plugin is not privileged, and finds its cards by the variable.
_KUBELET_SOCKETS = frozenset({"device-plugins", "pod-resources"})
_DEVICE_LIST_DIRECTORY = "nvidia-container-devices"
# The runtime reads the first, and NVIDIA's NRI plugin the second.
_CDI_PREFIXES = ("cdi.k8s.io/", "nvidia.cdi.k8s.io/")

# Containers, each with its path.
Containers = Iterable[tuple[str, NewContainer]]


def is_exempt(namespace: str, labels: Mapping[str, str]) -> bool:
    """The chart's namespaceSelector says the same."""
    return namespace == "kube-system" or labels.get(HIDE_CARDS) == "false"


def asks_for_a_card(container: NewContainer) -> bool:
    """Of ours, or of any other device plugin."""
    for name, amount in resources_of(container).items():
        with suppress(QuantityError):
            if _CARD_RESOURCE.search(name) and parse_quantity(amount):
                return True
    return False


def has_a_card(pod: NewPod) -> bool:
    return any(asks_for_a_card(container) for _, container in pod.containers())


def claims_a_card(spec: ClaimSpec) -> bool:
    """A wrong "no" costs nothing: a claim's devices come by CDI, whatever the variable says."""
    return any(_CARD_CLASS.search(it.device_class_name) for some in spec.choices for it in some)


def cardless(
    pod: NewPod, containers: Containers, card_claims: Collection[str] = ()
) -> list[tuple[str, NewContainer]]:
    """Those that must see no card. `card_claims` names the pod's claims that are for one."""
    # Anyone can write the label, but whoever may run a privileged container needs no exemption.
    by_operator = pod.metadata.labels.get("app.kubernetes.io/managed-by") == "gpu-operator"
    if by_operator and _serves_the_node(pod):
        return []
    sockets = _socket_volumes(pod)
    return [
        (path, container)
        for path, container in containers
        if not (_is_trusted(container, sockets) or asks_for_a_card(container))
        if not any(claim.name in card_claims for claim in container.resources.claims or ())
    ]


def is_hidden(container: NewContainer) -> bool:
    variables = visibility(container).values()
    return bool(variables) and all(map(shows_no_card, variables))


def hide_cards(containers: Containers) -> Patch:
    """Raises RequestError for a container that picks cards in a way that no variable undoes."""
    patch = []
    for path, container in containers:
        if mounts_device_list(container):
            raise RequestError(
                f"container {container.name[:63]!r} asks for no GPU, but mounts the device list in "
                f"/var/run/{_DEVICE_LIST_DIRECTORY}; ask for a slice, or {_EXEMPTION}"
            )
        variables = visibility(container)
        if not container.env:
            patch += add(f"{path}/env", [_VOID])
        elif not variables:
            patch += add(f"{path}/env/-", _VOID)
        for index, variable in variables.items():
            if not shows_no_card(variable):
                patch += remove(f"{path}/env/{index}") + add(f"{path}/env/{index}", _VOID)
    return patch


def overruled(containers: Containers) -> Iterator[str]:
    for _, container in containers:
        if not all(map(shows_no_card, visibility(container).values())):
            yield (
                f"container {container.name[:63]!r} asks for no GPU, so its "
                f"{names.VISIBLE_DEVICES_ENV} becomes void; ask for a slice, or {_EXEMPTION}"
            )


def show_own_cards(containers: Containers, values: Collection[str] = ("void",)) -> Patch:
    """Drop these values from containers that ask for a card. We may have seen one before it did."""
    return [
        step
        for path, container in containers
        if asks_for_a_card(container)
        for index, variable in reversed(visibility(container).items())
        if variable.value in values
        for step in remove(f"{path}/env/{index}")
    ]


def refuse_picked_cards(pod: NewPod, annotations: Iterable[tuple[str, str]]) -> None:
    """Raises RequestError if one of these annotations of the pod would bring it a card."""
    if (key := picking_annotation(annotations)) and not _serves_the_node(pod):
        raise RequestError(
            f"annotation {key[:80]!r} picks GPUs by hand; ask for a slice, or {_EXEMPTION}"
        )


def picking_annotation(annotations: Iterable[tuple[str, str]]) -> str | None:
    for key, value in annotations:
        if key.startswith(_CDI_PREFIXES) and ("nvidia.com/" in value or names.CDI_KIND in value):
            return key
    return None


def mounts_device_list(container: NewContainer) -> bool:
    return any(_DEVICE_LIST_DIRECTORY in mount.mount_path for mount in container.volume_mounts)


def visibility(container: NewContainer) -> dict[int, Variable]:
    """Its entries for the variable, by their index in `env`."""
    return {at: it for at, it in enumerate(container.env) if it.name == names.VISIBLE_DEVICES_ENV}


def shows_no_card(variable: Variable) -> bool:
    return variable.value in ("", "none", "void") and not variable.value_from


def _serves_the_node(pod: NewPod) -> bool:
    sockets = _socket_volumes(pod)
    return any(_is_trusted(container, sockets) for _, container in pod.containers())


def _socket_volumes(pod: NewPod) -> set[str]:
    return {
        volume.name
        for volume in pod.spec.volumes or ()
        if volume.host_path and _KUBELET_SOCKETS.intersection(volume.host_path.path.split("/"))
    }


def _is_trusted(container: NewContainer, socket_volumes: Collection[str]) -> bool:
    context = container.security_context
    added = (context and context.capabilities and context.capabilities.add) or ()
    return (
        bool(context and context.privileged)
        or not _PRIVILEGES.isdisjoint(map(str.upper, added))
        or any(mount.name in socket_volumes for mount in container.volume_mounts)
    )
