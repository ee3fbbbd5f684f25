"""kube-scheduler's extender protocol. Envelope keys are capitalised; the objects inside are not."""

import msgspec
from msgspec import Struct

from gpuslice.domain.text import printable
from gpuslice.kube.full_pod import FullPod
from gpuslice.kube.objects import KubeObject
from gpuslice.runtime.http import BadRequestError, decode_json

# Room for 5,000 whole Node objects, from a scheduler that has nodeCacheCapable off.
MAX_BODY_BYTES = 64 << 20


class _Envelope(Struct, rename="pascal"):
    pass


class NodeList(Struct):
    items: list[msgspec.Raw] | None = None


class ExtenderArgs(_Envelope):
    pod: FullPod
    nodes: NodeList | None = None
    node_names: list[str] | None = None

    def names(self) -> list[str]:
        if self.node_names is not None:
            return self.node_names
        if self.nodes is None:
            raise BadRequestError("bad request body: it has neither NodeNames nor Nodes")
        return [decode_json(node, KubeObject).metadata.name for node in self.nodes.items or ()]

    def passing(self, names: list[str], fitting: list[str]) -> "FilterResult":
        """Answer in the form in which we were asked, if that can name the nodes."""
        if len(fitting) == 1 and fitting[0] not in names:
            # kube-scheduler refuses a name that it has not offered, but takes a Node as it is.
            node = msgspec.json.encode({"metadata": {"name": fitting[0]}})
            return FilterResult(nodes=NodeList([msgspec.Raw(node)]))
        if self.node_names is not None or self.nodes is None:
            return FilterResult(node_names=fitting)
        kept, nodes = set(fitting), zip(names, self.nodes.items or (), strict=True)
        return FilterResult(nodes=NodeList([node for name, node in nodes if name in kept]))


class FilterResult(_Envelope):
    nodes: NodeList | None = None
    node_names: list[str] | None = None
    failed_nodes: dict[str, str] = {}
    failed_and_unresolvable_nodes: dict[str, str] = {}
    error: str = ""


def for_an_event(message: str) -> str:
    """kube-scheduler uses our messages as format strings, so it garbles a percent sign."""
    return printable(message).replace("%", " percent")


class HostPriority(_Envelope, gc=False):
    host: str
    score: int


class MetaPod(Struct):
    uid: str = msgspec.field(name="UID")


class MetaVictims(_Envelope):
    pods: list[MetaPod] | None = None
    budget_violations: int = msgspec.field(default=0, name="NumPDBViolations")


class _Victims(_Envelope):
    pods: list[KubeObject] | None = None
    budget_violations: int = msgspec.field(default=0, name="NumPDBViolations")


class PreemptArgs(_Envelope):
    pod: FullPod
    node_name_to_victims: dict[str, _Victims] | None = None
    node_name_to_meta_victims: dict[str, MetaVictims] | None = None

    def proposals(self) -> dict[str, MetaVictims]:
        return self.node_name_to_meta_victims or {
            node: MetaVictims(
                [MetaPod(pod.metadata.uid) for pod in victims.pods or ()], victims.budget_violations
            )
            for node, victims in (self.node_name_to_victims or {}).items()
        }


class PreemptResult(_Envelope):
    node_name_to_meta_victims: dict[str, MetaVictims]


class BindArgs(_Envelope):
    pod_name: str
    pod_namespace: str
    pod_uid: str = msgspec.field(name="PodUID")
    node: str


class BindResult(_Envelope):
    error: str = ""

    def __post_init__(self) -> None:
        self.error = for_an_event(self.error)
