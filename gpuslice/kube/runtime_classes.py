"""RuntimeClasses, each a name for one of the container runtime's handlers."""

from collections.abc import Iterable

from gpuslice.kube.objects import KubeObject


class RuntimeClass(KubeObject):
    handler: str = ""


def class_for(handler: str, classes: Iterable[RuntimeClass]) -> str:
    """The class that is named after the handler, else the first that has it, else none."""
    names = sorted(each.metadata.name for each in classes if each.handler == handler)
    return handler if handler in names else next(iter(names), "")
