"""What KAI or Run:ai would act on, and we do not."""

from collections.abc import Iterator, Mapping

from gpuslice.domain import names, preemptibility
from gpuslice.domain.gang_topology import KAI_PREFERRED, KAI_REQUIRED
from gpuslice_extender.webhook.kai.limits import PORTION
from gpuslice_extender.webhook.new_pod import NewPod

POD_GROUP = "pod-group-name"
_PREFIXES = ("kai.scheduler/", "runai/", "run.ai/")
_SUBGROUP = "kai.scheduler/subgroup-name"
_LABELS = frozenset({*names.TEAM_LABELS, preemptibility.KAI_LABEL, _SUBGROUP})
# A Topology object only lists node labels, which the other two name themselves.
_ANNOTATIONS = frozenset({KAI_REQUIRED, KAI_PREFERRED, "kai.scheduler/topology"})
_MPS = "a slice gets no MPS server; ask for an MPS share, such as nvidia.com/gpu-10gb"
_NO_BURST = f"write the annotation {names.MEMORY_LIMIT}, such as 30Gi or 80%"
# By a part of the key.
_ADVICE = {
    "segment-": "gpuslice keeps a whole gang in a domain, and has no segments",
    "node-pool": "gpuslice has no node pools, so choose nodes with a nodeSelector",
}
_MAX_KEYS = 200


def unheeded_keys(labels: Mapping[str, str], annotations: Mapping[str, str]) -> Iterator[str]:
    places = (
        ("label", labels, _LABELS, "annotations", _ANNOTATIONS),
        ("annotation", annotations, _ANNOTATIONS | {_SUBGROUP}, "labels", _LABELS),
    )
    for place, written, heeded, other_place, heeded_there in places:
        for key in sorted(it for it in written if it.startswith(_PREFIXES))[:_MAX_KEYS]:
            if key not in heeded and not (place == "annotation" and PORTION.fullmatch(key)):
                advice = next((it for part, it in _ADVICE.items() if part in key), "remove it")
                advice = f"move it to the {other_place}" if key in heeded_there else advice
                yield f"{place} {key[:80]!r} has no effect here; {advice}"


def unheeded_on_a_slice(pod: NewPod) -> Iterator[str]:
    if pod.metadata.annotations.get("mps") == "true":
        yield f"annotation mps has no effect here; {_MPS}"
    for volume in pod.spec.volumes or ():
        if volume.host_path and volume.host_path.path.rstrip("/") == "/tmp/nvidia-mps":
            yield f"volume {volume.name[:63]!r} is for the node's own MPS server, and {_MPS}"
    for _, container in pod.containers():
        if any(it.name == "RUNAI_GPU_MEMORY_LIMIT" for it in container.env):
            who = f"container {container.name[:63]!r}"
            yield f"{who}: RUNAI_GPU_MEMORY_LIMIT has no effect here; {_NO_BURST}"
