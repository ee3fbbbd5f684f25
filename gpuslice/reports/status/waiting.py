"""Which pods count as waiting for a GPU."""

from gpuslice.domain.request import RequestError
from gpuslice.kube.objects import Pod
from gpuslice.kube.pods import demand_of


def is_unbound(pod: Pod) -> bool:
    """And not on its way out."""
    return not (pod.spec.node_name or pod.metadata.deletion_timestamp)


def waits_for_gpu(pod: Pod) -> bool:
    """For a slice, or for any of NVIDIA's own resources."""
    try:
        return is_unbound(pod) and bool((it := demand_of(pod)).containers or it.partitions)
    except RequestError:
        return True
