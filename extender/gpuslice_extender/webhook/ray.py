"""KubeRay starts Ray with --num-gpus set to the first limit whose name ends in "gpu"."""

from collections.abc import Iterator

from gpuslice.domain import names
from gpuslice.domain.quantity import Quantity
from gpuslice_extender.webhook.new_pod import NewContainer, NewPod

_PERCENTAGES = (names.GPU, "kubernetes.io/gpu")


def miscounts_in_pod(pod: NewPod) -> Iterator[str]:
    """For a pod that KubeRay has made, whose command it has therefore written."""
    if any(key.startswith("ray.io/") for key in pod.metadata.labels):
        for container, name, amount in _percentages(pod):
            words = " ".join(container.args or ()).split()
            given = [word for word in words if word.startswith("--num-gpus=")]
            if given in ([], [f"--num-gpus={amount}"]):
                yield _warning(name, amount)


def miscounts_in_template(pod: NewPod, start_parameters: object) -> Iterator[str]:
    if not (isinstance(start_parameters, dict) and "num-gpus" in start_parameters):
        yield from (_warning(name, amount) for _, name, amount in _percentages(pod))


def _percentages(pod: NewPod) -> Iterator[tuple[NewContainer, str, Quantity]]:
    # Ray runs in the first container.
    for container in (pod.spec.containers or [])[:1]:
        limits = container.resources.limits
        yield from ((container, name, limits[name]) for name in _PERCENTAGES if name in limits)


def _warning(name: str, amount: Quantity) -> str:
    return (
        f"KubeRay tells Ray that {name}: {amount} is {amount} GPUs; "
        "set num-gpus in rayStartParams to the number of cards"
    )
