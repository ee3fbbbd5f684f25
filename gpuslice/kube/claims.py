"""The nodes on which a claim's volume can be mounted."""

import msgspec

from gpuslice.domain.node_rules import NO_RULES, NodeRules, NodeSelectorTerm
from gpuslice.domain.selectors import Requirement
from gpuslice.domain.text import is_name
from gpuslice.kube.api import Api
from gpuslice.kube.objects import Fields, KubeObject, NodeSelector, VolumeClaim
from gpuslice.kube.resources import VOLUME_CLAIMS, Resource
from gpuslice.kube.salvage import decode_object

VOLUMES = Resource("/api/v1", "persistentvolumes")
STORAGE_CLASSES = Resource("/apis/storage.k8s.io/v1", "storageclasses")
_NOWHERE = NodeRules(required=())


class _VolumeAffinity(Fields):
    required: NodeSelector | None = None


class _VolumeSpec(Fields):
    node_affinity: _VolumeAffinity | None = None


class _Volume(KubeObject):
    spec: _VolumeSpec = msgspec.field(default_factory=_VolumeSpec)


class _TopologyLabel(Fields):
    key: str = ""
    values: tuple[str, ...] = ()


class _Topology(Fields):
    match_label_expressions: list[_TopologyLabel] = []

    @property
    def term(self) -> NodeSelectorTerm:
        labels = self.match_label_expressions
        return NodeSelectorTerm(tuple(Requirement(it.key, "In", it.values) for it in labels))


class _StorageClass(KubeObject):
    volume_binding_mode: str = ""
    allowed_topologies: list[_Topology] = []


async def rules_of_claim(api: Api, key: str) -> NodeRules:
    """`key` is NAMESPACE/NAME."""
    namespace, name = key.split("/", 1)
    if (body := await _find(api, VOLUME_CLAIMS, name, namespace)) is None:
        return _NOWHERE
    spec = decode_object(body, VolumeClaim).spec
    if not spec.volume_name:
        body = await _find(api, STORAGE_CLASSES, spec.storage_class_name or "")
        storage = decode_object(body or b"{}", _StorageClass)
        if storage.volume_binding_mode != "WaitForFirstConsumer":
            return _NOWHERE
        return NodeRules(required=tuple(it.term for it in storage.allowed_topologies) or None)
    if (body := await _find(api, VOLUMES, spec.volume_name)) is None:
        return _NOWHERE
    affinity = decode_object(body, _Volume).spec.node_affinity
    required = affinity and affinity.required
    return NodeRules(required=required.node_selector_terms) if required else NO_RULES


async def _find(api: Api, resource: Resource, name: str, namespace: str = "") -> bytes | None:
    """A pod or a claim can name what no object could be called."""
    return await api.find(resource, name, namespace) if is_name(name) else None
