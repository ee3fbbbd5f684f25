"""Stop a Kubeflow Notebook as its Stop button does, so that its Start button brings it back.

Its controller scales its StatefulSet to 0 while it has the annotation, which Start removes.
"""

from gpuslice.kube.api import Api
from gpuslice.kube.events import timestamp
from gpuslice.kube.objects import KubeObject, Metadata, OwnerReference
from gpuslice.kube.resources import STATEFUL_SETS, Resource
from gpuslice.kube.salvage import decode_object

NOTEBOOKS = Resource("/apis/kubeflow.org/v1", "notebooks")
STOPPED = "kubeflow-resource-stopped"
_NAME_LABEL = "notebook-name"


async def stop_notebook_of(api: Api, pod: Metadata) -> bool:
    """False if the pod is no Notebook's. Anybody can write the label, so its owners decide."""
    owner = _controller(pod, "apps", "StatefulSet") if _NAME_LABEL in pod.labels else None
    if not (owner and (body := await api.find(STATEFUL_SETS, owner.name, pod.namespace))):
        return False
    stateful_set = decode_object(body, KubeObject).metadata
    notebook = _controller(stateful_set, "kubeflow.org", "Notebook")
    if notebook is None or stateful_set.uid != owner.uid:
        return False
    change = {"metadata": {"uid": notebook.uid, "annotations": {STOPPED: timestamp()}}}
    await api.patch(NOTEBOOKS, notebook.name, change, pod.namespace)
    return True


def _controller(owned: Metadata, group: str, kind: str) -> OwnerReference | None:
    owners = (it for it in owned.owner_references if it.controller and it.kind == kind)
    return next((it for it in owners if it.api_version.partition("/")[0] == group), None)
